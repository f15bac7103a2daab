"""Tables of labels as listed files: the role of each column, and the tables that a folder holds.

Whatever is in doubt is refused.
"""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from acatool.config.options import DataOptions
from acatool.console import say, warn
from acatool.data import listings, sheets
from acatool.data.listings import Listers, Listing
from acatool.data.names import (
    SPLIT_WORDS,
    USUAL_SPLIT_NAMES,
    object_to,
    split_named,
    twins,
    words_of,
)
from acatool.data.pictures import is_picture
from acatool.data.sheets import Disk, Sheet
from acatool.errors import UserError, brief, within
from acatool.option import flag_of

TABLE_OPTIONS = ("images", "file_column", "label_column")
NO_GROUPS = "none"  # as --group-column
# The first pattern that any column matches wins.
LABEL_HEADERS = (
    "label",
    r"(class)?labels?(name)?|class(name)?|category|species|target",
    r"(class|label|category)(id|idx|index|number)",
)
NO_LABEL_HEADER = r"k?folds?|width|height"
GROUP_HEADER = (
    r".*(patient|subject|participant|person|donor|animal|individual|specimen|sample|lesion|slide"
    r"|case|study|series|visit|session|video|burst|scene|group|mrn)(u?id|no|nr|num|number|name)?"
)
GROUPS_A_CLASS = 5  # from so many values, a column that tells the class is taken for groups
SPLIT_HEADER = r"split|set|subset|partition"
SWITCH_HEADER = r"is(train|training|val|valid|validation|test)(image|img)?"  # as fastai's is_valid
YES, NO = ("true", "1", "yes", "y"), ("false", "0", "no", "n", "")
MISSING = ("", "#N/A", "N/A", "n/a", "NA", "<NA>", "nan", "NaN", "null", "NULL")
SLIPS_ONE_IN = 10  # of a one-hot column's cells, at most
FOLDER_OF_TABLES = r"annotations?|labels?|meta(data)?|lists?|splits?|imagesets"  # beside images
# A word in the name of a folder that holds images for want of room or by their kind.
STORAGE_WORD = r"images?|imgs?|pictures|photos|data|files|part|batch|shard|chunk|annotations|masks"
NO_TABLE_NAME = r"(?i)^\.|^~\$|submission|(md5|sha\d*|check)sum"
MAX_TABLES = 20  # in one folder. More are notes on single images.


class NoLabels(UserError):
    """The table lists images only, as that of a competition's test split does."""


class Entry(NamedTuple):
    """What a table says of one file."""

    label: str
    split: str
    group: str | None


def table_flags(options: DataOptions) -> list[str]:
    """Return the given flags that only a table can follow."""
    flags = [flag_of(key) for key in TABLE_OPTIONS if key in options]
    has_groups = options.get("group_column", NO_GROUPS) != NO_GROUPS
    return [*flags, "--group-column"] if has_groups else flags


def _splits_in(sheet: Sheet, column: int) -> list[str] | None:
    """Return each row's split, if the column holds it. Where no row says train, a blank does."""
    values, header = sheet.values(column), "".join(words_of(sheet.name(column)))
    switch = re.fullmatch(SWITCH_HEADER, header)
    if switch and all(value.lower() in YES + NO for value in values):
        own = SPLIT_WORDS[switch[1]]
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


def _tick(cell: str) -> float | None:
    """Return 0 or 1, however it is written. A blank is 0."""
    with suppress(ValueError):
        number = float(cell.replace(",", ".") or 0)
        if number in (0, 1):
            return number
    return None


