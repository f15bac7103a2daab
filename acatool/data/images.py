"""Labelled images, the source that they come from, and ways to draw from them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.data.preprocessing import Preprocessing
from acatool.errors import UserError
from acatool.plan.layers import Size

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean and deviation
NO_LABEL = -1
MAX_MEASURED, PIXELS_PER_CHUNK = 10_000, 128 * 32 * 32
THUMBNAIL_SIDE = 8
SKEWED = 5  # times the images of the smallest class


def thumbnails_of(pixels: Tensor) -> Tensor:
    """Shrink N×C×H×W pixels to squares of three channels, by which near copies are found."""
    small = F.adaptive_avg_pool2d(pixels, THUMBNAIL_SIDE)
    colours = small[:, :3] if small.shape[1] >= 3 else small[:, :1].expand(-1, 3, -1, -1)
    return colours.half()


@dataclass(frozen=True, kw_only=True)
class Images(ABC):
    """Some rows of a store of images, in memory or not."""

    rows: Tensor
    labels: Tensor
    size: Size
    white: float  # the stored value that becomes 1
    all_digests: Tensor  # the two `Digests` of every row of the store
    all_groups: Tensor | None = None  # a digest for every row, if images belong together
    all_clusters: Tensor | None = None  # for every row, a number that its near copies share
    all_thumbnails: Tensor | None = None  # of every row, if they are of its file at full size
    names: Any = None  # each row's file name, or its number in the source, where that differs

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, index: Tensor | slice) -> "Images":
        """Return the images at these positions."""
        return replace(self, rows=self.rows[index], labels=self.labels[index])

    def digests(self) -> Tensor:
        """Return the N×2 digests by which the images are known again."""
        return self.all_digests[self.rows.cpu()]

    def groups(self) -> Tensor | None:
        """Return the digest of each image's group, if there are groups."""
        return None if self.all_groups is None else self.all_groups[self.rows.cpu()]

    def units(self) -> Tensor | None:
        """Return for each image a number that it shares with all that must stay on its side."""
        together = self.all_clusters if self.all_groups is None else self.all_groups
        return None if together is None else together[self.rows.cpu()]

    def thumbnails(self) -> Tensor:
        """Return the N×3×8×8 thumbnails."""
        if self.all_thumbnails is not None:
            return self.all_thumbnails[self.rows.cpu()]
        return torch.cat([thumbnails_of(pixels) for pixels, _ in self.chunks()])

    def members(self) -> list[Any]:
        """Return the file names or row numbers by which a run records a split."""
        rows = self.rows.tolist()
        names = rows if self.names is None else [self.names[row] for row in rows]
        return [os.fsdecode(name) if isinstance(name, bytes) else name for name in names]

    @abstractmethod
    def to(self, device: torch.device) -> "Images":
        """Move the rows and labels to the device, and the images too if they fit."""

    @abstractmethod
    def fetch(self, batches: Sequence[Tensor], *, resized_crop: bool = False) -> Iterator[Tensor]:
        """Yield the N×H×W×C images at each tensor of positions, on the labels' device."""

    def pixels(self, stored: Tensor) -> Tensor:
        """Turn what `fetch` gives into N×C×H×W float32 in [0, 1]."""
        return stored.permute(0, 3, 1, 2).float() / self.white

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the pixels of all images in order, with their labels."""
        count = max(PIXELS_PER_CHUNK // (self.size.height * self.size.width), 8)
        batches = torch.split(torch.arange(len(self)), count) if len(self) else ()
        for index, images in zip(batches, self.fetch(batches), strict=True):
            yield self.pixels(images), self.labels[index]


class Outline(NamedTuple):
    """What is known of the training images before any is resized."""

    size: Size  # the median one
    images: int


@dataclass(frozen=True, kw_only=True)
class ImageSource:
    """Opened data, with the splits that it comes in. Arrays still have their own size."""

    name: str  # what `--data` takes to open it again
    preprocessing: Preprocessing
    # `train`, and perhaps `val` and `test`. Each is read on demand: a search never reads the test.
    splits: Mapping[str, Callable[[], Images]]
    statistics: Statistics | None = None
    published: bool = False  # then it never changes, and its figures are compared with others'
    changeable: bool = False  # its images differ each time, so they cannot be known again
    of_files: Outline | None = None
    root_of: Callable[[str], Path] | None = None  # the folder that a split's file names start from
    reopen: "Callable[[Preprocessing], ImageSource] | None" = None  # without checking files again

    @property
    def classes(self) -> tuple[str, ...]:
        return self.preprocessing.classes

    @property
    def test_name(self) -> str | None:
        """The split to test on, if it has one. Without a test split val serves, as on ImageNet."""
        return next((name for name in ("test", "val") if name in self.splits), None)

    def open(self, split: str = "train") -> Images:
        """Read one split. Where the source has no others, `train` is all its images."""
        return self.splits[split]()

    def outline(self) -> Outline:
        """Return the training images' median size and count, without resizing any."""
        return self.of_files or Outline(self.open().size, len(self.open()))


