"""A mixed operation's skip and 3×3 pools, for all the edges that leave a state, as one operator.

    y = maximum · max_pool(x) + average · avg_pool(x) + skip · x

Each strength has a value for every channel of every edge, and is None if the edges lack that
operation. With an `eps`, a batch norm without a scale follows each pool, as in DARTS's super-net.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.kernels import cpu
from acatool.kernels.cpu import are_like, contiguous, empty_image, evenly_spaced
from acatool.kernels.eager import gradients_by_rerun, is_eager, needs_torch_backward

OPS = ("maximum", "average", "skip")


def _in_torch(x: Tensor, *strengths: Tensor | None, stride: int, eps: float | None) -> Tensor:
    pools = [F.max_pool2d(x, 3, stride, 1), F.avg_pool2d(x, 3, stride, 1, count_include_pad=False)]
    if eps is not None:
        pools = [F.batch_norm(each, None, None, training=True, eps=eps) for each in pools]
    terms = (
        strength.view(-1, 1, 1) * result.repeat(1, len(strength) // x.shape[1], 1, 1)
        for strength, result in zip(strengths, [*pools, x], strict=True)
        if strength is not None
    )
    return reduce(torch.add, terms)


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
        ctx.outputs = y.shape[1]
        moments = x.new_empty(2, 2, x.shape[1])
        _call(ctx, "forward", x, strengths, moments=moments, y=y)
        ctx.save_for_backward(x, *strengths, moments)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *strengths, moments = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        if needs_torch_backward(gradient):
            again = partial(_in_torch, stride=ctx.stride, eps=ctx.eps)
            found = gradients_by_rerun(again, [x, *strengths], wanted, gradient)
        else:
            of_x = empty_image(x, x.shape) if wanted[0] else None
            of_strengths = x.new_empty(len(OPS), ctx.outputs)
            gradient = evenly_spaced(gradient)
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
    """Return y for strengths in the order of `OPS`, or None if the tensors do not fit."""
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
