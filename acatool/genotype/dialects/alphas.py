"""Deriving genotypes from the α tables, and PC-DARTS's β, in NumPy files, checkpoints and logs."""

import io
import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from acatool.errors import UserError, parsing, within
from acatool.files import load_tensors
from acatool.genotype.derive import derive
from acatool.genotype.dialects import FoundGenotypes, Ops
from acatool.genotype.model import INPUTS, KINDS, Genotype
from acatool.genotype.spaces import (
    MAX_SPACE_NODES,
    NB201_LINKS,
    NB201_NODES,
    NB201_OPERATIONS,
    SKIP,
    Space,
    links,
    names_nb201,
    operations_of,
)
from acatool.genotype.stored import NPY, SEARCH_WEIGHTS, ZIP, is_of_a_search

TABLE_NAME = r"(alpha|beta)s?_(normal|reduce)"
STORED_TABLE = re.compile(rf"{TABLE_NAME}(\.\d+)?$")
NB201_TABLE = re.compile(r"(arch_parameters|alphas?)$")  # its one table, in a checkpoint
ROW = r"\[[\s\d.,eE+-]*+\]"
TABLE = rf"\[\s*+(?:{ROW}[\s,]*+)++\]"
NAMED_TABLE = re.compile(rf"{TABLE_NAME}[^\[\]]{{0,60}}+({TABLE}|{ROW})")
PRINTED_TABLE = re.compile(rf"tensor\(({TABLE})")
# pt.darts heads each cell's tables, and prints one for each node.
HEADED_TABLES = re.compile(rf"(?i)# alpha - (normal|reduce)((?:[^\[#]*+{TABLE})++)")
MAX_TABLE_BYTES, MAX_NESTING = 2**22, 4
PRINTED_ROUNDING = 0.02  # how far from 1 a printed softmax may sum
NODES_BY_ROWS = {len(links(nodes)): nodes for nodes in range(1, MAX_SPACE_NODES + 1)}

Tables = dict[str, Any]  # nested lists, by names such as alpha_normal and beta_reduce
ALPHAS = ("alpha_normal", "alpha_reduce")


def _softmax(row: Sequence[float]) -> list[float]:
    top = max(row)
    powers = [math.exp(value - top) for value in row]
    total = sum(powers)
    return [power / total for power in powers]


def _probabilities(rows: list[list[float]]) -> list[list[float]]:
    """Take the softmax of each row, unless that is what a log printed."""
    if not all(type(x) in (int, float) and abs(x) < 1e30 for row in rows for x in row):
        raise UserError("α and β must be finite numbers.")
    if all(0 <= min(r) <= max(r) <= 1 and abs(sum(r) - 1) < PRINTED_ROUNDING for r in rows):
        return rows
    return list(map(_softmax, rows))


def _strengths(alpha: Any, beta: Any, columns: int) -> list[list[float]]:
    if len(alpha) not in NODES_BY_ROWS:
        raise UserError(f"α has {len(alpha)} rows. Cells of 4 nodes have 14, and of 5 have 20.")
    other = {len(row) for row in alpha} - {columns}
    if other:
        raise UserError(f"α has {other.pop()} columns, and --ops names {columns} operations.")
    table = _probabilities(alpha)
    if beta is None:
        return table
    if len(beta) != len(alpha):
        raise UserError(f"β must be {len(alpha)} numbers, one for each edge.")
    by_node = [beta[len(links(k)) :][: k + INPUTS] for k in range(NODES_BY_ROWS[len(alpha)])]
    weights = [weight for node in _probabilities(by_node) for weight in node]
    return [[weight * p for p in row] for weight, row in zip(weights, table, strict=True)]


def _from_tables(tables: Tables, ops: Ops) -> Genotype:
    if not tables.keys() >= set(ALPHAS):
        raise UserError("a table lacks its partner: give both alphas_normal and alphas_reduce.")
    if ops is None:
        raise UserError(
            "these are α tables, which do not name their columns. Give the order: "
            "--ops darts (none first), --ops pt.darts (none last), or --ops name,name,..."
        )
    columns, strengths = operations_of(ops), {}
    for kind in KINDS:
        with within(f"alphas_{kind}"), parsing("it is no table of numbers"):
            alpha, beta = tables[f"alpha_{kind}"], tables.get(f"beta_{kind}")
            strengths[kind] = _strengths(alpha, beta, len(columns))
    if len(strengths["normal"]) != len(strengths["reduce"]):
        raise UserError("the two α tables must have the same number of rows.")
    rows = (columns,) * len(strengths["normal"])
    space = Space(NODES_BY_ROWS[len(rows)], rows, rows)
    # A search that could choose skips has put them where it wants them.
    return derive(strengths, space, "none" if SKIP in columns else "adaptive")


def _from_nb201_table(alpha: Any, ops: Ops) -> Genotype:
    if ops is None:
        raise UserError(
            "this is NAS-Bench-201's α, which does not name its columns. Give --ops nb201 for its "
            f"authors' order ({', '.join(NB201_OPERATIONS)}), or --ops name,name,..."
        )
    columns = NB201_OPERATIONS if names_nb201(ops) else operations_of(ops)
    if [len(row) for row in alpha] != [len(columns)] * len(NB201_LINKS):
        raise UserError(f"α must have 6 rows, each with the {len(columns)} operations of --ops.")
    rows = (columns,) * len(NB201_LINKS)
    return derive(
        {"normal": _probabilities(alpha)}, Space(NB201_NODES, rows, rows, is_nb201=True), "none"
    )


