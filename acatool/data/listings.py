"""Image files with their classes: listing those of class folders, and opening any listing."""

import math
import os
import re
import shutil
import tempfile
import time
import unicodedata
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from pathlib import Path
from statistics import median_low
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from acatool.console import progress, say, warn
from acatool.data.images import Images, ImageSource, Outline
from acatool.data.names import USUAL_SPLIT_NAMES, check_spellings, numbered, split_named
from acatool.data.pictures import (
    ImageInfo,
    file_info,
    holds_picture,
    is_picture,
    range_of,
    read_picture,
    thumbnails_in,
)
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import digests_of_groups
from acatool.data.stores import Streamed
from acatool.errors import UserError, brief
from acatool.plan.layers import Size
from acatool.plan.shape import LAYOUTS, layout_for

LARGEST_DEFAULT_SIDE = LAYOUTS["imagenet"].input.height
IMAGENET_CROP_FRACTION = 224 / 256
MOST_DRAFTS = 2000  # about a gigabyte
CHECKED_AT_ONCE = 1024
PACE_SECONDS = 2  # of reading, after which its whole length is estimated
MAX_DEPTH = 8  # folders below a class folder, or below one in which a table's files are sought
HIDDEN = (".", "__MACOSX", "@eaDir")
NOT_PICTURES = (
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".jsonl",
    ".json",
    ".xml",
    ".yaml",
    ".db",
    ".ini",
    ".xmp",
    ".aae",
)
# Images in formats that are not read.
OTHER_PICTURES = (
    r"\.(hei[cf]|hif|jxl|jp2|j2k|tga|psd|svg|exr|dcm|dicom|fits|dng|cr[23]|nef|arw|raf)"
)
MASK_WORD = r"masks?|seg|segmentations?|gt"
IMAGE_WORD = r"images?|imgs?"

OnUnreadable = Callable[[str, str], None]  # is told a file's name and its fault


@dataclass(frozen=True, eq=False)
class Listing:
    """The image files of one split, class by class."""

    root: Path
    names: Any  # one array of bytes: a list of a million paths would be copied into every worker
    labels: Sequence[str]
    groups: Tensor | None = None  # a digest for each file, if a table gives them

    def path(self, row: int) -> Path:
        """Return where a file is."""
        return self.root / os.fsdecode(self.names[row])

    def labelled(self) -> dict[bytes, str]:
        """Return each file's class."""
        return dict(zip(self.names, self.labels, strict=True))


Listers = Mapping[str, Callable[[], Listing]]  # by split. Each lists its files on demand.


def make_listing(root: Path, rows: Sequence[tuple[Path, str, str | None]]) -> Listing:
    """List files by their paths from the root, their classes and any groups."""
    paths, labels, groups = zip(*rows, strict=True)
    digests = None if None in groups else digests_of_groups(groups)
    return Listing(root, np.array(list(map(os.fsencode, paths))), labels, digests)


def _visible(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith(HIDDEN))
    return sorted(entries, key=_class_name)


def subfolders(folder: Path) -> list[Path]:
    """Return the visible folders in a folder, sorted by name."""
    return [entry for entry in _visible(folder) if entry.is_dir()]


