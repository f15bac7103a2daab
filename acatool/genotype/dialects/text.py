"""Finding genotypes in text: a JSON file, a module, a notebook, a log or a mail.

A scan notes only where each begins, so its time is linear in the text's length.
"""

import json
import re
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from acatool.errors import UserError
from acatool.genotype import nb201
from acatool.genotype.dialects import FoundGenotypes, Ops, cells
from acatool.genotype.dialects.alphas import find_printed_tables
from acatool.genotype.dialects.literals import MAX_CHARACTERS, enclosing_brace, read_literal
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

TRIPLE_QUOTES = re.compile(r"'''|\"\"\"")
ASSIGNED = re.compile(r"""\s*+([\w.-]++)\s*+(?::\s*+\w++\s*+=|[=:])[\s("']*+(?:\w++\.)?""")
ALIAS = re.compile(r"^(\w++)[ \t]*+=[ \t]*+(\w++)[ \t]*+(?:#.*)?$", re.MULTILINE)
SKIP_LIMIT = "Number of skip-connect: "

Reader = Callable[[str, int], Genotype]  # reads the genotype that starts at a place in a text


def _line_before(text: str, start: int, most: int = CONTEXT) -> str:
    floor = max(start - most, 0)
    return text[max(text.rfind("\n", floor, start) + 1, floor) : start]


def _starts(text: str, pattern: re.Pattern[str]) -> list[int]:
    """List where the pattern matches, outside Python's comments and docstrings."""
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


def _found_at(text: str, starts: list[int], read: Reader) -> FoundGenotypes | None:
    def read_number(index: int) -> Genotype:
        try:
            return read(text, starts[index])
        except UserError as error:
            line = text.count("\n", 0, starts[index]) + 1
            raise UserError(f"the genotype at line {line:,}: {error}") from None

    return _with_default(FoundGenotypes(len(starts), read_number), text, starts) if starts else None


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
    best = [index for index, line in enumerate(lines) if re.search(r"(?i)best[ _]?geno", line)]
    if best:
        return replace(genotypes, default=best[-1], remark="which it calls the best")
    return genotypes


def _is_ours(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {key.lower(): item for key, item in value.items()}
    return str(fields.get("format")).startswith("acatool.genotype") or any(
        isinstance(fields.get(kind), dict) for kind in ("normal", "reduce")
    )


def _is_code(text: str, start: int) -> bool:
    """Tell whether a call is inside a function that builds a genotype from variables."""
    before = _line_before(text, start)
    is_inside = before[:1].isspace() or "lambda" in before or "return" in before
    return is_inside and BUILDS.match(text, start) is not None


def _read_listed(text: str, start: int) -> Genotype:
    value = read_literal(text, start if text[start] == "G" else enclosing_brace(text, start))
    if not isinstance(value, dict):
        raise UserError("it is malformed: it holds no cells.")
    return from_dict(value) if _is_ours(value) else cells.from_fields(value)


def _read_keyed(text: str, start: int) -> Genotype:
    value = read_literal(text, enclosing_brace(text, start))
    return cells.from_choices(value if isinstance(value, dict) else {})


def _read_nb201(text: str, start: int) -> Genotype:
    found = nb201.STRING.match(text, start)
    return nb201.from_string(found[0] if found else "")


def _read_compact(text: str, start: int) -> Genotype:
    return cells.from_compact(read_literal(text, start))


def _find(text: str, ops: Ops) -> FoundGenotypes | None:
    """Try each dialect. With `ops`, α tables win over the genotypes printed beside them."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    tables = find_printed_tables(text, ops) if ops else None
    if tables:
        return tables
    described = cells.from_document(text)
    if described:
        return FoundGenotypes.of(described)
    calls = [start for start in _starts(text, CALL) if not _is_code(text, start)]
    listed = sorted(calls + _starts(text, NORMAL)) or _starts(text, REDUCE)
    return (
        _found_at(text, listed, _read_listed)
        or _found_at(text, _starts(text, CHOICES), _read_keyed)
        or _found_at(text, _starts(text, nb201.STRING), _read_nb201)
        or find_printed_tables(text, ops)
        or _found_at(text, _starts(text, COMPACT), _read_compact)
    )


def _notebook_parts(text: str) -> list[str]:
    """Return a Jupyter notebook's code, what that printed, and its prose."""

    def joined(lines: Any) -> str:
        return "".join(lines) if isinstance(lines, list) else str(lines)

    code, printed, prose = [], [], []
    try:
        notebook, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        for cell in notebook["cells"]:
            if cell["cell_type"] != "code":
                prose.append(joined(cell["source"]))
                continue
            code.append(joined(cell["source"]))
            for output in cell.get("outputs", ()):
                lines = output.get("text") or output.get("data", {}).get("text/plain", "")
                printed.append(joined(lines))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"this notebook is damaged or cut short ({error}).") from error
    return ["\n".join(part) for part in (code, printed, prose)]


def _find_in_notebook(text: str, ops: Ops) -> FoundGenotypes | None:
    code, outputs, prose = _notebook_parts(text)
    written, printed = _find(code, ops), _find(outputs, ops)
    if not (written and printed):
        return written or printed or _find(prose, ops)
    known = [written.read(index) for index in range(written.count)]
    if all(printed.read(index) in known for index in range(printed.count)):  # mere echoes
        return written

    def read(index: int) -> Genotype:
        return known[index] if index < written.count else printed.read(index - written.count)

    names = written.names | {"printed": written.count + (printed.default or -1) % printed.count}
    remark = f": {written.count:,} in its code and {printed.count:,} in its outputs"
    return FoundGenotypes(written.count + printed.count, read, names, default=None, remark=remark)


def find_in_text(text: str, ops: Ops = None) -> FoundGenotypes:
    """Find the genotypes in a text of any dialect, and refuse one that has none."""
    whole, complaint = None, ""
    if len(text) <= MAX_CHARACTERS and text.lstrip().startswith("{"):
        with suppress(RecursionError):
            try:
                whole = json.loads(text)
            except ValueError as error:
                complaint = f" As JSON it is malformed or cut short ({error})."
    if _is_ours(whole) and not cells.VEGA.search(text):
        return FoundGenotypes.of(from_dict(whole))
    is_notebook = '"cell_type"' in text and '"cells"' in text
    genotypes = _find_in_notebook(text, ops) if is_notebook else _find(text, ops)
    if genotypes:
        return genotypes
    raise UserError(
        f"found no genotype in its {len(text):,} characters.{complaint} Expected "
        "acatool's JSON, a Genotype(...) with its values written out, another program's export, "
        "a NAS-Bench-201 string, or α tables."
    )