def _one_hot(sheet: Sheet, columns: Sequence[int]) -> list[str] | None:
    """Return each row's ticked class. A column with a slip still counts, or its class would go."""
    ticks = {column: list(map(_tick, sheet.values(column))) for column in columns}
    own = [each for each in columns if ticks[each].count(None) <= len(sheet.rows) // SLIPS_ONE_IN]
    if len(own) < 2 or not sheet.header:
        return None
    if len(set(map(sheet.name, own))) < len(own):
        raise UserError("the header must give each one-hot column a name of its own.")
    labels = []
    for place, row in enumerate(sheet.rows):
        marked = [each for each in own if ticks[each][place] != 0]
        if [ticks[each][place] for each in marked] not in ([], [1]):
            cells = (f"{brief(row.at(each))} under {brief(sheet.name(each))}" for each in marked)
            raise UserError(
                f"line {row.number:,} has {', '.join(cells)}, where one-hot labels have a single "
                "1. If one column holds the class, name it with --label-column."
            )
        labels.append(sheet.name(marked[0]) if marked else "")
    return labels


def _may_be_labels(sheet: Sheet, column: int) -> bool:
    """Tell whether a column repeats as classes do, and is neither a measurement nor an id."""
    values = set(sheet.values(column)) - {""}
    is_measured = any(re.fullmatch(r"-?\d*[.,]0*[1-9]\d*", value) for value in values)
    is_id = words_of(sheet.name(column))[-1:] == ["id"]
    return 1 < len(values) <= len(sheet.rows) / 2 and not (is_measured or is_id)


def _headed_as_labels(sheet: Sheet, columns: Sequence[int]) -> list[int]:
    return next(filter(None, (sheet.headed(pattern, columns) for pattern in LABEL_HEADERS)), [])


def _labels(sheet: Sheet, free: Sequence[int], rivals: Sequence[int]) -> tuple[list[str], str]:
    """Return each row's label, and their origin: one of the `rivals`, or else of the `free`."""
    if not free and not rivals:  # a list of nothing but paths, such as `cat/1.jpg`
        folders = [Path(cell.replace("\\", "/")).parent.name for cell in sheet.values(sheet.files)]
        if all(folders) and len(set(folders)) > 1 and not all(map(split_named, set(folders))):
            return folders, "the files' folders"
    if not rivals:
        free = [each for each in free if any(sheet.values(each))]
        if ticked := _one_hot(sheet, free):
            return ticked, "one-hot columns"
        free = [each for each in free if not sheet.headed(NO_LABEL_HEADER, [each])]
        rivals = [each for each in free if len(sheet.columns) == 2 or _may_be_labels(sheet, each)]
    if len(rivals) > 1:
        raise UserError(
            f"the labels could be in {sheet.show(rivals)}. Name one with --label-column."
        )
    if not rivals:
        shown = sheet.show(sheet.columns)
        raise NoLabels(f"no column holds labels. It has {shown}: name one with --label-column.")
    cells = (unicodedata.normalize("NFC", cell) for cell in sheet.values(rivals[0]))
    labels = [re.sub(r"^(\d+)[.,]0+$", r"\1", cell) for cell in cells]  # a spreadsheet's 3.0 is 3
    return labels, f"column {brief(sheet.name(rivals[0]))}"


def _as_typed(label: str) -> str:
    """Return a label without the usual slips in typing: case, spaces and a full stop."""
    return re.sub(r"[\s\0]|\.$", "", unicodedata.normalize("NFKC", label).casefold())


def _require_one_label(sheet: Sheet, labels: Sequence[str], others: Sequence[int]) -> None:
    """Refuse labels that are lists of tags, and second labels in one of the `others` columns."""
    tags = {label: frozenset(re.findall(r"""[^\s,;|\[\]'"]+""", label)) for label in labels}
    alone = {tag for own in tags.values() if len(own) == 1 for tag in own}
    is_headed_tags = bool(sheet.headed("tags", sheet.columns)) and len(sheet.columns) == 2
    for label, own in tags.items():
        if len(own) > 1 and (own <= alone or is_headed_tags or re.fullmatch(r"\[.*,.*\]", label)):
            raise UserError(
                f"line {sheet.rows[labels.index(label)].number:,} has several labels, "
                f"{brief(label)}, and an image has one. Keep one, or join them with _ as one class."
            )
    for column in others:
        values = set(sheet.values(column))
        if "" in values and len(values) > 1 and (not sheet.header or values - {""} <= set(tags)):
            row = next(row for row in sheet.rows if row.at(column))
            raise UserError(
                f"line {row.number:,} has a second label, {brief(row.at(column))}, and an image "
                "has one. Keep one, or name the column that counts with --label-column."
            )


def _group_like(sheet: Sheet, columns: Sequence[int], labels: Sequence[str]) -> list[int]:
    """Find the columns that repeat as patients do: by their name, or by telling the class."""
    found, classes = [], len(set(labels))
    for column in columns:
        pairs = [pair for pair in zip(sheet.values(column), labels, strict=True) if pair[0]]
        count = len({value for value, _ in pairs})
        tells_class = len(set(pairs)) == count
        is_id = words_of(sheet.name(column))[-1:] == ["id"]
        if not 1 < count < len(pairs) or (is_id and tells_class and count == classes):
            continue
        is_nested = tells_class and GROUPS_A_CLASS * classes <= count <= len(pairs) / 2
        if is_id or (is_nested and classes > 1) or sheet.headed(GROUP_HEADER, [column]):
            found.append(column)
    return found


def _class_folders(sheet: Sheet, root: Path) -> list[str]:
    """Return each row's class folder: the outermost that is no split and no mere storage."""
    labels = []
    for cell in sheet.values(sheet.files):
        found = sheet.disk.find(cell)
        folders = Path(os.path.relpath(found[0].parent, root)).parts if found else ()
        named = [name for name in folders if not _is_storage(name)] or folders[-1:] or ["."]
        labels.append(unicodedata.normalize("NFC", named[0]))
    return labels


def _check_labels(sheet: Sheet, labels: Sequence[str]) -> None:
    """Count the rows without a label, and refuse two labels that differ by a slip in typing."""
    lines = [row.number for row, each in zip(sheet.rows, labels, strict=True) if each in MISSING]
    if len(lines) == len(labels):
        raise NoLabels("it lists no image with a label.")
    if lines:
        marks = "".join(f", or with {mark}" for mark in MISSING if mark and mark in labels)
        warn(f"left out: rows without a label{marks} ({len(lines):,}), from line {lines[0]}.")
    for one, other in twins([each for each in labels if each not in MISSING], _as_typed):
        first, second = (sheet.rows[labels.index(each)].number for each in (one, other))
        raise UserError(
            f"line {first:,} has the label {brief(one)}, and line {second:,} {brief(other)}. "
            "Spell one class alike, or name two more distinctly."
        )


def _read_table(
    sheet: Sheet,
    options: DataOptions,
    split: str | None,
    root: Path,
    strict: bool,
    by_folders: bool = False,
) -> dict[str, Listing]:
    """List a sheet's files by split. They are in that `split`, unless a column says otherwise.

    Without either, a file's split is its folder in `root`, if that is named as one.
    `by_folders`, the class folders give the labels, unless a column is named as theirs.
    """
    groups = []
    if options.get("group_column", NO_GROUPS) != NO_GROUPS:
        groups = [sheet.column(options["group_column"], "--group-column")]
    free = [each for each in sheet.columns if each not in (sheet.files, *groups)]
    rivals = _headed_as_labels(sheet, free)
    if "label_column" in options:
        rivals = [sheet.column(options["label_column"], "--label-column")]
    free = [each for each in free if each not in rivals]
    tried = {each: _splits_in(sheet, each) for each in sheet.headed("split", free) or free}
    splits = {column: found for column, found in tried.items() if found}
    if len(set(map(tuple, splits.values()))) > 1:
        raise UserError(f"the split could be in {sheet.show(splits)}. Head the right one 'split'.")
    free = [each for each in free if each not in splits]
    if by_folders and not rivals:
        labels, origin = _class_folders(sheet, root), "the files' folders"
    else:
        labels, origin = _labels(sheet, free, rivals)
    _check_labels(sheet, labels)
    others = [each for each in free if sheet.values(each) != labels]
    if strict and origin.startswith("column"):
        _require_one_label(sheet, labels, [] if "label_column" in options else others)
    if "group_column" not in options and (likely := _group_like(sheet, others, labels)):
        raise UserError(
            f"{sheet.show(likely)} may tell which images belong together, as a patient's do. On "
            "both sides of a split they would flatter the net. Give --group-column "
            f"{shlex.quote(sheet.name(likely[0]))} to keep them together, or --group-column none."
        )

    table: dict[Path, Entry] = {}
    spelled: dict[Path, str] = {}
    of_rows = next(iter(splits.values()), [split or "train"] * len(labels))
    for row, label, own in zip(sheet.rows, labels, of_rows, strict=True):
        if label in MISSING:
            continue
        cell = row.at(sheet.files)
        with within(f"line {row.number:,}"):
            file = sheet.disk.one(cell, own if splits else split_named(sheet.path.stem) or own)
            top = Path(os.path.relpath(file, root)).parts[0].lower()
            side = own if splits or split else USUAL_SPLIT_NAMES.get(top, own)
            entry = Entry(label, side, row.at(groups[0]) if groups else None)
            if entry.group == "":
                raise UserError(f"it has no group in {options['group_column']!r}.")
            if table.setdefault(file, entry) != entry:
                raise UserError(f"{brief(cell)} had another label, split or group before.")
        spelled.setdefault(file, cell.replace("\\", "/"))

    roles = [f"files from column {brief(sheet.name(sheet.files))}", f"labels from {origin}"]
    roles += [f"the split from column {brief(sheet.name(each))}" for each in splits]
    roles += [f"groups from column {brief(sheet.name(each))}" for each in groups]
    say(f"Reading {sheet.path}: {', '.join(roles)}.")

    rows: dict[str, list[tuple[Path, str, str | None]]] = {}
    for file in sorted(table, key=lambda file: (table[file].label, spelled[file])):  # as in folders
        is_below = file.is_relative_to(root) and not Path(spelled[file]).is_absolute()
        name = file.relative_to(root) if is_below else file.absolute()
        label, own, group = table[file]
        rows.setdefault(own, []).append((name, label, group))
    return {split: listings.make_listing(root, own) for split, own in rows.items()}


def _listers(found: dict[str, Listing], place: Path) -> Listers:
    if "train" not in found:
        raise UserError(f"{place}: no image with a label is in the train split.")
    return {split: partial(found.__getitem__, split) for split in found}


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


def _warn_of_unlisted(files: Sequence[Path]) -> None:
    warn(f"left out: images that are not in the table ({len(files):,}), such as {files[0]}.")


def _unlisted(tables: Sequence[Sheet], used: Iterable[Listing], place: Path) -> list[Path]:
    """Return the images below `place` that no table names and no split has."""
    cells = ((sheet.disk, cell) for sheet in tables for cell in sheet.values(sheet.files))
    named = [file for disk, cell in cells for file in disk.find(cell)]
    named += [listing.path(row) for listing in used for row in range(len(listing.names))]
    known = set(map(os.path.realpath, named))
    return [file for file in sheets.pictures_below(place) if os.path.realpath(file) not in known]


def list_table(path: Path, options: DataOptions, strict: bool = True) -> Listers:
    """List the files of one table, by split. The user has chosen it, so it may leave images out."""
    with within(path):
        disk = _disk_for(path.parent, path.parent, options)
        sheet = sheets.read_sheet(path, disk, options.get("file_column"))
        found = _read_table(sheet, options, "train", disk.starts[0], strict)
    named = {file for cell in sheet.values(sheet.files) for file in disk.find(cell)}
    beside = (file for folder in {file.parent for file in named} for file in folder.iterdir())
    if unlisted := sorted(file for file in beside if is_picture(file.name) and file not in named):
        _warn_of_unlisted(unlisted)
    return _listers(found, path)


def _tables_in(folder: Path) -> list[Path]:
    """Find a folder's tables, but no note on one image, sample submission or run of ours."""
    names = sorted(each.name for each in folder.iterdir())
    of_images = {name.rpartition(".")[0] for name in names if is_picture(name)}
    files = [folder / name for name in names if name.lower().endswith(sheets.TABLE_SUFFIXES)]
    files = [each for each in files if each.stem not in of_images and each.is_file()]
    files = [each for each in files if not re.search(NO_TABLE_NAME, each.name)]
    if len(files) > MAX_TABLES:
        warn(f"{folder} has over {MAX_TABLES} tables or notes. Give any that counts as --data.")
        return []
    is_run = "settings.json" in names
    return [each for each in files if not (is_run and each.suffix == ".json")]


def _sheets_in(folder: Path, disk: Disk, file_column: str | None, strict: bool) -> Iterator[Sheet]:
    """Read a folder's tables. One that cannot be read may hold labels, splits or groups."""
    for path in _tables_in(folder):
        suffix = path.suffix.lower()
        try:
            sheet = sheets.read_sheet(path, disk, file_column)
            listed = sum(bool(disk.find(cell)) for cell in sheet.values(sheet.files))
            if not 2 * listed > len(sheet.rows) > 1:
                raise sheets.NoImagesListed(
                    f"only {listed:,} of its {len(sheet.rows):,} rows name an image that is there."
                )
        except UserError as error:
            is_broken = not isinstance(error, sheets.NoImagesListed)
            is_saved = suffix in sheets.BINARY_SUFFIXES and path.with_suffix(".csv").exists()
            is_table = suffix not in sheets.NOTE_SUFFIXES
            message = f"cannot use {path}: {error}"
            if not is_saved and ((is_broken and is_table) or sheets.names_pictures(path)):
                object_to(f"{message} If it is not needed, move it out of the data.", strict)
            elif is_broken or is_table:
                warn(message)
            continue
        if "probability" not in sheet.header:  # as in our own predictions
            yield sheet


def _is_storage(name: str) -> bool:
    return bool(split_named(name)) or any(re.fullmatch(STORAGE_WORD, w) for w in words_of(name))


def _gives_classes(sheet: Sheet, root: Path, strict: bool) -> bool:
    """Tell labels from what lies beside class folders, such as the photographers' credits."""
    files = (sheet.disk.find(cell) for cell in sheet.values(sheet.files))
    folders = [found[0].parent.name if found else "" for found in files]
    names = set(folders) - {""}
    is_wrapped = len(listings.subfolders(root)) < 2 and not listings.labelled_splits(root)
    if all(map(_is_storage, names)) or (strict and is_wrapped):
        return True
    others = [sheet.values(each) for each in sheet.columns if each != sheet.files]
    repeats_folders = not others or any(
        len(set(each)) == len(set(folders)) == len(set(zip(each, folders, strict=True)))
        for each in others
    )
    if len(names) > 1 and repeats_folders:
        return False
    if len(listings.subfolders(root)) < 2:
        return True
    without_numbers = {re.sub(r"\d+", "", name) for name in names}
    are_numbered = len(names) > 1 and len(without_numbers) == 1
    names_folders = strict and any(names.intersection(each) for each in others)
    if not (are_numbered or names_folders or _headed_as_labels(sheet, sheet.columns)):
        return False
    warn(f"the folders are not taken for classes. To use them, move {sheet.path} out.")
    return True


def _divides(sheet: Sheet, root: Path, options: DataOptions) -> bool:
    """Tell whether a table beside class folders gives splits, or may give groups."""
    others = [each for each in sheet.columns if each != sheet.files]
    if "group_column" not in options and _group_like(sheet, others, _class_folders(sheet, root)):
        return True
    if split_named(sheet.path.stem) and not listings.labelled_splits(root):
        return True
    with within(sheet.path):
        return any(_splits_in(sheet, each) for each in others)


def _require_whole(tables: Sequence[Sheet], found: dict[str, Listing], place: Path) -> None:
    """Refuse tables that leave out a folder's images, or contradict its class folders."""
    labels = {
        own.path(row): label for own in found.values() for row, label in enumerate(own.labels)
    }
    folders, classes = {file.parent for file in labels}, set(labels.values())
    names = ", ".join(str(each.path) for each in tables)
    cure = "Mend the table, give it as --data to go by it alone, or move it out of the data."
    unlisted = _unlisted(tables, found.values(), place)
    lost = [file for file in unlisted if file.parent in folders or not _is_aside(file, place)]
    if lost:
        raise UserError(
            f"{names}: {len(labels):,} of {len(labels) + len(lost):,} images have a label, and "
            f"{len(lost):,} are not listed, such as {lost[0]}. {cure}"
        )
    if unlisted:
        _warn_of_unlisted(unlisted)
    for file, label in labels.items():
        if file.parent.name in classes and file.parent.name != label:
            raise UserError(
                f"{names}: {file} has the label {brief(label)}, unlike its folder. {cure}"
            )


def _is_aside(file: Path, place: Path) -> bool:
    """Tell whether an image lies at the top, with masks, or in a test split without labels."""
    folders = file.relative_to(place).parts[:-1]
    are_masks = any(re.fullmatch(listings.MASK_WORD, w) for w in words_of(" ".join(folders)))
    return not folders or are_masks or "test" in map(split_named, folders)


def list_tables_in(root: Path, options: DataOptions, strict: bool = True) -> Listers | None:
    """List a folder's files by its tables, unless they add nothing to its class folders."""
    tables: list[Sheet] = []
    for folder in (root, *listings.subfolders(root)):
        disk = _disk_for(folder, root, options)
        tables += _sheets_in(folder, disk, options.get("file_column"), strict)
    flags = table_flags(options)
    if flags and not tables:
        raise UserError(f"{flags[0]} is for a table, and {root} holds none that lists its images.")
    has_labels = any(_gives_classes(sheet, root, strict) for sheet in tables)
    if not (flags or has_labels):
        dividing = [sheet for sheet in tables if strict and _divides(sheet, root, options)]
        for path in (sheet.path for sheet in tables if sheet not in dividing):
            warn(
                f"the classes are the folders' names, and {path} is not read. To use its "
                "labels, give it as --data."
            )
        if not dividing:
            return None
        tables = dividing

    found: dict[str, Listing] = {}
    place = Path(options.get("images", root))
    named = [USUAL_SPLIT_NAMES.get(each.name.lower()) for each in listings.subfolders(place)]
    has_train = strict and "train" in named
    for sheet in tables:
        of_folder = split_named(sheet.path.parent.name) if sheet.path.parent != root else None
        split = of_folder or split_named(sheet.path.stem) or (None if has_train else "train")
        with within(sheet.path):
            try:
                own = _read_table(sheet, options, split, place, strict, strict and not has_labels)
            except NoLabels as error:
                say(f"{sheet.path} is left out: {error}")
                continue
        for split, listing in own.items():  # two forms of one table say the same
            if found.setdefault(split, listing).labelled() != listing.labelled():
                names = ", ".join(str(each.path) for each in tables)
                raise UserError(f"the labels differ in {names}. Give one of them as --data.")
    for split, folder in listings.labelled_splits(root).items():
        if split not in found:  # a split that has no table may still have class folders
            found[split] = listings.list_classes(root, folder, strict)
    if strict and found:
        _require_whole(tables, found, place)
    return _listers(found, root)
