"""The operator's GPU back end: tiles and buffers for triton_kernels.py.

Nothing here reads a value back or depends on one, so a CUDA graph can capture it.
"""

from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acatool.kernels.geometry import Geometry, require_fit
from acatool.kernels.layout import contiguous, empty_image, evenly_spaced

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MOST_PROGRAMS = 256  # that share a sum: each program of the next kernel reads all their parts
LEAST_TILE = 16  # that a matrix product takes
MOST_OUTPUTS, MOST_SIDE = 256, 7  # more would not fit into the registers
REGISTERS = 65_536  # that one program may have
MOST_ELEMENTS = 2**31 - 2**24  # offsets are 32-bit, and a last tile overshoots


class Sizes(NamedTuple):
    images: int
    height: int
    width: int
    out_height: int
    out_width: int
    pixels: int  # of the output, over the batch
    inputs: int
    channels: int  # the inputs, once for each copy
    outputs: int
    group_inputs: int
    group_outputs: int
    side: int
    stride: int
    dilation: int
    padding: int
    weights: int  # pointwise and depthwise
    x_pitch: int
    y_pitch: int  # of `onto`, or of y's gradient
    programs: int


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _tile(count: int, most: int) -> int:
    """The power of two that covers the count, within limits."""
    return min(max(1 << (count - 1).bit_length(), LEAST_TILE), most)


