"""The unit that nearly all of a DARTS network is made of: ReLU, depthwise, pointwise, batch norm.

On a CPU it trains as one compiled kernel, unit.cpp. This is that kernel's face towards autograd.
"""

import ctypes
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from acatool.nets.compiler import kernel

EPSILON = 1e-5
LEARNT = ("x", "depthwise", "pointwise", "scale", "shift")


class Geometry(NamedTuple):
    tiles: int = 1  # x's channels are repeated this many times
    groups: int = 1  # of the pointwise convolution
    stride: int = 1
    dilation: int = 1


class _Arguments(ctypes.Structure):
    _fields_: ClassVar = [
        *((name, ctypes.c_long) for name in ("images", "height", "width", "inputs", "tiles")),
        *((name, ctypes.c_long) for name in ("outputs", "groups", "kernel", "stride", "dilation")),
        *((name, ctypes.c_long) for name in ("x_pitch", "y_pitch", "threads")),
        ("epsilon", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in (*LEARNT, "onto", "y_gradient")),
        *((name, ctypes.c_void_p) for name in ("product", "moments", "y")),
        *((f"{name}_gradient", ctypes.c_void_p) for name in LEARNT),
    ]


def fuses(x: Tensor) -> bool:
    """Whether the kernel can take this input. It only pays where a backward pass follows."""
    plain = x.is_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    return plain and kernel(x.dtype) is not None


def _blank(like: Tensor, *size: int) -> Tensor:
    return torch.empty(size, dtype=like.dtype, memory_format=torch.channels_last)


def _pitched(x: Tensor) -> Tensor:
    """With its pixels evenly spaced, as in any slice of a channels-last tensor's channels."""
    _, channels, height, width = x.shape
    pitch = x.stride(3)
    if pitch >= channels and x.stride() == (height * width * pitch, 1, width * pitch, pitch):
        return x
    return _blank(x, *x.shape).copy_(x)


def _call(name: str, geometry: Geometry, y_pitch: int, tensors: dict[str, Any]) -> None:
    x, depthwise = tensors["x"], tensors["depthwise"]
    arguments = _Arguments(
        *(len(x), *x.shape[2:], x.shape[1]),
        outputs=len(tensors["pointwise"]),
        kernel=1 if depthwise is None else depthwise.shape[-1],
        x_pitch=x.stride(3),
        y_pitch=y_pitch,
        threads=min(torch.get_num_threads(), len(x)),
        epsilon=EPSILON,
        **geometry._asdict(),
        **{key: tensor.data_ptr() for key, tensor in tensors.items() if tensor is not None},
    )
    getattr(kernel(x.dtype), name)(ctypes.byref(arguments))


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, geometry: Geometry, onto: Tensor | None, x: Tensor, *weights: Any
    ) -> tuple[Tensor, Tensor]:
        inputs = [_pitched(x), *(w if w is None else w.contiguous() for w in weights)]
        size = (len(x), len(weights[1]), *(-(-side // geometry.stride) for side in x.shape[2:]))
        product, y, moments = _blank(x, *size), _blank(x, *size), x.new_empty(2, size[1])
        onto = None if onto is None else _pitched(onto.expand(size))
        results = {"product": product, "moments": moments, "y": y, "onto": onto}
        tensors = dict(zip(LEARNT, inputs, strict=True)) | results
        _call("forward", geometry, 0 if onto is None else onto.stride(3), tensors)
        ctx.geometry = geometry
        ctx.save_for_backward(*inputs, product, moments)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        return y, moments

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        tensors = dict(zip((*LEARNT, "product", "moments"), ctx.saved_tensors, strict=True))
        _, adds, *wanted = ctx.needs_input_grad
        x, gradient = tensors["x"], _pitched(gradient)
        found = [
            _blank(x, *x.shape) if wanted[0] else None,
            torch.empty_like(tensors["depthwise"]) if wanted[1] else None,
            torch.empty_like(tensors["pointwise"]) if wanted[2] else None,
            *torch.empty_like(tensors["moments"]),
        ]
        tensors |= {f"{name}_gradient": each for name, each in zip(LEARNT, found, strict=True)}
        _call("backward", ctx.geometry, gradient.stride(3), tensors | {"y_gradient": gradient})
        kept = (each if wants else None for each, wants in zip(found, wanted, strict=True))
        return None, gradient if adds else None, *kept


def unit(
    x: Tensor,
    depthwise: Tensor | None,
    pointwise: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    geometry: Geometry,
    onto: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The unit's output, added `onto` a running sum; and the batch's means and variances."""
    channels, weights = x.shape[1] * geometry.tiles, (depthwise, pointwise, scale, shift)
    fits = pointwise.shape[1] * geometry.groups == channels and x.ndim == 4 and x.numel()
    if not fits or any(w is not None and w.dtype != x.dtype for w in weights):  # C++ would not say
        raise RuntimeError(f"a {x.dtype} input of shape {list(x.shape)} does not fit this layer.")
    result: tuple[Tensor, Tensor] = _Unit.apply(geometry, onto, x, *weights)
    return result
