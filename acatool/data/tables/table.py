"""One table as labelled files, each in its split and perhaps its group."""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from acatool.console import say, warn
from acatool.data.collection import Collection
from acatool.data.hints import Hints
from acatool.data.listings import Listing, make_listing, open_listings
from acatool.data.names import split_named
from acatool.data.reading import DataRules, Reading
from acatool.data.tables.columns import (
    Labels,
    NoLabels,
    find_labels,
    find_splits,
    goes_with,
    headed_as_labels,
    is_an_id,
)
from acatool.data.tables.disk import Disk
from acatool.data.tables.sheet import Sheet, read_sheet
from acatool.errors import UserError, brief, within

MISSING = ("#N/A", "N/A", "n/a", "NA", "<NA>", "nan", "NaN", "null", "NULL")  # as programs write it
# A table in a folder of this name has its images beside that folder.
FOLDER_OF_TABLES = r"annotations?|labels?|meta(data)?|lists?|splits?|imagesets"


class Entry(NamedTuple):
    line: int
    spelled: str  # its file, as the table has it
    file: Path
    label: str
    split: str
    group: str | None


@dataclass(frozen=True)
class Table:
    path: Path
    entries: list[Entry]
    reading: str  # what it took for what, in words


def disk_for(path: Path, root: Path, hints: Hints) -> Disk:
    """`root` is the data's folder, which holds the table at any depth."""
    if hints.images is not None:
        if not Path(hints.images).is_dir():
            raise UserError(f"--images names {hints.images}, which is no folder.")
        return Disk([Path(hints.images)], Path(hints.images))
    if re.fullmatch(FOLDER_OF_TABLES, path.resolve().parent.name.lower()):
        above = path.parent / ".." if path.parent == root else root
        return Disk([path.parent, above], above)
    is_in_a_split = split_named(path.parent.name) is not None
    return Disk([path.parent, root], path.parent if is_in_a_split else root)


def _as_spoken(label: str) -> str:
    """Without what a slip in typing changes: case, the forms of letters, spaces, a last dot."""
    letters = unicodedata.normalize("NFKC", label).casefold()
    return re.sub(r"[\s\0]|\.$", "", letters)


def _labelled(sheet: Sheet, labels: Labels, rules: DataRules) -> dict[int, str]:
    """By line."""
    missing = ("", *MISSING) if rules.infers_tables else ("",)
    by_line = {row.number: label for row, label in zip(sheet.rows, labels.values, strict=True)}
    if lines := [line for line, label in by_line.items() if label in missing]:
        marks = "".join(
            f", or with {mark}" for mark in sorted(set(MISSING) & {by_line[line] for line in lines})
        )
        if len(lines) == len(by_line):
            raise NoLabels("it lists no image with a label.")
        warn(f"left out: rows without a label{marks} ({len(lines):,}), from line {lines[0]}.")
    labelled = {line: label for line, label in by_line.items() if label not in missing}
    spellings: dict[str, int] = {}
    for line, label in labelled.items():
        first = spellings.setdefault(_as_spoken(label), line)
        if labelled[first] != label and len(label) > 1:  # `A` and `a` are letters to tell apart
            raise UserError(
                f"line {first:,} has the label {brief(labelled[first])}, and line {line:,} "
                f"{brief(label)}. Spell one class alike, or name two more distinctly."
            )
    return labelled


def _labels(sheet: Sheet, free: Sequence[int], hints: Hints, known: Container[str]) -> Labels:
    """A list of nothing but paths, such as `cat/1.jpg`, has them in its folders."""
    folders = [Path(cell.replace("\\", "/")).parent.name for cell in sheet.values(sheet.files)]
    has_classes = all(folders) and len(set(folders)) > 1 and not all(map(split_named, folders))
    if has_classes and not free and hints.label_column is None:
        return Labels(folders, "the files' folders")
    return find_labels(sheet, free, hints.label_column, known)


