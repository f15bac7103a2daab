"""A network's edges, widths and costs, as plain figures."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, NamedTuple, Unpack

from acatool.genotype.benchmark import BenchmarkScore
from acatool.genotype.derive import collapse_warning
from acatool.genotype.edits import EdgeName
from acatool.genotype.model import Cell, Genotype
from acatool.genotype.sources import Source
from acatool.genotype.spaces import OPERATIONS, PARAMETER_FREE, SKIP, unknown_operation
from acatool.plan.benchmark import standing_of
from acatool.plan.layers import Cost, Size
from acatool.plan.network import CellPlan, Plan, make_plan, resolve
from acatool.plan.shape import Shape, ShapeOptions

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
class PartCost:
    """The cost of one kind of layer, over the whole network."""

    parameters: int
    macs: int


def _parts(plan: Plan) -> dict[str, PartCost]:
    """Divide the network's cost among the stem, the cells' input layers, the edges and the rest."""
    costs: dict[str, Iterable[Cost]] = {
        "stem": (stem.cost for stem in plan.skeleton.stems),
        "inputs": (adapter.cost for cell in plan.cells for adapter in cell.slot.inputs),
        "edges": (edge.cost for cell in plan.cells for edge in chain(*cell.nodes)),
        "gates": (cell.gate.cost for cell in plan.cells),
        "head": [plan.skeleton.head.cost],
    }
    totals = {name: sum(each, Cost()) for name, each in costs.items()}
    return {name: PartCost(total.parameters, total.macs) for name, total in totals.items()}


class MedianTime(NamedTuple):
    """A time: the median of many runs, and half the range between their quartiles."""

    milliseconds: float
    noise: float


@dataclass(frozen=True)
class Removal:
    """By how much a trained net gets worse without some part, with 95% intervals over images."""

    loss: float  # its rise
    loss_interval: tuple[float, float]
    accuracy: float  # its fall, as a share
    accuracy_interval: tuple[float, float]


@dataclass(frozen=True)
class Agreement:
    """How well the strengths rank the importances."""

    spearman: float | None  # over all edges
    p_value: float | None
    pairs: int  # of edges into one node, with different strengths
    agreeing_pairs: int  # in which the stronger edge is the more important, as ACA assumes


@dataclass(frozen=True)
class ImportanceTest:
    """The images that importances were measured on, and the whole net's result on them."""

    split: str
    images: int
    loss: float
    accuracy: float
    agreement: Agreement | None  # None without strengths


@dataclass(frozen=True)
class InspectedEdge:
    """An edge, its channels, and its costs, which are summed over all cells of its kind."""

    name: str  # as `edit` takes it
    state: int
    source: int
    op: str
    strength: float | None
    op_channels: list[int]  # one for each of the cell's `channels`
    skip_channels: list[int]
    parameters: int | None
    macs: int | None
    latency_ms: float | None = None
    latency_noise_ms: float | None = None
    importance: float | None = None  # the rise of the loss without it
    removal: Removal | None = None
    refill_removal: Removal | None = None  # without its skip refill alone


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


def _inspect_cell(
    genotype: Genotype, kind: str, planned: list[CellPlan], *, has_costs: bool
) -> InspectedCell:
    cell = genotype.cells[kind]
    by_cell = [list(chain(*each.nodes)) for each in planned]
    by_width = dict(zip((each.slot.width for each in planned), by_cell, strict=True))
    named = [pair for pair in genotype.named_edges().items() if pair[0].kind == kind]
    edges = []
    for index, (name, edge) in enumerate(named):
        cost = sum((plans[index].cost for plans in by_cell), Cost())
        inspected = InspectedEdge(
            name=str(name),
            state=name.state,
            source=edge.source,
            op=edge.op,
            strength=edge.strength,
            op_channels=[plans[index].op_channels for plans in by_width.values()],
            skip_channels=[plans[index].skip_channels for plans in by_width.values()],
            parameters=cost.parameters if has_costs else None,
            macs=cost.macs if has_costs else None,
        )
        edges.append(inspected)
    free, unused = cell.share_of(*PARAMETER_FREE), sorted(set(cell.states) - cell.used_states)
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
    parts: dict[str, PartCost]  # which add up to the whole
    latency_ms: float | None = None
    latency_noise_ms: float | None = None
    importance: ImportanceTest | None = None

    def edges(self) -> Iterator[InspectedEdge]:
        """Yield the edges of all cells."""
        for cell in self.cells.values():
            yield from cell.edges

    def with_edge(self, name: EdgeName, **figures: Any) -> "Inspection":
        """Return the inspection with measured figures on one edge."""
        cell = self.cells[name.kind]
        edges = [replace(e, **figures) if e.name == str(name) else e for e in cell.edges]
        return replace(self, cells=self.cells | {name.kind: replace(cell, edges=edges)})


def _all_skips(cell: Cell) -> Cell:
    nodes = (tuple(replace(edge, op=SKIP) for edge in node) for node in cell.nodes)
    return Cell(tuple(nodes), cell.concat)


def inspect(genotype: Source, **shape: Unpack[ShapeOptions]) -> Inspection:
    """Work out the edges, widths and exact costs of a genotype's network, without building it."""
    return inspect_at(*resolve(genotype, shape))


def inspect_at(genotype: Genotype, shape: Shape) -> Inspection:
    """Inspect a genotype whose allocation and shape are settled."""
    unknown = sorted(genotype.operations - set(OPERATIONS))
    planned = genotype
    if unknown:  # widths do not depend on the operations, so any will do
        normal, reduce = map(_all_skips, genotype.cells.values())
        planned = replace(genotype, normal=normal, reduce=reduce)
    plan = make_plan(planned, shape)
    warnings = [f"{unknown_operation(op)} Its cost is not known." for op in unknown]
    cells = {}
    for kind in genotype.used_cells:
        own = [each for each in plan.cells if each.slot.kind == kind]
        cells[kind] = _inspect_cell(genotype, kind, own, has_costs=not unknown)
        for state in cells[kind].unused_states:
            warnings.append(
                f"state {state} of the {kind} cell reaches no output, so it adds nothing."
            )
    collapse = collapse_warning(genotype)
    if collapse:
        warnings.append(collapse)
    return Inspection(
        shape=plan.shape.to_dict(),
        allocation=genotype.allocation,
        parameters=None if unknown else plan.cost.parameters,
        macs=None if unknown else plan.cost.macs,
        activation_bytes=None if unknown else FLOAT32_BYTES * plan.cost.activations,
        auxiliary_parameters=plan.auxiliary.cost.parameters,
        stages=[] if unknown else stages(plan),
        cells=cells,
        warnings=warnings,
        benchmark=standing_of(genotype),
        parts={} if unknown else _parts(plan),
    )
