"""A table's text as rows of cells. What the columns mean is decided elsewhere."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from acatool.data.pictures import SUFFIXES
from acatool.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".jsonl", ".ndjson", ".json", ".labels")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
FENCE = "```"  # around a table that was copied from a page
MAX_BYTES = 256 * 2**20
DELIMITERS = (",", ";", "\t", "|", " ")
# In a plain list a path may hold spaces, and ends with its suffix.
PATH_WITH_SPACES = re.compile(
    rf"\s*(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?!\S)(.*)", re.IGNORECASE
)


class Line(NamedTuple):
    number: int
    cells: list[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: Path) -> str:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise UserError("it is a workbook. Save its sheet as 'CSV UTF-8'.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"the limit for a list of images is {MAX_BYTES // 2**20} MiB.")
    content = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content[:4])).read()
    except UnicodeError as error:
        raise UserError("it is not in UTF-8. Save it as 'CSV UTF-8'.") from error


def unclosed_quote(line: int) -> UserError:
    return UserError(f"line {line:,} opens a quote and does not close it.")


def _delimited(text: str, delimiter: str) -> Iterator[Line]:
    reader, number = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield Line(number, [cell.strip() for cell in cells])
            number = reader.line_num + 1
    except csv.Error as error:  # a value has grown beyond any real one
        raise (unclosed_quote(number) if '"' in text else UserError(f"{error}.")) from error


def _spaced(text: str) -> Iterator[Line]:
    for number, line in enumerate(io.StringIO(text), 1):
        found = PATH_WITH_SPACES.match(line)
        yield Line(number, [found[1], *found[2].split()] if found else line.split())


def lines_of(text: str, delimiter: str) -> Iterator[Line]:
    """Those that hold anything."""
    lines = _spaced(text) if delimiter == " " else _delimited(text, delimiter)
    return (line for line in lines if any(line.cells) and not line.cells[0].startswith(FENCE))


def _as_cell(key: str, value: object) -> str:
    if isinstance(value, dict):  # such as "label": {"type": "label", "label": "cat"}
        value = value.get(key, value.get("name"))
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return "" if value is None else str(value).strip()


def _records(text: str) -> list[tuple[int, Any]]:
    """Each with its line, or in a JSON array with its place."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        lines = enumerate(io.StringIO(text), 1)
        return [(number, _record(line, number)) for number, line in lines if line.strip()]
    lists = (
        [each for each in whole.values() if isinstance(each, list)]
        if isinstance(whole, dict)
        else [whole]
    )
    if len(lists) > 1:
        raise UserError("it holds several lists. Give one record for each image, with its label.")
    return list(enumerate(lists[0] if lists else [whole], 1))


def _record(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"line {number:,} is not JSON ({error.msg}).") from error


def json_lines(text: str) -> list[Line]:
    """The keys come first, as a header would. Nothing, if the text is of another kind."""
    text = re.sub(f"(?m)^(#|//|{FENCE}).*", "", text)
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return []
    try:
        records = _records(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"it is not JSON ({error}).") from error
    if odd := [number for number, record in records if not isinstance(record, dict)]:
        raise UserError(f"record {odd[0]:,} is not an object with a file and a label.")
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = (
        Line(number, [_as_cell(key, record.get(key)) for key in keys]) for number, record in records
    )
    return [Line(0, keys), *rows]
