"""A folder of class folders, with or without train/, val/ and test/ above them."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
import torch
from PIL import ExifTags
from torch import Tensor

from acatool.console import progress, say
from acatool.data.pictures import SUFFIXES, is_grey, opened, read_picture
from acatool.data.splits import Data, Images, assemble
from acatool.data.stores import Streamed
from acatool.errors import UserError, brief
from acatool.plan.layers import Size
from acatool.plan.shape import LAYOUTS, layout_for

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
LARGEST_DEFAULT_SIDE = LAYOUTS["imagenet"].input.height
IMAGENET_CROP_FRACTION = 224 / 256
MAX_DEPTH, CHECKED_AT_ONCE = 8, 1024  # folders below a class folder; images


def _visible(folder: Path) -> list[Path]:
    entries = (
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith((".", "__MACOSX", "@eaDir"))
    )
    return sorted(entries, key=_class_name)


def _class_name(folder: Path) -> str:
    """macOS stores an accent as a character of its own."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="replace"))


def image_files(folder: Path, room: int = MAX_DEPTH) -> Iterator[Path]:
    if not room:
        raise UserError(f"{folder} is more than {MAX_DEPTH} folders deep. Does a link loop?")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from image_files(entry, room - 1)
        elif entry.suffix.lower() in SUFFIXES:
            yield entry


@dataclass(frozen=True)
class Listing:
    root: Path
    names: Any  # one array of bytes: a list of a million paths would be copied into every worker
    counts: dict[str, int]  # by class, in the order of `names`

    def path(self, row: int) -> Path:
        return self.root / os.fsdecode(self.names[row])


def _list(root: Path, folder: Path) -> Listing:
    classes: dict[str, list[bytes]] = {}
    for each in filter(Path.is_dir, _visible(folder)):
        if files := [os.fsencode(file.relative_to(root)) for file in image_files(each)]:
            classes.setdefault(_class_name(each), []).extend(files)
        else:
            say(f"{each} holds no images, so it is not a class.")
    if not classes:
        raise UserError(
            f"{folder} holds no class folders with images. Put each class's images in a folder "
            f"named after it, as in {folder / 'cat' / '1.jpg'}."
        )
    names = np.array([name for files in classes.values() for name in files])
    return Listing(root, names, {name: len(files) for name, files in classes.items()})


def _look_at(path: Path) -> tuple[bool, int, int]:
    """Decode it all, so that a file that is cut short is found now."""
    with opened(path) as image:
        width, height = image.size
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) in range(5, 9)
        image.draft(None, (1, 1))
        image.load()
        return (is_grey(image), width, height) if turned else (is_grey(image), height, width)


def _survey(listing: Listing) -> Counter[tuple[bool, int, int]]:
    """How many images are grey or not, by height and width."""
    kinds: Counter[tuple[bool, int, int]] = Counter()
    rows = range(len(listing.names))
    with ThreadPoolExecutor() as pool, progress("check", len(rows[::CHECKED_AT_ONCE])) as advance:
        for start in rows[::CHECKED_AT_ONCE]:
            kinds.update(pool.map(_look_at, map(listing.path, rows[start:][:CHECKED_AT_ONCE])))
            advance()
    return kinds


def common_size(kinds: Iterable[tuple[bool, int, int]], sides: tuple[int, int] | None) -> Size:
    """Their own size if they share one, else a square of the median shorter side, up to 224."""
    listed = list(kinds)
    found = {(height, width) for _, height, width in listed}
    if sides is None:
        sides = next(iter(found))
        if len(found) > 1 or max(sides) > LARGEST_DEFAULT_SIDE:
            side = min(median_low(min(h, w) for _, h, w in listed), LARGEST_DEFAULT_SIDE)
            sides = side, side
            say(f"The images are resized to {side}×{side}; --image-size chooses another size.")
    return Size(1 if all(grey for grey, _, _ in listed) else 3, *sides)


@dataclass(frozen=True)
class Files:
    listing: Listing
    size: Size
    crop_fraction: float

    def read(self, row: int, crop: Tensor | None) -> Tensor:
        return read_picture(self.listing.path(row), self.size, self.crop_fraction, crop)


def _images(listing: Listing, classes: Sequence[str], size: Size, crop_fraction: float) -> Images:
    numbers = {name: number for number, name in enumerate(classes)}
    labels = torch.tensor([numbers[name] for name in listing.counts])
    return Streamed(
        reader=Files(listing, size, crop_fraction),
        rows=torch.arange(len(listing.names)),
        labels=labels.repeat_interleave(torch.tensor(list(listing.counts.values()))),
        size=size,
        white=255,
        names=listing.names,
    ).kept_if_small()


def _split_folders(root: Path) -> dict[str, Path]:
    folders = [folder for folder in _visible(root) if folder.is_dir()]
    splits = {SPLIT_NAMES[f.name.lower()]: f for f in folders if f.name.lower() in SPLIT_NAMES}
    # A class may be called train. A split holds folders, and a class holds images.
    nested = any(child.is_dir() for folder in splits.values() for child in _visible(folder))
    if not splits or (not nested and len(splits) < len(folders)):
        return {"train": root}
    if "train" not in splits:
        raise UserError(
            f"{root} has {', '.join(f.name for f in splits.values())} but no train folder."
        )
    return splits


def open_folder(root: Path, sides: tuple[int, int] | None) -> Data:
    folders = _split_folders(root)
    train = _list(root, folders["train"])
    classes, size = list(train.counts), common_size(_survey(train).elements(), sides)
    # Training images stay whole for the random crop, and so does a test split held out of them.
    zooms = layout_for(size) == "imagenet" and len(folders) > 1
    fraction = IMAGENET_CROP_FRACTION if zooms else 1

    def open_split(name: str) -> Images:
        listing = _list(root, folders[name])
        if strangers := [each for each in listing.counts if each not in train.counts]:
            raise UserError(
                f"the class {brief(strangers[0])} is in {folders[name]} but has no images in "
                f"{folders['train']}. Add some there, or remove the class."
            )
        _survey(listing)
        return _images(listing, classes, size, fraction)

    data = assemble(
        str(root.resolve()),
        classes,
        _images(train, classes, size, 1),
        open_split("val") if "val" in folders else None,
        (lambda: open_split("test")) if "test" in folders else None,
    )
    return replace(data, crop_fraction=fraction)
