"""The plan of a super-net: every candidate operation of every edge, with what it costs."""

from dataclasses import dataclass, replace

from acatool.genotype.spaces import NONE, SKIP, Space
from acatool.plan.layers import Block, Cost, Layers, Norm, Pool, block
from acatool.plan.operations import operation
from acatool.plan.shape import Shape
from acatool.plan.skeleton import Skeleton, Slot, make_skeleton

AUXILIARY_SKIP = "auxiliary_skip"  # DARTS-'s: a skip that is weighted by a schedule, not by α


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
    kept: Cost  # what it would cost in a target net of this shape, on all channels


@dataclass(frozen=True)
class MixedEdgePlan:
    """An edge with all of its candidates."""

    source: int
    state: int
    stride: int
    candidates: tuple[CandidateOp, ...]  # in the order of α's columns; then any auxiliary skip

    @property
    def cost(self) -> Cost:
        """Add up the candidates. `none` takes its share of the softmax, and never runs."""
        running = (each.searched.cost for each in self.candidates if each.op != NONE)
        return sum(running, Cost())


@dataclass(frozen=True)
class SearchCellPlan:
    """A cell in its slot, with every edge that it may keep."""

    slot: Slot
    searched_channels: int
    inputs: tuple[Block, ...]
    edges: tuple[MixedEdgePlan, ...]  # in the order of α's rows
    outputs: int  # the last so many nodes are joined

    @property
    def cost(self) -> Cost:
        """Add up the input adapters and the edges."""
        parts: list[Block | MixedEdgePlan] = [*self.inputs, *self.edges]
        return sum((part.cost for part in parts), Cost())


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
        """Add up the stems, the cells and the head."""
        parts: list[Block | SearchCellPlan] = [
            *self.skeleton.stems,
            *self.cells,
            self.skeleton.head,
        ]
        return sum((part.cost for part in parts), Cost())


def _as_searched(layers: Layers) -> Layers:
    """Take from batch norms their scale, which would compete with the strengths."""
    return tuple(replace(each, affine=False) if isinstance(each, Norm) else each for each in layers)


def _candidate(
    op: str, source: int, slot: Slot, searched_channels: int, space: Space
) -> CandidateOp:
    name = SKIP if op == AUXILIARY_SKIP else op
    size, stride = slot.size(source), slot.stride(source)
    kept = block(operation(name, slot.width, stride), size)
    layers = operation(name, searched_channels, stride)
    # So that all candidates have one scale. NAS-Bench-201's programs leave this norm out.
    if layers and isinstance(layers[-1], Pool) and not space.is_nb201:
        layers += (Norm(searched_channels),)
    searched = block(_as_searched(layers), size.with_channels(searched_channels))
    return CandidateOp(op, searched, kept.cost)


def _plan_cell(slot: Slot, space: Space, settings: MixedOpSettings) -> SearchCellPlan:
    searched_channels = slot.width // settings.partial
    extra = (AUXILIARY_SKIP,) if settings.auxiliary_skip else ()
    if slot.is_fixed:
        return SearchCellPlan(slot, searched_channels, slot.inputs, (), 1)
    edges = []
    for (source, state), ops in zip(space.links, space.cells[slot.kind], strict=True):
        candidates = (_candidate(op, source, slot, searched_channels, space) for op in ops + extra)
        edges.append(MixedEdgePlan(source, state, slot.stride(source), tuple(candidates)))
    inputs = (block(_as_searched(adapter.layers), adapter.input) for adapter in slot.inputs)
    return SearchCellPlan(slot, searched_channels, tuple(inputs), tuple(edges), space.outputs)


def plan_supernet(shape: Shape, space: Space, settings: MixedOpSettings) -> SuperNetPlan:
    """Plan the super-net that searches a space in a shape."""
    outputs = dict.fromkeys(("normal", "reduce"), space.outputs)
    skeleton = make_skeleton(shape, outputs, reading_older=space.cells, search=True)
    planned = {slot: _plan_cell(slot, space, settings) for slot in dict.fromkeys(skeleton.slots)}
    cells = tuple(planned[slot] for slot in skeleton.slots)
    return SuperNetPlan(shape, space, settings, skeleton, cells)
