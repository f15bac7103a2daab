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
from acatool.data.images import Images, ImageSource, Outline
from acatool.data.names import warn_of_twins
from acatool.data.pictures import ImageInfo, file_info, range_of, read_picture
from acatool.data.preprocessing import Preprocessing, warn_if_cropped
from acatool.data.seen import digests_of_groups
from acatool.data.stores import Streamed
from acatool.errors import UserError, brief
from acatool.plan.layers import Size
from acatool.plan.shape import LAYOUTS, layout_for

LARGEST_DEFAULT_SIDE = LAYOUTS["imagenet"].input.height
IMAGENET_CROP_FRACTION = 224 / 256
CHECKED_AT_ONCE = 1024

OnUnreadable = Callable[[str, str], None]  # is told a file's name and its fault


@dataclass(frozen=True, eq=False)
class Listing:
    """The image files of one split, class by class."""

    root: Path
    names: Any  # one array of bytes: a list of a million paths would be copied into every worker
    counts: dict[str, int]  # by class, in the order of `names`
    groups: Tensor | None = None  # a digest for each file, if a table gives them

    def path(self, row: int) -> Path:
        return self.root / os.fsdecode(self.names[row])


Listers = Mapping[str, Callable[[], Listing]]  # by split. Each lists its files on demand.


def make_listing(
    root: Path, files: Mapping[str, Sequence[Path]], groups: Mapping[Path, str] | None = None
) -> Listing:
    """List each class's paths, which are relative to the root."""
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
        group = found[min(expression.groups, 1)] if found else None
        if not group:
            raise UserError(f"--group-by {brief(pattern)} finds no group in {brief(path)}.")
        groups.append(group)
    return replace(listing, groups=digests_of_groups(groups))


def _info_or_fault(file: Path) -> ImageInfo | UserError:
    try:
        return file_info(file)
    except UserError as fault:
        return fault


def infos_or_faults(files: Sequence[Path]) -> Generator[ImageInfo | UserError, None, None]:
    """Decode the files in threads, and yield for each what it holds or why it is broken."""
    with ThreadPoolExecutor() as pool, progress("check", len(files)) as advance:
        for start in range(0, len(files), CHECKED_AT_ONCE):
            batch = files[start : start + CHECKED_AT_ONCE]
            yield from pool.map(_info_or_fault, batch)
            advance(len(batch))


def common_size(infos: Iterable[ImageInfo], preprocessing: Preprocessing) -> Size:
    """Choose the images' own size if they share one, else a square of up to 224 pixels."""
    sizes = [info.size for info in infos]
    sides = preprocessing.sides
    if sides is None:
        sides = sizes[0].height, sizes[0].width
        if any(size[1:] != sides for size in sizes) or max(sides) > LARGEST_DEFAULT_SIDE:
            side = min(median_low(min(size[1:]) for size in sizes), LARGEST_DEFAULT_SIDE)
            sides = side, side
    return Size(preprocessing.channels or max(size.channels for size in sizes), *sides)


def say_how_resized(infos: Sequence[ImageInfo], size: Size, preprocessing: Preprocessing) -> None:
    """Tell the user if images are resized unasked, or lose much by it."""
    sides = f"{size.height}×{size.width}"
    if preprocessing.sides is None and any(info.size[1:] != size[1:] for info in infos):
        say(f"The images are resized to {sides}; --image-size chooses another size.")
    warn_if_cropped(_outline(infos).size, size)


@dataclass(frozen=True)
class Files:
    listing: Listing
    size: Size
    preprocessing: Preprocessing
    is_thread_safe = True

    def read(self, row: int, crop: Tensor | None) -> Tensor:
        return read_picture(self.listing.path(row), self.size, self.preprocessing, crop)


def _outline(infos: Sequence[ImageInfo]) -> Outline:
    channels, heights, widths = zip(*(info.size for info in infos), strict=True)
    return Outline(Size(max(channels), median_low(heights), median_low(widths)), len(infos))


def _checked(
    listing: Listing, on_unreadable: OnUnreadable | None
) -> tuple[Listing, list[ImageInfo]]:
    """Decode every file. A broken one is refused, or else reported and left out."""
    infos, kept = [], np.ones(len(listing.names), bool)
    with closing(infos_or_faults([listing.path(row) for row in range(len(kept))])) as found:
        for row, each in enumerate(found):
            if isinstance(each, ImageInfo):
                infos.append(each)
            elif on_unreadable is None:
                raise each
            else:
                on_unreadable(os.fsdecode(listing.names[row]), str(each))
                kept[row] = False
    if kept.all():
        return listing, infos
    if not infos:
        raise UserError(f"no image of a split in {listing.root} can be read.")
    counts = Counter(np.repeat(list(listing.counts), list(listing.counts.values()))[kept].tolist())
    groups = None if listing.groups is None else listing.groups[kept]
    return Listing(listing.root, listing.names[kept], dict(counts), groups), infos


def _images(reader: Files, infos: list[ImageInfo], classes: Sequence[str]) -> Images:
    listing = reader.listing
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
        white=1 if reader.preprocessing.pixel_range else 255,
        names=listing.names,
        all_groups=listing.groups,
        all_digests=torch.tensor([info.digests for info in infos]),
    ).kept_if_small()


def open_listings(
    name: str,
    listers: Listers,
    preprocessing: Preprocessing,
    for_testing: bool = False,
    on_unreadable: OnUnreadable | None = None,
) -> ImageSource:
    """Open the files that are listed for `train`, and perhaps for `val` and `test`."""
    listed = cache(lambda split: _grouped_by(listers[split](), preprocessing.group_by))
    checked = cache(lambda split: _checked(listed(split), on_unreadable))
    warn_of_twins(list(listed("train").counts))
    # A class whose files are all left out is no class.
    classes = tuple((checked("train")[0] if on_unreadable else listed("train")).counts)

    def read_as(asked: Preprocessing) -> ImageSource:
        if for_testing and asked.sides and asked.channels:  # the training files need not be read
            size, pixel_range, outline = Size(asked.channels, *asked.sides), asked.pixel_range, None
        else:
            _, infos = checked("train")
            size, outline = common_size(infos, asked), _outline(infos)
            pixel_range = range_of(infos, asked, for_testing)
        # Training images stay whole for the random crop, and so does a test held out of them.
        zooms = layout_for(size) == "imagenet" and len(listers) > 1
        fraction = asked.crop_fraction or (IMAGENET_CROP_FRACTION if zooms else 1)
        found = replace(asked, classes=classes, crop_fraction=fraction, pixel_range=pixel_range)

        def open_split(split: str) -> Images:
            listing, infos = checked(split)
            if split == "train" and not for_testing:
                say_how_resized(infos, size, asked)
                own = replace(found, crop_fraction=1)
            else:
                own = replace(found, pixel_range=range_of(infos, found, for_testing))
            return _images(Files(listing, size, own), infos, classes)

        splits = {split: cache(partial(open_split, split)) for split in listers}
        return ImageSource(
            name=name, preprocessing=found, splits=splits, of_files=outline, reopen=read_as
        )

    return read_as(preprocessing)