def _pixel_tile(outputs: int) -> int:
    return _tile(1024 // outputs, 64)


def _sizes(
    x: Tensor, depthwise: Tensor | None, pointwise: Tensor, geometry: Geometry, y_pitch: int = 0
) -> Sizes:
    images, inputs, height, width = x.shape
    _, outputs, out_height, out_width = geometry.output_size(x, pointwise)
    side, pixels = 1 if depthwise is None else depthwise.shape[-1], images * out_height * out_width
    return Sizes(
        images=images,
        height=height,
        width=width,
        out_height=out_height,
        out_width=out_width,
        pixels=pixels,
        inputs=inputs,
        channels=inputs * geometry.copies,
        outputs=outputs,
        group_inputs=pointwise.shape[1],
        group_outputs=outputs // geometry.groups,
        side=side,
        stride=geometry.stride,
        dilation=geometry.dilation,
        padding=geometry.dilation * ((side - 1) // 2),
        weights=pointwise.numel() + (0 if depthwise is None else depthwise.numel()),
        x_pitch=x.stride(3),
        y_pitch=y_pitch,
        programs=min(_blocks(pixels, 64), MOST_PROGRAMS),
    )


def _reach(s: Sizes) -> int:
    """The most outputs that one block of channels reaches."""
    groups = (
        (min(first + LEAST_TILE, s.channels) - 1) // s.group_inputs - first // s.group_inputs + 1
        for first in range(0, s.channels, LEAST_TILE)
    )
    return max(groups) * s.group_outputs


def is_installed() -> bool:
    return find_spec("triton") is not None


def takes(x: Tensor) -> bool:
    """In the precision in which torch's convolutions would run here."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    return x.dtype == dtype and dtype in DTYPES


def can_hold(x: Tensor, depthwise: Tensor | None, pointwise: Tensor, geometry: Geometry) -> bool:
    s = _sizes(x, depthwise, pointwise, geometry)
    widest = max(s.x_pitch, s.channels, s.outputs)
    is_small = s.images * s.height * s.width * widest <= MOST_ELEMENTS
    return is_small and s.side <= MOST_SIDE and _reach(s) <= MOST_OUTPUTS


def launch(name: str, grid: tuple[int, int], **arguments: Any) -> None:
    from acatool.kernels import triton_kernels

    warps = min(max(arguments.get("OUTPUTS", 0) // 8, 4), 16)
    registers = min(REGISTERS // (32 * warps), 255)  # left to itself, the assembler spills
    kernel = getattr(triton_kernels, name)
    kernel[grid](**arguments, num_warps=warps, num_stages=1, maxnreg=registers)


def _floats(like: Tensor, *size: int) -> Tensor:
    return torch.empty(size, dtype=torch.float32, device=like.device)


def _addressable(image: Tensor) -> Tensor:
    """A slice of a far wider tensor may reach beyond 32-bit offsets, where a copy does not."""
    image = evenly_spaced(image)
    if len(image) * image.stride(0) <= MOST_ELEMENTS:
        return image
    return empty_image(image, image.shape).copy_(image)


def _precision(x: Tensor) -> str:
    """TF32 has as many bits as float16, and runs on the tensor cores."""
    return "ieee" if x.dtype == torch.float32 else "tf32"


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
    x, onto = evenly_spaced(x), None if onto is None else _addressable(onto)
    s = _sizes(x, depthwise, pointwise, geometry, 0 if onto is None else onto.stride(3))
    size = geometry.output_size(x, pointwise)
    product, y = empty_image(x, size), empty_image(x, size)
    parts, moments = _floats(x, 3, s.programs, s.outputs), _floats(x, 2, s.outputs)
    outputs = _tile(s.group_outputs, 64)
    grid = s.programs, _blocks(s.outputs, outputs)
    tiles = {"s": s, "PIXELS": _pixel_tile(outputs), "OUTPUTS": outputs}
    launch(
        "convolve",
        grid,
        x=x,
        depthwise=contiguous(depthwise),
        pointwise=pointwise.contiguous(),
        product=product,
        parts=parts,
        CHANNELS=LEAST_TILE,
        PRECISION=_precision(x),
        **tiles,
    )
    launch(
        "normalise",
        grid,
        product=product,
        parts=parts,
        scale=contiguous(scale),
        shift=contiguous(shift),
        onto=onto,
        keep=contiguous(keep),
        moments=moments,
        y=y,
        eps=eps,
        **tiles,
    )
    return y, product, moments


def _x_gradient(of_filtered: Tensor, x: Tensor, depthwise: Tensor | None, s: Sizes) -> Tensor:
    of_x, channels = empty_image(x, x.shape), _tile(s.inputs, 32)
    pixels = _pixel_tile(channels)
    launch(
        "gather_x_gradient",
        (_blocks(s.images * s.height * s.width, pixels), _blocks(s.inputs, channels)),
        of_filtered=of_filtered,
        x=x,
        depthwise=depthwise,
        of_x=of_x,
        s=s,
        PIXELS=pixels,
        CHANNELS=channels,
    )
    return of_x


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
    wants_x, learns = wanted[0], any(wanted[1:])
    x, gradient, depthwise = evenly_spaced(x), _addressable(gradient), contiguous(depthwise)
    s = _sizes(x, depthwise, pointwise, Geometry(*sizes), gradient.stride(3))
    shared = {
        "gradient": gradient,
        "product": evenly_spaced(product),
        "moments": moments.contiguous(),
        "keep": contiguous(keep),
        "parts": _floats(x, 2, s.programs, s.outputs),
        "s": s,
    }
    outputs = _tile(s.outputs, 64)
    grid = s.programs, _blocks(s.outputs, outputs)
    launch("sum_gradient", grid, **shared, PIXELS=_pixel_tile(outputs), OUTPUTS=outputs)

    blocks, outputs = _blocks(s.channels, LEAST_TILE), _tile(_reach(s), MOST_OUTPUTS)
    programs = min(s.programs, _blocks(2 * MOST_PROGRAMS, blocks))
    is_pointwise = depthwise is None and s.stride == 1 and s.channels == s.inputs
    filtered_size = s.images, s.channels, s.out_height, s.out_width
    of_filtered = empty_image(x, filtered_size) if wants_x else None
    of_weights = _floats(x, programs, s.weights) if learns else None
    of_scale, of_shift = _floats(x, s.outputs), _floats(x, s.outputs)
    launch(
        "convolve_backward",
        (programs, blocks),
        **shared,
        x=x,
        depthwise=depthwise,
        pointwise=pointwise.contiguous(),
        scale=contiguous(scale),
        of_scale=of_scale,
        of_shift=of_shift,
        of_filtered=of_filtered,
        of_weights=of_weights,
        eps=eps,
        PIXELS=_pixel_tile(outputs),
        CHANNELS=LEAST_TILE,
        OUTPUTS=outputs,
        TAPS=_tile(s.side**2, 64),
        PRECISION=_precision(x),
        IS_POINTWISE=is_pointwise,
    )

    of_x, of_depthwise, of_pointwise = of_filtered, None, None
    if of_filtered is not None and not is_pointwise:
        of_x = _x_gradient(of_filtered, x, depthwise, s)
    if of_weights is not None:
        total = of_weights.sum(0)
        of_pointwise = total[: pointwise.numel()].view(pointwise.shape)
        if depthwise is not None:
            of_depthwise = total[pointwise.numel() :].view(depthwise.shape)
    return of_x, of_depthwise, of_pointwise, of_scale, of_shift
