"""Deriving genotypes from the α tables, and PC-DARTS's β, in NumPy files, checkpoints and logs."""

import io
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from acatool.errors import UserError, within
from acatool.files import load_tensors
from acatool.genotype.derive import derive
from acatool.genotype.dialects import FoundGenotypes, Ops
from acatool.genotype.model import INPUTS, Genotype
from acatool.genotype.native import from_dict
from acatool.genotype.spaces import MAX_SPACE_NODES, SKIP, Space, links, operations_of
from acatool.genotype.stored import NPY, SEARCH_WEIGHTS, ZIP, is_of_a_search

TABLE_NAME = r"(alpha|beta)s?_(normal|reduce)"
STORED_TABLE = re.compile(rf"{TABLE_NAME}(\.\d+)?$")
ROW = r"\[[\s\d.,eE+-]*+\]"
TABLE = rf"\[\s*+(?:{ROW}[\s,]*+)++\]"
NAMED_TABLE = re.compile(rf"{TABLE_NAME}[^\[\]]{{0,60}}+({TABLE}|{ROW})")
PRINTED_TABLE = re.compile(rf"tensor\(({TABLE})")
# pt.darts heads each cell's tables, and prints one for each node.
HEADED_TABLES = re.compile(rf"(?i)# alpha - (normal|reduce)((?:[^\[#]*+{TABLE})++)")
MAX_TABLE_BYTES, MAX_NESTING = 2**22, 4
PRINTED_ROUNDING = 0.02  # how far from 1 a printed softmax may sum

Tables = Mapping[tuple[str, str], Any]  # ("alpha" or "beta", the cell's kind) to nested lists
ALPHAS = (("alpha", "normal"), ("alpha", "reduce"))


def _is_row(row: Any) -> bool:
    return isinstance(row, list) and all(type(x) in (int, float) and abs(x) < 1e30 for x in row)


def _softmax(row: Sequence[float]) -> list[float]:
    top = max(row)
    powers = [math.exp(value - top) for value in row]
    total = sum(powers)
    return [power / total for power in powers]


def _probabilities(rows: list[list[float]]) -> list[list[float]]:
    """Checkpoints hold raw values, and printed tables their softmax."""
    if all(0 <= min(r) <= max(r) <= 1 and abs(sum(r) - 1) < PRINTED_ROUNDING for r in rows):
        return rows
    return list(map(_softmax, rows))


def _nodes(alpha: Any) -> int:
    if not isinstance(alpha, list) or not all(map(_is_row, alpha)):
        raise UserError("α must be a table of finite numbers, with a row for each edge.")
    sizes = {len(links(nodes)): nodes for nodes in range(1, MAX_SPACE_NODES + 1)}
    if len(alpha) not in sizes:
        raise UserError(f"α has {len(alpha)} rows. Cells of 4 nodes have 14, and of 5 have 20.")
    return sizes[len(alpha)]


def _strengths(alpha: Any, beta: Any, columns: int) -> list[list[float]]:
    nodes = _nodes(alpha)
    other = {len(row) for row in alpha} - {columns}
    if other:
        raise UserError(f"α has {other.pop()} columns, and --ops names {columns} operations.")
    table = _probabilities(alpha)
    if beta is None:
        return table
    if not _is_row(beta) or len(beta) != len(alpha):
        raise UserError(f"β must be {len(alpha)} finite numbers, one for each edge.")
    by_node = [beta[len(links(k)) :][: k + INPUTS] for k in range(nodes)]
    weights = [weight for node in _probabilities(by_node) for weight in node]
    return [[weight * p for p in row] for weight, row in zip(weights, table, strict=True)]


def _from_tables(tables: Tables, ops: Ops) -> Genotype:
    for kind in ("normal", "reduce"):
        if ("alpha", kind) not in tables:
            raise UserError(f"this is a table without its partner: alphas_{kind} is missing.")
    if ops is None:
        raise UserError(
            "these are α tables, which do not name their columns. Give the order: "
            "--ops darts (none first), --ops pt.darts (none last), or --ops name,name,..."
        )
    columns, strengths = operations_of(ops), {}
    for kind in ("normal", "reduce"):
        with within(f"alphas_{kind}"):
            alpha, beta = tables["alpha", kind], tables.get(("beta", kind))
            strengths[kind] = _strengths(alpha, beta, len(columns))
    if len(strengths["normal"]) != len(strengths["reduce"]):
        raise UserError("the two α tables must have the same number of rows.")
    rows = (columns,) * len(strengths["normal"])
    space = Space(_nodes(strengths["normal"]), rows, rows)
    # A search that could choose skips has put them where it wants them.
    return derive(strengths, space, "none" if SKIP in columns else "adaptive")


