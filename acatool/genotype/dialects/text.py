"""Finding genotypes in text: a JSON file, a module, a notebook, a log or a mail.

A scan notes only where each begins, so its time is linear in the text's length.
"""

import json
import re
from bisect import bisect
from collections.abc import Callable
from functools import partial
from typing import Any

from acatool.errors import UserError, parsing
from acatool.genotype.dialects import FoundGenotypes, Ops, benchmark, cells
from acatool.genotype.dialects.alphas import find_printed_tables
from acatool.genotype.dialects.literals import (
    MAX_CHARACTERS,
    enclosing_brace,
    read_literal,
    read_yaml,
)
from acatool.genotype.formats import from_dict, from_string
from acatool.genotype.model import KINDS, Genotype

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
    for kind in KINDS
)
CHOICES = re.compile(
    r"""(?:normal|reduce)(?:/(?:op|input)_\d+_\d+|_n\d+_(?:p\d+|switch)|_\d+)["']\s*+:[^}]*+"""
)
PAIR = r"[(\[]\s*+\d++\s*+,\s*+\d++\s*+[)\]]"
# Four edges at least, or any pair of pairs in a log would count.
COMPACT = re.compile(rf"(?:[(\[]\s*+){{1,2}}{PAIR}(?:[\s,)\]]*+[(\[]?\s*+{PAIR}){{3,}}+")
NB201_NODE = r"\|(?: *+\w++ *+~ *+\d{1,9}+ *+\|)++"
NB201_STRING = re.compile(rf"{NB201_NODE}(?: *+\+ *+{NB201_NODE})*+")
NB201_PAIRS = re.compile(
    rf"[(\[](?:\s*+[(\[]\s*+{QUOTE}\w++{QUOTE}\s*+,\s*+\d\s*+[)\]]\s*+,?){{6}}\s*+[)\]]"
)
NB201_CHOICES = re.compile(rf"{QUOTE}(?:\w++/)?0_1{QUOTE}\s*+:")
# Only a line of its own counts, since six small numbers in a log could be anything.
NB201_INDICES = re.compile(r"(?m)^[(\[]\s*+(?:\d\s*+,\s*+){5}\d\s*+[)\]][ \t]*+$")
# Whole networks in YAML or JSON.
ARCHAI = re.compile(r"^_cell_descs:", re.MULTILINE)
MMRAZOR = re.compile(r"""(normal|reduce)_n\d++["']?:\s*+\{?\s*+["']?chosen""")
VEGA = re.compile(r"""\btype["']?:\s*+["']?(Normal|Reduce)Cell\b""")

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


def _read_at(text: str, start: int, read: Reader) -> Genotype:
    try:
        return read(text, start)
    except UserError as error:
        line = text.count("\n", 0, start) + 1
        raise UserError(f"the genotype at line {line:,}: {error}") from None


def _found_at(text: str, starts: list[int], read: Reader) -> FoundGenotypes | None:
    """Name the genotypes that start at these places, and settle which is the default."""
    if not starts:
        return None
    readers = [partial(_read_at, text, start, read) for start in starts]
    if SKIP_LIMIT in text:
        names = {}
        for index, start in enumerate(starts):
            before = text[max(start - CONTEXT, starts[index - 1] if index else 0) : start]
            limit = re.search(rf"{SKIP_LIMIT}(\d+)", before)
            names[f"skips-{limit[1]}" if limit else "unrestricted"] = index
        remark = " from P-DARTS, one for each limit on skips. Its authors use 2"
        return FoundGenotypes(readers, names, default=None, remark=remark)
    lines = [_line_before(text, start) for start in starts]
    assigned = map(ASSIGNED.fullmatch, lines)
    names = {found[1]: index for index, found in enumerate(assigned) if found}
    if len(names) > 1 or (names and len(starts) == 1):
        for alias, name in ALIAS.findall(text):
            if name in names:
                names[alias] = names[name]
        return FoundGenotypes(readers, names, default=None, remark=" with different names")
    best = [index for index, line in enumerate(lines) if re.search(r"(?i)best[ _]?geno", line)]
    if best:
        return FoundGenotypes(readers, default=best[-1], remark="which it calls the best")
    return FoundGenotypes(readers)


def _is_ours(value: Any) -> bool:
    fields = {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}
    has_our_cells = any(isinstance(fields.get(kind), dict) for kind in KINDS)
    return has_our_cells or str(fields.get("format")).startswith("acatool.genotype")


def _is_code(text: str, start: int) -> bool:
    """Tell whether a call is inside a function that builds a genotype from variables."""
    before = _line_before(text, start)
    is_inside = before[:1].isspace() or "lambda" in before or "return" in before
    return is_inside and BUILDS.match(text, start) is not None


