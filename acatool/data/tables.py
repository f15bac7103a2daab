"""Tables of labels as listed files: what their columns mean, and which ones a folder holds."""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from acatool.config.declared import DataOptions
from acatool.console import say, warn
from acatool.data.folders import HIDDEN, labelled_split, list_classes, subfolders
from acatool.data.listings import Listers, Listing, make_listing
from acatool.data.names import SPLIT_WORDS, USUAL_SPLIT_NAMES, split_named, words_of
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
# The first pattern that any column matches wins.
LABEL_HEADERS = (
    "label",
    r"(class)?labels?(name)?|class(name)?|category|species|target",
    r"(class|label|category)(id|idx|index|number)",
)
NO_LABEL_HEADER = r"k?folds?|width|height"
SPLIT_HEADER = r"split|set|subset|partition"
SWITCH_HEADER = r"is(train|training|val|valid|validation|test)(image|img)?"  # as fastai's is_valid
YES, NO = ("true", "1", "yes", "y"), ("false", "0", "no", "n", "")
MISSING = ("", "#N/A", "N/A", "n/a", "NA", "<NA>", "nan", "NaN", "null", "NULL")
TICKS = {"": False, "0": False, "1": True}
SLIPS_ONE_IN = 10  # of a one-hot column's cells, at most
FOLDER_OF_TABLES = r"annotations?|labels?|meta(data)?|lists?|splits?|imagesets"  # beside images
MAX_TABLES = 20  # in one folder. More are notes on single images.
# Folders that hold images for want of room or by their kind, and are no classes.
STORAGE_WORDS = {
    *("image", "images", "img", "imgs", "pictures", "photos", "data", "files"),
    *("part", "batch", "shard", "chunk", "annotations", "masks"),
}


class NoLabels(UserError):
    """The table lists images only, as that of a competition's test split does."""


class Entry(NamedTuple):
    line: int
    spelled: str  # its file, as the table has it
    label: str
    split: str
    group: str | None


Table = dict[Path, Entry]  # by file


def _splits_in(sheet: Sheet, column: int) -> list[str] | None:
    """Return each row's split, if the column holds it. Where no row says train, a blank does."""
    values, header = sheet.values(column), "".join(words_of(sheet.name(column)))
    switch = re.fullmatch(SWITCH_HEADER, header)
    if switch and all(value.lower() in YES + NO for value in values):
        own = USUAL_SPLIT_NAMES[switch[1]]
        other = "test" if own == "train" else "train"
        return [own if value.lower() in YES else other for value in values]
    named = {value: split_named(value) for value in set(values) if value}
    is_mostly_splits = 2 * sum(bool(named.get(value)) for value in values) > sum(map(bool, values))
    is_plain = len(named) <= len(SPLIT_WORDS) and not any(map(is_picture, named))
    if not named or not (re.fullmatch(SPLIT_HEADER, header) or (is_mostly_splits and is_plain)):
        return None
    if "train" not in named.values():
        named[""] = "train"
    for row, value in zip(sheet.rows, values, strict=True):
        if not named.get(value):
            raise UserError(
                f"line {row.number:,}: a split is train, val or test, not {brief(value)}. "
                f"They are read from {brief(sheet.name(column))}."
            )
    return [str(named[value]) for value in values]


def _find_splits(sheet: Sheet, columns: Sequence[int]) -> dict[int, list[str]]:
    """Return the columns that hold the split, which must agree, each with its rows' splits."""
    tried = {each: _splits_in(sheet, each) for each in sheet.headed("split", columns) or columns}
    found = {column: splits for column, splits in tried.items() if splits}
    if len(set(map(tuple, found.values()))) > 1:
        raise UserError(
            f"the split could be in {sheet.show(found)}. Head the right column 'split'."
        )
    return found


def _tidied(sheet: Sheet, column: int) -> list[str]:
    """Return a column's cells, with a spreadsheet's 3.0 as 3."""
    cells = (unicodedata.normalize("NFC", cell) for cell in sheet.values(column))
    return [re.sub(r"^(\d+)[.,]0+$", r"\1", cell) for cell in cells]


def _one_hot(sheet: Sheet, columns: Sequence[int]) -> list[str] | None:
    """Return each row's ticked class. A column with a slip still counts, or its class would go."""
    cells = {column: _tidied(sheet, column) for column in columns}
    most_slips = len(sheet.rows) // SLIPS_ONE_IN
    own = [each for each in columns if sum(cell not in TICKS for cell in cells[each]) <= most_slips]
    if len(own) < 2 or not sheet.header:
        return None
    if len(set(map(sheet.name, own))) < len(own):
        raise UserError("the header must give each one-hot column a name of its own.")
    labels = []
    for place, row in enumerate(sheet.rows):
        if slips := [each for each in own if cells[each][place] not in TICKS]:
            raise UserError(
                f"line {row.number:,} has {brief(row.at(slips[0]))} under "
                f"{brief(sheet.name(slips[0]))}, where one-hot labels have 0 or 1."
            )
        names = [sheet.name(each) for each in own if TICKS[cells[each][place]]]
        if len(names) > 1:
            raise UserError(
                f"line {row.number:,} has a 1 under both {brief(names[0])} and {brief(names[1])}. "
                "An image has one class. If one column holds it, name that with --label-column."
            )
        labels.append("".join(names))
    return labels


def _is_an_id(sheet: Sheet, column: int) -> bool:
    return words_of(sheet.name(column))[-1:] == ["id"]


