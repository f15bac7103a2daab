"""Which images have trained or chosen anything, and so which may be tested on.

They are known by their pixels, whatever file or array holds them. Nothing else compares digests.
What holds for one image of a group holds for all of it.
"""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acatool.console import say, warn
from acatool.data.identity import DIGEST_BYTES
from acatool.data.images import Images
from acatool.errors import UserError


def _packed(digests: Tensor) -> str:
    octets = digests.unique().numpy().astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(octets[:, :DIGEST_BYTES].tobytes()).decode()


def _unpacked(text: str) -> Tensor:
    octets = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, DIGEST_BYTES)
    whole = np.pad(octets, ((0, 0), (0, 8 - DIGEST_BYTES)))
    return torch.from_numpy(whole.view("<i8").ravel().astype(np.int64))


def _no_digests() -> Tensor:
    return torch.zeros(0, dtype=torch.int64)


def _marks(images: Images) -> Tensor:
    """For each image, the digests by which it or its group is known again."""
    groups = images.groups()
    return images.digests() if groups is None else torch.column_stack([images.digests(), groups])


def _joined(digests: Tensor, splits: Iterable[Images]) -> Tensor:
    return torch.cat([digests, *(_marks(split).flatten() for split in splits)])


def _are_among(images: Images, digests: Tensor) -> Tensor:
    return torch.isin(_marks(images), digests).any(1)


def apart_from(images: Images, others: Images) -> Images:
    """Keep the images that are no copy of any of the others, and share no group with them."""
    return images.select(~_are_among(images, _marks(others)))


@dataclass(frozen=True, eq=False)
class SeenImages:
    """The images that a model or a genotype has trained on, and those that it has held out."""

    trained: Tensor = field(default_factory=_no_digests)  # could teach weights or α, or choose
    held_out: Tensor = field(default_factory=_no_digests)
    complete: bool = True  # else it has also trained on images that are not known

    def with_trained(self, *splits: Images) -> "SeenImages":
        """Add images that have trained weights or α, or have chosen something."""
        return replace(self, trained=_joined(self.trained, splits))

    def with_held_out(self, *splits: Images) -> "SeenImages":
        """Add images that are to stay out of any later training."""
        return replace(self, held_out=_joined(self.held_out, splits))

    def has_trained_on(self, images: Images) -> Tensor:
        """Tell for each image whether it or its group has trained."""
        return _are_among(images, self.trained)

    def has_held_out(self, images: Images) -> Tensor:
        """Tell for each image whether it was held out and has never trained."""
        return _are_among(images, self.held_out) & ~self.has_trained_on(images)

    def to_dict(self) -> dict[str, Any]:
        """Return the record that a model's files hold."""
        digests = {"trained": _packed(self.trained), "held_out": _packed(self.held_out)}
        return digests | {"complete": self.complete}


UNKNOWN = SeenImages(complete=False)


def read_seen(stored: Mapping[str, Any]) -> SeenImages:
    """Read the record that `to_dict` gives."""
    trained, held_out = _unpacked(stored["trained"]), _unpacked(stored["held_out"])
    return SeenImages(trained, held_out, stored["complete"])


def outside_groups_of(validation: Images, train: Images) -> Images | None:
    """Keep the val images of groups that do not train, and warn of the others."""
    ours, theirs = validation.groups(), train.groups()
    if ours is None or theirs is None:
        return validation
    shared = torch.isin(ours, theirs)
    if shared.any():
        warn(
            f"{int(shared.sum()):,} of the {len(ours):,} val images are of a group that trains, "
            "and are left out."
        )
    return None if shared.all() else validation.select(~shared)


def without_held_out(train: Images, seen: SeenImages) -> Images:
    """Keep the training images that no earlier model has held out."""
    known = seen.has_held_out(train)
    if known.all():
        raise UserError("the model has held all of these images out, so none is left to train on.")
    if known.any():
        say(f"{int(known.sum()):,} training images were held out before, and stay out.")
    return train.select(~known)