def _read_listed(text: str, start: int) -> Genotype:
    value = read_literal(text, start if text[start] == "G" else enclosing_brace(text, start))
    return from_dict(value) if _is_ours(value) else cells.read_cells(cells.listed, value)


def _read_keyed(text: str, start: int) -> Genotype:
    return cells.read_cells(cells.keyed, read_literal(text, enclosing_brace(text, start)))


def _read_nb201(text: str, start: int) -> Genotype:
    return from_string(next(NB201_STRING.finditer(text, start))[0])


def _nb201_reader(read: Callable[[Any], Genotype], *, in_braces: bool = False) -> Reader:
    """Make a reader from a function of the literal that begins at a place, or that encloses it."""

    def read_at(text: str, start: int) -> Genotype:
        opening = enclosing_brace(text, start) if in_braces else start
        with parsing():
            return read(read_literal(text, opening))

    return read_at


def _read_compact(text: str, start: int) -> Genotype:
    return cells.read_cells(cells.compact, read_literal(text, start))


def _find(text: str, ops: Ops) -> FoundGenotypes | None:
    """Try each dialect. With `ops`, α tables win over the genotypes printed beside them."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    tables = find_printed_tables(text, ops) if ops else None
    if tables:
        return tables
    if "Genotype(" not in text:  # a log may quote a network's description
        for mark, dialect in ((ARCHAI, cells.archai), (MMRAZOR, cells.mmrazor), (VEGA, cells.vega)):
            if mark.search(text):
                return FoundGenotypes([partial(cells.read_cells, dialect, read_yaml(text))])
    calls = [start for start in _starts(text, CALL) if not _is_code(text, start)]
    listed = sorted(calls + _starts(text, NORMAL)) or _starts(text, REDUCE)
    return (
        _found_at(text, listed, _read_listed)
        or _found_at(text, _starts(text, CHOICES), _read_keyed)
        or _found_at(text, _starts(text, NB201_STRING), _read_nb201)
        or _found_at(text, _starts(text, NB201_PAIRS), _nb201_reader(benchmark.from_pairs))
        or _found_at(
            text,
            _starts(text, NB201_CHOICES),
            _nb201_reader(benchmark.from_choices, in_braces=True),
        )
        or find_printed_tables(text, ops)
        or _found_at(text, _starts(text, COMPACT), _read_compact)
        or _found_at(text, _starts(text, NB201_INDICES), _nb201_reader(benchmark.from_indices))
    )


def _find_in_notebook(text: str, ops: Ops) -> FoundGenotypes | None:
    """Search a Jupyter notebook's code and what that printed, and failing both its prose."""
    code: list[str] = []
    prose: list[str] = []
    outputs = []
    with parsing("this notebook is damaged or cut short"):
        notebook, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        for cell in notebook["cells"]:
            part = code if cell["cell_type"] == "code" else prose
            part.append("".join(cell["source"]))
            for output in cell.get("outputs", ()):
                lines = output.get("text") or output.get("data", {}).get("text/plain", "")
                outputs.append("".join(lines))
    written, printed = _find("\n".join(code), ops), _find("\n".join(outputs), ops)
    if not (written and printed):
        return written or printed or _find("\n".join(prose), ops)
    known = [read() for read in written.readers]
    if all(read() in known for read in printed.readers):  # mere echoes
        return written
    names = written.names | {"printed": len(known) + (printed.default or -1) % len(printed.readers)}
    remark = f": {len(known):,} in its code and {len(printed.readers):,} in its outputs"
    return FoundGenotypes([*written.readers, *printed.readers], names, default=None, remark=remark)


def find_in_text(text: str, ops: Ops = None) -> FoundGenotypes:
    """Find the genotypes in a text of any dialect, and refuse one that has none."""
    whole, complaint = None, ""
    if len(text) <= MAX_CHARACTERS and text.lstrip().startswith("{"):
        try:
            whole = json.loads(text)
        except (ValueError, RecursionError) as error:
            complaint = f" As JSON it is malformed or cut short ({error})."
    if _is_ours(whole) and not VEGA.search(text):
        return FoundGenotypes([partial(from_dict, whole)])
    is_notebook = '"cell_type"' in text and '"cells"' in text
    genotypes = _find_in_notebook(text, ops) if is_notebook else _find(text, ops)
    if genotypes:
        return genotypes
    raise UserError(
        f"found no genotype in its {len(text):,} characters.{complaint} Expected "
        "acatool's JSON, a Genotype(...) with its values written out, another program's export, "
        "a NAS-Bench-201 string, or α tables."
    )
