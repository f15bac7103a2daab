"""A backbone's layer as one operator on the CPU, once its batch norm is folded into a bias.

    y = activation(convolution(x) + bias)

The convolution is a pointwise one, or a depthwise one with an odd window that is padded by half.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.kernels import cpu
from acatool.kernels.cpu import are_like, empty_image, evenly_spaced
from acatool.kernels.eager import gradients_by_rerun, is_eager, needs_torch_backward

ACTIVATIONS = (nn.Identity, nn.ReLU, nn.Hardswish)  # in the order of folded.h
Activation = type[nn.Module]


def layer_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int, activation: Activation
) -> Tensor:
    """Return y by torch's own operators, which can be differentiated twice."""
    side = weight.shape[-1]
    groups = 1 if side == 1 else len(weight)
    y: Tensor = activation()(F.conv2d(x, weight, bias, stride, side // 2, groups=groups))
    return y


def _call(ctx: Any, direction: str, x: Tensor, weight: Tensor, bias: Tensor, **others: Any) -> None:
    fields = {
        **cpu.image_fields(x),
        "inputs": x.shape[1],
        "outputs": len(weight),
        "kernel": weight.shape[-1],
        "stride": ctx.stride,
        "activation": ACTIVATIONS.index(ctx.activation),
        "weight": weight.contiguous(),
        "bias": bias.contiguous(),
    }
    cpu.call("folded", direction, x, fields | others)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, ctx.stride, ctx.activation, learns = inputs
        size = len(x), len(weight), *(-(-side // ctx.stride) for side in x.shape[2:])
        y = empty_image(x, size)
        sums = empty_image(x, size) if learns and ctx.activation is nn.Hardswish else None
        _call(ctx, "forward", x, weight, bias, y=y, sums=sums)
        # A ReLU's output has the signs of its sums, which is all that its gradient needs.
        ctx.save_for_backward(x, weight, bias, y if ctx.activation is nn.ReLU else sums)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, sums = ctx.saved_tensors
        if needs_torch_backward(gradient):
            again = partial(layer_in_torch, stride=ctx.stride, activation=ctx.activation)
            found = gradients_by_rerun(again, [x, weight, bias], ctx.needs_input_grad, gradient)
            return *found, None, None, None
        gradient = evenly_spaced(gradient)
        given = {"y_gradient": gradient, "y_pitch": gradient.stride(3)}
        gradients = {
            "x_gradient": empty_image(x, x.shape) if ctx.needs_input_grad[0] else None,
            "weight_gradient": x.new_zeros(weight.shape),
            "bias_gradient": x.new_zeros(bias.shape),
        }
        sums = None if sums is None else evenly_spaced(sums)
        _call(ctx, "backward", x, weight, bias, sums=sums, **given, **gradients)
        return *gradients.values(), None, None, None


def folded_layer(
    x: Tensor, weight: Tensor, bias: Tensor, stride: int, activation: Activation
) -> Tensor | None:
    """Return y, or None if the kernel cannot take these tensors."""
    if not (cpu.is_available(x) and is_eager(weight, bias) and x.ndim == 4 and x.numel()):
        return None
    inputs, side = x.shape[1], weight.shape[-1]
    size = (len(bias), inputs, 1, 1) if side == 1 else (inputs, 1, side, side)
    if side % 2 == 0 or (side == 1 and stride > 1):
        return None
    if not are_like(x, (weight, size), (bias, size[:1])):
        return None
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in (x, weight, bias))
    y: Tensor = _Layer.apply(x, weight, bias, stride, activation, learns)
    return y
