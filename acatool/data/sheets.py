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
from typing import NamedTuple

from acatool.data.listings import HIDDEN, MAX_DEPTH
from acatool.data.names import split_named, words_of
from acatool.data.pictures import SUFFIXES, is_picture
from acatool.errors import UserError, brief

WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")  # only to be refused by name
DATA_SUFFIXES = (".csv", ".tsv", ".jsonl")
NOTE_SUFFIXES = (".txt", ".lst", ".ndjson", ".json", ".labels")  # such a file may be no table
BINARY_SUFFIXES = (*WORKBOOK_SUFFIXES, ".parquet", ".arrow", ".feather")
TABLE_SUFFIXES = DATA_SUFFIXES + NOTE_SUFFIXES + BINARY_SUFFIXES
MAX_BYTES = 256 * 2**20
WORDS = "words"  # in place of a delimiter: every space parts two cells, even before a path
DELIMITERS = (",", ";", "\t", "|", " ", WORDS)
SAMPLED_ROWS = 100  # a title above the header may take half of them
FILE_HEADER = r"(image|img|photo)?(file(name|path)?|path|fname)s?|(image|img|photo)s?(name|id)?"
PICTURE_SUFFIX = "|".join(map(re.escape, SUFFIXES))
# In a plain list a path may hold spaces, and ends with its suffix.
PATH_WITH_SPACES = re.compile(rf"(?i)\s*(.*?(?:{PICTURE_SUFFIX}))(?!\S)(.*)")


class NoImagesListed(UserError):
    """The file may well be no table at all."""


def _key(text: str) -> str:
    """Spell a path one way: macOS stores accents apart, and Windows ignores case."""
    return unicodedata.normalize("NFC", text.replace("\\", "/").removeprefix("./")).casefold()


def pictures_below(root: Path) -> Iterator[Path]:
    """Yield the visible files below a folder that are named as images are."""
    for folder, inner, names in os.walk(root, followlinks=True):
        depth = len(Path(folder).relative_to(root).parts)
        inner[:] = sorted(n for n in inner if not n.startswith(HIDDEN) and depth < MAX_DEPTH)
        visible = sorted(name for name in names if not name.startswith(HIDDEN))
        yield from (Path(folder, name) for name in visible if is_picture(name))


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
        for path in pictures_below(self.searched):
            above = [_key(part) for part in path.parent.relative_to(self.searched).parts]
            for last in (path.name, path.stem):
                for first in range(len(above) + 1):
                    index["/".join([*above[first:], _key(last)])].append(path)
        return dict(index)

    def at_path(self, cell: str) -> list[Path]:
        """Return the file that the cell spells out, which needs no search."""
        paths = (start / cell.replace("\\", "/") for start in self.starts)
        return list(islice(filter(os.path.isfile, paths), 1)) if "." in cell else []

    def moved(self, cell: str) -> list[Path]:
        """Return the file whose whole path ends the cell, as in a bucket or on another machine."""
        parts = _key(cell).split("/") if is_picture(cell) else []
        for first in range(1, len(parts)):
            if re.search(r"[,;\t|]| \S*:$", parts[first - 1]):  # other cells come before the path
                break
            for file in self.by_ending.get("/".join(parts[first:]), []):
                if len(file.relative_to(self.searched).parts) == len(parts) - first:
                    return [file]
        return []

    def find(self, cell: str) -> list[Path]:
        """Return all the files that the cell may mean."""
        if cell not in self.known:
            found = self.at_path(cell) or self.by_ending.get(_key(cell))
            self.known[cell] = found or self.moved(cell)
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
            folders = {file: str(file.parent.relative_to(self.searched)) for file in found}
            found = [file for file in found if split_named(folders[file]) == split] or found
        if len(found) > 1:
            raise UserError(
                f"{brief(cell)} could be {found[0]} or {found[1]}. "
                "Name the images' folder with --images, or give whole paths."
            )
        return found[0]


class Row(NamedTuple):
    """The cells of one line of a table, or of one JSON record."""

    number: int  # 0 for the keys of JSON records
    cells: list[str]

    def at(self, column: int) -> str:
        """Return a cell, which is blank beyond the row's end."""
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    """A table's cells, and where its images are."""

    path: Path
    disk: Disk
    header: list[str]  # empty if it has none
    rows: list[Row]
    files: int  # the column

    @property
    def columns(self) -> range:
        return range(max(len(self.header), len(self.rows[0].cells)))

    def name(self, column: int) -> str:
        """Return a column's name as a flag takes it. Without a header they count from 1."""
        return Row(0, self.header).at(column) or str(column + 1)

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
    if path.suffix.lower() in BINARY_SUFFIXES:
        raise UserError(
            f"{path.suffix[1:]} is not read. Save its table as CSV, and any images in it as files."
        )
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"the limit for a list of images is {MAX_BYTES // 2**20} MiB.")
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except UnicodeError as error:
        raise UserError("it is not in UTF-8. Save it as 'CSV UTF-8'.") from error


def names_pictures(path: Path) -> bool:
    """Tell a list of image files, however broken, from a note that may mention some."""
    with path.open("rb") as file:
        text = file.read(2**20).replace(b"\0", b"").decode("latin-1")
    count = len(re.findall(rf"(?i)(?:{PICTURE_SUFFIX})\b", text))
    return count > 1 and (path.suffix.lower() != ".txt" or 2 * count > text.count("\n"))


