"""The plan of a target net. Channels are allocated here, once, for everything downstream."""

from dataclasses import dataclass, replace

from acatool.errors import UserError
from acatool.genotype.model import NB201, Cell, Edge, Genotype
from acatool.genotype.sources import Source, open_source
from acatool.genotype.spaces import SKIP
from acatool.plan.layers import Block, Cost, Excite, block
from acatool.plan.operations import allocate, operation
from acatool.plan.shape import COMPACT, Shape, ShapeOptions, make_shape
from acatool.plan.skeleton import Skeleton, Slot, auxiliary_head, make_skeleton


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


def _plan_edge(edge: Edge, given: int, slot: Slot) -> EdgePlan:
    def part(op: str, width: int) -> Block:
        layers = operation(op, width, slot.stride(edge.source))
        return block(layers, slot.size(edge.source).with_channels(width))

    rest = slot.width - given
    return EdgePlan(edge, part(edge.op, given), part(SKIP, rest) if rest else None)


def _plan_cell(cell: Cell, allocation: str, slot: Slot, shape: Shape) -> CellPlan:
    if slot.is_fixed:
        return CellPlan(slot, (), (1,), block((), slot.output))
    nodes = []
    for node in cell.nodes:
        widths = allocate(node, allocation, slot.width, shape.align)
        nodes.append(tuple(_plan_edge(e, n, slot) for e, n in zip(node, widths, strict=True)))
    gate = block((Excite(slot.output.channels),) if shape.se else (), slot.output)
    return CellPlan(slot, tuple(nodes), cell.concat, gate)


def _skeleton(genotype: Genotype, shape: Shape) -> Skeleton:
    outputs = {kind: len(cell.concat) for kind, cell in genotype.cells.items()}
    reading_older = [kind for kind, cell in genotype.cells.items() if cell.reads_older]
    if shape.layout == NB201 and (outputs["normal"] > 1 or "normal" in reading_older):
        raise UserError(
            "in the nb201 layout a cell reads only the cell before it, and has one output "
            "node. This one needs another --layout."
        )
    return make_skeleton(shape, outputs, reading_older, search=False)


def make_plan(genotype: Genotype, shape: Shape) -> Plan:
    """Plan a genotype's network in a shape, and refuse an unknown operation."""
    for cell in genotype.cells.values():  # also a cell that a very short stack leaves out
        for _, edge in cell.edges():
            operation(edge.op, 1, 1)
    skeleton = _skeleton(genotype, shape)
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
