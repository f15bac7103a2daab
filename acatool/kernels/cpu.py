"""The operator's CPU back end: relu_conv_bn.cpp, called through ctypes."""

import ctypes
from typing import ClassVar

import torch
from torch import Tensor

from acatool.kernels import compiler
from acatool.kernels.geometry import Geometry, require_fit
from acatool.kernels.layout import contiguous, empty_image, evenly_spaced

SIZES = (
    *("images", "height", "width", "inputs", "copies", "outputs", "groups"),
    *("kernel", "stride", "dilation", "x_pitch", "y_pitch", "threads"),
)
POINTERS = (
    *("x", "depthwise", "pointwise", "scale", "shift", "onto", "keep", "y_gradient"),
    *("product", "moments", "y"),
    *("x_gradient", "depthwise_gradient", "pointwise_gradient", "scale_gradient", "shift_gradient"),
)


class _Arguments(ctypes.Structure):
    _fields_: ClassVar = [
        *((name, ctypes.c_long) for name in SIZES),
        ("epsilon", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in POINTERS),
    ]


def takes(x: Tensor) -> bool:
    return not torch.is_autocast_enabled("cpu") and compiler.library_for(x.dtype) is not None


def _call(
    function: str,
    x: Tensor,
    depthwise: Tensor | None,
    pointwise: Tensor,
    geometry: Geometry,
    eps: float,
    y_pitch: int,
    **others: Tensor | None,
) -> None:
    library = compiler.library_for(x.dtype)
    if library is None:
        raise RuntimeError(f"there is no CPU kernel for {x.dtype}.")
    x, depthwise, pointwise = evenly_spaced(x), contiguous(depthwise), pointwise.contiguous()
    images, inputs, height, width = x.shape
    tensors = {"x": x, "depthwise": depthwise, "pointwise": pointwise, **others}
    arguments = _Arguments(
        images=images,
        height=height,
        width=width,
        inputs=inputs,
        copies=geometry.copies,
        outputs=pointwise.shape[0],
        groups=geometry.groups,
        kernel=1 if depthwise is None else depthwise.shape[-1],
        stride=geometry.stride,
        dilation=geometry.dilation,
        x_pitch=x.stride(3),
        y_pitch=y_pitch,
        threads=min(torch.get_num_threads(), images),
        epsilon=eps,
        **{name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None},
    )
    had_memory = getattr(library, function)(ctypes.byref(arguments))
    if not had_memory:
        raise MemoryError("the CPU kernel found no memory to work in.")


def forward(
    x: Tensor,
    depthwise: Tensor | None,
    pointwise: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    onto: Tensor | None,
    keep: Tensor | None,
    sizes: list[int],
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    geometry = Geometry(*sizes)
    require_fit(x, depthwise, pointwise, scale, shift, onto, keep, geometry)
    size = geometry.output_size(x, pointwise)
    product, y, moments = empty_image(x, size), empty_image(x, size), x.new_empty(2, size[1])
    if onto is not None:
        onto = evenly_spaced(onto)
    _call(
        "forward",
        x,
        depthwise,
        pointwise,
        geometry,
        eps,
        y_pitch=0 if onto is None else onto.stride(3),
        scale=contiguous(scale),
        shift=contiguous(shift),
        onto=onto,
        keep=contiguous(keep),
        product=product,
        moments=moments,
        y=y,
    )
    return y, product, moments


def backward(
    gradient: Tensor,
    x: Tensor,
    depthwise: Tensor | None,
    pointwise: Tensor,
    scale: Tensor | None,
    keep: Tensor | None,
    product: Tensor,
    moments: Tensor,
    sizes: list[int],
    eps: float,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor]:
    wants_x, wants_depthwise, wants_pointwise = wanted
    gradient = evenly_spaced(gradient)
    of_x = empty_image(x, x.shape) if wants_x else None
    of_depthwise = None
    if wants_depthwise and depthwise is not None:
        of_depthwise = x.new_empty(depthwise.shape)
    of_pointwise = x.new_empty(pointwise.shape) if wants_pointwise else None
    of_scale, of_shift = x.new_empty(pointwise.shape[0]), x.new_empty(pointwise.shape[0])
    _call(
        "backward",
        x,
        depthwise,
        pointwise,
        Geometry(*sizes),
        eps,
        y_pitch=gradient.stride(3),
        scale=contiguous(scale),
        keep=contiguous(keep),
        product=evenly_spaced(product),
        moments=moments.contiguous(),
        y_gradient=gradient,
        x_gradient=of_x,
        depthwise_gradient=of_depthwise,
        pointwise_gradient=of_pointwise,
        scale_gradient=of_scale,
        shift_gradient=of_shift,
    )
    return of_x, of_depthwise, of_pointwise, of_scale, of_shift