def _class_name(folder: Path) -> str:
    """Return a name with its accents composed, which macOS stores apart."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="replace"))


def _files_below(folder: Path, depth: int = 0) -> Iterator[Path]:
    if depth > MAX_DEPTH:
        raise UserError(f"{folder} is more than {MAX_DEPTH} folders deep. Does a link loop?")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _files_below(entry, depth + 1)
        else:
            yield entry


def _images_among(
    files: Iterable[Path], omitted: dict[str, list[Path]], strict: bool = True
) -> list[Path]:
    """Return the image files. Whatever else may be one is added to `omitted`, by the reason."""
    images = []
    for file in files:
        if not file.exists():
            omitted["links that lead nowhere"].append(file)
        elif is_picture(file.name):
            images.append(file)
        elif file.suffix.lower() in NOT_PICTURES:
            continue
        elif strict and holds_picture(file):
            images.append(file)
        else:
            kind = f"{file.suffix.lower()} files" if file.suffix else "files without a suffix"
            omitted[f"{kind}, which acatool does not read"].append(file)
    return images


def _warn_of(omitted: Mapping[str, list[Path]]) -> None:
    for reason, files in omitted.items():
        warn(f"left out: {reason} ({len(files):,}), such as {files[0]}.")


def image_files(folder: Path) -> list[Path]:
    """Return all image files below a folder, and warn of what else may be one."""
    omitted: dict[str, list[Path]] = defaultdict(list)
    files = _images_among(_files_below(folder), omitted)
    _warn_of(omitted)
    return files


def _require_one_reading(root: Path) -> None:
    """Refuse two levels of folders that are the same below each, or sorted under initials."""
    inner = {outer: [each.name for each in subfolders(outer)] for outer in subfolders(root)}
    pairs = [(outer, name) for outer, names in inner.items() for name in names]
    if len(inner) < 2 or not all(inner.values()) or len(pairs) == len(inner):
        return
    are_alike = len(set(map(tuple, inner.values()))) == 1
    are_kinds = all(re.fullmatch(f"{IMAGE_WORD}|{MASK_WORD}", name.lower()) for _, name in pairs)
    are_initials = all(
        name[0].lower() == outer.name.lower() and name[:2].isalpha() for outer, name in pairs
    )
    if are_initials or (are_alike and not are_kinds):
        outer, name = pairs[0]
        raise UserError(
            f"the classes in {root} could be its {len(inner):,} folders, such as "
            f"{brief(outer.name)}, or the {len({name for _, name in pairs}):,} below them, such as "
            f"{brief(name)}. Lay the images out as CLASS/1.jpg or train/CLASS/1.jpg, or list each "
            "with its label in a CSV file, and give that as --data."
        )


def _require_read(files: Sequence[Path], images: Sequence[Path]) -> None:
    """Refuse a class folder that would lose images, unless each has a readable one of its name."""
    read = {image.with_suffix("") for image in images}
    lost = [file for file in files if file.with_suffix("") not in read]
    lost = [file for file in lost if file.suffix.lower() not in NOT_PICTURES]
    if dead := [file for file in lost if is_picture(file.name)]:
        raise UserError(f"the link {dead[0]} leads nowhere. Mend or remove it.")
    is_whole_class = not images and len(lost) > 1 and len({file.suffix for file in lost}) == 1
    if not is_whole_class:
        lost = [file for file in lost if re.fullmatch(OTHER_PICTURES, file.suffix.lower())]
    if lost:
        raise UserError(
            f"acatool does not read the format of {lost[0]} ({len(lost):,} in its class). "
            "Convert such files to JPEG or PNG under the same names, or move them out."
        )


def _masks_among(images: Sequence[Path], folder: Path) -> set[Path]:
    """Find the masks of a class's images: `1_mask.png` or `masks/1.png`, where there is a `1`."""
    plain, marked = set(), {}
    for image in images:
        name = str(image.relative_to(folder).with_suffix("")).lower()
        words = [w for w in re.findall(r"[^\W\d_]+|\d+", name) if not re.fullmatch(IMAGE_WORD, w)]
        marks = [w for w in words if re.fullmatch(MASK_WORD, w) and w not in folder.name.lower()]
        if marks:  # `1_mask_2` is a second mask of `1`
            before = words[: words.index(marks[0])]
            marked[image] = tuple(before or (word for word in words if word not in marks))
        else:
            plain.add(tuple(words))
    return {image for image, partner in marked.items() if partner in plain}


def list_classes(root: Path, folder: Path, strict: bool = True) -> Listing:
    """List the images of each class folder in `folder`, by their paths from `root`."""
    omitted: dict[str, list[Path]] = defaultdict(list)
    rows = []
    if strict:
        _require_one_reading(folder)
    for each in subfolders(folder):
        files, label = list(_files_below(each)), _class_name(each)
        images = _images_among(files, omitted, strict)
        if strict:
            _require_read(files, images)
        if strict and (masks := _masks_among(images, each)):
            omitted["masks of other images"] += sorted(masks)
            images = [image for image in images if image not in masks]
        rows += [(image.relative_to(root), label, None) for image in images]
        if not images:
            say(f"{each} holds no images, so it is not a class.")
    loose = _images_among((entry for entry in _visible(folder) if not entry.is_dir()), omitted)
    if rows and loose:
        omitted["images outside any class folder"] = loose
    _warn_of(omitted)
    if not rows:
        raise UserError(
            f"{folder} holds no class folders with images. Put each class's images in a folder "
            f"named after it, as in {folder / 'cat' / '1.jpg'}, or list each with its label "
            "in a CSV file. A file's name is not read for its class."
        )
    return make_listing(root, rows)


def _unwrapped(folder: Path) -> Path:
    """Step into `seg_train/seg_train`, which unpacking an archive often gives."""
    match subfolders(folder):
        case [inner] if inner.name.lower() == folder.name.lower() and subfolders(inner):
            return inner
    return folder


