"""An epoch's training batches, each augmented on its device, differently for each image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.data.images import Images

Batch = tuple[Tensor, Tensor]  # N×C×H×W pixels in [0, 1], channels-last, and their labels

CROP_DRAWS, LEAST_AREA, MOST_STRETCH = 4, 0.08, 4 / 3
MOST_TURN, MOST_ZOOM, MOST_SQUEEZE = math.radians(15), 1.2, 1.12  # of a warp, either way
LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Augmentation:
    """What is done to training images. The functions below take N×H×W×C batches."""

    crop_padding: int = 0  # pad with this many black pixels, then crop back at random
    flip: bool = False
    cutout: int = 0  # the side of a square to blank
    fill: Sequence[float] = (0.0,)  # the blank's colour: the mean, which normalises to 0
    resized_crop: bool = False
    jitter: float = 0  # of brightness, contrast and saturation; half of it for the hue
    brightness: float = 0  # how much it and the contrast change
    warp: float = 0  # the share of the images that are turned, zoomed and squeezed a little
    mirrors: bool = False  # pad with the image's reflection, in place of black
    alternates: bool = False  # flip each image in every other epoch, and not at random


def crop_boxes(draws: Tensor, aspect: float) -> Tensor:
    """Turn draws into left, top, width and height, as shares of an image of that aspect."""
    area, stretch, left, top = draws.unbind(-1)
    area = LEAST_AREA + (1 - LEAST_AREA) * area
    stretch = MOST_STRETCH ** (2 * stretch - 1) / aspect
    width, height = (area * stretch).sqrt().clamp(max=1), (area / stretch).sqrt().clamp(max=1)
    return torch.stack([left * (1 - width), top * (1 - height), width, height], -1)


def crop_and_resize(images: Tensor, draws: Tensor | None = None) -> Tensor:
    """Take a random crop of each image, and resize it to the image's size."""
    count, height, width, channels = images.shape
    draws = torch.rand(count, CROP_DRAWS, device=images.device) if draws is None else draws
    boxes = crop_boxes(draws, width / height)
    centres = 2 * boxes[:, :2] + boxes[:, 2:] - 1
    maps = torch.cat([boxes[:, 2:].diag_embed(), centres[..., None]], 2)
    grid = F.affine_grid(maps, [count, channels, height, width], align_corners=False)
    planes = images.permute(0, 3, 1, 2).float()
    planes = F.grid_sample(planes, grid, "bilinear", "border", align_corners=False)
    return planes.permute(0, 2, 3, 1)


def warped(pixels: Tensor, draws: Tensor) -> Tensor:
    """Turn, zoom and squeeze each image about its centre, by three `draws` from -1 to 1."""
    count, height, width, channels = pixels.shape
    angle, zoom, squeeze = MOST_TURN * draws[0], MOST_ZOOM ** draws[1], MOST_SQUEEZE ** draws[2]
    cos, sin, zero = zoom * angle.cos(), zoom * angle.sin(), torch.zeros_like(angle)
    aspect = width / height  # a grid's sides both run from -1 to 1
    maps = torch.stack([cos * squeeze, -sin / aspect, zero, sin * aspect, cos / squeeze, zero], 1)
    size = [count, channels, height, width]
    grid = F.affine_grid(maps.view(count, 2, 3), size, align_corners=False)
    planes = pixels.permute(0, 3, 1, 2)
    planes = F.grid_sample(planes, grid, "bilinear", "reflection", align_corners=False)
    return planes.permute(0, 2, 3, 1)


def _whole(images: Tensor, low: int, high: int) -> Tensor:
    """A column with one number from `low` to `high` for each image."""
    return torch.randint(low, high + 1, (len(images), 1), device=images.device)


def _reflected(places: Tensor, length: int) -> Tensor:
    last = length - 1
    return (last - (last - places.abs()).abs()).clamp(min=0)


