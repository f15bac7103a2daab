"""Tables of labels as listed files: one table, or those that a folder holds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from acatool.config.options import DataOptions
from acatool.console import say, warn
from acatool.data.columns import (
    MISSING,
    NoLabels,
    check_labels,
    find_labels,
    find_splits,
    go_together,
    headed_as_labels,
    suggest_groups,
)
from acatool.data.folders import HIDDEN, labelled_split, list_classes, subfolders
from acatool.data.listings import Listers, Listing, make_listing
from acatool.data.names import split_named, words_of
from acatool.data.sheets import (
    DATA_SUFFIXES,
    TABLE_SUFFIXES,
    Disk,
    NoImagesListed,
    Sheet,
    is_picture,
    read_sheet,
)
from acatool.errors import UserError, brief, within
from acatool.option import flag_of

TABLE_OPTIONS = ("images", "file_column", "label_column", "group_column")
FOLDER_OF_TABLES = r"annotations?|labels?|meta(data)?|lists?|splits?|imagesets"  # beside images
MAX_TABLES = 20  # in one folder. More are notes on single images.
# Folders that hold images for want of room or by their kind, and are no classes.
STORAGE_WORDS = {
    *("image", "images", "img", "imgs", "pictures", "photos", "data", "files"),
    *("part", "batch", "shard", "chunk", "annotations", "masks"),
}


class Entry(NamedTuple):
    line: int
    spelled: str  # its file, as the table has it
    label: str
    split: str
    group: str | None


Table = dict[Path, Entry]  # by file


def _read_table(sheet: Sheet, options: DataOptions, split: str) -> Table:
    """Read a sheet's entries. They are in that `split`, unless a column says otherwise."""
    groups = None
    if "group_column" in options:
        groups = sheet.column(options["group_column"], "--group-column")
    free = [each for each in sheet.columns if each not in (sheet.files, groups)]
    rivals = headed_as_labels(sheet, free)
    if "label_column" in options:
        rivals = [sheet.column(options["label_column"], "--label-column")]
    splits = find_splits(sheet, [each for each in free if each not in rivals])
    free = [each for each in free if each not in splits]
    labels, origin = find_labels(sheet, free, rivals)
    check_labels(sheet, labels)

    table: Table = {}
    of_rows = next(iter(splits.values()), [split] * len(labels))
    for row, label, own in zip(sheet.rows, labels, of_rows, strict=True):
        if label in MISSING:
            continue
        cell = row.at(sheet.files)
        group = None if groups is None else row.at(groups)
        with within(f"line {row.number:,}"):
            file = sheet.disk.one(cell, own if splits else split_named(sheet.path.stem) or split)
        if group == "":
            raise UserError(f"line {row.number:,} has no group in {options['group_column']!r}.")
        entry = Entry(row.number, cell.replace("\\", "/"), label, own, group)
        first = table.setdefault(file, entry)
        if (first.label, first.split, first.group) != (label, own, group):
            raise UserError(
                f"lines {first.line:,} and {row.number:,} disagree on {brief(entry.spelled)}. "
                "An image has one label, one split and one group."
            )

    roles = [f"files from column {brief(sheet.name(sheet.files))}", f"labels from {origin}"]
    roles += [f"the split from column {brief(sheet.name(each))}" for each in splits]
    if groups is not None:
        roles.append(f"groups from column {brief(sheet.name(groups))}")
    say(f"Reading {sheet.path}: {', '.join(roles)}.")
    if groups is None:
        suggest_groups(sheet, free, labels)
    return table


def _listings(table: Table, root: Path) -> dict[str, Listing]:
    """List each split's files in the order that a folder of them would have."""
    files: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    groups: dict[Path, str] = {}
    for file, entry in sorted(table.items(), key=lambda pair: (pair[1].label, pair[1].spelled)):
        is_below = file.is_relative_to(root) and not Path(entry.spelled).is_absolute()
        name = file.relative_to(root) if is_below else file.absolute()
        files[entry.split][entry.label].append(name)
        if entry.group is not None:
            groups[name] = entry.group
    return {split: make_listing(root, own, groups) for split, own in files.items()}


def _listers(listings: dict[str, Listing], place: Path) -> Listers:
    if "train" not in listings:
        raise UserError(f"{place}: no image is in the train split.")
    return {split: partial(listings.__getitem__, split) for split in listings}


def _disk_for(folder: Path, root: Path, options: DataOptions) -> Disk:
    """Return where the tables in `folder` have their files. `root` is the data's own folder."""
    if "images" in options:
        images = Path(options["images"])
        if not images.is_dir():
            raise UserError(f"--images names {images}, which is no folder.")
        return Disk([images], images)
    if re.fullmatch(FOLDER_OF_TABLES, folder.resolve().name.lower()):
        above = folder / ".." if folder == root else root
        return Disk([folder, above], above)
    return Disk([folder, root], folder if split_named(folder.name) else root)