def _listed(table: Any) -> Any:
    if getattr(table, "nbytes", 0) > MAX_TABLE_BYTES:
        raise UserError(f"the limit for an α table is {MAX_TABLE_BYTES // 2**20} MiB.")
    return table.tolist() if hasattr(table, "tolist") else table


def _from_numpy(file: io.BytesIO) -> dict[str, Any]:
    import numpy as np

    loaded = np.load(file, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        tables = _listed(loaded) if loaded.ndim == 3 else [_listed(loaded)]
        if len(tables) > 2:
            raise UserError(f"α in one array has the shape 2×edges×operations, not {loaded.shape}.")
        return dict(zip(("alphas_normal", "alphas_reduce"), tables, strict=False))
    members = (member for member in loaded.zip.infolist() if member.file_size <= MAX_TABLE_BYTES)
    names = (member.filename.removesuffix(".npy") for member in members)
    return {name: loaded[name] for name in names if STORED_TABLE.search(name.lower())}


def _load(content: bytes) -> dict[str, Any]:
    file = io.BytesIO(content)
    try:
        members = zipfile.ZipFile(file).namelist() if content.startswith(ZIP) else []
        file.seek(0)
        if content.startswith(NPY) or any(name.endswith(".npy") for name in members):
            return _from_numpy(file)
    except UserError:
        raise
    except Exception as error:  # a damaged archive can raise nearly anything
        raise UserError(f"this file is damaged, or holds more than arrays ({error}).") from error
    return load_tensors(file)


def _entries(value: Mapping[Any, Any], room: int = MAX_NESTING) -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, Mapping) and room:
            yield from _entries(item, room - 1)
        else:
            yield str(key), item


def _tables_among(entries: Mapping[str, Any]) -> Tables:
    whole: dict[tuple[str, str], Any] = {}
    by_node: dict[tuple[str, str], Any] = {}  # pt.darts has a table for each, as in alpha_normal.0
    for name, item in entries.items():
        found = STORED_TABLE.search(name.lower())
        if not found:
            continue
        key, rows = (found[1], found[2]), _listed(item)
        if not found[3]:
            whole[key] = rows
        elif isinstance(rows, list):
            by_node[key] = by_node.get(key, []) + rows
    return whole or by_node


def find_in_arrays(content: bytes, ops: Ops) -> FoundGenotypes:
    """Find the tables in a NumPy file or a checkpoint, or the genotypes in one of our own."""
    stored = _load(content)
    if stored.get("format") == "acatool.checkpoint":
        epochs = [record["genotype"] for record in stored["history"] if "genotype" in record]
        if epochs:
            return FoundGenotypes(len(epochs), lambda index: from_dict(epochs[index]))
    entries = dict(_entries(stored))
    tables = _tables_among(entries)
    if not tables and is_of_a_search(entries):
        raise UserError(f"it holds no α: {SEARCH_WEIGHTS}")
    if not tables:
        raise UserError(
            "found no alphas_normal or alphas_reduce in it. If it holds a network's weights, "
            "name the genotype and give this file as --weights."
        )
    return FoundGenotypes(1, lambda _: _from_tables(tables, ops))


def _numbers(printed: str) -> list[Any]:
    """NumPy prints no commas, so this is not a literal."""
    rows = [row[1:-1].replace(",", " ").split() for row in re.findall(ROW, printed)]
    try:
        table = [list(map(float, row)) for row in rows]
    except ValueError as error:
        raise UserError(f"the table is incomplete ({error}).") from error
    return table if printed.count("[") > 1 else table[0]


def find_printed_tables(text: str, ops: Ops) -> FoundGenotypes | None:
    """Find each set of tables that a log prints, or return None."""
    groups: list[dict[tuple[str, str], str]] = []
    headed = [
        ("alpha", kind.lower(), "".join(re.findall(TABLE, tables)))
        for kind, tables in HEADED_TABLES.findall(text)
    ]
    for symbol, kind, printed in headed or NAMED_TABLE.findall(text):
        if not groups or (symbol, kind) in groups[-1]:
            groups.append({})
        groups[-1][symbol, kind] = printed
    if not groups:  # DARTS prints the two without names, the normal cell's first
        tables = PRINTED_TABLE.findall(text)
        for start in range(0, len(tables), 2):
            groups.append(dict(zip(ALPHAS, tables[start : start + 2], strict=False)))

    def read(index: int) -> Genotype:
        return _from_tables({key: _numbers(table) for key, table in groups[index].items()}, ops)

    return FoundGenotypes(len(groups), read) if groups else None
