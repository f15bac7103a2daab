"""The mixed edges that leave one state, computed together.

They all read the same tensor, so an operation that E of them hold runs once, E times as wide, with
each edge's weights in its own block of channels. Batch norm is per channel, so nothing mixes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acatool.genotype.spaces import NONE, SKIP
from acatool.nets.chain import Chain, tile
from acatool.plan.layers import Norm, Pool
from acatool.plan.operations import operation

AUXILIARY_SKIP = "auxiliary_skip"  # a skip that is weighted by a schedule instead of by α


class Mix(NamedTuple):
    """What weighs a super-net's edges. The tables' first index is the cell: normal, reduction."""

    strengths: Tensor  # 2 × edges × operations
    edge_weights: Tensor | None  # 2 × edges, with edge normalisation
    auxiliary_skip: Tensor  # a scalar
    skip_dropout: Tensor | None = None  # a scalar


class Branch(nn.Module):
    """One operation on several edges, with each edge's output scaled by its strength."""

    def __init__(self, name: str, width: int, stride: int, copies: int) -> None:
        super().__init__()
        layers = operation(SKIP if name == AUXILIARY_SKIP else name, width, stride)
        self.copies, self.drops = copies, name == SKIP and stride == 1
        self.learns = layers[-1:] == (Norm(width),)
        self.shared = all(isinstance(layer, Pool) for layer in layers)  # one result serves all
        layers += (Norm(width),) if layers and self.shared else ()  # in a search, pools get one
        self.body = Chain(layers, copies=1 if self.shared else copies, affine=False, tracked=False)

    def forward(
        self, x: Tensor, scale: Tensor, dropout: Tensor | None, onto: Tensor | None
    ) -> Tensor:
        if self.learns:
            learnt: Tensor = self.body(x, scale, onto)
            return learnt
        y = tile(self.body(x), self.copies if self.shared else 1)
        if self.drops and dropout is not None:
            y, scale = y * (torch.rand_like(y, dtype=scale.dtype) >= dropout), scale / (1 - dropout)
        scale = scale.to(y.dtype).view(-1, 1, 1)
        return y * scale if onto is None else torch.addcmul(onto, y, scale)


class Bundle(nn.Module):
    """The operations that exactly the same edges hold. Most spaces make one bundle of a fan."""

    index: Tensor

    def __init__(
        self, edges: Sequence[int], cells: Mapping[str, Sequence[int]], width: int, stride: int
    ) -> None:
        super().__init__()
        self.edges, self.width = tuple(edges), width
        self.branches = nn.ModuleDict({op: Branch(op, width, stride, len(edges)) for op in cells})
        # operations × channels: where each channel's strength is in the flattened table
        index = torch.tensor(list(cells.values())).repeat_interleave(width, 1)
        self.register_buffer("index", index, persistent=False)

    def forward(self, x: Tensor, strengths: Tensor, dropout: Tensor | None) -> dict[int, Tensor]:
        scales = strengths.flatten().index_select(0, self.index.flatten()).view_as(self.index)
        mixed: Any = None
        for branch, scale in zip(self.branches.values(), scales.unbind(), strict=True):
            mixed = branch(x, scale, dropout, mixed)
        return dict(zip(self.edges, torch.split(mixed, self.width, 1), strict=True))


def make_fan(candidates: Mapping[int, Sequence[str]], width: int, stride: int) -> list[Bundle]:
    """`candidates` has the operations of each edge from one state, keyed by the edge's row of α."""
    holders: dict[str, dict[int, int]] = defaultdict(dict)
    for edge, ops in candidates.items():
        for column, op in enumerate(ops):
            if op != NONE:  # it takes its share of the softmax and adds nothing
                holders[op][edge] = edge * len(ops) + column
    groups: dict[tuple[int, ...], dict[str, list[int]]] = defaultdict(dict)
    for op, cells in holders.items():
        groups[tuple(cells)][op] = list(cells.values())
    return [Bundle(edges, cells, width, stride) for edges, cells in groups.items()]
