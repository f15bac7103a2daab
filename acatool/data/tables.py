"""A CSV file that lists images with their labels, and perhaps their splits."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from acatool.console import warn
from acatool.data.collection import Collection
from acatool.data.listings import make_listing, open_listings
from acatool.data.names import USUAL_SPLIT_NAMES, split_named, words_of
from acatool.data.pictures import SUFFIXES
from acatool.data.reading import Reading
from acatool.errors import UserError, brief, within

TABLE_SUFFIXES = (".csv", ".tsv")
MAX_BYTES, MAX_TITLE_LINES = 256 * 2**20, 50
DELIMITERS = ",;\t|"
HEADERS = {  # each column's names, without case, spaces and underscores
    "file": r"(image|img|photo)?(file(name|path)?|path|fname)s?|(image|img|photo)s?(name|id)?",
    "label": r"(class)?labels?(name)?|class(name)?|category|species|target",
    "split": r"split|set|subset|partition|datasets?",
}


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str | None


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield reader.line_num, cells


def _is_picture(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _named_columns(cells: list[str]) -> dict[str, int] | None:
    names = ["".join(words_of(cell)) for cell in cells]
    places = {
        role: [place for place, name in enumerate(names) if re.fullmatch(pattern, name)]
        for role, pattern in HEADERS.items()
    }
    if not (places["file"] and places["label"]) or any(map(_is_picture, cells)):
        return None
    for role, own in places.items():
        plainly = [place for place in own if names[place] == role]
        places[role] = plainly or own
        if len(places[role]) > 1:
            first, second = (brief(cells[place]) for place in places[role][:2])
            raise UserError(f"{first} and {second} could both be the {role}. Name one {role!r}.")
    return {role: own[0] for role, own in places.items() if own}


def _unnamed_columns(cells: list[str]) -> dict[str, int] | None:
    """Without known headers, a row of just an image and one more value is clear enough."""
    filled = [place for place, cell in enumerate(cells) if cell]
    pictures = [place for place in filled if _is_picture(cells[place])]
    if len(filled) != 2 or len(pictures) != 1:
        return None
    filled.remove(pictures[0])
    return {"file": pictures[0], "label": filled[0]}


def _layout(text: str) -> tuple[str, dict[str, int], int]:
    """The delimiter, each column's place, and the first line that lists an image."""
    for find, header_lines in ((_named_columns, 1), (_unnamed_columns, 0)):
        for delimiter in DELIMITERS:
            for line, cells in islice(_lines(text, delimiter), MAX_TITLE_LINES):
                if columns := find(cells):
                    return delimiter, columns, line + header_lines
                if any(map(_is_picture, cells)):  # the images have begun, and this is no header
                    break
    raise UserError("found no header. Name its columns file and label, and perhaps split.")


def _rows(text: str) -> Iterator[Row]:
    delimiter, columns, first_line = _layout(text)
    width = 0
    for line, cells in _lines(text, delimiter):
        if line <= first_line:
            width = max(len(cells), width if line == first_line else 0)
        if line < first_line:
            continue
        if any(cells[width:]):
            raise UserError(f"line {line:,} has more values than the header. Quote its label.")
        values = {role: "".join(cells[place : place + 1]) for role, place in columns.items()}
        label = unicodedata.normalize("NFC", values["label"])
        label = re.sub(r"^(\d+)[.,]0+$", r"\1", label)  # a spreadsheet's 3.0
        yield Row(line, values["file"].replace("\\", "/"), label, values.get("split"))


def _as_spoken(label: str) -> str:
    """Without what a slip in typing changes: case, the forms of letters, spaces, a last dot."""
    letters = unicodedata.normalize("NFKC", label).casefold()
    return re.sub(r"[\s\0]|\.$", "", letters)


def _labelled(rows: list[Row]) -> list[Row]:
    if unlabelled := [row for row in rows if not row.label]:
        warn(
            f"left out: rows without a label ({len(unlabelled):,}), from line {unlabelled[0].line}."
        )
    labelled = [row for row in rows if row.label]
    if not labelled:
        raise UserError("it lists no image with a label.")
    named = {row.label.lower() for row in labelled}
    if named <= USUAL_SPLIT_NAMES.keys():
        raise UserError("its only labels are the names of splits. Add a column named label.")
    spellings: dict[str, Row] = {}
    for row in labelled:
        first = spellings.setdefault(_as_spoken(row.label), row)
        if first.label != row.label and len(row.label) > 1:  # `A` and `a` are letters to tell apart
            raise UserError(
                f"line {first.line:,} has the label {brief(first.label)}, and line {row.line:,} "
                f"{brief(row.label)}. Spell one class alike, or name two more distinctly."
            )
    return labelled


def _by_split(rows: list[Row], root: Path) -> dict[str, dict[str, list[Path]]]:
    has_splits = any(row.split for row in rows)
    splits: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    listed: dict[Path, Row] = {}
    for row in sorted(rows, key=lambda row: (row.label, row.file)):  # as a folder would have them
        file, split = Path(row.file), split_named(row.split or "") if has_splits else "train"
        if split is None:
            raise UserError(
                f"line {row.line:,}: a split is train, val or test, not {brief(row.split)}."
            )
        if not (root / file).is_file():
            raise UserError(
                f"line {row.line:,}: there is no file {brief(row.file)}. "
                f"Give each path with its suffix, starting from {root.resolve()}."
            )
        first = listed.setdefault(file, row)
        if (first.label, first.split) != (row.label, row.split):
            raise UserError(
                f"lines {first.line:,} and {row.line:,} disagree on {brief(row.file)}. "
                "An image has one label and one split."
            )
        if first is row:
            splits[split][row.label].append(file)
    if "train" not in splits:
        raise UserError("no row is in the train split.")
    return splits


def open_table(path: Path, reading: Reading) -> Collection:
    with within(path):
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"the limit for a list of images is {MAX_BYTES // 2**20} MiB.")
        try:
            rows = list(_rows(path.read_text("utf-8-sig")))
        except UnicodeDecodeError as error:
            raise UserError("it is not in UTF-8. Save it as 'CSV UTF-8'.") from error
        except csv.Error as error:
            raise UserError(f"it is not a CSV file ({error}).") from error
        splits = _by_split(_labelled(rows), path.parent)
    listers = {split: partial(make_listing, path.parent, files) for split, files in splits.items()}
    return open_listings(str(path.resolve()), listers, reading)