def _candidates(folders: list[Path]) -> dict[str, list[Path]]:
    """Return the folders that are named like each split. A usual name comes before any other."""
    usual: dict[str, list[Path]] = defaultdict(list)
    others: dict[str, list[Path]] = defaultdict(list)
    for folder in folders:
        if folder.name.lower() in USUAL_SPLIT_NAMES:
            usual[USUAL_SPLIT_NAMES[folder.name.lower()]].append(folder)
        elif split := split_named(folder.name):
            others[split].append(folder)
    if not usual and len(others) == 1 and len(folders) > 1:  # such as a class `freight_train`
        return {}
    return others | usual


def _split_folders(root: Path) -> dict[str, Path]:
    folders = subfolders(root)
    candidates = _candidates(folders)
    named = [folder for each in candidates.values() for folder in each]
    # A class may be called train. A split holds folders, and a class holds images.
    all_usual = all(folder.name.lower() in USUAL_SPLIT_NAMES for folder in folders)
    if not named or not (all_usual or any(map(subfolders, named))):
        return {"train": root}
    if "train" not in candidates:
        raise UserError(f"{root} has {', '.join(f.name for f in named)} but no train folder.")
    splits = {}
    for split, (first, *rivals) in candidates.items():
        if rivals:
            raise UserError(
                f"{first} and {rivals[0].name} could both be the {split} split. "
                "Merge them, or rename one."
            )
        splits[split] = _unwrapped(first)
    if unused := [folder.name for folder in folders if folder not in named]:
        warn(f"left out of {root}, as no train, val or test split: {', '.join(unused)}.")
    if "test" in splits:
        own = [folder.name for folder in subfolders(splits["test"])]
        if len(own) < 2 and not any((splits["train"] / name).is_dir() for name in own):
            say(f"{splits.pop('test')} has no class folders, and so no labels. It is left out.")
    return splits


def labelled_splits(root: Path) -> dict[str, Path]:
    """Return the folder of each split that has class folders."""
    named = _candidates(subfolders(root)).items()
    folders = [(split, _unwrapped(folder)) for split, own in named for folder in reversed(own)]
    return {split: folder for split, folder in folders if len(subfolders(folder)) > 1}


def list_folder(root: Path, strict: bool = True) -> Listers:
    """Find the splits of a folder whose classes are its class folders."""
    folders = _split_folders(_unwrapped(root))
    return {split: partial(list_classes, root, folder, strict) for split, folder in folders.items()}


def _grouped_by(listing: Listing, pattern: str | None) -> Listing:
    """Group the files by the pattern's first capture in their paths, or else by its match."""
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


class Drafts:
    """A temporary folder for the small pictures that checking large JPEG files decodes."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="acatool-"))
        self.places: dict[Path, Path] = {}
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def place_for(self, file: Path) -> Path | None:
        """Return where to save a file's draft, for the first so many JPEG files."""
        if len(self.places) < MOST_DRAFTS and file.suffix.lower() in (".jpg", ".jpeg"):
            self.places[file] = self.folder / uuid4().hex
        return self.places.get(file)


def infos_or_faults(
    files: Sequence[Path], *, quickly: bool = True, drafts: Drafts | None = None
) -> Generator[ImageInfo | UserError, None, None]:
    """Decode the files in threads, and yield for each what it holds or why it is broken."""

    def info_or_fault(file: Path) -> ImageInfo | UserError:
        try:
            draft = drafts.place_for(file) if drafts else None
            return file_info(file, quickly=quickly, draft=draft)
        except UserError as fault:
            return fault

    with ThreadPoolExecutor() as pool, progress("check", len(files)) as advance:
        for start in range(0, len(files), CHECKED_AT_ONCE):
            batch = files[start : start + CHECKED_AT_ONCE]
            yield from pool.map(info_or_fault, batch)
            advance(len(batch))


def _median_size(infos: Sequence[ImageInfo]) -> Size:
    channels, heights, widths = zip(*(info.size for info in infos), strict=True)
    return Size(max(channels), median_low(heights), median_low(widths))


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
    """Tell the user if images are resized unasked."""
    sides = f"{size.height}×{size.width}"
    if preprocessing.sides is None and any(info.size[1:] != size[1:] for info in infos):
        say(f"The images are resized to {sides}; --image-size chooses another size.")


@dataclass(frozen=True)
class Reading:
    """How strictly, and within what time, data is opened."""

    for_testing: bool = False  # every image is prepared as for a prediction
    on_unreadable: OnUnreadable | None = None  # is told of a broken file, which is else refused
    strict: bool = True  # else as for the runs of older releases, which refused less
    most_seconds: float = math.inf  # that a time limit leaves for the files


