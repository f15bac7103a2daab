"""The mixed edges that leave one state, computed together.

They all read the same tensor, so an operation that E of them hold runs once, E times as wide, with
each edge's weights in its own block of channels. Batch norm is per channel, so nothing mixes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.genotype.spaces import NONE, SKIP
from acatool.nets.layers import build_layers
from acatool.plan.layers import Norm, Pool, Relu
from acatool.plan.operations import operation

AUXILIARY_SKIP = "auxiliary_skip"  # a skip that is weighted by a schedule instead of by α


class Mix(NamedTuple):
    """What weighs a super-net's edges. The tables' first index is the cell: normal, reduction."""

    strengths: Tensor  # 2 × edges × operations
    edge_weights: Tensor | None  # 2 × edges, with edge normalisation
    auxiliary_skip: Tensor  # a scalar
    skip_dropout: Tensor | None = None  # a scalar


def _tile(x: Tensor, copies: int) -> Tensor:
    return torch.cat([x] * copies, 1) if copies > 1 else x


class Branch(nn.Module):
    """One operation on several edges, with each edge's output scaled by its strength."""

    def __init__(self, name: str, width: int, stride: int, copies: int) -> None:
        super().__init__()
        layers = operation(SKIP if name == AUXILIARY_SKIP else name, width, stride)
        self.copies, self.drops = copies, name == SKIP and stride == 1
        self.pools = any(isinstance(layer, Pool) for layer in layers)
        self.rectifies = layers[:1] == (Relu(),)
        ends_in_norm = layers[-1:] == (Norm(width),)
        self.normalises = ends_in_norm or self.pools  # in a search, pools get a batch norm too
        own = layers[self.rectifies : len(layers) - ends_in_norm]
        self.body = build_layers(own, copies=copies, affine=False, tracked=False)

    def forward(
        self, x: Tensor, tiled: Tensor, rectified: Tensor, scale: Tensor, dropout: Tensor | None
    ) -> Tensor:
        if self.drops and dropout is not None:
            tiled, scale = (
                tiled * (torch.rand_like(tiled, dtype=scale.dtype) >= dropout),
                scale / (1 - dropout),
            )
        if self.pools:  # no weights, so one result serves every edge
            y = _tile(self.body(x), self.copies)
        else:
            y = self.body(rectified if self.rectifies else tiled)
        if self.normalises:  # the strength rides along as the norm's scale, at no cost
            return F.batch_norm(y, None, None, scale, training=True)
        return y * scale.to(y.dtype).view(-1, 1, 1)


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
        tiled = _tile(x, len(self.edges))
        rectified = tiled.relu()
        scales = strengths.flatten().index_select(0, self.index.flatten()).view_as(self.index)
        outputs = (
            branch(x, tiled, rectified, scale, dropout)
            for branch, scale in zip(self.branches.values(), scales.unbind(), strict=True)
        )
        mixed = reduce(torch.add, outputs)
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
