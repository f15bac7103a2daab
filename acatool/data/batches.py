"""An epoch's training batches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from acatool import ranks
from acatool.data.augmentation import Augmentation, cut_out, jittered, shift_and_flip, warped
from acatool.data.images import Images

Batch = tuple[Tensor, Tensor]  # N×C×H×W pixels in [0, 1], channels-last, and their labels


class Batches:
    """In a new order each time. All are full, so a step has fixed shapes.

    `batch_size` is over all ranks, and each rank gets its part of every batch. A stream that is
    not `shared` gives whole batches, and waits for no other rank.
    """

    def __init__(
        self,
        split: Images,
        batch_size: int,
        augmentation: Augmentation,
        device: torch.device,
        *,
        shared: bool = True,
    ) -> None:
        self.split, self.batch_size, self.augmentation = split.to(device), batch_size, augmentation
        self.device, self.shared = device, shared
        self.fill = torch.tensor(augmentation.fill, device=device)
        self.epoch = 0  # the loop sets it
        coins = torch.rand(len(split), generator=torch.Generator().manual_seed(0))
        self.starts_flipped = (coins < 0.5).to(device)

    def __len__(self) -> int:
        return len(self.split) // self.batch_size

    def __iter__(self) -> Iterator[Batch]:
        order = torch.randperm(len(self.split), device=self.device)
        whole = order[: len(self) * self.batch_size].view(len(self), self.batch_size)
        if self.shared:
            by_rank = ranks.follow_leader(whole).unflatten(1, (ranks.count(), -1))
            whole = by_rank[:, ranks.own()]
        own = whole.unbind()
        fetched = self.split.fetch(own, resized_crop=self.augmentation.resized_crop)
        for index, images in zip(own, fetched, strict=True):
            yield self.augmented(images, index), self.split.labels[index]

    def augmented(self, images: Tensor, index: Tensor | None = None) -> Tensor:
        """Flips can alternate only if the images' `index` in the split is known."""
        plan = self.augmentation
        flip: bool | Tensor = plan.flip
        if plan.flip and plan.alternates and index is not None:
            flip = self.starts_flipped[index] ^ bool(self.epoch % 2)
        shifted = shift_and_flip(images, plan.crop_padding, flip, plan.mirrors)
        pixels = shifted / self.split.white
        if count := round(plan.warp * len(pixels)):  # the first, since their order is random
            draws = 2 * torch.rand(3, count, device=pixels.device) - 1
            pixels[:count] = warped(pixels[:count], draws)
        if plan.jitter:
            pixels = jittered(pixels, plan.jitter)
        if plan.cutout:
            pixels = cut_out(pixels, plan.cutout, self.fill)
        return pixels.permute(0, 3, 1, 2)
