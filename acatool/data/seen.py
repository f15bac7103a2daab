"""Knowing an image again, and so which images a model has seen and may not be tested on.

Copies are known by digests of their pixels, whatever file or array holds them. What holds for one
image of a group holds for all of it.
"""

import base64
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from acatool.data.images import Images
from acatool.data.near_copies import are_near

# Among a million images, a stranger is mistaken for one of them once in a million times.
DIGEST_BYTES = 5
ROUNDING = 1e-3  # of a value that was divided by its white, in half precision at worst
NO_DIGESTS = torch.zeros(0, dtype=torch.int64)
JPEG_METADATA = (*range(0xE0, 0xF0), 0xFE)  # the markers of application segments and comments


class Digests(NamedTuple):
    """An image is known again by either."""

    of_pixels: int  # the same for a PNG file, a float array and a tensor
    as_stored: int  # the same under every JPEG decoder


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=DIGEST_BYTES).digest(), "little")


def _digest_of_values(pixels: NDArray[Any]) -> int:
    """Compute a digest that is the same for a grey image with one channel or three."""
    if pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    if pixels.dtype != np.uint8:
        pixels = pixels.astype("<f4")
    return _digest(repr(pixels.shape).encode() + pixels.tobytes())


def _as_levels(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return the whole numbers that the values stand for, if any, as bytes if they fit."""
    values = pixels.astype(np.float64)
    is_scaled = pixels.dtype.kind in "fb" and values.max() <= 1
    for white in (255, 65535) if is_scaled else (1,):
        levels = (white * values).round()
        if np.allclose(levels, white * values, rtol=ROUNDING, atol=0):
            fit_bytes = white != 65535 and 0 <= levels.min() <= levels.max() <= 255
            return levels.astype(np.uint8) if fit_bytes else levels
    return values


def digests_of_image(pixels: NDArray[Any]) -> Digests:
    """Compute the digests of H×W×C values."""
    stored = _digest_of_values(pixels)
    plain = pixels if pixels.dtype == np.uint8 else _as_levels(pixels)
    if plain.shape[2] == 4 and (plain[..., 3] == 255).all():  # an opaque alpha says nothing
        plain = plain[..., :3]
    return Digests(stored if plain is pixels else _digest_of_values(plain), stored)


def digest_of_jpeg(content: bytes) -> int:
    """Compute the digest of the coded picture, since decoders differ in their pixels."""
    start = 2
    while len(content) > start + 4 and content[start + 1] in JPEG_METADATA:
        start += 2 + int.from_bytes(content[start + 2 : start + 4], "big")
    return _digest(content[start:])


def digests_of(images: NDArray[Any]) -> Tensor:
    """Compute the N×2 digests of N×H×W×C values."""
    return torch.tensor([digests_of_image(image) for image in images], dtype=torch.int64)


def digests_of_groups(names: Iterable[str]) -> Tensor:
    """Compute a digest of each group's name, by which the group is known again."""
    return torch.tensor([_digest(b"group " + os.fsencode(name)) for name in names])


def copies_among(images: Images) -> list[list[int]]:
    """Find the positions of each set of images with the same pixels."""
    places = defaultdict(list)
    for place, digest in enumerate(images.digests()[:, 0].tolist()):
        places[digest].append(place)
    return [each for each in places.values() if len(each) > 1]


def _packed(digests: Tensor) -> str:
    octets = digests.unique().numpy().astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(octets[:, :DIGEST_BYTES].tobytes()).decode()


def _unpacked(text: str) -> Tensor:
    octets = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, DIGEST_BYTES)
    whole = np.pad(octets, ((0, 0), (0, 8 - DIGEST_BYTES)))
    return torch.from_numpy(whole.view("<i8").ravel().astype(np.int64))


def _marks(images: Images) -> Tensor:
    """Return for each image the digests by which it or its group is known again."""
    groups = images.groups()
    return images.digests() if groups is None else torch.column_stack([images.digests(), groups])


def _joined(digests: Tensor, splits: Iterable[Images]) -> Tensor:
    return torch.cat([digests, *(_marks(split).flatten() for split in splits)])


def _are_among(images: Images, digests: Tensor) -> Tensor:
    return torch.isin(_marks(images), digests).any(1)


def apart_from(images: Images, *others: Images) -> Images:
    """Keep the images that are no copy or near copy of the others, and share no group with them."""
    kept = images.select(~_are_among(images, _joined(NO_DIGESTS, others)))
    for known in others:
        kept = kept.select(~are_near(kept, known))
    return kept


@dataclass(frozen=True, eq=False)
class SeenImages:
    """The images that a model or a genotype has trained on, and those that it has held out."""

    trained: Tensor = NO_DIGESTS  # could teach weights or α, or choose
    held_out: Tensor = NO_DIGESTS
    calibrating: Tensor = NO_DIGESTS  # of the trained, those that have only fitted a temperature
    complete: bool = True  # else it has also trained on images that are not known

    def with_trained(self, *splits: Images) -> "SeenImages":
        """Add images that have trained weights or α, or have chosen something."""
        return replace(self, trained=_joined(self.trained, splits))

    def with_held_out(self, *splits: Images) -> "SeenImages":
        """Add images that are to stay out of any later training."""
        return replace(self, held_out=_joined(self.held_out, splits))

    def with_calibrating(self, images: Images | None) -> "SeenImages":
        """Name the images that have fitted a temperature, and have taught no weights."""
        return replace(self, calibrating=_joined(NO_DIGESTS, [images] if images else []))

    def has_calibrated_on(self, images: Images) -> Tensor:
        """Tell for each image whether it or its group has only fitted a temperature."""
        return _are_among(images, self.calibrating)

    def has_trained_on(self, images: Images) -> Tensor:
        """Tell for each image whether it or its group has trained."""
        return _are_among(images, self.trained)

    def has_held_out(self, images: Images) -> Tensor:
        """Tell for each image whether it was held out and has never trained."""
        return _are_among(images, self.held_out) & ~self.has_trained_on(images)

    def to_dict(self) -> dict[str, Any]:
        """Return the record that a model's files hold."""
        digests = {"trained": _packed(self.trained), "held_out": _packed(self.held_out)}
        return digests | {"calibrating": _packed(self.calibrating), "complete": self.complete}


UNKNOWN = SeenImages(complete=False)


def read_seen(stored: Mapping[str, Any]) -> SeenImages:
    """Read the record that `to_dict` gives."""
    trained, held_out = _unpacked(stored["trained"]), _unpacked(stored["held_out"])
    return SeenImages(
        trained, held_out, _unpacked(stored.get("calibrating", "")), stored["complete"]
    )