def list_table(path: Path, options: DataOptions) -> Listers:
    """List the files of one table, by split."""
    with within(path):
        disk = _disk_for(path.parent, path.parent, options)
        table = _read_table(read_sheet(path, disk, options.get("file_column")), options, "train")
    return _listers(_listings(table, disk.starts[0]), path)


def _may_be_tables(folder: Path) -> list[Path]:
    """A note that is named after an image is no table, nor is a competition's sample submission."""
    names = sorted(each.name for each in folder.iterdir() if not each.name.startswith(HIDDEN))
    of_images = {name.rpartition(".")[0] for name in names if is_picture(name)}
    files = [folder / name for name in names if name.lower().endswith(TABLE_SUFFIXES)]
    files = [each for each in files if each.stem not in of_images and each.is_file()]
    files = [each for each in files if "submission" not in each.name.lower()]
    return files if len(files) <= MAX_TABLES else []


def _sheets_in(root: Path, options: DataOptions) -> Iterator[Sheet]:
    for folder in (root, *subfolders(root)):
        disk = _disk_for(folder, root, options)
        for path in _may_be_tables(folder):
            try:
                sheet = read_sheet(path, disk, options.get("file_column"))
            except UserError as error:
                if path.suffix.lower() in DATA_SUFFIXES or not isinstance(error, NoImagesListed):
                    warn(f"{path} is not read: {error}")
                continue
            listed = sum(bool(disk.find(cell)) for cell in sheet.values(sheet.files))
            is_ours = "probability" in sheet.header  # as `predict`, `eval` and `audit` write
            if 2 * listed > len(sheet.rows) > 1 and not is_ours:
                yield sheet


def _are_storage(names: Iterable[str]) -> bool:
    return all(STORAGE_WORDS.intersection(words_of(n)) or split_named(n) for n in set(names))


def _gives_classes(sheet: Sheet, root: Path) -> bool:
    """Tell labels from what lies beside class folders, such as the photographers' credits."""
    files = (sheet.disk.find(cell) for cell in sheet.values(sheet.files))
    folders = [found[0].parent if found else Path() for found in files]
    others = [sheet.values(each) for each in sheet.columns if each != sheet.files]
    for level in ([each.name for each in folders], [each.parent.name for each in folders]):
        is_repeated = not others or any(go_together(level, each) for each in others)
        if len(set(level)) > 1 and is_repeated and not _are_storage(level):
            return False
    names = {each.name for each in folders} - {""}
    if len(subfolders(root)) < 2 or _are_storage(names):
        return True
    without_numbers = {re.sub(r"\d+", "", name) for name in names}
    are_numbered = len(names) > 1 and len(without_numbers) == 1
    if not (are_numbered or headed_as_labels(sheet, sheet.columns)):
        return False
    warn(
        f"the folders of {root} are not taken for classes, since {sheet.path.name} gives others. "
        "To use them, move that file out."
    )
    return True


def _table_of(sheets: Sequence[Sheet], options: DataOptions, split: str) -> Table:
    """Read the tables of one split. Several must say the same, as two forms of one table do."""
    tables = {}
    for sheet in sheets:
        with within(sheet.path):
            try:
                tables[str(sheet.path)] = _read_table(sheet, options, split)
            except NoLabels:
                if split == "train" and len(sheets) == 1:
                    raise
                say(f"{sheet.path} has no labels, and is left out.")
    contents = {
        frozenset((file, entry.label, entry.split) for file, entry in table.items())
        for table in tables.values()
    }
    if len(contents) > 1:
        names = ", ".join(tables)
        raise UserError(f"the labels could be those of {names}. Give one of them as --data.")
    return next(iter(tables.values()), {})


def list_tables_in(root: Path, options: DataOptions) -> Listers | None:
    """List a folder's files by its tables, unless they add nothing to its class folders."""
    sheets = list(_sheets_in(root, options))
    flags = [flag_of(key) for key in TABLE_OPTIONS if key in options]
    if flags and not sheets:
        raise UserError(f"{flags[0]} is for a table, and {root} holds none that lists its images.")
    if not flags and not any(_gives_classes(sheet, root) for sheet in sheets):
        for sheet in sheets:
            warn(
                f"the classes are the folders' names, and {sheet.path} is not read. To use its "
                "labels or its split, give it as --data."
            )
        return None
    by_split = defaultdict(list)
    for sheet in sheets:
        of_folder = split_named(sheet.path.parent.name) if sheet.path.parent != root else None
        by_split[of_folder or split_named(sheet.path.stem) or "train"].append(sheet)
    listings: dict[str, Listing] = {}
    for split in ("train", "val", "test"):
        own = by_split[split]
        more = _listings(_table_of(own, options, split), Path(options.get("images", root)))
        if twice := more.keys() & listings.keys():
            raise UserError(
                f"{own[0].path} and another table both give {twice.pop()} images. Give one of "
                "them as --data."
            )
        listings |= more
        folder = None if own or split in listings else labelled_split(root, split)
        if folder:  # a split that has no table may still have class folders
            listings[split] = list_classes(root, folder)
    return _listers(listings, root)
