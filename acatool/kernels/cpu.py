"""Calling the C++ kernels through ctypes, with tensors laid out as they expect."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from acatool.kernels import compiler
from acatool.kernels.eager import is_eager, is_watched


def _structure(sizes: str, pointers: str, reals: str = "") -> type[ctypes.Structure]:
    fields = [
        *((name, ctypes.c_long) for name in ("images", "threads", *sizes.split())),
        *((name, ctypes.c_double) for name in reals.split()),
        *((name, ctypes.c_void_p) for name in pointers.split()),
    ]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


ARGUMENTS = {
    "block": _structure(
        "height width inputs copies outputs groups kernel stride dilation is_dense rectifies pool "
        "follows x_pitch",
        "x depthwise weight scale shift product moments winners "
        "depthwise_gradient weight_gradient scale_gradient shift_gradient",
        reals="epsilon",
    ),
    "folded": _structure(
        "height width inputs outputs kernel stride activation x_pitch y_pitch",
        "x weight bias y_gradient y sums x_gradient weight_gradient bias_gradient",
    ),
    "sum": _structure("count y_pitch", "each onto keep y_gradient y x_gradient"),
    "weightless": _structure(
        "height width channels copies stride normalises x_pitch y_pitch",
        "x y_gradient maximum average skip moments y x_gradient strength_gradients",
        reals="epsilon",
    ),
}

Fields = Mapping[str, Any]  # numbers, tensors and None. The kernel does not check them.


def is_available(x: Tensor) -> bool:
    """Return whether the kernels can take this input in the current mode."""
    if not (is_eager(x) and x.is_cpu) or is_watched() or torch.is_autocast_enabled("cpu"):
        return False
    return compiler.kernels_for(x.dtype) is not None


def are_like(x: Tensor, *expected: tuple[Tensor | None, Sequence[int]]) -> bool:
    """Return whether each tensor that is not None has its shape, and x's type and device."""
    like = x.dtype, x.is_cpu
    return all(
        tensor is None or (tensor.shape == shape and (tensor.dtype, tensor.is_cpu) == like)
        for tensor, shape in expected
    )


def empty_image(like: Tensor, size: Sequence[int]) -> Tensor:
    """Return an uninitialised channels-last tensor."""
    return torch.empty(
        size, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def evenly_spaced(x: Tensor) -> Tensor:
    """Return x, or a copy of it, with adjacent channels and one distance between all pixels."""
    _, channels, height, width = x.shape
    pitch = x.stride(3)
    if pitch >= channels and x.stride() == (height * width * pitch, 1, width * pitch, pitch):
        return x
    return empty_image(x, x.shape).copy_(x)


def contiguous(weight: Tensor | None) -> Tensor | None:
    """Return the weight in contiguous memory, and None for None."""
    return None if weight is None else weight.contiguous()


def image_fields(x: Tensor) -> Fields:
    """Return the arguments that describe an input."""
    x = evenly_spaced(x)
    return {"x": x, "height": x.shape[2], "width": x.shape[3], "x_pitch": x.stride(3)}


def _packed(name: str, images: int, fields: Fields) -> ctypes.Structure:
    values = {
        field: value.data_ptr() if isinstance(value, Tensor) else value
        for field, value in fields.items()
    }
    return ARGUMENTS[name](images=images, threads=min(torch.get_num_threads(), images), **values)


def call(
    name: str, direction: str, x: Tensor, fields: Fields, blocks: Sequence[Fields] = ()
) -> None:
    """Run a kernel's forward or backward pass on a batch of x's size and type."""
    library = compiler.kernels_for(x.dtype)
    if blocks:
        packed = [_packed("block", len(x), block) for block in blocks]
        array = (ARGUMENTS["block"] * len(blocks))(*packed)
        fields = {**fields, "count": len(blocks), "each": ctypes.addressof(array)}
    arguments = _packed(name, len(x), fields)
    had_memory = getattr(library, f"{name}_{direction}")(ctypes.byref(arguments))
    if not had_memory:
        raise MemoryError("the CPU kernel found no memory to work in.")