def are_skewed(counts: Sequence[int]) -> bool:
    """Tell whether one class has so many more images than another that it would swamp it."""
    return max(counts) > SKEWED * min(count for count in counts if count)


def without_labels(images: Images) -> Images:
    """Give every image NO_LABEL."""
    return replace(images, labels=torch.full_like(images.labels, NO_LABEL))


def measure(split: Images) -> Statistics:
    """Measure each channel's mean and deviation, on an even sample of the images."""
    sample = split.select(slice(None, None, -(-len(split) // MAX_MEASURED)))
    total = squares = torch.zeros(split.size.channels, dtype=torch.float64)
    for pixels, _ in sample.chunks():
        total = total + pixels.double().mean((2, 3)).sum(0)
        squares = squares + pixels.double().square().mean((2, 3)).sum(0)
    mean = total / len(sample)
    deviation = (squares / len(sample) - mean.square()).clamp(min=0).sqrt()
    deviation[deviation < 1e-6] = 1  # a constant channel, such as an opaque alpha
    return tuple(mean.tolist()), tuple(deviation.tolist())


def _by_class(labels: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the positions, shuffled within each class, and each one's rank and class size."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    counts = labels.bincount()
    ranks = torch.cat([torch.arange(count) for count in counts.tolist()])
    return order[labels[order].argsort(stable=True)], ranks, counts.repeat_interleave(counts)


def _held(labels: Tensor, every: int, seed: int, of_every_class: bool) -> Tensor:
    order, ranks, sizes = _by_class(labels, seed)
    in_turn = torch.arange(len(order)) % every == every - 1
    of_rare = ranks == 1 if of_every_class else in_turn & (ranks > 0)
    held = torch.zeros(len(labels), dtype=torch.bool)
    held[order] = torch.where(sizes < every, of_rare, in_turn)
    return held


def held_one_in(split: Images, every: int, seed: int, *, of_every_class: bool = True) -> Tensor:
    """Tell for each image whether it is held out.

    A group or a cluster of near copies counts as one image of its first image's class.
    """
    units = split.units()
    if units is None:
        return _held(split.labels, every, seed, of_every_class)
    _, firsts, own = np.unique(units.numpy(), return_index=True, return_inverse=True)
    return _held(split.labels[firsts], every, seed, of_every_class)[own]


def hold_out(split: Images, every: int, seed: int) -> tuple[Images, Images]:
    """Return the rest, and one image in `every` of each class, but never its only one."""
    held = held_one_in(split, every, seed)
    if not held.any():
        unit = "image" if split.groups() is None else "group"
        raise UserError(f"no class has a second {unit} to hold out. Give more {unit}s.")
    return split.select(~held), split.select(held)


def folds_of(split: Images, count: int) -> Tensor:
    """Give each image one of so many folds: evenly over each class, and with its group."""
    units = split.units()
    keys = np.arange(len(split)) if units is None else units.numpy()
    _, firsts, own = np.unique(keys, return_index=True, return_inverse=True)
    order, _, _ = _by_class(split.labels[firsts].cpu(), 0)
    return (order.argsort() % count)[own]


def share_of(split: Images, share: float, seed: int) -> Images:
    """Draw that share of each class, rounded up."""
    order, ranks, sizes = _by_class(split.labels, seed)
    return split.select(order[ranks < share * sizes.double()].sort().values)


def evenly(split: Images, count: int, seed: int) -> Images:
    """Draw at most `count` images, spread over the classes as evenly as they allow."""
    order, ranks, _ = _by_class(split.labels, seed)
    return split.select(order[ranks.argsort(stable=True)[:count]].sort().values)
