"""`acatool::relu_conv_bn`: ReLU, a depthwise and a pointwise convolution, and batch norm.

    y = onto + keep · (scale · normalised(pointwise(depthwise(relu(x)))) + shift)

The statistics are the batch's. `keep` is drop-path's factor for each image, and has no gradient.
The operator also returns the convolutions' `product`, which is all that its backward pass keeps,
and the `moments`: each channel's mean, then its variance.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from acatool.kernels import cpu, gpu, stock
from acatool.kernels.eager import is_eager, is_watched
from acatool.kernels.geometry import Geometry
from acatool.kernels.layout import empty_image

BACK_ENDS = {"cpu": cpu, "cuda": gpu}  # by device type. Each has `takes`, `forward` and `backward`.

_library = torch.library.Library("acatool", "DEF")
_library.define(
    "relu_conv_bn(Tensor x, Tensor? depthwise, Tensor pointwise, Tensor? scale, Tensor? shift, "
    "Tensor? onto, Tensor? keep, int[] geometry, float eps) "
    "-> (Tensor y, Tensor product, Tensor moments)"
)
_library.define(
    "relu_conv_bn_backward(Tensor gradient, Tensor x, Tensor? depthwise, Tensor pointwise, "
    "Tensor? scale, Tensor? keep, Tensor product, Tensor moments, int[] geometry, float eps, "
    "bool[] wanted) "
    "-> (Tensor? x, Tensor? depthwise, Tensor? pointwise, Tensor scale, Tensor shift)"
)


def _forward_on_device(x: Tensor, *others: Any) -> Any:
    return BACK_ENDS[x.device.type].forward(x, *others)


def _backward_on_device(gradient: Tensor, *others: Any) -> Any:
    return BACK_ENDS[gradient.device.type].backward(gradient, *others)


for _device in BACK_ENDS:
    _library.impl("relu_conv_bn", _forward_on_device, _device.upper())
    _library.impl("relu_conv_bn_backward", _backward_on_device, _device.upper())

relu_conv_bn: Callable[..., tuple[Tensor, Tensor, Tensor]] = torch.ops.acatool.relu_conv_bn.default
_backward = torch.ops.acatool.relu_conv_bn_backward.default


def is_available(x: Tensor) -> bool:
    """Whether a back end would take this input, here and now."""
    if not is_eager(x) or is_watched():
        return False
    back_end = BACK_ENDS.get(x.device.type)
    return back_end is not None and back_end.takes(x)


def _shapes(
    x: Tensor,
    depthwise: Tensor | None,
    pointwise: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    onto: Tensor | None,
    keep: Tensor | None,
    geometry: list[int],
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    size = Geometry(*geometry).output_size(x, pointwise)
    return empty_image(x, size), empty_image(x, size), pointwise.new_empty(2, size[1])


def _stock_gradients(
    ctx: Any, gradient: Tensor, learnt: list[Any], keep: Tensor | None
) -> list[Tensor | None]:
    """By running the block again in torch's operators, which can be differentiated twice."""
    twice = torch.is_grad_enabled()
    wanted = ctx.needs_input_grad[: len(learnt)]
    with torch.enable_grad():
        # Aliases, or a scale that also made x would get x's gradient too.
        aliases: list[Any] = [
            None if tensor is None else tensor.view_as(tensor) for tensor in learnt
        ]
        x, depthwise, pointwise, scale, shift = aliases
        y = stock.forward(x, depthwise, pointwise, scale, shift, None, keep, ctx.geometry, ctx.eps)
    inputs = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad(y, inputs, gradient, create_graph=twice) if inputs else ())
    return [next(found) if wants else None for wants in wanted]


class _Differentiated(torch.autograd.Function):
    """Not torch.library.register_autograd, whose general wrapper slows every call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        x, depthwise, pointwise, scale, shift, _, keep, geometry, eps = inputs
        with torch._C._AutoDispatchBelowAutograd():
            y, product, moments = relu_conv_bn(*inputs)
        ctx.geometry, ctx.eps = Geometry(*geometry), eps
        ctx.save_for_backward(x, depthwise, pointwise, scale, shift, keep, product, moments)
        ctx.mark_non_differentiable(product, moments)
        ctx.set_materialize_grads(False)
        return y, product, moments

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        if gradient is None:
            return (None,) * len(wanted)
        *learnt, keep, product, moments = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_eager(gradient):
            found = _stock_gradients(ctx, gradient, learnt, keep)
        else:
            x, depthwise, pointwise, scale, _shift = learnt
            saved = (x, depthwise, pointwise, scale, keep, product, moments)
            found = _backward(gradient, *saved, ctx.geometry, ctx.eps, wanted[:3])
        of_inputs = [*found, gradient, None, None, None]  # `onto` is only added
        return tuple(each if wants else None for each, wants in zip(of_inputs, wanted, strict=True))


torch.library.register_fake("acatool::relu_conv_bn", _shapes, lib=_library)
_library.impl("relu_conv_bn", _Differentiated.apply, "Autograd")
