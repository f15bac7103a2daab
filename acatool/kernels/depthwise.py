"""A depthwise convolution that avoids the CPU's slow backward kernels.

oneDNN has fast depthwise kernels for every forward pass, but its dilated backward passes fall back
to generic code that is ten to thirty times slower. Here they are restated as passes that are fast.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from acatool.kernels.eager import is_eager

SMALL_MAP = 64  # pixels; up to here a weight gradient is quickest as a forward convolution


def even_pixels(x: Tensor) -> Tensor:
    """Return `x[..., ::2, ::2]`, with a result and a gradient that stay channels-last."""
    return F.avg_pool2d(x, 1, 2)


def _convolve(x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    padding = dilation * (weight.shape[-1] // 2)
    return F.conv2d(x, weight, None, 1, padding, dilation, len(weight))


def _subgrids(x: Tensor) -> Tensor:
    """N×C×H×W to 4N×C×⌈H/2⌉×⌈W/2⌉: dilation 2 is no dilation on each interleaved grid."""
    if x.shape[2] % 2 or x.shape[3] % 2:
        x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
    n, c, h, w = x.shape
    grids = x.permute(0, 2, 3, 1).reshape(n, h // 2, 2, w // 2, 2, c).permute(0, 2, 4, 1, 3, 5)
    return grids.reshape(4 * n, h // 2, w // 2, c).permute(0, 3, 1, 2)


def _weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor, dilation: int) -> Tensor:
    n, c, h, w = x.shape
    reach = weight.shape[-1] // 2
    if h * w <= SMALL_MAP:  # slide each gradient map over its input map, then sum over the batch
        maps = x.permute(2, 3, 0, 1).reshape(1, h, w, n * c).permute(0, 3, 1, 2)
        kernels = gradient.reshape(n * c, 1, h, w)
        slid = F.conv2d(maps, kernels, None, dilation, dilation * reach, 1, n * c)
        return slid.reshape(n, *weight.shape).sum(0)
    if dilation == 2:
        x, gradient = _subgrids(x), _subgrids(gradient)
    result: Tensor = conv2d_weight(x, weight.shape, gradient, 1, reach, 1, c)
    return result


class _Unstrided(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        return _convolve(x, weight, dilation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, _ = ctx.needs_input_grad
        if not is_eager(gradient):
            padding = ctx.dilation * (weight.shape[-1] // 2)
            sliding = {"padding": padding, "dilation": ctx.dilation, "groups": len(weight)}
            of_x = conv2d_input(x.shape, weight, gradient, **sliding)
            return of_x, conv2d_weight(x, weight.shape, gradient, **sliding), None
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        return (
            _convolve(gradient, weight.flip(2, 3), ctx.dilation) if wants_x else None,
            _weight_gradient(x, gradient, weight, ctx.dilation) if wants_weight else None,
            None,
        )


def depthwise_conv(x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
    """Convolve each channel, with the padding that keeps the size apart from the stride."""
    side = weight.shape[-1]
    if stride == dilation == 2:  # only the even pixels are ever read
        x, stride, dilation = even_pixels(x), 1, 1
    if stride > 1 or (dilation == 1 and side == 3):  # torch's backward passes are fast for these
        padding = dilation * (side // 2)
        return F.conv2d(x, weight, None, stride, padding, dilation, len(weight))
    output: Tensor = _Unstrided.apply(x, weight, dilation)
    return output