def _without_repeats(entries: Iterable[Entry]) -> list[Entry]:
    listed: dict[Path, Entry] = {}
    for entry in entries:
        first = listed.setdefault(entry.file, entry)
        if (first.label, first.split, first.group) != (entry.label, entry.split, entry.group):
            raise UserError(
                f"lines {first.line:,} and {entry.line:,} disagree on {brief(entry.spelled)}. "
                "An image has one label, one split and one group."
            )
    return list(listed.values())


def _in_words(
    sheet: Sheet, labels: Labels, roles: Mapping[str, int | None], free: Sequence[int]
) -> str:
    parts = [f"files from column {brief(sheet.name(sheet.files))}", f"labels from {labels.origin}"]
    parts += [
        f"{role} from column {brief(sheet.name(own))}"
        for role, own in roles.items()
        if own is not None
    ]
    repeating = (
        each
        for each in free
        if is_an_id(sheet, each) and 1 < len(set(sheet.values(each))) < len(sheet.rows)
    )
    ids = [each for each in repeating if not goes_with(sheet.values(each), labels.values)]
    if ids and roles["groups"] is None:
        name = shlex.quote(sheet.name(ids[0]))
        return (
            f"{', '.join(parts)}. If rows with one {name} belong together, give --group-column "
            f"{name}"
        )
    return ", ".join(parts)


def read_table(
    path: Path,
    sheet: Sheet,
    disk: Disk,
    reading: Reading,
    split: str = "train",
    known: Container[str] = (),
) -> Table:
    """Its rows are in that `split`, unless a column says otherwise."""
    hints = reading.hints
    groups = (
        None if hints.group_column is None else sheet.column(hints.group_column, "--group-column")
    )
    free = [column for column in range(sheet.width) if column not in (sheet.files, groups)]
    taken = headed_as_labels(sheet, free)
    if hints.label_column is not None:
        taken = [sheet.column(hints.label_column, "--label-column")]
    others = [column for column in free if column not in taken]
    splits = find_splits(sheet, others, by_values=reading.rules.infers_tables)
    free = [column for column in free if not splits or column != splits.column]
    labels = _labels(sheet, free, hints, known)
    labelled = _labelled(sheet, labels, reading.rules)

    entries = []
    for place, row in enumerate(sheet.rows):
        if row.number not in labelled:
            continue
        own, cell = splits.values[place] if splits else split, row.at(sheet.files)
        try:
            file = disk.one(cell, own if splits else split_named(path.stem) or split)
        except UserError as error:
            raise UserError(f"line {row.number:,}: {error}") from None
        group = None if groups is None else row.at(groups)
        if group == "":
            raise UserError(f"line {row.number:,} has no group in {brief(hints.group_column)}.")
        entries.append(
            Entry(row.number, cell.replace("\\", "/"), file, labelled[row.number], own, group)
        )
    roles = {"the split": splits.column if splits else None, "groups": groups}
    return Table(path, _without_repeats(entries), _in_words(sheet, labels, roles, free))


def listings_of(tables: Iterable[Table], root: Path) -> dict[str, Listing]:
    """By split. Each has its files in the order of a folder's."""
    files: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    groups: dict[Path, str] = {}
    for table in tables:
        say(f"Reading {table.path}: {table.reading}.")
        for entry in sorted(table.entries, key=lambda entry: (entry.label, entry.spelled)):
            is_below = entry.file.is_relative_to(root) and not Path(entry.spelled).is_absolute()
            name = entry.file.relative_to(root) if is_below else entry.file.absolute()
            files[entry.split][entry.label].append(name)
            if entry.group is not None:
                groups[name] = entry.group
    return {
        split: make_listing(root, dict(sorted(own.items())), groups) for split, own in files.items()
    }


def open_table(path: Path, reading: Reading) -> Collection:
    with within(path):
        disk = disk_for(path, path.parent, reading.hints)
        table = read_table(path, read_sheet(path, disk, reading.hints.file_column), disk, reading)
        listings = listings_of([table], disk.starts[0])
        if "train" not in listings:
            raise UserError("no row is in the train split.")
    listers = {split: partial(listings.__getitem__, split) for split in listings}
    return open_listings(str(path.resolve()), listers, reading)
