"""The shapes that the operator works on, whatever its back end."""

from typing import NamedTuple

from torch import Tensor


class Geometry(NamedTuple):
    copies: int = 1  # x's channels are read this many times, once for each stacked edge
    groups: int = 1  # of the pointwise convolution
    stride: int = 1  # this and the dilation are the depthwise convolution's
    dilation: int = 1

    def output_size(self, x: Tensor, pointwise: Tensor) -> tuple[int, int, int, int]:
        images, _, height, width = x.shape
        return images, pointwise.shape[0], -(-height // self.stride), -(-width // self.stride)


def fits(
    x: Tensor,
    depthwise: Tensor | None,
    pointwise: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    onto: Tensor | None,
    geometry: Geometry,
) -> bool:
    """Whether the tensors belong together. A back end trusts them, and would read past an end."""
    if x.ndim != 4 or pointwise.ndim != 4 or min(geometry) < 1:
        return False
    channels = x.shape[1] * geometry.copies
    output = geometry.output_size(x, pointwise)
    images, outputs, height, width = output
    if channels % geometry.groups or outputs % geometry.groups:
        return False
    if images * height * width < 2 or not channels or not outputs:  # batch norm needs two values
        return False
    side = 1 if depthwise is None else depthwise.shape[-1]
    shapes = (
        (depthwise, (channels, 1, side, side)),
        (pointwise, (outputs, channels // geometry.groups, 1, 1)),
        (scale, (outputs,)),
        (shift, (outputs,)),
        (onto, output),
    )
    dtype, device = x.dtype, x.device
    for tensor, shape in shapes:
        if tensor is None:
            continue
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            return False
    return True
