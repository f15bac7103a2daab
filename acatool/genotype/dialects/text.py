"""Finding genotypes in text: a JSON file, a module, a notebook, a log or a mail.

A scan notes only where each begins, so its time is linear in the text's length.
"""

import json
import re
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from acatool.errors import UserError
from acatool.genotype import nb201
from acatool.genotype.dialects.alphas import TABLE_NAME, from_tables
from acatool.genotype.dialects.documents import VEGA, from_document
from acatool.genotype.dialects.found import FoundGenotypes
from acatool.genotype.dialects.keyed import from_choices
from acatool.genotype.dialects.listed import from_compact, from_fields
from acatool.genotype.dialects.literals import MAX_CHARACTERS, enclosing_brace, read_literal
from acatool.genotype.dialects.notebooks import find_in_notebook, is_notebook
from acatool.genotype.model import Genotype
from acatool.genotype.native import from_dict

MAX_GENOTYPES = 1_000_000
MAX_LINE = 2000  # the characters before a genotype that may make it a comment
CONTEXT = 200  # the characters before a genotype that may name it

CALL = re.compile(r"Genotype\s{0,9}\((?!\s{0,9}(?:NamedTuple|object|\)|\.\.\.))")
# A call whose first argument is a variable: code that builds a genotype, and holds none.
BUILDS = re.compile(
    r"Genotype\s*+\(\s*+(?:\w++\s*+=\s*+)?+(?!(?:list|tuple)\s*+\(\s*+[\[(])[A-Za-z_*]"
)
COMMENT = re.compile(r"^\s*+#|\s#(?!\d)|\)#")
# Our own cells, or a list that starts with an edge. Tables of strengths have the same key.
QUOTE = "[\"']"
FIRST_EDGE = rf"[\[(\s]++{QUOTE}[^\"']*+{QUOTE}\s*+,\s*+[\dn]"
NORMAL, REDUCE = (
    re.compile(
        rf"{QUOTE}(?i:{kind}){QUOTE}\s*+:\s*+(?:\{{\s*+{QUOTE}(?i:nodes|concat)|{FIRST_EDGE})"
    )
    for kind in ("normal", "reduce")
)
CHOICES = re.compile(
    r"""(?:normal|reduce)(?:/(?:op|input)_\d+_\d+|_n\d+_(?:p\d+|switch)|_\d+)["']\s*+:[^}]*+"""
)
PAIR = r"[(\[]\s*+\d++\s*+,\s*+\d++\s*+[)\]]"
# Four edges at least, or any pair of pairs in a log would count.
COMPACT = re.compile(rf"(?:[(\[]\s*+){{1,2}}{PAIR}(?:[\s,)\]]*+[(\[]?\s*+{PAIR}){{3,}}+")
ROW = r"\[[\s\d.,eE+-]*+\]"
TABLE = rf"\[\s*+(?:{ROW}[\s,]*+)++\]"
NAMED_TABLE = re.compile(rf"{TABLE_NAME}[^\[\]]{{0,60}}+({TABLE}|{ROW})")
PRINTED_TABLE = re.compile(rf"tensor\(({TABLE})")
# pt.darts heads each cell's tables, and prints one for each node.
HEADED_TABLES = re.compile(rf"(?i)# alpha - (normal|reduce)((?:[^\[#]*+{TABLE})++)")

TRIPLE_QUOTES = re.compile(r"'''|\"\"\"")
ASSIGNED = re.compile(r"""\s*+([\w.-]++)\s*+(?::\s*+\w++\s*+=|[=:])[\s("']*+(?:\w++\.)?""")
ALIAS = re.compile(r"^(\w++)[ \t]*+=[ \t]*+(\w++)[ \t]*+(?:#.*)?$", re.MULTILINE)
SKIP_LIMIT = "Number of skip-connect: "


def _line_before(text: str, start: int, most: int = CONTEXT) -> str:
    floor = max(start - most, 0)
    return text[max(text.rfind("\n", floor, start) + 1, floor) : start]


def _starts(text: str, pattern: re.Pattern[str]) -> list[int]:
    """Where the pattern matches, outside Python's comments."""
    starts = []
    for found in pattern.finditer(text):
        before = _line_before(text, found.start(), MAX_LINE)
        if not COMMENT.search(before):
            starts.append(found.start())
            if len(starts) > MAX_GENOTYPES:
                raise UserError(f"the limit is {MAX_GENOTYPES:,} genotypes in a file.")
    quotes = [found.start() for found in TRIPLE_QUOTES.finditer(text)] if starts else []
    blocks = zip(quotes[::2], quotes[1::2], strict=False)
    bounds = [end for block in blocks if not _line_before(text, block[0]).strip() for end in block]
    return [start for start in starts if bisect(bounds, start) % 2 == 0]


def _found_at(text: str, starts: list[int], read: Callable[[int], Genotype]) -> FoundGenotypes:
    def read_number(index: int) -> Genotype:
        try:
            return read(starts[index])
        except UserError as error:
            line = text.count("\n", 0, starts[index]) + 1
            raise UserError(f"the genotype at line {line:,}: {error}") from None

    return _with_default(FoundGenotypes(len(starts), read_number), text, starts)


