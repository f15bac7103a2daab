"""Labelled images, and ways to divide them."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from acatool.errors import UserError, brief, require_whole
from acatool.plan.layers import Size

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean and deviation
TEST_EVERY, TEST_SEED = 5, 0  # not the run's seed, so that no run trains on another's test images
MAX_MEASURED, PIXELS_PER_CHUNK = 10_000, 128 * 32 * 32


@dataclass(frozen=True, kw_only=True)
class Images(ABC):
    """Some rows of a store of images, in memory or not."""

    rows: Tensor
    labels: Tensor
    size: Size
    white: float  # the stored value that becomes 1
    names: Any = None  # an array of each row's file name, if it has one

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, index: Tensor | slice) -> "Images":
        return replace(self, rows=self.rows[index], labels=self.labels[index])

    def members(self) -> list[Any]:
        """What a run records of a split that it made."""
        rows = self.rows.tolist()
        return rows if self.names is None else [os.fsdecode(self.names[row]) for row in rows]

    @abstractmethod
    def to(self, device: torch.device) -> "Images":
        """With rows and labels on the device, and the images too if they fit."""

    @abstractmethod
    def fetch(self, batches: Sequence[Tensor], *, resized_crop: bool = False) -> Iterator[Tensor]:
        """The images at each tensor of positions: N×H×W×C as stored, on the labels' device."""

    def pixels(self, stored: Tensor) -> Tensor:
        """What `fetch` gives, as N×C×H×W float32 in [0, 1]."""
        return stored.permute(0, 3, 1, 2).float() / self.white

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The pixels of all images in order, with their labels."""
        count = max(PIXELS_PER_CHUNK // (self.size.height * self.size.width), 8)
        batches = torch.split(torch.arange(len(self)), count) if len(self) else ()
        for index, images in zip(batches, self.fetch(batches), strict=True):
            yield self.pixels(images), self.labels[index]


@dataclass(frozen=True)
class Data:
    name: str  # what `--data` takes to open it again
    classes: tuple[str, ...]
    train: Images
    validation: Images | None  # α's, if the data has a split for it
    open_test: Callable[[], Images]  # on demand, so that a search never reads it
    test_name: str
    statistics: Statistics
    flip: bool  # whether a mirror image shows the same class
    fingerprint: str
    held_out: Mapping[str, Images] = field(default_factory=dict)
    crop_fraction: float = 1  # of an image file, the centre that evaluation sees

    def __str__(self) -> str:
        return (
            f"{self.name} ({len(self.train):,} training images of {self.train.size}, "
            f"{len(self.classes)} classes)"
        )


def measure(split: Images) -> Statistics:
    sample = split.select(slice(None, None, -(-len(split) // MAX_MEASURED)))
    total = squares = torch.zeros(split.size.channels, dtype=torch.float64)
    for pixels, _ in sample.chunks():
        total = total + pixels.double().mean((2, 3)).sum(0)
        squares = squares + pixels.double().square().mean((2, 3)).sum(0)
    mean = total / len(sample)
    deviation = (squares / len(sample) - mean.square()).clamp(min=0).sqrt()
    deviation[deviation < 1e-6] = 1  # a constant channel, such as an opaque alpha
    return tuple(mean.tolist()), tuple(deviation.tolist())


def assemble(
    name: str,
    classes: Sequence[str],
    train: Images,
    validation: Images | None = None,
    open_test: Callable[[], Images] | None = None,
    *,
    flip: bool | None = None,
    statistics: Statistics | None = None,
) -> Data:
    """Data from the splits that it came with. Without a test split, val serves, as on ImageNet;
    without either, one is held out."""
    if len(classes) < 2:
        raise UserError(f"{name} has only the class {brief(classes[0])}. Give two or more.")
    ends = next(train.fetch([torch.tensor([0, len(train) - 1])])).numpy().tobytes()
    identity = repr((classes, train.labels.tolist(), train.members())).encode() + ends
    test_name, held_out = "test", {}
    if open_test is None:
        if validation is None:
            train, test = hold_out(train, TEST_EVERY, TEST_SEED)
            test_name, held_out = "held-out", {"test": test}
        else:
            test_name, test, validation = "val", validation, None
        open_test = lambda: test  # noqa: E731
    # Colour images are taken for photographs; grey ones are often writing, which a flip changes.
    flip = train.size.channels > 1 if flip is None else flip
    splits = train, validation, cache(open_test), test_name
    fingerprint = hashlib.sha256(identity).hexdigest()[:16]
    return Data(
        name, tuple(classes), *splits, statistics or measure(train), flip, fingerprint, held_out
    )


def _by_class(labels: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """The positions, shuffled within each class; and each one's rank and class size."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    counts = labels.bincount()
    ranks = torch.cat([torch.arange(count) for count in counts.tolist()])
    return order[labels[order].argsort(stable=True)], ranks, counts.repeat_interleave(counts)


def hold_out(split: Images, every: int, seed: int) -> tuple[Images, Images]:
    """The rest, and one image in `every` of each class, but never a class's only image."""
    order, ranks, sizes = _by_class(split.labels, seed)
    held = torch.where(sizes < every, ranks == 1, torch.arange(len(order)) % every == every - 1)
    if not held.any():
        raise UserError("no class has a second image to hold out. Give more images.")
    return split.select(order[~held].sort().values), split.select(order[held].sort().values)


def share_of(split: Images, share: float, seed: int) -> Images:
    """That share of each class, rounded up."""
    order, ranks, sizes = _by_class(split.labels, seed)
    return split.select(order[ranks < share * sizes.double()].sort().values)


def evenly(split: Images, count: int, seed: int) -> Images:
    """At most `count` images, spread over the classes as evenly as they allow."""
    order, ranks, _ = _by_class(split.labels, seed)
    return split.select(order[ranks.argsort(stable=True)[:count]].sort().values)


def limited(data: Data, limit: int, seed: int) -> Data:
    require_whole("--limit, which gives each class an image,", limit, len(data.classes), 10**12)
    return replace(data, train=evenly(data.train, limit, seed))
