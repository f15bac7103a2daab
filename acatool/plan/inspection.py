"""A network's edges, widths and costs, as plain figures."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Unpack

from acatool.genotype import structure
from acatool.genotype.benchmark import BenchmarkScore, score_of
from acatool.genotype.model import INPUTS, Cell
from acatool.genotype.sources import Source
from acatool.genotype.spaces import OPERATIONS, PARAMETER_FREE, SKIP, unknown_operation
from acatool.plan.layers import Cost, Size
from acatool.plan.network import CellPlan, Plan, make_plan, resolve
from acatool.plan.shape import ShapeOptions

FLOAT32_BYTES = 4


@dataclass(frozen=True)
class StageCost:
    """The stem, a reduction cell, a row of normal cells, or the head."""

    kind: str
    cells: int
    channels: int | None
    output: Size
    parameters: int
    macs: int
    activation_bytes: int


def _stage(kind: str, cells: int, channels: int | None, output: Size, cost: Cost) -> StageCost:
    memory = FLOAT32_BYTES * cost.activations
    return StageCost(kind, cells, channels, output, cost.parameters, cost.macs, memory)


def stages(plan: Plan) -> list[StageCost]:
    first, second = plan.frame.stems
    found = [_stage("stem", 0, None, second.output, first.cost + second.cost)]
    for (kind, width), group in groupby(plan.cells, lambda cell: (cell.slot.kind, cell.slot.width)):
        cells = list(group)
        cost = sum((cell.cost for cell in cells), Cost())
        found.append(_stage(kind, len(cells), width, cells[-1].slot.output, cost))
    return [*found, _stage("head", 0, None, plan.frame.head.output, plan.frame.head.cost)]


@dataclass(frozen=True)
class InspectedEdge:
    state: int
    source: int
    op: str
    strength: float | None
    op_channels: list[int]  # one for each of the cell's `channels`
    skip_channels: list[int]


@dataclass(frozen=True)
class InspectedCell:
    channels: list[int]  # the widths at which the network holds this cell
    edges: list[InspectedEdge]
    concat: tuple[int, ...]
    depth: int
    width: float
    parameter_free_share: float
    unused_states: list[int]


def _inspect_cell(cell: Cell, planned: list[CellPlan]) -> InspectedCell:
    by_width = {each.slot.width: each for each in planned}
    edges = []
    for index, node in enumerate(cell.nodes):
        for position, edge in enumerate(node):
            copies = [each.nodes[index][position] for each in by_width.values()]
            edges.append(
                InspectedEdge(
                    state=index + INPUTS,
                    source=edge.source,
                    op=edge.op,
                    strength=edge.strength,
                    op_channels=[copy.op_channels for copy in copies],
                    skip_channels=[copy.skip_channels for copy in copies],
                )
            )
    return InspectedCell(
        list(by_width),
        edges,
        cell.concat,
        structure.depth(cell),
        structure.width(cell),
        structure.share_of(cell, PARAMETER_FREE),
        structure.unused_states(cell),
    )


@dataclass(frozen=True)
class Inspection:
    """Costs are for one image, and leave the auxiliary head out.

    With an operation that acatool does not know they are None, and there are no stages.
    """

    shape: dict[str, Any]
    allocation: str
    parameters: int | None
    macs: int | None
    activation_bytes: int | None
    auxiliary_parameters: int
    stages: list[StageCost]
    cells: dict[str, InspectedCell]
    warnings: list[str]
    benchmark: BenchmarkScore | None  # of a NAS-Bench-201 cell


def inspect_plan(plan: Plan) -> Inspection:
    cells = {
        kind: _inspect_cell(cell, [each for each in plan.cells if each.slot.kind == kind])
        for kind, cell in plan.genotype.used_cells.items()
    }
    warnings = [
        f"state {plan.genotype.shown(state)} of the {kind} cell reaches no output, "
        "so it costs and adds nothing."
        for kind, figures in cells.items()
        for state in figures.unused_states
    ]
    if collapse := structure.collapse_warning(plan.genotype):
        warnings.append(collapse)
    return Inspection(
        plan.shape.to_dict(),
        plan.genotype.allocation,
        plan.cost.parameters,
        plan.cost.macs,
        FLOAT32_BYTES * plan.cost.activations,
        plan.auxiliary.cost.parameters,
        stages(plan),
        cells,
        warnings,
        score_of(plan.genotype),
    )


def _with_one_op(cell: Cell, op: str) -> Cell:
    nodes = (tuple(replace(edge, op=op) for edge in node) for node in cell.nodes)
    return Cell(tuple(nodes), cell.concat)


def inspect(genotype: Source, **shape: Unpack[ShapeOptions]) -> Inspection:
    """The edges, widths and exact costs of a genotype's network. Nothing is built."""
    resolved, full_shape = resolve(genotype, shape)
    strangers = sorted(resolved.operations - set(OPERATIONS))
    if not strangers:
        return inspect_plan(make_plan(resolved, full_shape))
    # Widths do not depend on the operations, so any will do in the plan.
    normal, reduce = (_with_one_op(cell, SKIP) for cell in resolved.cells.values())
    plan = make_plan(replace(resolved, normal=normal, reduce=reduce), full_shape)
    found = inspect_plan(replace(plan, genotype=resolved))
    notes = [f"{unknown_operation(op)} Its cost is not known." for op in strangers]
    return replace(
        found,
        parameters=None,
        macs=None,
        activation_bytes=None,
        stages=[],
        warnings=[*notes, *found.warnings],
    )
