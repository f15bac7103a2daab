"""The plans of a target net and of a super-net. Channels are allocated here, once."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil

from acatool.errors import UserError
from acatool.genotype.model import BY_STRENGTH, KINDS, NB201, Cell, Edge, Genotype, Node
from acatool.genotype.sources import Source, open_source
from acatool.genotype.spaces import NONE, SKIP, Space
from acatool.plan.layers import Block, Cost, Excite, Layers, Norm, Pool, block, operation
from acatool.plan.shape import COMPACT, Shape, ShapeOptions, make_shape
from acatool.plan.skeleton import Skeleton, Slot, auxiliary_head, make_skeleton

AUXILIARY_SKIP = "auxiliary_skip"  # DARTS-'s: a skip that is weighted by a schedule, not by α


def shares(node: Node, allocation: str) -> list[Fraction]:
    """Return the part of each edge that goes to its operation.

    It is exact on the decimals as written: in floats, 36 · 0.27 / 0.36 is a little over 27.
    """
    if allocation not in BY_STRENGTH:
        return [Fraction(1)] * len(node)
    strengths = [Fraction(repr(edge.strength)) for edge in node]
    whole = max(strengths) if allocation == "adaptive" else 1
    return [strength / whole for strength in strengths]


def fixed_refill(allocation: str) -> int:
    """Return the N of `fixed:N`, and 0 for the other allocations."""
    return int(allocation.partition(":")[2] or 0)


def allocate(node: Node, allocation: str, width: int, align: int = 1) -> list[int]:
    """Return the channels that each edge's operation gets, out of `width` (ACA eq. 5)."""
    refill = fixed_refill(allocation)
    if refill >= width:
        raise UserError(
            f"{allocation} leaves the operations nothing in a cell of {width} channels. "
            f"Use more than {refill} channels, or fewer skip channels."
        )
    parts = shares(node, allocation)
    return [min(ceil(part * (width - refill) / align) * align, width) for part in parts]


@dataclass(frozen=True)
class EdgePlan:
    """An edge. Its operation takes the first channels, and its refill the rest (ACA eq. 6)."""

    edge: Edge
    op: Block
    refill: Block | None

    @property
    def op_channels(self) -> int:
        """Count the channels that the operation gets."""
        return self.op.input.channels

    @property
    def skip_channels(self) -> int:
        """Count the channels that the refill gets."""
        return self.refill.input.channels if self.refill else 0

    @property
    def cost(self) -> Cost:
        """Add up the operation and the refill."""
        return self.op.cost + (self.refill.cost if self.refill else Cost())


@dataclass(frozen=True)
class CellPlan:
    """A cell in its slot, with each edge at its allocated width."""

    slot: Slot
    nodes: tuple[tuple[EdgePlan, ...], ...]
    concat: tuple[int, ...]
    gate: Block  # on the output; the identity without SE

    @property
    def cost(self) -> Cost:
        """Add up the input adapters, the edges and the gate."""
        edges = sum((edge.cost for node in self.nodes for edge in node), Cost())
        return sum((adapter.cost for adapter in self.slot.inputs), edges + self.gate.cost)


@dataclass(frozen=True)
class Plan:
    """Every layer of a target net."""

    genotype: Genotype
    shape: Shape
    skeleton: Skeleton
    cells: tuple[CellPlan, ...]
    auxiliary: Block  # on the last reduction cell's output, in training only

    @property
    def cost(self) -> Cost:
        """Add up the stems, the cells and the head, but not the auxiliary head."""
        parts: list[Block | CellPlan] = [*self.skeleton.stems, *self.cells, self.skeleton.head]
        return sum((part.cost for part in parts), Cost())

    def __str__(self) -> str:
        return (
            f"{self.shape}, allocation {self.genotype.allocation}: "
            f"{self.cost.parameters:,} parameters, {self.cost.macs:,} multiply-adds"
        )


def _edge_block(op: str, source: int, width: int, slot: Slot) -> Block:
    layers = operation(op, width, slot.stride(source))
    return block(layers, slot.size(source).with_channels(width))


def _plan_edge(edge: Edge, given: int, slot: Slot) -> EdgePlan:
    rest = slot.width - given
    refill = _edge_block(SKIP, edge.source, rest, slot) if rest else None
    return EdgePlan(edge, _edge_block(edge.op, edge.source, given, slot), refill)


def _plan_cell(cell: Cell, allocation: str, slot: Slot, shape: Shape) -> CellPlan:
    if slot.is_fixed:
        return CellPlan(slot, (), (1,), block((), slot.output))
    nodes = []
    for node in cell.nodes:
        widths = allocate(node, allocation, slot.width, shape.align)
        nodes.append(tuple(_plan_edge(e, n, slot) for e, n in zip(node, widths, strict=True)))
    gate = block((Excite(slot.output.channels),) if shape.se else (), slot.output)
    return CellPlan(slot, tuple(nodes), cell.concat, gate)


