"""Which images have trained or chosen anything, and so which may be tested on.

They are known by their pixels, whatever file or array holds them. Nothing else compares digests.
What holds for one image of a group holds for all of it.
"""

import base64
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acatool.console import say, warn
from acatool.data.identity import DIGEST_BYTES
from acatool.data.images import Images, hold_out
from acatool.data.reading import DataRules
from acatool.errors import UserError, brief

TEST_EVERY, TEST_SEED = 5, 0  # not the run's seed, so that no run trains on another's test images
HELD_OUT, TRAINING = "held-out", "training"


@dataclass(frozen=True)
class TestSplit:
    images: Images
    name: str  # test, val or held-out; or `training`, if there are no others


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
    """Those that are no copy of any of the others, and share no group with them."""
    return images.select(~_are_among(images, _marks(others)))


def outside_groups_of(validation: Images, train: Images) -> Images | None:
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


def copies_among(images: Images) -> list[list[int]]:
    """The positions of each set of images with the same pixels."""
    places = defaultdict(list)
    for place, digest in enumerate(images.digests()[:, 0].tolist()):
        places[digest].append(place)
    return [each for each in places.values() if len(each) > 1]


def warn_of_copies_in_two_classes(images: Images, classes: Sequence[str]) -> None:
    labels = images.labels.tolist()
    torn = [each for each in copies_among(images) if len({labels[place] for place in each}) > 1]
    if not torn:
        return
    one_a_class = list({labels[place]: place for place in torn[0]}.values())[:2]
    pair = zip(images.select(torch.tensor(one_a_class)).members(), one_a_class, strict=True)
    first, second = (f"{brief(name)} in {brief(classes[labels[place]])}" for name, place in pair)
    warn(f"identical images are in two classes ({len(torn):,}), such as {first} and {second}.")


@dataclass(frozen=True, eq=False)
class SeenImages:
    """The past of a model or a genotype."""

    trained: Tensor = field(default_factory=_no_digests)  # could teach weights or α, or choose
    held_out: Tensor = field(default_factory=_no_digests)
    complete: bool = True  # else it has also trained on images that are not known

    def with_trained(self, *splits: Images) -> "SeenImages":
        return replace(self, trained=_joined(self.trained, splits))

    def with_held_out(self, *splits: Images) -> "SeenImages":
        return replace(self, held_out=_joined(self.held_out, splits))

    def has_trained_on(self, images: Images) -> Tensor:
        return _are_among(images, self.trained)

    def has_held_out(self, images: Images) -> Tensor:
        return _are_among(images, self.held_out) & ~self.has_trained_on(images)

    def to_dict(self) -> dict[str, Any]:
        digests = {"trained": _packed(self.trained), "held_out": _packed(self.held_out)}
        return digests | {"complete": self.complete}


UNKNOWN = SeenImages(complete=False)


def read_seen(stored: Mapping[str, Any]) -> SeenImages:
    trained, held_out = _unpacked(stored["trained"]), _unpacked(stored["held_out"])
    return SeenImages(trained, held_out, stored["complete"])


def even_split(pool: Images) -> tuple[Images, Images]:
    """A fifth of each class. Any change to the pool draws it afresh, so it is for fixed sets."""
    return hold_out(pool, TEST_EVERY, TEST_SEED)


def _absent(labels: Tensor, classes: int) -> list[int]:
    absent: list[int] = (labels.bincount(minlength=classes) == 0).nonzero().flatten().tolist()
    return absent


def split_by_content(
    pool: Images, seen: SeenImages, classes: Sequence[str], rules: DataRules
) -> tuple[Images, Images]:
    """Each image's side follows from that image or its group alone, unless a side would then be
    empty."""
    of_pixels, as_stored = pool.digests().T
    digests, unit = of_pixels if rules.held_out_by == "pixels" else as_stored, "image"
    if (groups := pool.groups()) is not None:
        digests, unit = groups, "group"
    is_free = ~seen.has_trained_on(pool)
    held = is_free & (digests % TEST_EVERY == 0) | seen.has_held_out(pool)
    if groups is not None:  # an earlier model may know only some of a group's images
        held = torch.isin(groups, groups[held]) & ~torch.isin(groups, groups[~is_free])
    for label in _absent(pool.labels[~held], len(classes)):
        say(f"The class {brief(classes[label])} has too few {unit}s to hold any out.")
        held &= ~torch.isin(digests, digests[pool.labels == label])
    if not held.any():  # a handful of images: take one of each class that can spare it
        for label in range(len(classes)):
            own = pool.labels == label
            if len(digests[own].unique()) > 1 and (own & is_free).any():
                held |= digests == digests[own & is_free].min()
    if not held.any() or held.all():
        raise UserError(f"no class has a second, new {unit} to hold out. Give more {unit}s.")
    return pool.select(~held), pool.select(held)


def without_trained(test: Images, name: str, seen: SeenImages, *, published: bool) -> TestSplit:
    """No image is scored as held out if it, or a copy of it, trained or chose anything."""
    known = seen.has_trained_on(test)
    count = int(known.sum())
    if not count:
        return TestSplit(test, name)
    is_grouped = test.groups() is not None
    if count == len(test):
        seen_all = "images or on their groups" if is_grouped else "images"
        warn(
            f"the model trained on all of these {seen_all}, so its figures say nothing of new ones."
        )
        return TestSplit(test, TRAINING)
    copies = (
        f"{count:,} of the {len(test):,} {name} images are copies of training images, "
        f"or of those that chose the net{', or share their groups' if is_grouped else ''}"
    )
    if published:
        warn(f"{copies}. They stay in, so that the figures compare with published ones.")
        return TestSplit(test, name)
    warn(f"{copies}, and are left out.")
    return TestSplit(test.select(~known), name)


def without_held_out(train: Images, seen: SeenImages) -> Images:
    known = seen.has_held_out(train)
    if known.all():
        raise UserError("the model has held all of these images out, so none is left to train on.")
    if known.any():
        say(f"{int(known.sum()):,} training images were held out before, and stay out.")
    return train.select(~known)
