"""A mixed operation's skip and 3×3 pools, for all the edges that leave a state, as one operator.

    y = maximum · max_pool(x) + average · avg_pool(x) + skip · x

Each strength has a value for every channel of every edge, and is None if the edges lack that
operation. With an `eps`, a batch norm without a scale follows each pool, as in DARTS's super-net.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from acatool.kernels import cpu, stock
from acatool.kernels.eager import is_eager
from acatool.kernels.geometry import are_like
from acatool.kernels.layout import contiguous, empty_image, evenly_spaced

OPS = ("maximum", "average", "skip")


def _call(ctx: Any, direction: str, x: Tensor, strengths: Sequence[Any], **others: Any) -> None:
    fields = {
        **cpu.image_fields(x),
        "channels": x.shape[1],
        "copies": ctx.outputs // x.shape[1],
        "stride": ctx.stride,
        "normalises": ctx.eps is not None,
        "epsilon": ctx.eps or 0,
        **dict(zip(OPS, map(contiguous, strengths), strict=True)),
    }
    cpu.call("weightless", direction, x, fields | others)


def _output_size(x: Tensor, strengths: Sequence[Tensor | None], stride: int) -> tuple[int, ...]:
    outputs = next(len(each) for each in strengths if each is not None)
    return len(x), outputs, *(-(-side // stride) for side in x.shape[2:])


class _Mixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, *strengths, ctx.stride, ctx.eps = inputs
        y = empty_image(x, _output_size(x, strengths, ctx.stride))
        ctx.outputs, moments = y.shape[1], x.new_empty(2, 2, x.shape[1])
        _call(ctx, "forward", x, strengths, moments=moments, y=y)
        ctx.save_for_backward(x, *strengths, moments)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, *strengths, moments), wanted = ctx.saved_tensors, ctx.needs_input_grad
        if stock.is_needed_for(gradient):
            again = partial(stock.weightless, stride=ctx.stride, eps=ctx.eps)
            found = stock.gradients(again, [x, *strengths], wanted, gradient)
        else:
            of_x = empty_image(x, x.shape) if wanted[0] else None
            of_strengths, gradient = x.new_empty(len(OPS), ctx.outputs), evenly_spaced(gradient)
            _call(
                ctx,
                "backward",
                x,
                strengths,
                moments=moments.contiguous(),
                y_gradient=gradient,
                y_pitch=gradient.stride(3),
                x_gradient=of_x,
                strength_gradients=of_strengths,
            )
            found = [of_x, *of_strengths]
        of_inputs = [*found, None, None]
        return tuple(each if wants else None for each, wants in zip(of_inputs, wanted, strict=True))


def mix_weightless(
    x: Tensor, strengths: Sequence[Tensor | None], stride: int, eps: float | None
) -> Tensor | None:
    """The strengths are in the order of `OPS`. None if the tensors do not belong together."""
    if x.ndim != 4 or not x.numel() or not is_eager(x, *strengths):
        return None
    images, outputs, height, width = _output_size(x, strengths, stride)
    has_skip = strengths[OPS.index("skip")] is not None
    if outputs % x.shape[1] or images * height * width < 2 or (has_skip and stride > 1):
        return None
    if not are_like(x, *((each, (outputs,)) for each in strengths)):
        return None
    y: Tensor = _Mixed.apply(x, *strengths, stride, eps)
    return y
