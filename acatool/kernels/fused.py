"""ReLU, a convolution and batch norm as one operator on the CPU.

    y = onto + keep · (scale · normalised(convolution(relu(x))) + shift)

The convolution is a 1×1 `weight`, perhaps after a `depthwise` one. Or it is a dense 3×3 `weight`,
perhaps before a max pool. The statistics are the batch's. `keep` is drop-path's factor for each
image, and has no gradient. The backward pass keeps only the convolution's product.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from acatool.kernels import cpu, stock
from acatool.kernels.eager import is_eager
from acatool.kernels.geometry import Geometry, fits
from acatool.kernels.layout import contiguous, empty_image, evenly_spaced

WIDEST_VECTOR = 16  # lanes


def _block(
    x: Tensor, depthwise: Tensor | None, weight: Tensor, geometry: Geometry
) -> dict[str, Any]:
    """What both passes tell the kernel."""
    return {
        **geometry._asdict(),
        "inputs": x.shape[1],
        "outputs": len(weight),
        "kernel": 1 if depthwise is None else depthwise.shape[-1],
        "is_dense": weight.shape[-1] == 3,
        "depthwise": contiguous(depthwise),
        "weight": weight.permute(0, 2, 3, 1).contiguous(),
    }


def _winners(x: Tensor, size: tuple[int, int, int, int], geometry: Geometry) -> Tensor:
    """For each pooled value, which pixel of its window it was."""
    images, outputs, height, width = size
    pitch = -(-outputs // WIDEST_VECTOR) * WIDEST_VECTOR if geometry.pool > 1 else 0
    return x.new_empty(images, height, width, pitch, dtype=torch.uint8)


def _gradients(ctx: Any, gradient: Tensor) -> list[Tensor | None]:
    x, depthwise, weight, scale, _, keep, product, moments, winners = ctx.saved_tensors
    wants_x, wants_depthwise, wants_weight, *_ = ctx.needs_input_grad
    found = {
        "x_gradient": empty_image(x, x.shape) if wants_x else None,
        "depthwise_gradient": x.new_empty(depthwise.shape) if wants_depthwise else None,
        "weight_gradient": empty_image(x, weight.shape) if wants_weight else None,
        "scale_gradient": x.new_empty(len(weight)),
        "shift_gradient": x.new_empty(len(weight)),
    }
    gradient = evenly_spaced(gradient)
    cpu.call(
        "block",
        "backward",
        x,
        **_block(x, depthwise, weight, ctx.geometry),
        epsilon=ctx.eps,
        scale=contiguous(scale),
        keep=contiguous(keep),
        product=evenly_spaced(product),
        moments=moments.contiguous(),
        winners=winners.contiguous(),
        winners_pitch=winners.shape[3],
        y_gradient=gradient,
        y_pitch=gradient.stride(3),
        **found,
    )
    return list(found.values())


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        x, depthwise, weight, scale, shift, onto, keep, geometry, eps = inputs
        size = geometry.output_size(x, weight)
        product, y, moments = empty_image(x, size), empty_image(x, size), x.new_empty(2, size[1])
        winners = _winners(x, size, geometry)
        onto = None if onto is None else evenly_spaced(onto)
        cpu.call(
            "block",
            "forward",
            x,
            **_block(x, depthwise, weight, geometry),
            epsilon=eps,
            scale=contiguous(scale),
            shift=contiguous(shift),
            keep=contiguous(keep),
            onto=onto,
            y_pitch=0 if onto is None else onto.stride(3),
            product=product,
            moments=moments,
            winners=winners,
            winners_pitch=winners.shape[3],
            y=y,
        )
        ctx.geometry, ctx.eps = geometry, eps
        ctx.save_for_backward(x, depthwise, weight, scale, shift, keep, product, moments, winners)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return y, moments

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        if gradient is None:
            return (None,) * len(wanted)
        if stock.is_needed_for(gradient):
            *learnt, keep = ctx.saved_tensors[:6]
            again = partial(stock.relu_conv_bn, keep=keep, geometry=ctx.geometry, eps=ctx.eps)
            found = stock.gradients(again, learnt, wanted, gradient)
        else:
            found = _gradients(ctx, gradient)
        of_inputs = [*found, gradient, None, None, None]  # `onto` is only added
        return tuple(each if wants else None for each, wants in zip(of_inputs, wanted, strict=True))


def relu_conv_bn(
    x: Tensor,
    depthwise: Tensor | None,
    weight: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    onto: Tensor | None,
    keep: Tensor | None,
    geometry: Geometry,
    eps: float,
) -> tuple[Tensor, Tensor] | None:
    """y, and the moments: each channel's mean, then its variance. None if the tensors do not
    belong together, which torch's own layers will put into words."""
    tensors = (x, depthwise, weight, scale, shift, onto, keep)
    if not (is_eager(*tensors) and fits(*tensors, geometry)):
        return None
    result: tuple[Tensor, Tensor] = _Fused.apply(*tensors, geometry, eps)
    return result