def _delimited_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that hold anything."""
    if delimiter in (" ", WORDS):
        for number, line in enumerate(io.StringIO(text), 1):
            found = None if delimiter == WORDS else PATH_WITH_SPACES.match(line)
            if line.strip():
                yield Row(number, [found[1], *found[2].split()] if found else line.split())
        return
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(number, [cell.strip() for cell in cells])
            number = reader.line_num + 1
    except csv.Error as error:  # a value has grown beyond any real one
        raise UserError(f"line {number:,} opens a quote, or is too long ({error}).") from error


def _as_cell(key: str, value: object) -> str:
    if isinstance(value, dict):  # such as "label": {"type": "label", "label": "cat"}
        value = value.get(key, value.get("name"))
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return "" if value is None else str(value).strip()


def _json_rows(text: str) -> list[Row]:
    """Return the keys as a header, and then the records of a JSON array or of JSON Lines."""
    if text.lstrip().startswith("{"):  # a string holds no line break, so these lie between records
        text = "[" + re.sub(r"\}(?=\s*\n\s*\{)", "},", text) + "]"
    try:
        records = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"it is not JSON ({error}).") from error
    if not all(isinstance(record, dict) for record in records):
        raise UserError("each record must be an object with a file and a label.")
    keys = list(dict.fromkeys(key for record in records for key in record))
    cells = ([_as_cell(key, record.get(key)) for key in keys] for record in records)
    return [Row(number, own) for number, own in enumerate([keys, *cells])]


def _file_counts(sample: Sequence[Row], find: Callable[[str], list[Path]]) -> Counter[int]:
    """Count the different files that each column names."""
    cells = (pair for row in sample for pair in enumerate(row.cells))
    found = {(column, file) for column, cell in cells for file in find(cell)[:1]}
    return Counter(sorted(column for column, _ in found))


def _rows(text: str, disk: Disk) -> tuple[list[Row], Counter[int]]:
    """Split the text by the delimiter under which the most files appear, and count those."""
    uncommented = re.sub("(?m)^(#|//).*", "", text)
    records = _json_rows(uncommented) if re.match(r'\s*(\[\s*)?\{\s*"', uncommented) else []
    samples = {"": records[:SAMPLED_ROWS]}
    for delimiter in () if records else DELIMITERS:
        samples[delimiter] = []
        with suppress(UserError):  # a quote that is open, if this is the delimiter at all
            samples[delimiter].extend(islice(_delimited_rows(text, delimiter), SAMPLED_ROWS))
    for find in (disk.at_path, disk.find):  # whole paths first, since ids may match by chance
        counts = {each: _file_counts(sample, find) for each, sample in samples.items()}
        best = max(counts, key=lambda each: max(counts[each].values(), default=0))
        if counts[best]:
            return records or list(_delimited_rows(text, best)), counts[best]
    raise NoImagesListed(
        f"no column names image files that are in or below {disk.searched.resolve()}. "
        "List each image with its label, and name their folder with --images if it is another."
    )


def _is_header(row: Row, column: int, below: Sequence[Row]) -> bool:
    """Tell a header from a row whose file is missing: the values of a header do not recur."""
    cell = row.at(column)
    if not row.number or re.fullmatch(f"|#.*|{FILE_HEADER}|id|name", cell.lower().replace("_", "")):
        return True
    others = [(place, value) for place, value in enumerate(row.cells) if value and place != column]
    recurs = any(value == each.at(place) for place, value in others for each in below)
    return not (is_picture(cell) or recurs)


def _file_column(sheet: Sheet, counts: Counter[int]) -> int:
    """Prefer names to bare ids, and then a known header. Refuse what is still in doubt."""
    rivals = [each for each in counts if 2 * counts[each] > max(counts.values())]
    rivals = [each for each in rivals if is_picture(sheet.rows[0].at(each))] or rivals
    rivals = sheet.headed(FILE_HEADER, rivals) or rivals
    sample = sheet.rows[:SAMPLED_ROWS]
    first, *others = ([sheet.disk.find(row.at(each))[:1] for row in sample] for each in rivals)
    if any(other != first for other in others):
        raise UserError(
            f"the images could be in {sheet.show(rivals)}. Name one with --file-column."
        )
    return rivals[0]


def read_sheet(path: Path, disk: Disk, file_column: str | None) -> Sheet:
    """Read a table. `file_column` is the user's choice, if there is one."""
    text = re.sub("(?m)^```.*", "", _read_text(path))  # the fence of a table copied from a page
    lines, counts = _rows(text, disk)
    files = max(counts, key=counts.__getitem__)
    first = next(place for place, row in enumerate(lines) if disk.find(row.at(files)))
    below = lines[first : first + SAMPLED_ROWS]
    while first and not _is_header(lines[first - 1], files, below):
        first -= 1
    rows = [row for row in lines[first:] if row.at(0)[:1] != "#" or disk.find(row.at(files))]
    header = [cell.lstrip("# ") for cell in lines[first - 1].cells] if first else []
    is_title = sum(map(bool, header)) < min(2, sum(map(bool, rows[0].cells)))
    sheet = Sheet(path, disk, [] if is_title else header, rows, files)
    if file_column is None:
        files = _file_column(sheet, counts)
    else:
        files = sheet.column(file_column, "--file-column")

    for row in rows:  # a quote may swallow the rows after it, and a comma may split a label
        for line in (line for cell in row.cells for line in cell.split("\n")[1:]):
            cells = re.split(r'"?[,;\t|] ?"?', line.strip('" '))
            if len(cells) > max(files, 1) and disk.find(cells[files]):
                raise UserError(f"line {row.number:,} opens a quote and does not close it.")
        if any(row.cells[len(sheet.columns) :]):
            raise UserError(
                f"line {row.number:,} has more values than the header or the first row. "
                "An image has one label: keep one, or quote it in a CSV file."
            )
    return replace(sheet, files=files)
