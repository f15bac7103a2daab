"""A table's header and rows, found from the column that names files on disk."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from acatool.data.names import words_of
from acatool.data.tables.cells import (
    DELIMITERS,
    Line,
    json_lines,
    lines_of,
    read_text,
    unclosed_quote,
)
from acatool.data.tables.disk import Disk, is_picture
from acatool.errors import UserError, brief

SAMPLED_LINES = 100  # a title above the header may take half of them
FILE_HEADER = r"(image|img|photo)?(file(name|path)?|path|fname)s?|(image|img|photo)s?(name|id)?"


def plain(header: str) -> str:
    """Without case, spaces and underscores."""
    return "".join(words_of(header))


class NoImagesListed(UserError):
    """The file may well be no table at all."""


@dataclass(frozen=True)
class Sheet:
    header: list[str]  # empty if it has none
    rows: list[Line]
    files: int  # the column

    @property
    def width(self) -> int:
        return max(len(self.header), len(self.rows[0].cells))

    def name(self, column: int) -> str:
        """As a flag takes it. Without a header the columns count from 1."""
        return "".join(self.header[column : column + 1]) or str(column + 1)

    def values(self, column: int) -> list[str]:
        return [row.at(column) for row in self.rows]

    def choices(self, columns: Iterable[int]) -> str:
        return ", ".join(
            f"{brief(self.name(each))} (as in {brief(self.rows[0].at(each))})" for each in columns
        )

    def column(self, name: str, flag: str) -> int:
        """The one that a user names: exactly, or else in any case, or else by its number."""
        names = list(map(self.name, range(self.width)))
        for known in (names, [each.casefold() for each in names]):
            for spelled in (name.strip(), name.strip().casefold()):
                if spelled in known:
                    return known.index(spelled)
        if name.isdecimal() and name.isascii() and len(name) < 6 and 1 <= int(name) <= self.width:
            return int(name) - 1
        raise UserError(
            f"{flag} names no column: {brief(name)}. There are {self.choices(range(self.width))}."
        )

    def headed(self, pattern: str, among: Iterable[int]) -> list[int]:
        return [each for each in among if re.fullmatch(pattern, plain(self.name(each)))]


def _files_by_column(
    sample: Sequence[Line], find: Callable[[str], list[Path]]
) -> dict[int, list[Path]]:
    """The columns that name many different files. A number may name one by chance."""
    found: dict[int, dict[Path, None]] = defaultdict(dict)
    for line in sample:
        for column, cell in enumerate(line.cells):
            found[column] |= dict.fromkeys(find(cell)[:1])
    most = max(map(len, found.values()), default=0)
    return {column: list(files) for column, files in found.items() if 2 * len(files) > most}


def _sample(text: str, delimiter: str) -> list[Line]:
    sample: list[Line] = []
    with suppress(UserError):  # a quote that is open, if this is the delimiter at all
        sample.extend(islice(lines_of(text, delimiter), SAMPLED_LINES))
    return sample


def _split_into_lines(text: str, disk: Disk) -> tuple[list[Line], dict[int, list[Path]]]:
    """By the delimiter under which the most files appear. Whole paths are tried before names."""
    records = json_lines(text)
    samples = (
        {"": records[:SAMPLED_LINES]}
        if records
        else {each: _sample(text, each) for each in DELIMITERS}
    )
    for find in (disk.at_path, disk.find):
        columns = {each: _files_by_column(sample, find) for each, sample in samples.items()}
        best = max(columns, key=lambda each: max(map(len, columns[each].values()), default=0))
        if columns[best]:
            return records or list(lines_of(text, best)), columns[best]
    cells = (cell for sample in samples.values() for line in sample for cell in line.cells)
    pictures = sorted(filter(is_picture, cells), key=len)
    example = f", such as {brief(pictures[0])}," if pictures else ""
    raise NoImagesListed(
        f"no column names image files{example} that are in or below {disk.searched.resolve()}. "
        "List each image with its label, and name their folder with --images if it is another."
    )


def _is_data(line: Line, column: int, below: Sequence[Line]) -> bool:
    """A line above the first file that exists is a header, or a row whose file is missing."""
    cell = line.at(column)
    if (
        not cell
        or cell.startswith("#")
        or re.fullmatch(f"{FILE_HEADER}|id|name", cell.lower().replace("_", ""))
    ):
        return False
    others = ((place, value) for place, value in enumerate(line.cells) if value and place != column)
    return is_picture(cell) or any(
        value == row.at(place) for place, value in others for row in below
    )


def _sheet(lines: list[Line], column: int, disk: Disk) -> Sheet:
    first = next(place for place, line in enumerate(lines) if disk.find(line.at(column)))
    below = lines[first : first + SAMPLED_LINES]
    while first and lines[first - 1].number and _is_data(lines[first - 1], column, below):
        first -= 1
    rows = [
        line
        for line in lines[first:]
        if not line.cells[0].startswith("#") or disk.find(line.at(column))
    ]
    header = [cell.lstrip("# ") for cell in lines[first - 1].cells] if first else []
    filled = sum(map(bool, header))
    is_title = filled < min(2, sum(map(bool, rows[0].cells)))
    return Sheet([] if is_title else header, rows, column)


def _require_whole_rows(sheet: Sheet, disk: Disk) -> None:
    """A quote that is not closed swallows the rows after it, and a comma splits a label."""
    for row in sheet.rows:
        swallowed = (line for cell in row.cells for line in cell.split("\n")[1:] if row.number)
        for line in swallowed:
            cells = re.split(r'"?[,;\t|] ?"?', line.strip('" '))
            if len(cells) > max(sheet.files, 1) and disk.find(cells[sheet.files]):
                raise unclosed_quote(row.number)
        if any(row.cells[sheet.width :]):
            raise UserError(
                f"line {row.number:,} has more values than the header. Quote its label."
            )


def _file_column(sheet: Sheet, columns: Mapping[int, list[Path]], asked: str | None) -> int:
    if asked is not None:
        return sheet.column(asked, "--file-column")
    with_suffix = [each for each in columns if is_picture(sheet.rows[0].at(each))]
    rivals = with_suffix or list(columns)
    most = max(len(columns[each]) for each in rivals)
    named = sheet.headed("file", rivals) or sheet.headed(FILE_HEADER, rivals)
    for among in (named, [each for each in rivals if len(columns[each]) == most]):
        if len({tuple(columns[each]) for each in among}) == 1:
            return among[0]
    raise UserError(f"the images could be in {sheet.choices(rivals)}. Name one with --file-column.")


def read_sheet(path: Path, disk: Disk, file_column: str | None) -> Sheet:
    lines, columns = _split_into_lines(read_text(path), disk)
    likeliest = _sheet(lines, max(columns, key=lambda each: len(columns[each])), disk)
    sheet = replace(likeliest, files=_file_column(likeliest, columns, file_column))
    _require_whole_rows(sheet, disk)
    return sheet