def _may_be_labels(sheet: Sheet, column: int) -> bool:
    """A class has several images, and is neither a measurement nor an id."""
    values = set(_tidied(sheet, column)) - {""}
    is_measured = any(re.fullmatch(r"-?\d*[.,]\d+", value) for value in values)
    return 1 < len(values) <= len(sheet.rows) / 2 and not (is_measured or _is_an_id(sheet, column))


def _headed_as_labels(sheet: Sheet, columns: Sequence[int]) -> list[int]:
    return next(filter(None, (sheet.headed(pattern, columns) for pattern in LABEL_HEADERS)), [])


def _find_labels(sheet: Sheet, free: Sequence[int], rivals: Sequence[int]) -> tuple[list[str], str]:
    """Return each row's label, and where they came from. Without `rivals`, search the `free`."""
    if not free and not rivals:  # a list of nothing but paths, such as `cat/1.jpg`
        folders = [Path(cell.replace("\\", "/")).parent.name for cell in sheet.values(sheet.files)]
        if all(folders) and len(set(folders)) > 1 and not all(map(split_named, set(folders))):
            return folders, "the files' folders"
    if not rivals:
        free = [each for each in free if any(sheet.values(each))]
        if ticked := _one_hot(sheet, free):
            return ticked, "one-hot columns"
        free = [each for each in free if not sheet.headed(NO_LABEL_HEADER, [each])]
        is_alone = len(free) == 1 and (len(sheet.columns) == 2 or not _is_an_id(sheet, free[0]))
        rivals = free if is_alone else [each for each in free if _may_be_labels(sheet, each)]
    if len(rivals) > 1:
        raise UserError(
            f"the labels could be in {sheet.show(rivals)}. Name one with --label-column."
        )
    if not rivals:
        cure = f"It has {sheet.show(free)}: name one with --label-column."
        raise NoLabels(f"no column holds labels. {cure if free else 'Add one headed label.'}")
    return _tidied(sheet, rivals[0]), f"column {brief(sheet.name(rivals[0]))}"


def _check_labels(sheet: Sheet, labels: Sequence[str]) -> None:
    """Count the rows without a label, and refuse two labels that differ by a slip in typing."""
    lines = [row.number for row, each in zip(sheet.rows, labels, strict=True) if each in MISSING]
    if len(lines) == len(labels):
        raise NoLabels("it lists no image with a label.")
    if lines:
        marks = "".join(f", or with {mark}" for mark in MISSING if mark and mark in labels)
        warn(f"left out: rows without a label{marks} ({len(lines):,}), from line {lines[0]}.")
    firsts: dict[str, tuple[int, str]] = {}
    for row, label in zip(sheet.rows, labels, strict=True):
        if label in MISSING:
            continue
        spoken = re.sub(r"[\s\0]|\.$", "", unicodedata.normalize("NFKC", label).casefold())
        line, first = firsts.setdefault(spoken, (row.number, label))
        if first != label and len(label) > 1:  # `A` and `a` are letters to tell apart
            raise UserError(
                f"line {line:,} has the label {brief(first)}, and line {row.number:,} "
                f"{brief(label)}. Spell one class alike, or name two more distinctly."
            )


def _go_together(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tell whether two columns part the rows in the same way."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _suggest_groups(sheet: Sheet, free: Sequence[int], labels: Sequence[str]) -> None:
    for column in free:
        values = sheet.values(column)
        repeats = 1 < len(set(values)) < len(values)
        if _is_an_id(sheet, column) and repeats and not _go_together(values, labels):
            name = shlex.quote(sheet.name(column))
            say(f"If rows with one {name} belong together, give --group-column {name}.")
            return


def _read_table(sheet: Sheet, options: DataOptions, split: str) -> Table:
    """Read a sheet's entries. They are in that `split`, unless a column says otherwise."""
    groups = None
    if "group_column" in options:
        groups = sheet.column(options["group_column"], "--group-column")
    free = [each for each in sheet.columns if each not in (sheet.files, groups)]
    rivals = _headed_as_labels(sheet, free)
    if "label_column" in options:
        rivals = [sheet.column(options["label_column"], "--label-column")]
    splits = _find_splits(sheet, [each for each in free if each not in rivals])
    free = [each for each in free if each not in splits]
    labels, origin = _find_labels(sheet, free, rivals)
    _check_labels(sheet, labels)

    table: Table = {}
    of_rows = next(iter(splits.values()), [split] * len(labels))
    for row, label, own in zip(sheet.rows, labels, of_rows, strict=True):
        if label in MISSING:
            continue
        cell, group = row.at(sheet.files), None if groups is None else row.at(groups)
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
        _suggest_groups(sheet, free, labels)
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


def _gives_classes(sheet: Sheet, root: Path) -> bool:
    """Tell labels from what lies beside class folders, such as the photographers' credits."""
    files = (sheet.disk.find(cell) for cell in sheet.values(sheet.files))
    folders = [found[0].parent.name if found else "" for found in files]
    names = set(folders) - {""}
    if all(STORAGE_WORDS.intersection(words_of(name)) or split_named(name) for name in names):
        return True
    others = [sheet.values(each) for each in sheet.columns if each != sheet.files]
    if len(names) > 1 and (not others or any(_go_together(folders, each) for each in others)):
        return False
    if len(subfolders(root)) < 2:
        return True
    without_numbers = {re.sub(r"\d+", "", name) for name in names}
    are_numbered = len(names) > 1 and len(without_numbers) == 1
    if not (are_numbered or _headed_as_labels(sheet, sheet.columns)):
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
