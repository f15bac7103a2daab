"""A table's text as a header and rows, found from the column that names image files on disk."""

import csv
import io
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from acatool.data.folders import HIDDEN, MAX_DEPTH
from acatool.data.names import split_named, words_of
from acatool.data.pictures import SUFFIXES
from acatool.errors import UserError, brief

WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")  # only to be refused by name
DATA_SUFFIXES = (".csv", ".tsv", ".jsonl")
NOTE_SUFFIXES = (".txt", ".lst", ".ndjson", ".json", ".labels")  # such a file may be no table
TABLE_SUFFIXES = DATA_SUFFIXES + NOTE_SUFFIXES + WORKBOOK_SUFFIXES
MAX_BYTES, MAX_PATH = 256 * 2**20, 1024
DELIMITERS = (",", ";", "\t", "|", " ")
FENCE = "```"  # around a table that was copied from a page
SAMPLED_LINES = 100  # a title above the header may take half of them
FILE_HEADER = r"(image|img|photo)?(file(name|path)?|path|fname)s?|(image|img|photo)s?(name|id)?"
# In a plain list a path may hold spaces, and ends with its suffix.
PATH_WITH_SPACES = re.compile(rf"(?i)\s*(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?!\S)(.*)")


class NoImagesListed(UserError):
    """The file may well be no table at all."""


def is_picture(name: str) -> bool:
    """Tell whether a name ends as an image file's does."""
    return name.lower().endswith(SUFFIXES)


def _key(text: str) -> str:
    """macOS stores an accent as a character of its own, and Windows ignores case."""
    return unicodedata.normalize("NFC", text).casefold()


@dataclass
class Disk:
    """Finds the image files that a table's cells name: by path, by name, or by a bare id."""

    starts: Sequence[Path]  # where a path may begin
    searched: Path  # below which a name is looked for
    known: dict[str, list[Path]] = field(default_factory=dict)

    @cached_property
    def by_ending(self) -> dict[str, list[Path]]:
        """Each picture, under every ending of its path, with and without its suffix."""
        index: dict[str, list[Path]] = defaultdict(list)
        for folder, inner, names in os.walk(self.searched, followlinks=True):
            above = [_key(part) for part in Path(folder).relative_to(self.searched).parts]
            inner[:] = sorted(
                name for name in inner if not name.startswith(HIDDEN) and len(above) < MAX_DEPTH
            )
            for name in sorted(filter(is_picture, names)):
                path = Path(folder, name)
                for last in () if name.startswith(HIDDEN) else (name, name.rpartition(".")[0]):
                    for first in range(len(above) + 1):
                        index["/".join([*above[first:], _key(last)])].append(path)
        return dict(index)

    def at_path(self, cell: str) -> list[Path]:
        """Return the file that the cell spells out, which needs no search."""
        if "." not in cell or len(cell) > MAX_PATH:
            return []
        paths = (start / cell.replace("\\", "/") for start in self.starts)
        return list(islice(filter(os.path.isfile, paths), 1))

    def find(self, cell: str) -> list[Path]:
        """Return all the files that the cell may mean."""
        if cell not in self.known:
            ending = _key(cell.replace("\\", "/").removeprefix("./"))
            self.known[cell] = self.at_path(cell) or self.by_ending.get(ending, [])
        return self.known[cell]

    def one(self, cell: str, split: str) -> Path:
        """Return the one file that the cell means. Of several, it is that in its split's folder."""
        found = self.find(cell)
        if not found:
            raise UserError(
                f"there is no file {brief(cell)} in or below {self.searched.resolve()}. "
                "If the images lie elsewhere, name their folder with --images."
            )
        if len(found) > 1:
            found = [file for file in found if self._split_of(file) == split] or found
        if len(found) > 1:
            raise UserError(
                f"{brief(cell)} could be {found[0]} or {found[1]}. "
                "Name the images' folder with --images, or give whole paths."
            )
        return found[0]

    def _split_of(self, file: Path) -> str | None:
        splits = map(split_named, file.parent.relative_to(self.searched).parts)
        return next(filter(None, splits), None)