def make_plan(genotype: Genotype, shape: Shape) -> Plan:
    """Plan a genotype's network in a shape, and refuse an unknown operation."""
    for op in sorted(genotype.operations):  # also of a cell that a very short stack leaves out
        operation(op, 1, 1)
    if shape.layout == NB201 and (len(genotype.normal.concat) > 1 or genotype.normal.reads_older):
        raise UserError(
            "in the nb201 layout a cell reads only the cell before it, and has one output "
            "node. This one needs another --layout."
        )
    outputs = {kind: len(cell.concat) for kind, cell in genotype.cells.items()}
    reading_older = [kind for kind, cell in genotype.cells.items() if cell.reads_older]
    skeleton = make_skeleton(shape, outputs, reading_older, search=False)
    planned = {  # most slots of a deep stack are alike
        slot: _plan_cell(genotype.cells[slot.kind], genotype.allocation, slot, shape)
        for slot in dict.fromkeys(skeleton.slots)
    }
    cells = tuple(planned[slot] for slot in skeleton.slots)
    auxiliary = auxiliary_head(skeleton.slots[skeleton.last_reduction].output, shape.classes)
    if genotype.shape or shape.layout in (COMPACT, NB201):  # so its file says how it was built
        genotype = replace(genotype, shape=shape.to_dict())
    return Plan(genotype, shape, skeleton, cells, auxiliary)


def resolve(source: Source, options: ShapeOptions) -> tuple[Genotype, Shape]:
    """Open a genotype and settle its shape. Options win over what is stored with it."""
    opened, given = open_source(source), dict(options)
    allocation = str(given.pop("allocation", None) or opened.genotype.allocation)
    genotype = replace(opened.genotype, allocation=allocation)
    shape = make_shape(opened.shape, given)
    if genotype.is_nb201 != (shape.layout == NB201):  # the layout says which cells are used
        genotype = replace(genotype, shape={"layout": shape.layout})
    return genotype, shape


def plan_source(source: Source, options: ShapeOptions) -> Plan:
    """Open a genotype, and plan its network."""
    return make_plan(*resolve(source, options))


@dataclass(frozen=True)
class MixedOpSettings:
    """How an edge mixes its candidates."""

    partial: int = 1  # PC-DARTS's K: the first 1/K of the channels are searched, the rest bypass
    shuffle: bool = False
    auxiliary_skip: bool = False
    sparse: bool = False  # edges stand alone, and an operation whose weight is 0 does not run


@dataclass(frozen=True)
class CandidateOp:
    """One operation that an edge may keep."""

    op: str
    searched: Block  # as the super-net runs it, on the searched channels


@dataclass(frozen=True)
class MixedEdgePlan:
    """An edge with all of its candidates."""

    source: int
    state: int
    stride: int
    candidates: tuple[CandidateOp, ...]  # in the order of α's columns; then any auxiliary skip


@dataclass(frozen=True)
class SearchCellPlan:
    """A cell in its slot, with every edge that it may keep."""

    slot: Slot
    searched_channels: int
    inputs: tuple[Block, ...]
    edges: tuple[MixedEdgePlan, ...]  # in the order of α's rows
    outputs: int  # the last so many nodes are joined


@dataclass(frozen=True)
class SuperNetPlan:
    """Every layer of a super-net."""

    shape: Shape
    space: Space
    settings: MixedOpSettings
    skeleton: Skeleton
    cells: tuple[SearchCellPlan, ...]

    @property
    def cost(self) -> Cost:
        """Add up all that runs. `none` takes its share of the softmax, and never does."""
        blocks = [*self.skeleton.stems, self.skeleton.head]
        for cell in self.cells:
            blocks += cell.inputs
            for edge in cell.edges:
                blocks += (each.searched for each in edge.candidates if each.op != NONE)
        return sum((each.cost for each in blocks), Cost())


def _as_searched(layers: Layers) -> Layers:
    """Take from batch norms their scale, which would compete with the strengths."""
    return tuple(replace(each, affine=False) if isinstance(each, Norm) else each for each in layers)


def _candidate(op: str, source: int, width: int, slot: Slot, space: Space) -> CandidateOp:
    layers = operation(SKIP if op == AUXILIARY_SKIP else op, width, slot.stride(source))
    # So that all candidates have one scale. NAS-Bench-201's programs leave this norm out.
    if layers and isinstance(layers[-1], Pool) and not space.is_nb201:
        layers += (Norm(width),)
    return CandidateOp(op, block(_as_searched(layers), slot.size(source).with_channels(width)))


def _search_cell(slot: Slot, space: Space, settings: MixedOpSettings) -> SearchCellPlan:
    searched_channels = slot.width // settings.partial
    extra = (AUXILIARY_SKIP,) if settings.auxiliary_skip else ()
    if slot.is_fixed:
        return SearchCellPlan(slot, searched_channels, slot.inputs, (), 1)
    edges = []
    for (source, state), ops in zip(space.links, space.cells[slot.kind], strict=True):
        candidates = (_candidate(op, source, searched_channels, slot, space) for op in ops + extra)
        edges.append(MixedEdgePlan(source, state, slot.stride(source), tuple(candidates)))
    inputs = (block(_as_searched(adapter.layers), adapter.input) for adapter in slot.inputs)
    return SearchCellPlan(slot, searched_channels, tuple(inputs), tuple(edges), space.outputs)


def plan_supernet(shape: Shape, space: Space, settings: MixedOpSettings) -> SuperNetPlan:
    """Plan the super-net that searches a space in a shape."""
    outputs = dict.fromkeys(KINDS, space.outputs)
    skeleton = make_skeleton(shape, outputs, reading_older=space.cells, search=True)
    planned = {slot: _search_cell(slot, space, settings) for slot in dict.fromkeys(skeleton.slots)}
    cells = tuple(planned[slot] for slot in skeleton.slots)
    return SuperNetPlan(shape, space, settings, skeleton, cells)
