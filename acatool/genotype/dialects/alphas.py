"""Tables of α, and PC-DARTS's β, derived by the rule of our own search."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from acatool.errors import UserError, within
from acatool.genotype.derive import derive
from acatool.genotype.model import INPUTS, Genotype
from acatool.genotype.spaces import MAX_SPACE_NODES, SKIP, Space, links, operations_of

TABLE_NAME = r"(alpha|beta)s?_(normal|reduce)"
PRINTED_ROUNDING = 0.02  # how far from 1 a printed softmax may sum

Tables = Mapping[tuple[str, str], Any]  # ("alpha" or "beta", the cell's kind) to nested lists


def table_key(name: str) -> tuple[str, str] | None:
    found = re.search(rf"{TABLE_NAME}$", name.lower())
    return (found[1], found[2]) if found else None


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
    if other := {len(row) for row in alpha} - {columns}:
        raise UserError(f"α has {other.pop()} columns, and --ops names {columns} operations.")
    table = _probabilities(alpha)
    if beta is None:
        return table
    if not _is_row(beta) or len(beta) != len(alpha):
        raise UserError(f"β must be {len(alpha)} finite numbers, one for each edge.")
    by_node = [beta[len(links(k)) :][: k + INPUTS] for k in range(nodes)]
    weights = [weight for node in _probabilities(by_node) for weight in node]
    return [[weight * p for p in row] for weight, row in zip(weights, table, strict=True)]


def from_tables(tables: Tables, ops: str | Sequence[str] | None) -> Genotype:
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
