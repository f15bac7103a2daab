"""Image files with their classes, however they were listed."""

import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acatool.console import progress, say
from acatool.data.collection import Collection, Outline
from acatool.data.identity import digests_of_groups
from acatool.data.images import Images
from acatool.data.names import warn_of_twins
from acatool.data.pictures import ImageInfo, file_info, range_of, read_picture
from acatool.data.reading import Reading, warn_if_cropped
from acatool.data.stores import Streamed
from acatool.errors import UserError, brief
from acatool.plan.layers import Size
from acatool.plan.shape import LAYOUTS, layout_for

LARGEST_DEFAULT_SIDE = LAYOUTS["imagenet"].input.height
IMAGENET_CROP_FRACTION = 224 / 256
CHECKED_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Listing:
    root: Path
    names: Any  # one array of bytes: a list of a million paths would be copied into every worker
    counts: dict[str, int]  # by class, in the order of `names`
    groups: Tensor | None = None  # a digest for each file, if a table gives them

    def path(self, row: int) -> Path:
        return self.root / os.fsdecode(self.names[row])


def make_listing(
    root: Path, files: Mapping[str, Sequence[Path]], groups: Mapping[Path, str] | None = None
) -> Listing:
    """From each class's paths, which are relative to the root."""
    paths = [file for own in files.values() for file in own]
    counts = {name: len(own) for name, own in files.items()}
    digests = digests_of_groups(groups[path] for path in paths) if groups else None
    return Listing(root, np.array(list(map(os.fsencode, paths))), counts, digests)


def _grouped_by(listing: Listing, pattern: str | None) -> Listing:
    """A file's group is the first capture of the pattern in its path, or else the whole match."""
    if pattern is None:
        return listing
    try:
        expression = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"--group-by {brief(pattern)} is no regular expression: {error}.") from None
    groups = []
    for name in listing.names:
        path = Path(os.fsdecode(name)).as_posix()
        found = expression.search(path)
        if not (group := found and found[min(expression.groups, 1)]):
            raise UserError(f"--group-by {brief(pattern)} finds no group in {brief(path)}.")
        groups.append(group)
    return replace(listing, groups=digests_of_groups(groups))


def _info_or_fault(file: Path) -> ImageInfo | UserError:
    try:
        return file_info(file)
    except UserError as fault:
        return fault


def infos_or_faults(files: Sequence[Path]) -> Generator[ImageInfo | UserError, None, None]:
    with ThreadPoolExecutor() as pool, progress("check", len(files)) as advance:
        for start in range(0, len(files), CHECKED_AT_ONCE):
            batch = files[start : start + CHECKED_AT_ONCE]
            yield from pool.map(_info_or_fault, batch)
            advance(len(batch))


def file_infos(files: Sequence[Path]) -> list[ImageInfo]:
    infos = []
    with closing(infos_or_faults(files)) as found:
        for each in found:
            if isinstance(each, UserError):
                raise each
            infos.append(each)
    return infos


def common_size(infos: Iterable[ImageInfo], reading: Reading) -> Size:
    """Their own size if they share one, else a square of the median shorter side, up to 224."""
    sizes = [info.size for info in infos]
    sides = reading.sides
    if sides is None:
        sides = sizes[0].height, sizes[0].width
        if any(size[1:] != sides for size in sizes) or max(sides) > LARGEST_DEFAULT_SIDE:
            side = min(median_low(min(size[1:]) for size in sizes), LARGEST_DEFAULT_SIDE)
            sides = side, side
    return Size(reading.channels or max(size.channels for size in sizes), *sides)


def say_how_resized(infos: Sequence[ImageInfo], size: Size, reading: Reading) -> None:
    sides = f"{size.height}×{size.width}"
    if reading.sides is None and any(info.size[1:] != size[1:] for info in infos):
        say(f"The images are resized to {sides}; --image-size chooses another size.")
    warn_if_cropped(_outline(infos).size, size)


@dataclass(frozen=True)
class Files:
    listing: Listing
    size: Size
    reading: Reading
    is_thread_safe = True

    def read(self, row: int, crop: Tensor | None) -> Tensor:
        return read_picture(self.listing.path(row), self.size, self.reading, crop)


def _infos_of(listing: Listing) -> list[ImageInfo]:
    return file_infos([listing.path(row) for row in range(len(listing.names))])


