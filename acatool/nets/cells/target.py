"""The target net: a genotype's cells with their channels allocated, ready to train."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any, Unpack, cast

import torch
from torch import Tensor, nn

from acatool.genotype.edits import EdgeName
from acatool.genotype.formats import from_dict, to_dict
from acatool.genotype.sources import Source
from acatool.kernels.eager import channels_last, is_eager, is_untouched
from acatool.nets.behaviour import require_unchanged
from acatool.nets.cells.custom import IN_EVALUATION, behaviours_of
from acatool.nets.cells.relu_conv_bn import Epilogue, ReLUConvBN, make_block
from acatool.nets.classifier import Classifier, Normalising, require_buildable
from acatool.plan.layers import Cost, Size
from acatool.plan.network import CellPlan, EdgePlan, Plan, make_plan, plan_source
from acatool.plan.shape import Shape, ShapeOptions, make_shape
from acatool.plan.skeleton import Skeleton


def drop_path_scales(probability: Tensor, like: Tensor) -> Tensor:
    """Return a factor for each sample: 0 with that probability, else 1 / (1 − probability)."""
    kept = torch.rand(len(like), 1, 1, 1, device=like.device) >= probability
    return (kept / (1 - probability)).to(like.dtype)


def _through(layers: nn.Module, x: Tensor, epilogue: Epilogue) -> Tensor:
    """Run the layers and then the epilogue, in one pass where they allow it."""
    if isinstance(layers, nn.Sequential) and not len(layers):  # identities are never dropped
        epilogue = epilogue._replace(keep=None)
    if type(layers) is ReLUConvBN and is_eager(x) and is_untouched(layers):
        y: Tensor = layers(x, epilogue)  # in the pass that writes its output
        return y
    return epilogue.apply(layers(x))


class TargetEdge(nn.Module):
    """An operation on its share of the source's channels, and a refill on the rest."""

    def __init__(self, plan: EdgePlan) -> None:
        super().__init__()
        self.source = plan.edge.source
        self.widths = [plan.op_channels, plan.skip_channels]
        self.op = make_block(plan.op.layers)
        self.refill = make_block(plan.refill.layers) if plan.refill else None

    @property
    def adds_in_passing(self) -> bool:
        """Whether its last pass can add the node's other edges, at no cost."""
        return self.refill is None and isinstance(self.op, ReLUConvBN)

    def forward(self, x: Tensor, drop_path: Tensor | None = None) -> Tensor:
        keep = None if drop_path is None else drop_path_scales(drop_path, x)
        return self.add_onto(None, x, keep)

    def add_onto(self, total: Tensor | None, x: Tensor, keep: Tensor | None) -> Tensor:
        """Return `total` plus the edge's output, which is scaled by drop-path's `keep`."""
        if self.refill is None:
            return _through(self.op, x, Epilogue(keep=keep, onto=total))
        given, rest = torch.split(x, self.widths, 1)
        dropped = Epilogue(keep=keep)  # a stride-2 refill goes with its operation
        y = torch.cat([_through(self.op, given, dropped), _through(self.refill, rest, dropped)], 1)
        return y if total is None else total + y


def _node(edges: Sequence[TargetEdge], states: list[Tensor], drop_path: Tensor | None) -> Tensor:
    """Sum the edges. Unless one has a hook, each adds itself to the others in its last pass."""
    if not (is_eager() and all(type(edge) is TargetEdge and is_untouched(edge) for edge in edges)):
        outputs: list[Tensor] = [edge(states[edge.source], drop_path) for edge in edges]
        return reduce(torch.add, outputs)
    keeps = {
        edge: None if drop_path is None else drop_path_scales(drop_path, states[edge.source])
        for edge in edges
    }
    total = None
    for edge in sorted(edges, key=lambda edge: edge.adds_in_passing):
        total = edge.add_onto(total, states[edge.source], keeps[edge])
    assert total is not None
    return total


class TargetCell(nn.Module):
    """Two input adapters, the nodes, and a gate on the concatenated output."""

    def __init__(self, plan: CellPlan) -> None:
        super().__init__()
        self.concat = plan.concat
        self.inputs = nn.ModuleList(make_block(adapter.layers) for adapter in plan.slot.inputs)
        self.nodes = nn.ModuleList(nn.ModuleList(map(TargetEdge, node)) for node in plan.nodes)
        self.gate = make_block(plan.gate.layers)

    def edges_by_node(self) -> Iterable[Iterable[TargetEdge]]:
        """Return the edges that feed each node."""
        return cast(Iterable[Iterable[TargetEdge]], self.nodes)

    def forward(self, older: Tensor, newer: Tensor, drop_path: Tensor | None) -> Tensor:
        states = [self.inputs[0](older), self.inputs[1](newer)]
        for node in self.edges_by_node():
            states.append(_node(list(node), states, drop_path))
        joined = [states[state] for state in self.concat]
        output: Tensor = self.gate(torch.cat(joined, 1) if len(joined) > 1 else joined[0])
        return output


