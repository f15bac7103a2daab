"""A folder of class folders, with or without the splits' folders above them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from acatool.console import say, warn
from acatool.data.listings import Listers, Listing, make_listing
from acatool.data.names import USUAL_SPLIT_NAMES, split_named
from acatool.data.pictures import SUFFIXES
from acatool.errors import UserError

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


def _visible(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith(HIDDEN))
    return sorted(entries, key=_class_name)


def subfolders(folder: Path) -> list[Path]:
    """Return the visible folders in a folder, sorted by name."""
    return [entry for entry in _visible(folder) if entry.is_dir()]


def _class_name(folder: Path) -> str:
    """macOS stores an accent as a character of its own."""
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="replace"))


def _files_below(folder: Path, depth: int = 0) -> Iterator[Path]:
    if depth > MAX_DEPTH:
        raise UserError(f"{folder} is more than {MAX_DEPTH} folders deep. Does a link loop?")
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _files_below(entry, depth + 1)
        else:
            yield entry


class _Omissions:
    """Whatever may be an image and is not read. Nothing is left out without a word."""

    def __init__(self) -> None:
        self.files: dict[str, list[Path]] = defaultdict(list)

    def images_among(self, files: Iterator[Path]) -> list[Path]:
        images = []
        for file in files:
            suffix = file.suffix.lower()
            if not file.exists():
                self.files["links that lead nowhere"].append(file)
            elif suffix in SUFFIXES:
                images.append(file)
            elif suffix not in NOT_PICTURES:
                kind = f"{suffix} files" if suffix else "files without a suffix"
                self.files[f"{kind}, which acatool does not read"].append(file)
        return images

    def report(self) -> None:
        for reason, files in self.files.items():
            if files:
                warn(f"left out: {reason} ({len(files):,}), such as {files[0]}.")


def image_files(folder: Path) -> list[Path]:
    """Return all image files below a folder, and warn of what else may be one."""
    omissions = _Omissions()
    files = omissions.images_among(_files_below(folder))
    omissions.report()
    return files


def list_classes(root: Path, folder: Path) -> Listing:
    """List the images of each class folder in `folder`, by their paths from `root`."""
    omissions = _Omissions()
    classes: dict[str, list[Path]] = defaultdict(list)
    for each in subfolders(folder):
        if files := omissions.images_among(_files_below(each)):
            classes[_class_name(each)] += [file.relative_to(root) for file in files]
        else:
            say(f"{each} holds no images, so it is not a class.")
    loose = omissions.images_among(entry for entry in _visible(folder) if not entry.is_dir())
    if classes:
        omissions.files["images outside any class folder"] = loose
    omissions.report()
    if not classes:
        raise UserError(
            f"{folder} holds no class folders with images. Put each class's images in a folder "
            f"named after it, as in {folder / 'cat' / '1.jpg'}, or list each with its label "
            "in a CSV file. A file's name is not read for its class."
        )
    return make_listing(root, classes)


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often gives `seg_train/seg_train`."""
    match subfolders(folder):
        case [inner] if inner.name.lower() == folder.name.lower() and subfolders(inner):
            return inner
    return folder


def _candidates(folders: list[Path]) -> dict[str, list[Path]]:
    """The folders that are named like each split. A usual name comes before any other."""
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


def _warn_of_splits_as_classes(root: Path, folders: list[Path]) -> None:
    inner = {tuple(each.name for each in subfolders(folder)) for folder in folders}
    shared = inner.pop() if len(inner) == 1 else ()
    if len(folders) > 1 and len(shared) > 1:
        warn(
            f"the classes of {root} are taken to be {', '.join(f.name for f in folders[:4])}, "
            f"although each holds the same folders: {', '.join(shared[:4])}. If either level is "
            "the splits, lay them out as train/CLASS, val/CLASS and test/CLASS."
        )


def _is_labelled(test: Path, train: Path) -> bool:
    own = {folder.name for folder in subfolders(test)}
    return len(own) > 1 or bool(own & {folder.name for folder in subfolders(train)})


def _split_folders(root: Path) -> dict[str, Path]:
    folders = subfolders(root)
    candidates = _candidates(folders)
    named = [folder for each in candidates.values() for folder in each]
    # A class may be called train. A split holds folders, and a class holds images.
    all_usual = all(folder.name.lower() in USUAL_SPLIT_NAMES for folder in folders)
    if not named or not (all_usual or any(map(subfolders, named))):
        _warn_of_splits_as_classes(root, folders)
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
    if "test" in splits and not _is_labelled(splits["test"], splits["train"]):
        instead = "val is the test split" if "val" in splits else "a test split is held out"
        say(f"{splits.pop('test')} has no class folders, and so no labels: {instead}.")
    return splits


def labelled_split(root: Path, split: str) -> Path | None:
    """Return the folder of a split, if it has class folders."""
    named = _candidates(subfolders(root)).get(split, [])
    folders = [_unwrapped(folder) for folder in named]
    return next((folder for folder in folders if len(subfolders(folder)) > 1), None)


def list_folder(root: Path) -> Listers:
    """Find the splits of a folder whose classes are its class folders."""
    folders = _split_folders(_unwrapped(root))
    return {split: partial(list_classes, root, folder) for split, folder in folders.items()}
