"""The shapes that the operator works on, whatever its back end."""

from typing import Any, NamedTuple

import torch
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
    keep: Tensor | None,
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
    of_weights = torch.float32 if x.dtype.itemsize < 4 else x.dtype  # as under autocast
    expected = (
        (depthwise, (channels, 1, side, side), of_weights),
        (pointwise, (outputs, channels // geometry.groups, 1, 1), of_weights),
        (scale, (outputs,), of_weights),
        (shift, (outputs,), of_weights),
        (onto, output, x.dtype),
        (keep, (images, 1, 1, 1), x.dtype),
    )
    device = x.device
    for tensor, shape, dtype in expected:
        if tensor is None:
            continue
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            return False
    return True


def require_fit(x: Tensor, *others: Any) -> None:
    if not fits(x, *others):
        raise RuntimeError(f"a {x.dtype} input of shape {list(x.shape)} does not fit this layer.")
