"""Training batches, drawn and augmented on the device that holds the images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from acatool.data.splits import Split

Batch = tuple[Tensor, Tensor]  # N×C×H×W pixels in [0, 1], channels-last, and their labels


@dataclass(frozen=True)
class Augmentation:
    crop_padding: int = 0  # pad with this many black pixels, then crop back at random
    flip: bool = False
    cutout: int = 0  # the side of a square to blank
    fill: Sequence[float] = (0.0,)  # the blank's colour: the mean, which normalises to 0


class Batches:
    """An epoch's batches, in a new order each time. All are full, so a step has fixed shapes."""

    def __init__(self, split: Split, batch_size: int, augmentation: Augmentation) -> None:
        self.split, self.batch_size, self.augmentation = split, batch_size, augmentation
        self.device = split.images.device
        self.fill = torch.tensor(augmentation.fill, device=self.device)

    def __len__(self) -> int:
        return len(self.split) // self.batch_size

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(len(self.split), device=self.device)
        for index in order[: len(self) * self.batch_size].view(len(self), -1):
            yield self._cut_out(self._crop(index)).permute(0, 3, 1, 2), self.split.labels[index]

    def _draw(self, low: int, high: int) -> Tensor:
        """A column with one number from `low` to `high` for each image."""
        return torch.randint(low, high + 1, (self.batch_size, 1), device=self.device)

    def _crop(self, index: Tensor) -> Tensor:
        """Fetch, shift and flip in one gather."""
        _, height, width = self.split.size
        padding = self.augmentation.crop_padding
        rows = torch.arange(height, device=self.device) + self._draw(-padding, padding)
        columns = torch.arange(width, device=self.device) + self._draw(-padding, padding)
        if self.augmentation.flip:
            columns = torch.where(self._draw(0, 1).bool(), columns.flip(1), columns)
        rows, columns = rows[:, :, None], columns[:, None, :]
        near_rows, near_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
        inside = (rows == near_rows) & (columns == near_columns)
        images = self.split.images[index[:, None, None], near_rows, near_columns]
        return images * inside[..., None] / self.split.white

    def _cut_out(self, pixels: Tensor) -> Tensor:
        side = self.augmentation.cutout
        if not side:
            return pixels

        def span(length: int) -> Tensor:
            start = self._draw(0, length - 1) - side // 2
            offset = torch.arange(length, device=self.device) - start
            return (offset >= 0) & (offset < side)

        blank = span(pixels.shape[1])[:, :, None] & span(pixels.shape[2])[:, None, :]
        return torch.where(blank[..., None], self.fill, pixels)
