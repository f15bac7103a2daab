"""The shapes that the fused operator works on."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Geometry(NamedTuple):
    copies: int = 1  # x's channels are read this many times, once for each stacked edge
    groups: int = 1  # of the pointwise convolution
    stride: int = 1  # this and the dilation are the depthwise convolution's
    dilation: int = 1
    pool: int = 1  # 2 if a max pool follows a dense convolution
    rectifies: bool = True  # the dense convolution that reads the image has no ReLU before it

    def output_size(self, x: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
        images, _, height, width = x.shape
        shrink = self.stride * self.pool
        return images, len(weight), -(-height // shrink), -(-width // shrink)

    def suits(self, side: int) -> bool:
        """Whether the kernel has such a block, for a weight of this side."""
        if side == 3:
            return self.pool in (1, 2) and self == Geometry(
                pool=self.pool, rectifies=self.rectifies
            )
        return side == 1 and self.pool == 1 and min(self) >= 1


def are_like(x: Tensor, *expected: tuple[Tensor | None, Sequence[int]]) -> bool:
    """Whether each tensor that is there has its shape, and x's type and device."""
    return all(
        tensor is None or (tensor.shape, tensor.dtype, tensor.is_cpu) == (shape, x.dtype, x.is_cpu)
        for tensor, shape in expected
    )


def fits(
    x: Tensor,
    depthwise: Tensor | None,
    weight: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    onto: Tensor | None,
    keep: Tensor | None,
    geometry: Geometry,
) -> bool:
    """Whether the tensors belong together. The kernel trusts them, and would read past an end."""
    if x.ndim != 4 or weight.ndim != 4 or not geometry.suits(side := weight.shape[-1]):
        return False
    channels = x.shape[1] * geometry.copies
    output = images, outputs, height, width = geometry.output_size(x, weight)
    if channels % geometry.groups or outputs % geometry.groups:
        return False
    if images * height * width < 2 or not channels or not outputs:  # batch norm needs two values
        return False
    if depthwise is not None and side != 1:
        return False
    window = 1 if depthwise is None else depthwise.shape[-1]
    return are_like(
        x,
        (depthwise, (channels, 1, window, window)),
        (weight, (outputs, channels // geometry.groups, side, side)),
        (scale, (outputs,)),
        (shift, (outputs,)),
        (onto, output),
        (keep, (images, 1, 1, 1)),
    )
