"""Knowing an image again, whatever it is called and wherever it lies."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Among a million images, a stranger is mistaken for one of them once in a million times.
DIGEST_BYTES = 5
ROUNDING = 1e-3  # of a value that was divided by its white, in half precision at worst
JPEG_METADATA = (*range(0xE0, 0xF0), 0xFE)  # the markers of application segments and comments


class Digests(NamedTuple):
    """An image is known again by either."""

    of_pixels: int  # the same for a PNG file, a float array and a tensor
    as_stored: int  # the same under every JPEG decoder


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=DIGEST_BYTES).digest(), "little")


def _digest_of_values(pixels: NDArray[Any]) -> int:
    """A grey image is the same one with one channel or three."""
    if pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    if pixels.dtype != np.uint8:
        pixels = pixels.astype("<f4")
    return _digest(repr(pixels.shape).encode() + pixels.tobytes())


def _as_levels(pixels: NDArray[Any]) -> NDArray[Any]:
    """The whole numbers that the values stand for, as bytes if they fit. Else the values."""
    values = pixels.astype(np.float64)
    is_scaled = pixels.dtype.kind in "fb" and values.max() <= 1
    for white in (255, 65535) if is_scaled else (1,):
        levels = (white * values).round()
        if np.allclose(levels, white * values, rtol=ROUNDING, atol=0):
            fit_bytes = white != 65535 and 0 <= levels.min() <= levels.max() <= 255
            return levels.astype(np.uint8) if fit_bytes else levels
    return values


def digests_of_image(pixels: NDArray[Any]) -> Digests:
    """Of H×W×C values."""
    stored = _digest_of_values(pixels)
    plain = pixels if pixels.dtype == np.uint8 else _as_levels(pixels)
    if plain.shape[2] == 4 and (plain[..., 3] == 255).all():  # an opaque alpha says nothing
        plain = plain[..., :3]
    return Digests(stored if plain is pixels else _digest_of_values(plain), stored)


def digest_of_jpeg(content: bytes) -> int:
    """Of the coded picture without its metadata. Decoders differ in the pixels that they give."""
    start = 2
    while len(content) > start + 4 and content[start + 1] in JPEG_METADATA:
        start += 2 + int.from_bytes(content[start + 2 : start + 4], "big")
    return _digest(content[start:])


def digests_of(images: NDArray[Any]) -> Tensor:
    """N×2."""
    return torch.tensor([digests_of_image(image) for image in images], dtype=torch.int64)


def digests_of_groups(names: Iterable[str]) -> Tensor:
    """A group is known again by its name, as an image is by its pixels."""
    return torch.tensor([_digest(b"group " + os.fsencode(name)) for name in names])
