"""Where images are kept: in one tensor, which may lie on disk, or in files that workers read."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from acatool import ranks
from acatool.console import progress
from acatool.data.batches import CROP_DRAWS, crop_and_resize, grey
from acatool.data.images import Images
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import digests_of
from acatool.errors import UserError
from acatool.files import writable_cache
from acatool.plan.layers import Size

MAX_RESIDENT_BYTES = 2**30  # more stays on the host: arrays as they are, and files on disk
MAX_RESIZED_BYTES = 16 * 2**30
MAX_WORKERS, LEAST_FOR_WORKERS = 16, 512
# Elsewhere threads read the files: a spawned process would run the user's script again.
FORKS = sys.platform == "linux"

# Gives a row's H×W×C image, or with draws the random resized crop that they choose.
Reader = Callable[[int, Tensor | None], Tensor]


@dataclass(frozen=True, kw_only=True)
class Resident(Images):
    """Images that are held in one tensor."""

    store: Tensor  # N×H×W×C, usually uint8, so that a batch comes out channels-last

    def to(self, device: torch.device) -> Images:
        moved = replace(self, rows=self.rows.to(device), labels=self.labels.to(device))
        if device.type == "cpu" or len(self) * self.store[0].nbytes > MAX_RESIDENT_BYTES:
            return replace(moved, rows=self.rows)
        own = self.store[self.rows].to(device)
        rows = torch.arange(len(self), device=device)
        return replace(
            moved,
            store=own,
            rows=rows,
            all_digests=self.digests(),
            all_groups=self.groups(),
            all_clusters=None,
            all_thumbnails=None,
            names=None,
        )

    def fetch(self, batches: Sequence[Tensor], *, resized_crop: bool = False) -> Iterator[Tensor]:
        for index in batches:
            images = self.store[self.rows[index.to(self.rows.device)]].to(self.labels.device)
            yield crop_and_resize(images) if resized_crop else images


def resident(
    store: Tensor, labels: Tensor, white: float, digests: Tensor | None = None
) -> Resident:
    """Wrap a tensor of images. Pass the `digests` of the originals if it has changed them."""
    count, height, width, channels = store.shape
    return Resident(
        store=store.contiguous(),
        rows=torch.arange(count),
        labels=labels.long(),
        size=Size(channels, height, width),
        white=white,
        all_digests=digests_of(store.numpy()) if digests is None else digests,
    )


def in_colours(images: Tensor, channels: int) -> Tensor:
    """Turn N×H×W×C images from grey to colour, or back."""
    own = images.shape[3]
    if own == channels:
        return images
    if (own, channels) == (1, 3):
        return images.expand(-1, -1, -1, channels)
    if (own, channels) == (3, 1):
        values = grey(images.float())
        return values if images.is_floating_point() else values.round().to(images.dtype)
    raise UserError(f"the images have {own} channels, and {channels} are needed.")


def as_read(split: Images, preprocessing: Preprocessing) -> Images:
    """Bring arrays to the size and colours that are asked for. Files are read so from the start."""
    size = preprocessing.size_for(split.size)
    if size == split.size or not isinstance(split, Resident):
        return split
    store = in_colours(resized(split.store[split.rows], size, preprocessing), size.channels)
    changed = resident(store, split.labels, split.white, split.digests())
    return replace(
        changed,
        names=split.members(),
        all_groups=split.groups(),
        all_clusters=split.units(),
        all_thumbnails=split.thumbnails(),
    )


def resized(images: Tensor, size: Size, preprocessing: Preprocessing) -> Tensor:
    """Resize N×H×W×C images, whole or their centres, keeping their type and their channels."""
    _, height, width = size
    count, old_height, old_width, channels = images.shape
    if (old_height, old_width) == (height, width):
        return images
    if count * height * width * channels * images.element_size() > MAX_RESIZED_BYTES:
        raise UserError(f"at {height}×{width} the images take over 16 GiB. Lower --image-size.")
    if not preprocessing.stretches:
        scale = min(old_height / height, old_width / width)
        top, left = int(old_height - scale * height) // 2, int(old_width - scale * width) // 2
        images = images[:, top : old_height - top, left : old_width - left]
    planes = images.permute(0, 3, 1, 2)
    scaled = F.interpolate(planes, (height, width), mode="bilinear", antialias=True)
    return scaled.permute(0, 2, 3, 1)


def _read_batch(
    read: Reader, threads: int, order: tuple[Tensor, int | None]
) -> NDArray[Any] | UserError:
    """Read a batch's rows. A refusal is returned, or the loader would wrap it in a trace.

    An array leaves a worker through a pipe. A tensor would need /dev/shm, which may be tiny.
    """
    rows, crop_seed = order
    crops: Sequence[Tensor | None] = [None] * len(rows)
    if crop_seed is not None:
        generator = torch.Generator().manual_seed(crop_seed)
        crops = torch.rand(len(rows), CROP_DRAWS, generator=generator).unbind()
    try:
        with ThreadPoolExecutor(threads) as pool:
            each = pool.map if threads > 1 else map
            return torch.stack(list(each(read, rows.tolist(), crops))).numpy(force=True)
    except UserError as error:
        return error


@dataclass(frozen=True, kw_only=True)
class Streamed(Images):
    """Images that are read anew for each batch."""

    read: Reader
    is_thread_safe: bool

    def to(self, device: torch.device) -> Images:
        return replace(self, labels=self.labels.to(device))

    def fetch(self, batches: Sequence[Tensor], *, resized_crop: bool = False) -> Iterator[Tensor]:
        if not batches:
            return
        # Seeded here, so that the result does not depend on the number of workers.
        seeds: list[int | None] = [None] * len(batches)
        if resized_crop:
            seeds = torch.randint(2**62, (len(batches),)).tolist()
        rows = self.rows[torch.cat([*batches]).cpu()]  # one read from the device for all
        orders: Any = list(zip(rows.split([len(each) for each in batches]), seeds, strict=True))
        device, many = self.labels.device, len(rows) >= LEAST_FOR_WORKERS
        workers = min(_cores(), MAX_WORKERS) if many else 0
        threads = max(workers, 1) if self.is_thread_safe and not FORKS else 1
        processes = workers if FORKS else 0
        loader: DataLoader[Any] = DataLoader(
            orders,
            batch_size=None,
            collate_fn=partial(_read_batch, self.read, threads),
            num_workers=processes,
            multiprocessing_context="fork" if processes else None,
            generator=torch.Generator(),  # leaves the run's random numbers alone
        )
        for images in loader:
            if isinstance(images, UserError):
                raise images
            yield torch.from_numpy(images).to(device, non_blocking=True)

    def kept(self, *, on_disk: bool) -> Images:
        """Read all images once, into memory if they fit. Else they may be kept `on_disk`."""
        size = len(self), self.size.height, self.size.width, self.size.channels
        most_bytes = prod(size) * (1 if self.white == 255 else 4)
        is_large = most_bytes > MAX_RESIDENT_BYTES
        if is_large and not (on_disk and has_room_for(most_bytes)):
            return self
        batches, store = torch.split(torch.arange(len(self)), 256), None
        with progress("read", len(batches)) as advance:
            for rows, images in zip(batches, self.fetch(batches), strict=True):
                if store is None:
                    store = _mapped(size, images) if is_large else images.new_empty(size)
                store[rows] = images
                advance()
        assert store is not None
        kept = resident(store, self.labels, self.white, self.digests())
        return replace(
            kept, names=self.names, all_groups=self.groups(), all_thumbnails=self.all_thumbnails
        )


def has_room_for(count: int) -> bool:
    """Say whether so many bytes would leave at least half of the cache's free space."""
    return 2 * count * ranks.on_this_machine() <= shutil.disk_usage(writable_cache()).free