def _with_default(genotypes: FoundGenotypes, text: str, starts: list[int]) -> FoundGenotypes:
    lines = [_line_before(text, start) for start in starts]
    if SKIP_LIMIT in text:
        names = {}
        for index, start in enumerate(starts):
            before = text[max(start - CONTEXT, starts[index - 1] if index else 0) : start]
            limit = re.search(rf"{SKIP_LIMIT}(\d+)", before)
            names[f"skips-{limit[1]}" if limit else "unrestricted"] = index
        remark = " from P-DARTS, one for each limit on skips. Its authors use 2"
        return replace(genotypes, names=names, default=None, remark=remark)
    assigned = map(ASSIGNED.fullmatch, lines)
    names = {found[1]: index for index, found in enumerate(assigned) if found}
    if len(names) > 1 or (names and len(starts) == 1):
        for alias, name in ALIAS.findall(text):
            if name in names:
                names[alias] = names[name]
        return replace(genotypes, names=names, default=None, remark=" with different names")
    if best := [i for i, line in enumerate(lines) if re.search(r"(?i)best[ _]?geno", line)]:
        return replace(genotypes, default=best[-1], remark="which it calls the best")
    return genotypes


def _is_ours(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {key.lower(): item for key, item in value.items()}
    return str(fields.get("format")).startswith("acatool.genotype") or any(
        isinstance(fields.get(kind), dict) for kind in ("normal", "reduce")
    )


def _calls(text: str) -> list[int]:
    """Without those inside functions that build a genotype from variables."""

    def is_code(start: int) -> bool:
        before = _line_before(text, start)
        is_inside = before[:1].isspace() or "lambda" in before or "return" in before
        return is_inside and BUILDS.match(text, start) is not None

    return [start for start in _starts(text, CALL) if not is_code(start)]


def _listed(text: str) -> FoundGenotypes | None:
    def read(start: int) -> Genotype:
        value = read_literal(text, start if text[start] == "G" else enclosing_brace(text, start))
        if not isinstance(value, dict):
            raise UserError("it is malformed: it holds no cells.")
        return from_dict(value) if _is_ours(value) else from_fields(value)

    starts = sorted(_calls(text) + _starts(text, NORMAL)) or _starts(text, REDUCE)
    return _found_at(text, starts, read) if starts else None


def _keyed(text: str) -> FoundGenotypes | None:
    def read(start: int) -> Genotype:
        value = read_literal(text, enclosing_brace(text, start))
        return from_choices(value if isinstance(value, dict) else {})

    starts = _starts(text, CHOICES)
    return _found_at(text, starts, read) if starts else None


def _compact(text: str) -> FoundGenotypes | None:
    starts = _starts(text, COMPACT)
    return (
        _found_at(text, starts, lambda s: from_compact(read_literal(text, s))) if starts else None
    )


def _nb201(text: str) -> FoundGenotypes | None:
    def read(start: int) -> Genotype:
        found = nb201.STRING.match(text, start)
        return nb201.from_string(found[0] if found else "")

    starts = _starts(text, nb201.STRING)
    return _found_at(text, starts, read) if starts else None


def _numbers(printed: str) -> list[Any]:
    """NumPy prints no commas, so this is not a literal."""
    rows = [row[1:-1].replace(",", " ").split() for row in re.findall(ROW, printed)]
    try:
        table = [list(map(float, row)) for row in rows]
    except ValueError as error:
        raise UserError(f"the table is incomplete ({error}).") from error
    return table if printed.count("[") > 1 else table[0]


def _as_one(tables: str) -> str:
    return "".join(re.findall(TABLE, tables))


def _tables(text: str, ops: str | Sequence[str] | None) -> FoundGenotypes | None:
    groups: list[dict[tuple[str, str], str]] = []
    headed = [
        ("alpha", kind.lower(), _as_one(tables)) for kind, tables in HEADED_TABLES.findall(text)
    ]
    for symbol, kind, printed in headed or NAMED_TABLE.findall(text):
        if not groups or (symbol, kind) in groups[-1]:
            groups.append({})
        groups[-1][symbol, kind] = printed
    if not groups:  # DARTS prints the two without names, the normal cell's first
        tables, keys = PRINTED_TABLE.findall(text), (("alpha", "normal"), ("alpha", "reduce"))
        groups = [
            dict(zip(keys, tables[i : i + 2], strict=False)) for i in range(0, len(tables), 2)
        ]

    def read(index: int) -> Genotype:
        return from_tables({key: _numbers(table) for key, table in groups[index].items()}, ops)

    return FoundGenotypes(len(groups), read) if groups else None


def _find(text: str, ops: str | Sequence[str] | None) -> FoundGenotypes | None:
    """With `ops`, α tables are preferred to the genotypes that a log prints beside them."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if ops and (tables := _tables(text, ops)):
        return tables
    if described := from_document(text):
        return FoundGenotypes.of(described)
    return _listed(text) or _keyed(text) or _nb201(text) or _tables(text, ops) or _compact(text)


def find_in_text(text: str, ops: str | Sequence[str] | None = None) -> FoundGenotypes:
    whole, complaint = None, ""
    if len(text) <= MAX_CHARACTERS and text.lstrip().startswith("{"):
        with suppress(RecursionError):
            try:
                whole = json.loads(text)
            except ValueError as error:
                complaint = f" As JSON it is malformed or cut short ({error})."
    if _is_ours(whole) and not VEGA.search(text):
        return FoundGenotypes.of(from_dict(whole))
    find = partial(_find, ops=ops)
    if genotypes := find_in_notebook(text, find) if is_notebook(text) else find(text):
        return genotypes
    raise UserError(
        f"found no genotype in its {len(text):,} characters.{complaint} Expected "
        "acatool's JSON, a Genotype(...) with its values written out, another program's export, "
        "a NAS-Bench-201 string, or α tables."
    )