class Stack(Normalising):
    """The stems, the cells and the head, which the target net and the super-net both have."""

    def __init__(
        self, skeleton: Skeleton, cells: Iterable[nn.Module], *, tracked: bool = True
    ) -> None:
        super().__init__(skeleton.stems[0].input.channels)
        self.stems = nn.ModuleList(
            make_block(stem.layers, tracked=tracked) for stem in skeleton.stems
        )
        self.cells = nn.ModuleList(cells)
        self.head = make_block(skeleton.head.layers, tracked=tracked)

    def first_inputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two inputs of the first cell."""
        # Again after the stem, because a one-channel image has no layout to pass on.
        older = channels_last(self.stems[0](self.normalised(images)))
        return older, self.stems[1](older)


class TargetNet(Stack, Classifier):
    """A genotype's network, which maps N×C×H×W pixels in [0, 1] to logits."""

    def __init__(self, plan: Plan, *, auxiliary: bool = False) -> None:
        require_buildable(plan.cost.parameters)
        super().__init__(plan.skeleton, map(TargetCell, plan.cells))
        self.plan = plan
        self.auxiliary = make_block(plan.auxiliary.layers) if auxiliary else None

    @property
    def architecture(self) -> "CellArchitecture":
        return CellArchitecture(self.plan)

    @property
    def shape(self) -> Shape:
        """The layout, width, depth, input size and classes that it was built with."""
        return self.plan.shape

    def classifier(self) -> nn.Linear:
        (linear,) = (each for each in self.head.modules() if isinstance(each, nn.Linear))
        return linear

    def edges_by_name(self) -> dict[EdgeName, list[TargetEdge]]:
        """Return each of the genotype's edges as it stands in every cell of its kind."""
        edges: dict[EdgeName, list[TargetEdge]] = {
            name: [] for name in self.plan.genotype.named_edges()
        }
        for cell, plan in zip(self.cells, self.plan.cells, strict=True):
            names = (name for name in edges if name.kind == plan.slot.kind)
            modules = chain(*cast(TargetCell, cell).edges_by_node())
            for name, module in zip(names, modules, strict=False):  # a fixed reduction has none
                edges[name].append(module)
        return edges

    def heads(self, images: Tensor, drop_path: Tensor | None = None) -> list[Tensor]:
        older, newer = self.first_inputs(images)
        tapped = self.plan.skeleton.last_reduction
        auxiliary = []
        for index, cell in enumerate(self.cells):
            older, newer = newer, cell(older, newer, drop_path if self.training else None)
            if index == tapped and self.auxiliary is not None and self.training:
                auxiliary.append(self.auxiliary(newer))
        return [self.head(newer), *auxiliary]

    def features(self, images: Tensor) -> list[Tensor]:
        """Return the cells' last N×C×H×W output at each resolution, finest first."""
        older, newer = self.first_inputs(images)
        found = []
        for index, (cell, plan) in enumerate(zip(self.cells, self.plan.cells, strict=True)):
            if plan.slot.reduces and index:
                found.append(newer)
            older, newer = newer, cell(older, newer, None)
        return [*found, newer]

    def forward(self, images: Tensor) -> Tensor:
        return self.heads(images)[0]


@dataclass(frozen=True)
class CellArchitecture:
    """A genotype with its shape."""

    plan: Plan
    kind = "genotype"

    @property
    def input(self) -> Size:
        return self.plan.shape.input

    @property
    def classes(self) -> int:
        return self.plan.shape.classes

    @property
    def cost(self) -> Cost:
        return self.plan.cost

    def build(self, *, auxiliary: bool = False) -> TargetNet:
        return TargetNet(self.plan, auxiliary=auxiliary)

    def to_dict(self) -> dict[str, Any]:
        entries = {"genotype": to_dict(self.plan.genotype), "shape": self.plan.shape.to_dict()}
        own = behaviours_of(self.plan.genotype.operations)
        return entries | {"behaviours": own} if own else entries

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> "CellArchitecture":
        """Read a model file's entries, and refuse a user's operation that has changed since."""
        plan = make_plan(from_dict(entries["genotype"]), make_shape(entries["shape"]))
        stored = entries.get("behaviours", {})
        for name, now in behaviours_of(stored).items():
            # How an operation behaves in training does not matter to a trained model.
            before = {IN_EVALUATION: stored[name][IN_EVALUATION]}
            require_unchanged(name, before, {IN_EVALUATION: now[IN_EVALUATION]})
        return cls(plan)


def build(genotype: Source, **shape: Unpack[ShapeOptions]) -> nn.Module:
    """Build a genotype's network, with fresh weights and no auxiliary head."""
    return TargetNet(plan_source(genotype, shape))