class Line(NamedTuple):
    number: int  # 0 for the keys of JSON records
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    """A table's cells, and where its images are."""

    path: Path
    disk: Disk
    header: list[str]  # empty if it has none
    rows: list[Line]
    files: int  # the column

    @property
    def columns(self) -> range:
        return range(max(len(self.header), len(self.rows[0].cells)))

    def name(self, column: int) -> str:
        """Return a column's name as a flag takes it. Without a header they count from 1."""
        return Line(0, self.header).at(column) or str(column + 1)

    def values(self, column: int) -> list[str]:
        """Return a column's cells."""
        return [row.at(column) for row in self.rows]

    def show(self, columns: Iterable[int]) -> str:
        """Name columns for a message, each with its first value."""
        return ", ".join(
            f"{brief(self.name(each))} (as in {brief(self.rows[0].at(each))})" for each in columns
        )

    def column(self, name: str, flag: str) -> int:
        """Find the column that a flag names: exactly, or else in any case, or else by number."""
        names = [self.name(each) for each in self.columns]
        folded = [each.casefold() for each in names]
        numbers = [str(each + 1) for each in self.columns]
        for known, spelled in ((names, name), (folded, name.casefold()), (numbers, name)):
            if spelled.strip() in known:
                return known.index(spelled.strip())
        raise UserError(
            f"{flag} names no column: {brief(name)}. There are {self.show(self.columns)}."
        )

    def headed(self, pattern: str, among: Iterable[int]) -> list[int]:
        """Return the columns whose names match, without their case, spaces and underscores."""
        return [each for each in among if re.fullmatch(pattern, "".join(words_of(self.name(each))))]


def _read_text(path: Path) -> str:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise UserError("it is a workbook. Save its sheet as 'CSV UTF-8'.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"the limit for a list of images is {MAX_BYTES // 2**20} MiB.")
    content = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content[:4])).read()
    except UnicodeError as error:
        raise UserError("it is not in UTF-8. Save it as 'CSV UTF-8'.") from error


def _unclosed_quote(line: int) -> UserError:
    return UserError(f"line {line:,} opens a quote and does not close it.")


def _lines(text: str, delimiter: str) -> Iterator[Line]:
    """Yield the lines that hold anything."""
    if delimiter == " ":
        for number, line in enumerate(io.StringIO(text), 1):
            found = PATH_WITH_SPACES.match(line)
            if line.strip():
                yield Line(number, [found[1], *found[2].split()] if found else line.split())
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Line(number, [cell.strip() for cell in cells])
            number = reader.line_num + 1
    except csv.Error as error:  # a value has grown beyond any real one
        raise (_unclosed_quote(number) if '"' in text else UserError(f"{error}.")) from error


def _as_cell(key: str, value: object) -> str:
    if isinstance(value, dict):  # such as "label": {"type": "label", "label": "cat"}
        value = value.get(key, value.get("name"))
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return "" if value is None else str(value).strip()


