"""Casting all of a net's convolution weights at once, on a GPU.

Autocast takes a launch for each weight, and another for its gradient. A super-net has hundreds of
tiny ones, so these would be a fifth of a search's launches.
"""

from typing import Any

import torch
from torch import Tensor, nn

from acatool.kernels.eager import is_eager, is_untouched
from acatool.nets.cells.layers import DenseConv, DepthwiseConv


class _Cast(torch.autograd.Function):
    """A None stays None, as the gradient of a weight that did not run must."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = [None if each is None else torch.empty_like(each, dtype=dtype) for each in tensors]
        sources = [each for each in tensors if each is not None]
        torch._foreach_copy_([each for each in copies if each is not None], sources)
        ctx.dtype = sources[0].dtype
        ctx.set_materialize_grads(False)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_Cast.apply(ctx.dtype, *gradients)


def _is_cast(layer: nn.Module) -> bool:
    is_dense = type(layer) is DenseConv and not layer.in_float32
    return (is_dense or type(layer) is DepthwiseConv) and is_untouched(layer)


def call_with_cast_weights(net: nn.Module, images: Tensor, *others: object) -> Tensor:
    """The same as net(images, *others)."""
    if images.is_cuda and torch.is_autocast_enabled("cuda") and is_eager(images):
        layers = {name: layer for name, layer in net.named_modules() if _is_cast(layer)}
        weights = (layer.weight for layer in layers.values())
        cast = _Cast.apply(torch.get_autocast_dtype("cuda"), *weights)
        named = {f"{name}.weight": weight for name, weight in zip(layers, cast, strict=True)}
        result: Tensor = torch.func.functional_call(net, named, (images, *others))
    else:
        result = net(images, *others)
    return result