def _nb201_tables(entries: Mapping[str, Any], ops: Ops) -> FoundGenotypes | None:
    """Find a table of six edges, or a history of such tables, which gives a cell for each step."""
    for name, item in entries.items():
        shape = tuple(getattr(item, "shape", ()))
        if NB201_TABLE.search(name.lower()) and shape[-2:-1] == (len(NB201_LINKS),):
            if item.nbytes > MAX_TABLE_BYTES:
                raise UserError(f"the limit for an α table is {MAX_TABLE_BYTES // 2**20} MiB.")
            tables = item.reshape(-1, *shape[-2:]).tolist()
            return FoundGenotypes([partial(_from_nb201_table, table, ops) for table in tables])
    return None


def _load(content: bytes) -> dict[str, Any]:
    """Return the arrays in a .npy file, a .npz file or a checkpoint, by name."""
    import numpy as np

    with parsing("this file is damaged, or holds more than arrays"):
        if content.startswith(NPY):
            array = np.load(io.BytesIO(content), allow_pickle=False)
            if array.shape[-2:-1] == (len(NB201_LINKS),):
                return {"alpha": array}
            if array.ndim != 3 or len(array) != len(ALPHAS):
                raise UserError(f"α in one array is 2×edges×operations, not {array.shape}.")
            return dict(zip(ALPHAS, array, strict=True))
        members = zipfile.ZipFile(io.BytesIO(content)).filelist if content.startswith(ZIP) else []
        if not any(member.filename.endswith(".npy") for member in members):
            return load_tensors(io.BytesIO(content))
        arrays = np.load(io.BytesIO(content), allow_pickle=False)
        small = (member for member in members if member.file_size <= MAX_TABLE_BYTES)
        names = (member.filename.removesuffix(".npy") for member in small)
        return {
            name: arrays[name]
            for name in names
            if any(each.search(name.lower()) for each in (STORED_TABLE, NB201_TABLE))
        }


def _entries(value: Mapping[Any, Any], room: int = MAX_NESTING) -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, Mapping) and room:
            yield from _entries(item, room - 1)
        else:
            yield str(key), item


def _tables_among(entries: Mapping[str, Any]) -> Tables:
    whole: Tables = {}
    by_node: Tables = {}  # pt.darts has a table for each, as in alpha_normal.0
    for name, item in entries.items():
        found = STORED_TABLE.search(name.lower())
        if not found:
            continue
        if getattr(item, "nbytes", 0) > MAX_TABLE_BYTES:
            raise UserError(f"the limit for an α table is {MAX_TABLE_BYTES // 2**20} MiB.")
        key = f"{found[1]}_{found[2]}"
        rows = item.tolist() if hasattr(item, "tolist") else item
        if not found[3]:
            whole[key] = rows
        elif isinstance(rows, list):
            by_node[key] = by_node.get(key, []) + rows
    return whole or by_node


def find_in_arrays(content: bytes, ops: Ops) -> FoundGenotypes:
    """Find the tables in a NumPy file or a checkpoint."""
    entries = dict(_entries(_load(content)))
    tables = _tables_among(entries)
    if not tables and (found := _nb201_tables(entries, ops)):
        return found
    if not tables and is_of_a_search(entries):
        raise UserError(f"it holds no α: {SEARCH_WEIGHTS}")
    if not tables:
        raise UserError(
            "found no alphas_normal or alphas_reduce in it. If it holds a network's weights, "
            "name the genotype and give this file as --weights."
        )
    return FoundGenotypes([partial(_from_tables, tables, ops)])


def _from_printed(printed: dict[str, str], ops: Ops) -> Genotype:
    """Read tables row by row, since NumPy prints no commas and so no literal."""
    tables: Tables = {}
    for name, text in printed.items():
        rows = [row[1:-1].replace(",", " ").split() for row in re.findall(ROW, text)]
        with parsing("the table is incomplete"):
            table = [list(map(float, row)) for row in rows]
        tables[name] = table if text.count("[") > 1 else table[0]
    if len(tables) == 1 and len(table) == len(NB201_LINKS):
        return _from_nb201_table(table, ops)
    return _from_tables(tables, ops)


def find_printed_tables(text: str, ops: Ops) -> FoundGenotypes | None:
    """Find each set of tables that a log prints, or return None."""
    groups: list[dict[str, str]] = []
    headed = [
        ("alpha", kind.lower(), "".join(re.findall(TABLE, tables)))
        for kind, tables in HEADED_TABLES.findall(text)
    ]
    for symbol, kind, printed in headed or NAMED_TABLE.findall(text):
        if not groups or f"{symbol}_{kind}" in groups[-1]:
            groups.append({})
        groups[-1][f"{symbol}_{kind}"] = printed
    if not groups:  # DARTS prints the two without names, the normal cell's first
        tables = PRINTED_TABLE.findall(text)
        is_nb201 = all(table.count("[") == 1 + len(NB201_LINKS) for table in tables)
        together = 1 if is_nb201 else len(ALPHAS)
        for start in range(0, len(tables), together):
            groups.append(dict(zip(ALPHAS, tables[start : start + together], strict=False)))
    readers = [partial(_from_printed, group, ops) for group in groups]
    return FoundGenotypes(readers) if readers else None
