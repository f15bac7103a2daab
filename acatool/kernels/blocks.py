"""The blocks that the fused operator works on: their shapes, and their meaning in plain torch."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.kernels.cpu import are_like

Sizes = tuple[int, ...]  # images, channels, height and width


class Geometry(NamedTuple):
    """How a block's convolutions slide over its input."""

    copies: int = 1  # x's channels are read this many times, once for each stacked edge
    groups: int = 1  # of the pointwise convolution
    stride: int = 1  # this and the dilation are the depthwise convolution's
    dilation: int = 1
    pool: int = 1  # 2 if a max pool follows a dense convolution
    rectifies: bool = True  # the dense convolution that reads the image has no ReLU before it

    def suits(self, side: int) -> bool:
        """Return whether the kernel has such a block, for a weight of this side."""
        if side == 3:
            dense = Geometry(pool=self.pool, rectifies=self.rectifies)
            return self == dense and self.pool in (1, 2)
        return side == 1 and self.pool == 1 and min(self) >= 1


class Block(NamedTuple):
    """scale · normalised(convolution(relu(x))) + shift, with the batch's statistics.

    The convolution is a 1×1 `weight`, perhaps after a `depthwise` one. Or it is a dense 3×3
    `weight`, perhaps before a max pool.
    """

    depthwise: Tensor | None
    weight: Tensor
    scale: Tensor | None
    shift: Tensor | None
    geometry: Geometry
    eps: float
    follows: bool = False  # then its x is the result of the block before it

    def output_size(self, size: Sequence[int]) -> Sizes:
        """Return the size of the block's result, for an input of this size."""
        images, _, height, width = size
        shrink = self.geometry.stride * self.geometry.pool
        return images, self.weight.shape[0], -(-height // shrink), -(-width // shrink)


LEARNT = Block._fields.index("geometry")  # the tensors that a block starts with


def learnt_of(blocks: Sequence[Block]) -> list[Tensor | None]:
    """Return the blocks' tensors in one flat list, as autograd needs them."""
    return [tensor for block in blocks for tensor in block[:4]]  # mypy needs LEARNT as a literal


def with_learnt(forms: Sequence[tuple[Any, ...]], learnt: Sequence[Any]) -> list[Block]:
    """Return the blocks again, from their other fields and the flat list of their tensors."""
    return [
        Block._make((*learnt[LEARNT * place : LEARNT * (place + 1)], *form))
        for place, form in enumerate(forms)
    ]


def _takes(block: Block, size: Sizes, x: Tensor) -> bool:
    """Return whether the block takes an input of this size, with x's type."""
    geometry, weight = block.geometry, block.weight
    if weight.ndim != 4 or not geometry.suits(weight.shape[-1]):
        return False
    side = weight.shape[-1]
    channels = size[1] * geometry.copies
    images, outputs, height, width = block.output_size(size)
    if channels % geometry.groups or outputs % geometry.groups:
        return False
    if images * height * width < 2 or not channels or not outputs:  # batch norm needs two values
        return False
    if side != 1 and (block.depthwise is not None or block.follows):
        return False
    if block.follows and geometry.copies > 1:
        return False
    window = 1 if block.depthwise is None else block.depthwise.shape[-1]
    return are_like(
        x,
        (block.depthwise, (channels, 1, window, window)),
        (weight, (outputs, channels // geometry.groups, side, side)),
        (block.scale, (outputs,)),
        (block.shift, (outputs,)),
    )


def fits(x: Tensor, blocks: Sequence[Block], onto: Tensor | None, keep: Tensor | None) -> bool:
    """Return whether the tensors belong together. Otherwise the kernel would read past an end."""
    if x.ndim != 4 or not blocks or blocks[0].follows:
        return False
    ends: list[Sizes] = []  # of the chains so far
    for block in blocks:
        size = ends.pop() if block.follows else x.shape
        if not _takes(block, size, x):
            return False
        ends.append(block.output_size(size))
    if len(ends) > 1 and not all(block.geometry.rectifies for block in blocks):
        return False  # x's gradient passes one ReLU for all chains
    return len(set(ends)) == 1 and are_like(x, (onto, ends[0]), (keep, (len(x), 1, 1, 1)))


def _block_in_torch(x: Tensor, block: Block) -> Tensor:
    depthwise, weight, scale, shift, geometry, eps, _ = block
    x = x.relu() if geometry.rectifies else x
    if geometry.copies > 1:
        x = torch.cat([x] * geometry.copies, 1)
    if depthwise is None:
        x = x[..., :: geometry.stride, :: geometry.stride]
    else:
        side, dilation = depthwise.shape[-1], geometry.dilation
        if side % 2 == 0:  # such a window reaches further to the right and down
            x = F.pad(x, (0, dilation, 0, dilation))
        padding = dilation * ((side - 1) // 2)
        x = F.conv2d(x, depthwise, None, geometry.stride, padding, dilation, x.shape[1])
    x = F.conv2d(x, weight, padding=weight.shape[-1] // 2, groups=geometry.groups)
    if geometry.pool > 1:
        x = F.max_pool2d(x, geometry.pool, ceil_mode=True)
    return F.batch_norm(x, None, None, scale, shift, training=True, eps=eps)


def chains_in_torch(x: Tensor, blocks: Sequence[Block], keep: Tensor | None) -> Tensor:
    """Return keep · Σ chain(x) by torch's own operators, which can be differentiated twice."""
    ends: list[Tensor] = []
    for block in blocks:
        ends.append(_block_in_torch(ends.pop() if block.follows else x, block))
    y = reduce(torch.add, ends)
    return y if keep is None else y * keep