def shift_and_flip(
    images: Tensor, padding: int, flip: bool | Tensor, mirrors: bool = False
) -> Tensor:
    """Shift and flip at random, in one gather. `flip` may say which images to flip."""
    count, height, width, _ = images.shape
    rows = torch.arange(height, device=images.device) + _whole(images, -padding, padding)
    columns = torch.arange(width, device=images.device) + _whole(images, -padding, padding)
    if flip is not False:
        flipped = _whole(images, 0, 1).bool() if flip is True else flip[:, None]
        columns = torch.where(flipped, columns.flip(1), columns)
    rows, columns = rows[:, :, None], columns[:, None, :]
    each = torch.arange(count, device=images.device)[:, None, None]
    if mirrors:
        return images[each, _reflected(rows, height), _reflected(columns, width)]
    near_rows, near_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    inside = (rows == near_rows) & (columns == near_columns)
    return images[each, near_rows, near_columns] * inside[..., None]


def cut_out(pixels: Tensor, side: int, fill: Tensor) -> Tensor:
    """Blank a random square of each image, which may overhang its edge."""

    def span(length: int) -> Tensor:
        start = _whole(pixels, 0, length - 1) - side // 2
        offset = torch.arange(length, device=pixels.device) - start
        return (offset >= 0) & (offset < side)

    blank = span(pixels.shape[1])[:, :, None] & span(pixels.shape[2])[:, None, :]
    return torch.where(blank[..., None], fill, pixels)


def grey(pixels: Tensor) -> Tensor:
    """Turn colour images into one channel of brightness."""
    if pixels.shape[3] != len(LUMA):
        return pixels
    red, green, blue = (share * pixels[..., i, None] for i, share in enumerate(LUMA))
    return red + green + blue


def relit(pixels: Tensor, amount: float) -> Tensor:
    """Vary brightness and contrast, as another light or exposure does."""
    gain, contrast = 1 + amount * (
        2 * torch.rand(2, len(pixels), 1, 1, 1, device=pixels.device) - 1
    )
    mean = pixels.mean((1, 2, 3), keepdim=True)
    return torch.addcmul(gain * (1 - contrast) * mean, pixels, gain * contrast).clamp_(0, 1)


def jittered(pixels: Tensor, amount: float) -> Tensor:
    """Vary brightness, contrast, saturation and then hue, as a turn about the grey axis."""
    draws = amount * (2 * torch.rand(4, len(pixels), 1, 1, 1, device=pixels.device) - 1)
    brightness, contrast, saturation, hue = draws.unbind()
    pixels = (pixels * (1 + brightness)).clamp(0, 1)
    pixels = pixels.lerp(grey(pixels).mean((1, 2, 3), keepdim=True), -contrast).clamp(0, 1)
    if pixels.shape[3] != len(LUMA):
        return pixels
    pixels = pixels.lerp(grey(pixels), -saturation).clamp(0, 1)
    axis, angle = pixels.mean(3, keepdim=True), math.pi * hue
    across = (pixels.roll(1, 3) - pixels.roll(-1, 3)) / math.sqrt(3)
    return (axis + (pixels - axis) * angle.cos() + across * angle.sin()).clamp(0, 1)


class Batches:
    """Yields batches in a new order each time. All are full, so a step has fixed shapes.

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
        """Augment stored images. Flips alternate only if their `index` in the split is known."""
        plan = self.augmentation
        flip: bool | Tensor = plan.flip
        if plan.flip and plan.alternates and index is not None:
            flip = self.starts_flipped[index] ^ bool(self.epoch % 2)
        shifted = shift_and_flip(images, plan.crop_padding, flip, plan.mirrors)
        pixels = shifted / self.split.white
        count = round(plan.warp * len(pixels))  # the first, since their order is random
        if count:
            draws = 2 * torch.rand(3, count, device=pixels.device) - 1
            pixels[:count] = warped(pixels[:count], draws)
        if plan.brightness:
            pixels = relit(pixels, plan.brightness)
        if plan.jitter:
            pixels = jittered(pixels, plan.jitter)
        if plan.cutout:
            pixels = cut_out(pixels, plan.cutout, self.fill)
        return pixels.permute(0, 3, 1, 2)
