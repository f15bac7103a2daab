"""Calling the C++ kernels through ctypes."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from acatool.kernels import compiler
from acatool.kernels.eager import is_eager, is_watched
from acatool.kernels.layout import evenly_spaced


def _structure(sizes: str, pointers: str) -> type[ctypes.Structure]:
    fields = [
        *((name, ctypes.c_long) for name in ("images", "threads", *sizes.split())),
        ("epsilon", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in pointers.split()),
    ]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


ARGUMENTS = {
    "block": _structure(
        "height width inputs copies outputs groups kernel stride dilation is_dense rectifies pool "
        "x_pitch y_pitch winners_pitch",
        "x depthwise weight scale shift onto keep y_gradient product moments y winners "
        "x_gradient depthwise_gradient weight_gradient scale_gradient shift_gradient",
    ),
    "weightless": _structure(
        "height width channels copies stride normalises x_pitch y_pitch",
        "x y_gradient maximum average skip moments y x_gradient strength_gradients",
    ),
}


def is_available(x: Tensor) -> bool:
    """Whether the kernels would take this input, here and now."""
    if not (is_eager(x) and x.is_cpu) or is_watched() or torch.is_autocast_enabled("cpu"):
        return False
    return compiler.kernels_for(x.dtype) is not None


def call(name: str, direction: str, x: Tensor, **others: Any) -> None:
    """The `others` are numbers, tensors and None. The kernel trusts their sizes and layouts."""
    library = compiler.kernels_for(x.dtype)
    if library is None:
        raise RuntimeError(f"there is no CPU kernel for {x.dtype}.")
    x = evenly_spaced(x)
    images, _, height, width = x.shape
    values = {
        field: value.data_ptr() if isinstance(value, Tensor) else value
        for field, value in others.items()
    }
    arguments = ARGUMENTS[name](
        images=images,
        threads=min(torch.get_num_threads(), images),
        height=height,
        width=width,
        x=x.data_ptr(),
        x_pitch=x.stride(3),
        **values,
    )
    had_memory = getattr(library, f"{name}_{direction}")(ctypes.byref(arguments))
    if not had_memory:
        raise MemoryError("the CPU kernel found no memory to work in.")
