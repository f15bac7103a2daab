"""The blocks that the fused operator works on, and their shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Sizes = tuple[int, ...]  # images, channels, height and width


class Geometry(NamedTuple):
    copies: int = 1  # x's channels are read this many times, once for each stacked edge
    groups: int = 1  # of the pointwise convolution
    stride: int = 1  # this and the dilation are the depthwise convolution's
    dilation: int = 1
    pool: int = 1  # 2 if a max pool follows a dense convolution
    rectifies: bool = True  # the dense convolution that reads the image has no ReLU before it

    def suits(self, side: int) -> bool:
        """Whether the kernel has such a block, for a weight of this side."""
        if side == 3:
            return self.pool in (1, 2) and self == Geometry(
                pool=self.pool, rectifies=self.rectifies
            )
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
        images, _, height, width = size
        shrink = self.geometry.stride * self.geometry.pool
        return images, self.weight.shape[0], -(-height // shrink), -(-width // shrink)


LEARNT = Block._fields.index("geometry")  # the tensors that a block starts with


def learnt_of(blocks: Sequence[Block]) -> list[Tensor | None]:
    return [tensor for block in blocks for tensor in block[:4]]  # mypy needs LEARNT as a literal


def with_learnt(forms: Sequence[tuple[Any, ...]], learnt: Sequence[Any]) -> list[Block]:
    """The blocks again, from their tensors and from the rest of each."""
    return [
        Block._make((*learnt[LEARNT * place : LEARNT * (place + 1)], *form))
        for place, form in enumerate(forms)
    ]


def are_like(x: Tensor, *expected: tuple[Tensor | None, Sequence[int]]) -> bool:
    """Whether each tensor that is there has its shape, and x's type and device."""
    like = x.dtype, x.is_cpu
    return all(
        tensor is None or (tensor.shape == shape and (tensor.dtype, tensor.is_cpu) == like)
        for tensor, shape in expected
    )


def _takes(block: Block, size: Sizes, x: Tensor) -> bool:
    """An input of this size, with x's type."""
    geometry, weight = block.geometry, block.weight
    if weight.ndim != 4 or not geometry.suits(side := weight.shape[-1]):
        return False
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
    """Whether the tensors belong together. The kernel trusts them, and would read past an end."""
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
