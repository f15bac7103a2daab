"""Knowing an image again, whatever it is called and wherever it lies."""

import base64
import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Among a million images, a stranger is mistaken for one of them once in a million times.
DIGEST_BYTES = 5
JPEG_METADATA = (*range(0xE0, 0xF0), 0xFE)  # the markers of application segments and comments


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=DIGEST_BYTES).digest(), "little")


def digest_of_pixels(pixels: NDArray[Any]) -> int:
    """Of H×W×C values. A grey image is the same one with one channel or three."""
    if pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    if pixels.dtype != np.uint8:
        pixels = pixels.astype("<f4")
    return _digest(repr(pixels.shape).encode() + pixels.tobytes())


def digest_of_jpeg(content: bytes) -> int:
    """Of the coded picture without its metadata. Decoders differ in the pixels that they give."""
    start = 2
    while len(content) > start + 4 and content[start + 1] in JPEG_METADATA:
        start += 2 + int.from_bytes(content[start + 2 : start + 4], "big")
    return _digest(content[start:])


def digests_of(images: NDArray[Any]) -> Tensor:
    return torch.tensor([digest_of_pixels(image) for image in images], dtype=torch.int64)


def packed(digests: Tensor) -> str:
    octets = digests.unique().numpy().astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(octets[:, :DIGEST_BYTES].tobytes()).decode()


def unpacked(text: str) -> Tensor:
    octets = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, DIGEST_BYTES)
    whole = np.pad(octets, ((0, 0), (0, 8 - DIGEST_BYTES)))
    return torch.from_numpy(whole.view("<i8").ravel().astype(np.int64))


def _no_digests() -> Tensor:
    return torch.zeros(0, dtype=torch.int64)


@dataclass(frozen=True, eq=False)
class SeenImages:
    """The images of a model's past, by their digests."""

    trained: Tensor = field(default_factory=_no_digests)  # all that its runs could learn from
    held_out: Tensor = field(default_factory=_no_digests)
    complete: bool = True  # else it has also trained on images that are not known


UNKNOWN = SeenImages(complete=False)