def _require_in_time(seconds: float, share: float, most_seconds: float) -> None:
    """Refuse files of which this `share` took so long that all would not be read in time."""
    needed = 2 * seconds / share  # they may be decoded again to be resized
    if seconds > PACE_SECONDS and needed > most_seconds:
        raise UserError(
            f"reading these images takes about {needed:,.0f} seconds, which leaves too little of "
            "--max-time. Give more time, or shrink the files."
        )


def _checked(listing: Listing, reading: Reading, drafts: Drafts) -> tuple[Listing, list[ImageInfo]]:
    """Decode every file. A broken one is refused, or else reported and left out."""
    infos, kept, on_unreadable = [], np.ones(len(listing.names), bool), reading.on_unreadable
    files, started = [listing.path(row) for row in range(len(kept))], time.monotonic()
    with closing(infos_or_faults(files, quickly=reading.strict, drafts=drafts)) as found:
        for row, each in enumerate(found):
            seconds = time.monotonic() - started
            _require_in_time(seconds, (row + 1) / len(files), reading.most_seconds)
            if isinstance(each, ImageInfo):
                infos.append(each)
            elif on_unreadable is None:
                raise each
            else:
                on_unreadable(os.fsdecode(listing.names[row]), str(each))
                kept[row] = False
    if not infos:
        raise UserError(f"no image of a split in {listing.root} can be read.")
    groups = None if listing.groups is None else listing.groups[kept]
    labels = list(compress(listing.labels, kept))
    return Listing(listing.root, listing.names[kept], labels, groups), infos


def is_imagenet(classes: Sequence[str]) -> bool:
    """Tell whether the classes have ImageNet's names. Its published recipes crop the images."""
    return all(re.fullmatch(r"n\d{8}", name) for name in classes)


def open_listings(
    name: str, listers: Listers, preprocessing: Preprocessing, reading: Reading
) -> ImageSource:
    """Open the files that are listed for `train`, and perhaps for `val` and `test`."""
    listed = cache(lambda split: _grouped_by(listers[split](), preprocessing.group_by))
    drafts = Drafts()
    checked = cache(lambda split: _checked(listed(split), reading, drafts))
    # A class whose files are all left out is no class.
    train = checked("train")[0] if reading.on_unreadable else listed("train")
    classes = tuple(dict.fromkeys(train.labels))
    check_spellings(classes, reading.strict)
    for_testing = reading.for_testing

    def read_as(asked: Preprocessing) -> ImageSource:
        if for_testing and asked.sides and asked.channels:  # the training files need not be read
            size, pixel_range, outline = Size(asked.channels, *asked.sides), asked.pixel_range, None
        else:
            _, infos = checked("train")
            size, outline = common_size(infos, asked), Outline(_median_size(infos), len(infos))
            pixel_range = range_of(infos, asked, for_testing)
        is_large = layout_for(size) == "imagenet"
        if is_large and is_imagenet(classes) and asked.crop_fraction is None:
            asked = replace(asked, stretches=False)
        # Training images stay whole for the random crop, and so does a test held out of them.
        zooms = is_large and not asked.stretches and len(listers) > 1
        fraction = asked.crop_fraction or (IMAGENET_CROP_FRACTION if zooms else 1)
        found = replace(asked, classes=classes, crop_fraction=fraction, pixel_range=pixel_range)

        def open_split(split: str) -> Images:
            listing, infos = checked(split)
            if split == "train" and not for_testing:
                say_how_resized(infos, size, asked)
                own = replace(found, crop_fraction=1)
            else:
                own = replace(found, pixel_range=range_of(infos, found, for_testing))

            def read(row: int, crop: Tensor | None) -> Tensor:
                file = listing.path(row)
                return read_picture(file, size, own, crop, drafts.places.get(file))

            # A test reads each image once, and random crops need the originals.
            on_disk = own.stretches and not for_testing
            return Streamed(
                read=read,
                is_thread_safe=True,
                rows=torch.arange(len(infos)),
                labels=numbered(listing.labels, classes, split),
                size=size,
                white=1 if own.pixel_range else 255,
                names=listing.names,
                all_groups=listing.groups,
                all_digests=torch.tensor([info.digests for info in infos]),
                all_thumbnails=thumbnails_in(infos),
            ).kept(on_disk=on_disk)

        splits = {split: cache(partial(open_split, split)) for split in listers}
        return ImageSource(
            name=name,
            preprocessing=found,
            splits=splits,
            of_files=outline,
            root_of=lambda split: listed(split).root,
            reopen=read_as,
        )

    return read_as(preprocessing)