def _readable(
    listing: Listing, tell: Callable[[str, str], None]
) -> tuple[Listing, list[ImageInfo]]:
    found = list(infos_or_faults([listing.path(row) for row in range(len(listing.names))]))
    for name, each in zip(listing.names, found, strict=True):
        if isinstance(each, UserError):
            tell(os.fsdecode(name), str(each))
    kept = np.array([isinstance(each, ImageInfo) for each in found])
    if not kept.any():
        raise UserError(f"no image of a split in {listing.root} can be read.")
    counts = Counter(np.repeat(list(listing.counts), list(listing.counts.values()))[kept].tolist())
    groups = None if listing.groups is None else listing.groups[kept]
    infos = [each for each in found if isinstance(each, ImageInfo)]
    return Listing(listing.root, listing.names[kept], dict(counts), groups), infos


def _images(
    listing: Listing, infos: list[ImageInfo], classes: Sequence[str], reader: Files
) -> Images:
    numbers = {name: number for number, name in enumerate(classes)}
    if strangers := [name for name in listing.counts if name not in numbers]:
        raise UserError(
            f"the class {brief(strangers[0])} of {listing.root} has no training images. "
            "Add some, or remove the class."
        )
    labels = torch.tensor([numbers[name] for name in listing.counts])
    return Streamed(
        reader=reader,
        rows=torch.arange(len(infos)),
        labels=labels.repeat_interleave(torch.tensor(list(listing.counts.values()))),
        size=reader.size,
        white=1 if reader.reading.pixel_range else 255,
        names=listing.names,
        all_groups=listing.groups,
        all_digests=torch.tensor([info.digests for info in infos]),
    ).kept_if_small()


def open_listings(
    name: str, listers: Mapping[str, Callable[[], Listing]], reading: Reading
) -> Collection:
    """`listers` has `train`, and perhaps `val` and `test`."""
    listing = cache(lambda split: _grouped_by(listers[split](), reading.hints.group_by))
    warn_of_twins(list(listing("train").counts))
    if reading.on_unreadable is None:
        infos = cache(lambda split: _infos_of(listing(split)))
        return _collection(name, list(listers), listing, infos, reading)
    checked = {split: _readable(listing(split), reading.on_unreadable) for split in listers}
    return _collection(
        name,
        list(listers),
        lambda split: checked[split][0],
        lambda split: checked[split][1],
        reading,
    )


def _outline(infos: Sequence[ImageInfo]) -> Outline:
    channels, heights, widths = zip(*(info.size for info in infos), strict=True)
    return Outline(Size(max(channels), median_low(heights), median_low(widths)), len(infos))


def _collection(
    name: str,
    splits: Sequence[str],
    listing: Callable[[str], Listing],
    infos: Callable[[str], list[ImageInfo]],
    reading: Reading,
) -> Collection:
    classes = tuple(listing("train").counts)
    if reading.for_testing and reading.sides and reading.channels:  # the rest need not be read
        size, pixel_range = Size(reading.channels, *reading.sides), reading.pixel_range
    else:
        size, pixel_range = common_size(infos("train"), reading), range_of(infos("train"), reading)
    # Training images stay whole for the random crop, and so does a test split held out of them.
    zooms = layout_for(size) == "imagenet" and len(splits) > 1
    fraction = reading.crop_fraction or (IMAGENET_CROP_FRACTION if zooms else 1)

    def open_split(split: str) -> Images:
        is_trained_on = split == "train" and not reading.for_testing
        if is_trained_on:
            say_how_resized(infos(split), size, reading)
        own_range = pixel_range
        if not is_trained_on:
            own_range = range_of(infos(split), replace(reading, pixel_range=pixel_range))
        own = replace(
            reading, crop_fraction=1 if is_trained_on else fraction, pixel_range=own_range
        )
        return _images(listing(split), infos(split), classes, Files(listing(split), size, own))

    openers = {split: cache(partial(open_split, split)) for split in splits}
    return Collection(
        name=name,
        classes=classes,
        open_train=openers["train"],
        open_validation=openers.get("val"),
        open_test=openers.get("test"),
        crop_fraction=fraction,
        pixel_range=pixel_range,
        of_files=None if reading.for_testing else _outline(infos("train")),
        reopen=partial(_collection, name, splits, listing, infos),
    )
