"""Drawing a genotype into a file: its cells, or its stacked network with each stage's cost."""

from itertools import pairwise
from pathlib import Path
from typing import Any, Unpack

from acatool.console import warn
from acatool.draw.cells import TITLES, cells_graph
from acatool.draw.dot import MUTED, escaped, new_graph, rows, small, write_picture
from acatool.errors import choose
from acatool.files import PathLike
from acatool.genotype.sources import Source
from acatool.genotype.spaces import OPERATIONS, unknown_operation
from acatool.plan.inspection import StageCost, stages
from acatool.plan.layers import Cost
from acatool.plan.network import Plan, make_plan, resolve
from acatool.plan.shape import ShapeOptions

VIEWS = {"both": list(TITLES), "normal": ["normal"], "reduce": ["reduce"], "reduction": ["reduce"]}
FILLS = {"stem": "#eef1f5", "normal": "#d6eaf8", "reduce": "#fbe3c0", "head": "#eef1f5"}
NAMES = {"stem": "Stem", "normal": "Normal cell", "reduce": "Reduction cell", "head": "Classifier"}
NB201_NAMES = NAMES | {"normal": "Cell", "reduce": "Residual reduction"}


def _cost_text(cost: Cost | StageCost) -> str:
    return f"{cost.parameters:,} parameters, {cost.macs:,} multiply-adds"


def _network_graph(plan: Plan) -> Any:
    lines = [f"<b>{_cost_text(plan.cost)}</b>", escaped(f"allocation {plan.genotype.allocation}")]
    if any(cell.reads_older for cell in plan.genotype.cells.values()):
        lines.append(small("A cell also reads the output of the cell before the last."))
    graph = new_graph("TB", label=rows(*lines), fontsize="12", ranksep="0.22")
    titles = NB201_NAMES if plan.genotype.is_nb201 else NAMES
    parts = stages(plan)
    names = ["images", *(f"stage_{index}" for index in range(len(parts))), "logits"]
    for end in (names[0], names[-1]):
        graph.node(end, end, shape="plaintext", style="", height="0.2", fontsize="12")
    for name, stage in zip(names[1:-1], parts, strict=True):
        times = f" × {stage.cells}" if stage.cells > 1 else ""
        width = f", {stage.channels} channels" if stage.channels else ""
        label = rows(f"<b>{titles[stage.kind]}</b>{times}{width}", small(_cost_text(stage)))
        graph.node(name, label, fillcolor=FILLS[stage.kind], width="3.8", fontsize="12")
    sizes = [plan.shape.input, *(stage.output for stage in parts[:-1]), (plan.shape.classes,)]
    for (tail, head), size in zip(pairwise(names), sizes, strict=True):
        graph.edge(tail, head, "  " + "×".join(map(str, size)), color=MUTED)
    return graph


def render(
    genotype: Source,
    out: PathLike = "cells.svg",
    *,
    strengths: bool = False,
    cell: str = "both",
    network: bool = False,
    **shape: Unpack[ShapeOptions],
) -> Path:
    """Draw the cells, or the stacked `network`. The suffix picks SVG, PNG, PDF or DOT.

    Edges show their channel counts if `channels` is given, or if the genotype has a shape.
    """
    resolved, full_shape = resolve(genotype, shape)
    if network:
        return write_picture(_network_graph(make_plan(resolved, full_shape)), out)
    for op in sorted(resolved.operations - set(OPERATIONS)):
        warn(f"{unknown_operation(op)} Without that it can be drawn, but not built.")
    if strengths and not resolved.has_strengths:
        warn("this genotype has edges without a strength, so none is shown on them.")
    has_widths = resolved.shape and not (resolved.is_nb201 and resolved.allocation == "none")
    counted_in = full_shape if shape.get("channels") or has_widths else None
    kinds = choose("cell", cell, VIEWS)
    return write_picture(cells_graph(resolved, kinds, strengths=strengths, shape=counted_in), out)