def _json_records(text: str) -> list[tuple[int, Any]]:
    """Return each record with its line, or in a JSON array with its place."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        lines = enumerate(io.StringIO(text), 1)
        return [(number, _json_line(line, number)) for number, line in lines if line.strip()]
    inner = whole.values() if isinstance(whole, dict) else [whole]
    lists = [each for each in inner if isinstance(each, list)]
    if len(lists) > 1:
        raise UserError("it holds several lists. Give one record for each image, with its label.")
    return list(enumerate(lists[0] if lists else [whole], 1))


def _json_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"line {number:,} is not JSON ({error.msg}).") from error


def _json_as_lines(text: str) -> list[Line]:
    """Return the keys as a header, and then the records. Text of another kind gives nothing."""
    text = re.sub("(?m)^(#|//).*", "", text)
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return []
    try:
        records = _json_records(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"it is not JSON ({error}).") from error
    if odd := [number for number, record in records if not isinstance(record, dict)]:
        raise UserError(f"record {odd[0]:,} is not an object with a file and a label.")
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [Line(n, [_as_cell(key, record.get(key)) for key in keys]) for n, record in records]
    return [Line(0, keys), *rows]


def _file_counts(sample: Sequence[Line], find: Callable[[str], list[Path]]) -> Counter[int]:
    """Count the different files that each column names."""
    found = {
        (column, file)
        for line in sample
        for column, cell in enumerate(line.cells)
        for file in find(cell)[:1]
    }
    return Counter(sorted(column for column, _ in found))


def _split_into_lines(text: str, disk: Disk) -> tuple[list[Line], Counter[int]]:
    """Use the delimiter under which the most files appear. Whole paths are tried before names."""
    records = _json_as_lines(text)
    samples = {"": records[:SAMPLED_LINES]}
    for delimiter in () if records else DELIMITERS:
        samples[delimiter] = []
        with suppress(UserError):  # a quote that is open, if this is the delimiter at all
            samples[delimiter].extend(islice(_lines(text, delimiter), SAMPLED_LINES))
    for find in (disk.at_path, disk.find):
        counts = {each: _file_counts(sample, find) for each, sample in samples.items()}
        best = max(counts, key=lambda each: max(counts[each].values(), default=0))
        if counts[best]:
            return records or list(_lines(text, best)), counts[best]
    cells = (cell for sample in samples.values() for line in sample for cell in line.cells)
    pictures = sorted(filter(is_picture, cells), key=len)
    example = f", such as {brief(pictures[0])}," if pictures else ""
    raise NoImagesListed(
        f"no column names image files{example} that are in or below {disk.searched.resolve()}. "
        "List each image with its label, and name their folder with --images if it is another."
    )


def _is_a_row(line: Line, column: int, below: Sequence[Line]) -> bool:
    """Tell a row whose file is missing from a header, above the first file that exists."""
    cell = line.at(column)
    is_heading = re.fullmatch(f"|#.*|{FILE_HEADER}|id|name", cell.lower().replace("_", ""))
    if is_heading or not line.number:
        return False
    others = [(place, value) for place, value in enumerate(line.cells) if value and place != column]
    recurs = any(value == row.at(place) for place, value in others for row in below)
    return is_picture(cell) or recurs


def _sheet(path: Path, disk: Disk, lines: list[Line], column: int) -> Sheet:
    first = next(place for place, line in enumerate(lines) if disk.find(line.at(column)))
    below = lines[first : first + SAMPLED_LINES]
    while first and _is_a_row(lines[first - 1], column, below):
        first -= 1
    rows = [row for row in lines[first:] if row.at(0)[:1] != "#" or disk.find(row.at(column))]
    header = [cell.lstrip("# ") for cell in lines[first - 1].cells] if first else []
    is_title = sum(map(bool, header)) < min(2, sum(map(bool, rows[0].cells)))
    return Sheet(path, disk, [] if is_title else header, rows, column)


def _require_whole_rows(sheet: Sheet) -> None:
    """Refuse a quote that swallows the rows after it, and a comma that splits a label."""
    for row in sheet.rows:
        for line in (line for cell in row.cells for line in cell.split("\n")[1:]):
            cells = re.split(r'"?[,;\t|] ?"?', line.strip('" '))
            if len(cells) > max(sheet.files, 1) and sheet.disk.find(cells[sheet.files]):
                raise _unclosed_quote(row.number)
        if any(row.cells[len(sheet.columns) :]):
            raise UserError(
                f"line {row.number:,} has more values than the header. Quote its label."
            )


def _file_column(sheet: Sheet, counts: Counter[int]) -> int:
    """Prefer names to bare ids, since a column of numbers may name files by chance."""
    rivals = [each for each in counts if 2 * counts[each] > max(counts.values())]
    rivals = [each for each in rivals if is_picture(sheet.rows[0].at(each))] or rivals
    rivals = sheet.headed("file", rivals) or sheet.headed(FILE_HEADER, rivals) or rivals
    rivals = [each for each in rivals if counts[each] == max(counts[other] for other in rivals)]
    sample = sheet.rows[:SAMPLED_LINES]
    first, *others = ([sheet.disk.find(row.at(each))[:1] for row in sample] for each in rivals)
    if any(other != first for other in others):
        raise UserError(
            f"the images could be in {sheet.show(rivals)}. Name one with --file-column."
        )
    return rivals[0]


def read_sheet(path: Path, disk: Disk, file_column: str | None) -> Sheet:
    """Read a table. `file_column` is the user's choice, if there is one."""
    text = re.sub(f"(?m)^{FENCE}.*", "", _read_text(path))
    lines, counts = _split_into_lines(text, disk)
    sheet = _sheet(path, disk, lines, max(counts, key=counts.__getitem__))
    if file_column is None:
        sheet = replace(sheet, files=_file_column(sheet, counts))
    else:
        sheet = replace(sheet, files=sheet.column(file_column, "--file-column"))
    _require_whole_rows(sheet)
    return sheet
