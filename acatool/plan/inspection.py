"""A network's edges, widths and costs, as plain figures."""

from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, Unpack

from acatool.genotype.benchmark import BenchmarkScore, score_of
from acatool.genotype.derive import collapse_warning
from acatool.genotype.model import Cell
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
    """List the stem, each run of cells of one kind and width, and the head, with their costs."""
    first, second = plan.skeleton.stems
    found = [_stage("stem", 0, None, second.output, first.cost + second.cost)]
    for (kind, width), group in groupby(plan.cells, lambda cell: (cell.slot.kind, cell.slot.width)):
        cells = list(group)
        cost = sum((cell.cost for cell in cells), Cost())
        found.append(_stage(kind, len(cells), width, cells[-1].slot.output, cost))
    return [*found, _stage("head", 0, None, plan.skeleton.head.output, plan.skeleton.head.cost)]


@dataclass(frozen=True)
class InspectedEdge:
    """An edge, and how its channels are allocated."""

    state: int
    source: int
    op: str
    strength: float | None
    op_channels: list[int]  # one for each of the cell's `channels`
    skip_channels: list[int]


@dataclass(frozen=True)
class InspectedCell:
    """A cell's edges, and the figures of its graph."""

    channels: list[int]  # the widths at which the network holds this cell
    edges: list[InspectedEdge]
    concat: tuple[int, ...]
    depth: int
    width: float
    parameter_free_share: float
    unused_states: list[int]  # the nodes from which no path leads to the output


def _unused_states(cell: Cell) -> list[int]:
    used = set(cell.concat)
    for state, edge in reversed(list(cell.edges())):
        if state in used:
            used.add(edge.source)
    return [state for state in cell.states if state not in used]


def _inspect_cell(cell: Cell, planned: list[CellPlan]) -> InspectedCell:
    by_width = {each.slot.width: list(chain(*each.nodes)) for each in planned}
    edges = []
    for index, (state, edge) in enumerate(cell.edges()):
        given = [plans[index].op_channels for plans in by_width.values()]
        refilled = [plans[index].skip_channels for plans in by_width.values()]
        edges.append(InspectedEdge(state, edge.source, edge.op, edge.strength, given, refilled))
    free, unused = cell.share_of(*PARAMETER_FREE), _unused_states(cell)
    return InspectedCell(list(by_width), edges, cell.concat, cell.depth, cell.width, free, unused)


@dataclass(frozen=True)
class Inspection:
    """A network's cells and its costs for one image, which leave the auxiliary head out.

    With an operation that acatool does not know the costs are None, and there are no stages.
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


def _all_skips(cell: Cell) -> Cell:
    nodes = (tuple(replace(edge, op=SKIP) for edge in node) for node in cell.nodes)
    return Cell(tuple(nodes), cell.concat)


def inspect(genotype: Source, **shape: Unpack[ShapeOptions]) -> Inspection:
    """Work out the edges, widths and exact costs of a genotype's network, without building it."""
    resolved, full_shape = resolve(genotype, shape)
    unknown = sorted(resolved.operations - set(OPERATIONS))
    planned = resolved
    if unknown:  # widths do not depend on the operations, so any will do
        normal, reduce = map(_all_skips, resolved.cells.values())
        planned = replace(resolved, normal=normal, reduce=reduce)
    plan = make_plan(planned, full_shape)
    warnings = [f"{unknown_operation(op)} Its cost is not known." for op in unknown]
    cells = {}
    for kind, cell in resolved.used_cells.items():
        cells[kind] = _inspect_cell(cell, [each for each in plan.cells if each.slot.kind == kind])
        for state in cells[kind].unused_states:
            warnings.append(
                f"state {state} of the {kind} cell reaches no output, so it costs and adds nothing."
            )
    collapse = collapse_warning(resolved)
    if collapse:
        warnings.append(collapse)
    return Inspection(
        shape=plan.shape.to_dict(),
        allocation=resolved.allocation,
        parameters=None if unknown else plan.cost.parameters,
        macs=None if unknown else plan.cost.macs,
        activation_bytes=None if unknown else FLOAT32_BYTES * plan.cost.activations,
        auxiliary_parameters=plan.auxiliary.cost.parameters,
        stages=[] if unknown else stages(plan),
        cells=cells,
        warnings=warnings,
        benchmark=score_of(resolved),
    )
