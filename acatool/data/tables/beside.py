"""A folder that holds label tables, in or beside its splits' folders."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from acatool.console import say, warn
from acatool.data.collection import Collection
from acatool.data.folders import HIDDEN, labelled_split, list_classes, open_folder, subfolders
from acatool.data.hints import Hints
from acatool.data.listings import Listing, open_listings
from acatool.data.names import split_named, words_of
from acatool.data.reading import Reading
from acatool.data.tables.cells import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from acatool.data.tables.columns import NoLabels, goes_with, headed_as_labels
from acatool.data.tables.disk import Disk, is_picture
from acatool.data.tables.sheet import NoImagesListed, Sheet, read_sheet
from acatool.data.tables.table import Table, disk_for, listings_of, read_table
from acatool.errors import UserError, within

MAX_TABLES = 20  # in one folder. More are notes on single images.
# Folders that hold images for want of room or by their kind, and are no classes.
STORAGE_WORDS = {
    *("image", "images", "img", "imgs", "pictures", "photos", "data", "files"),
    *("part", "batch", "shard", "chunk", "annotations", "masks"),
}


class Found(NamedTuple):
    """A file that lists images."""

    path: Path
    sheet: Sheet
    disk: Disk


def _files_in(folder: Path) -> list[Path]:
    """Those that may be tables. A note that is named after an image is none."""
    names = [each.name for each in folder.iterdir() if not each.name.startswith(HIDDEN)]
    of_images = {name.rpartition(".")[0] for name in names if is_picture(name)}
    named = (name for name in names if name.lower().endswith(TABLE_SUFFIXES + WORKBOOK_SUFFIXES))
    files = [folder / name for name in sorted(named) if name.rpartition(".")[0] not in of_images]
    wanted = [file for file in files if "submission" not in file.name.lower() and file.is_file()]
    return wanted if len(wanted) <= MAX_TABLES else []


def _tables_in(root: Path, hints: Hints) -> Iterator[Found]:
    disks: dict[Path, Disk] = {}  # each folder is searched once
    for folder in (root, *subfolders(root)):
        for path in _files_in(folder):
            disk = disks.setdefault(folder, disk_for(path, root, hints))
            try:
                sheet = read_sheet(path, disk, hints.file_column)
            except UserError as error:
                is_a_note = isinstance(error, NoImagesListed) and path.suffix.lower() not in (
                    ".csv",
                    ".tsv",
                    ".jsonl",
                )
                if not is_a_note:
                    warn(f"{path} is not read: {error}")
                continue
            listed = sum(bool(disk.find(cell)) for cell in sheet.values(sheet.files))
            are_predictions = (
                "probability" in sheet.header
            )  # as `predict`, `eval` and `audit` write
            if 2 * listed > len(sheet.rows) > 1 and not are_predictions:
                yield Found(path, sheet, disk)


def _split_of(path: Path, root: Path) -> str:
    of_folder = split_named(path.parent.name) if path.parent != root else None
    return of_folder or split_named(path.stem) or "train"


def _folders_of(found: Found) -> list[tuple[str, ...]]:
    """For each row, the folders above its file."""
    files = (found.disk.find(cell)[:1] for cell in found.sheet.values(found.sheet.files))
    return [file[0].parent.parts if file else () for file in files]


def _repeats_the_folders(found: Found) -> bool:
    """Whether a column parts the images just as some level of their folders does."""
    sheet, folders = found.sheet, _folders_of(found)
    columns = [sheet.values(each) for each in range(sheet.width) if each != sheet.files]
    for depth in (1, 2):
        level = ["".join(each[-depth:][:1]) for each in folders]
        are_classes = len(set(level)) > 1 and not all(map(split_named, level))
        if (
            are_classes
            and not _is_storage(level)
            and (not columns or any(goes_with(level, each) for each in columns))
        ):
            return True
    return False


def _is_storage(names: Iterable[str]) -> bool:
    return all(
        STORAGE_WORDS.intersection(words_of(name)) or split_named(name) for name in set(names)
    )


def _gives_classes(found: Found, root: Path) -> bool:
    """Else it is something beside the class folders, such as the photographers' credits."""
    if _repeats_the_folders(found):
        return False
    folders = {"".join(each[-1:]) for each in _folders_of(found) if each}
    if len(subfolders(root)) < 2 or _is_storage(folders):
        return True
    are_numbered = len(folders) > len({re.sub(r"\d+", "", name) for name in folders}) == 1
    is_headed = bool(headed_as_labels(found.sheet, range(found.sheet.width)))
    if is_headed or are_numbered:
        warn(
            f"the folders of {root} are not taken for classes, since {found.path.name} gives "
            "others. To use them, move that file out."
        )
    return is_headed or are_numbered


def _one_of(tables: Sequence[Table]) -> Table:
    """Two forms of the same table are no rivals."""
    contents = [{(each.file, each.label, each.split) for each in table.entries} for table in tables]
    if any(each != contents[0] for each in contents):
        names = ", ".join(str(table.path) for table in tables)
        raise UserError(f"the labels could be those of {names}. Give one of them as --data.")
    return tables[0]


def _read(own: Sequence[Found], reading: Reading, split: str, known: Iterable[str]) -> Table | None:
    tables = []
    for path, sheet, disk in own:
        with within(path):
            try:
                tables.append(read_table(path, sheet, disk, reading, split, set(known)))
            except NoLabels:
                if split == "train" and len(own) == 1:
                    raise
                say(f"{path} has no labels, and is left out.")
    return _one_of(tables) if tables else None


def _open_with_tables(root: Path, found: Sequence[Found], reading: Reading) -> Collection:
    """A split that has no table may still have class folders."""
    tables: list[Table] = []
    listings: dict[str, Listing] = {}
    for split in ("train", "val", "test"):
        own = [each for each in found if _split_of(each.path, root) == split]
        classes = listings["train"].counts if "train" in listings else ()
        if table := _read(own, reading, split, classes):
            more = listings_of([table], Path(reading.hints.images or root))
            if twice := more.keys() & listings.keys():
                raise UserError(
                    f"{tables[0].path} and {table.path} both give {twice.pop()} images. Give one "
                    "of them as --data."
                )
            tables.append(table)
            listings |= more
        elif split not in listings and not own and (folder := labelled_split(root, split)):
            listings[split] = list_classes(root, folder)
    if "train" not in listings:
        raise UserError(f"{root} has no training images, but only those of {found[0].path}.")
    listers = {split: partial(listings.__getitem__, split) for split in listings}
    return open_listings(str(root.resolve()), listers, reading)


def open_any_folder(root: Path, reading: Reading) -> Collection:
    """By its tables, unless they add nothing to its class folders."""
    found = list(_tables_in(root, reading.hints)) if reading.rules.infers_tables else []
    if found and (reading.hints.needs_table or any(_gives_classes(each, root) for each in found)):
        return _open_with_tables(root, found, reading)
    if reading.hints.needs_table:
        raise UserError(
            f"{reading.hints.flags()[0]} is for a table, and {root} holds none that lists its "
            "images."
        )
    for each in found:
        warn(
            f"the classes are the folders' names, and {each.path} is not read. To use its labels "
            "or its split, give it as --data."
        )
    return open_folder(root, reading)
