"""Labelled images in memory, and ways to divide them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from acatool.errors import UserError
from acatool.plan.layers import Size

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean and deviation


@dataclass(frozen=True)
class Split:
    images: Tensor  # N×H×W×C as stored, usually uint8, so that a batch comes out channels-last
    labels: Tensor
    white: float  # the stored value that becomes 1

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def size(self) -> Size:
        _, height, width, channels = self.images.shape
        return Size(channels, height, width)

    def select(self, index: Tensor | slice) -> "Split":
        return replace(self, images=self.images[index], labels=self.labels[index])

    def to(self, device: torch.device) -> "Split":
        return replace(self, images=self.images.to(device), labels=self.labels.to(device))

    def pixels(self) -> Tensor:
        """N×C×H×W, float32, in [0, 1]."""
        return self.images.permute(0, 3, 1, 2).float() / self.white

    def chunks(self, size: int) -> list["Split"]:
        return [self.select(slice(start, start + size)) for start in range(0, len(self), size)]


@dataclass(frozen=True)
class Data:
    name: str  # what `--data` takes to open it again
    classes: tuple[str, ...]
    train: Split
    open_test: Callable[[], Split]  # on demand, so that a search never reads it
    statistics: Statistics
    flip: bool  # whether a mirror image shows the same class

    def __str__(self) -> str:
        return (
            f"{self.name} ({len(self.train):,} training images of {self.train.size}, "
            f"{len(self.classes)} classes)"
        )


def measure(split: Split) -> Statistics:
    total = squares = torch.zeros(split.size.channels, dtype=torch.float64)
    for chunk in split.chunks(256):
        pixels = chunk.pixels().double()
        total = total + pixels.mean((2, 3)).sum(0)
        squares = squares + pixels.square().mean((2, 3)).sum(0)
    mean = total / len(split)
    deviation = (squares / len(split) - mean.square()).clamp(min=0).sqrt()
    deviation[deviation < 1e-6] = 1  # a constant channel, such as an opaque alpha
    return tuple(mean.tolist()), tuple(deviation.tolist())


def _shuffled_by_class(labels: Tensor, seed: int) -> Tensor:
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    return order[labels[order].argsort(stable=True)]


def hold_out(split: Split, every: int, seed: int) -> tuple[Split, Split]:
    """The rest, and one image in `every` of each class. The file's order may be by class."""
    order = _shuffled_by_class(split.labels, seed)
    held = torch.arange(len(order)) % every == every - 1
    return split.select(order[~held].sort().values), split.select(order[held].sort().values)


def limited(data: Data, limit: int, seed: int) -> Data:
    """At most `limit` training images, spread over the classes as evenly as they allow."""
    if limit < len(data.classes):
        raise UserError(f"--limit {limit} is less than one image for each of the classes.")
    order = _shuffled_by_class(data.train.labels, seed)
    ranks = torch.cat([torch.arange(count) for count in data.train.labels.bincount().tolist()])
    kept = order[ranks.argsort(stable=True)[:limit]]
    return replace(data, train=data.train.select(kept.sort().values))
