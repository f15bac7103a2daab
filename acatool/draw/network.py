"""The diagram of a whole stacked network, with each stage's shape and cost."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from acatool.draw.dot import MUTED, escaped, new_graph, rows, small
from acatool.plan.inspection import StageCost, stages
from acatool.plan.network import Plan

FILLS = {"stem": "#eef1f5", "normal": "#d6eaf8", "reduce": "#fbe3c0", "head": "#eef1f5"}
NAMES = {"stem": "Stem", "normal": "Normal cell", "reduce": "Reduction cell", "head": "Classifier"}


NB201_NAMES = NAMES | {"normal": "Cell", "reduce": "Residual reduction"}


def _label(stage: StageCost, names: Mapping[str, str]) -> str:
    name = f"<b>{names[stage.kind]}</b>" + (f" × {stage.cells}" if stage.cells > 1 else "")
    width = f", {stage.channels} channels" if stage.channels else ""
    cost = f"{stage.parameters:,} parameters, {stage.macs:,} multiply-adds"
    return rows(name + width, small(cost))


def network_graph(plan: Plan) -> Any:
    total = f"{plan.cost.parameters:,} parameters, {plan.cost.macs:,} multiply-adds"
    lines = [f"<b>{total}</b>", escaped(f"allocation {plan.genotype.allocation}")]
    if any(edge.source == 0 for cell in plan.genotype.cells.values() for _, edge in cell.edges()):
        lines.append(small("A cell also reads the output of the cell before the last."))
    title = rows(*lines)
    graph = new_graph("TB", label=title, fontsize="12", ranksep="0.22")
    parts = stages(plan)
    names = ["images", *(f"stage_{index}" for index in range(len(parts))), "logits"]
    for end in (names[0], names[-1]):
        graph.node(end, end, shape="plaintext", style="", height="0.2", fontsize="12")
    for name, stage in zip(names[1:-1], parts, strict=True):
        label = _label(stage, NB201_NAMES if plan.genotype.is_nb201 else NAMES)
        graph.node(name, label, fillcolor=FILLS[stage.kind], width="3.8", fontsize="12")
    sizes = [plan.shape.input, *(stage.output for stage in parts[:-1]), (plan.shape.classes,)]
    for (tail, head), size in zip(pairwise(names), sizes, strict=True):
        graph.edge(tail, head, "  " + "×".join(map(str, size)), color=MUTED)
    return graph