def _mapped(size: tuple[int, ...], like: Tensor) -> Tensor:
    """Return a tensor that lies in a file in the cache. The file has no name, and ends with it."""
    with tempfile.TemporaryFile(dir=writable_cache()) as file:
        if sys.platform == "linux":  # else a disk that fills up later would kill the process
            os.posix_fallocate(file.fileno(), 0, prod(size) * like.element_size())
        return torch.from_numpy(np.memmap(file, like.numpy().dtype, "w+", shape=size))


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // ranks.on_this_machine(), 1)


def joined(parts: Sequence[Images]) -> Images:
    """Put the parts one after the other. Those of several stores are copied into one."""
    first, labels = parts[0], torch.cat([part.labels for part in parts])
    if all(part.all_digests is first.all_digests for part in parts):
        return replace(first, rows=torch.cat([part.rows for part in parts]), labels=labels)
    are_bytes = all(part.white == 255 for part in parts)
    if len(labels) * prod(first.size) * (1 if are_bytes else 4) > MAX_RESIZED_BYTES:
        raise UserError("together these images take over 16 GiB. Give fewer, or smaller ones.")
    chunks = (pixels.permute(0, 2, 3, 1) for part in parts for pixels, _ in part.chunks())
    store = torch.cat(
        [(255 * each).round().clamp(0, 255).byte() if are_bytes else each for each in chunks]
    )
    digests = torch.cat([part.digests() for part in parts])
    whole = resident(store, labels, 255 if are_bytes else 1, digests)
    groups = [part.all_groups[part.rows.cpu()] for part in parts if part.all_groups is not None]
    return replace(whole, all_groups=torch.cat(groups)) if len(groups) == len(parts) else whole
