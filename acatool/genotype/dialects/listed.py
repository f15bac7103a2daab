"""Cells as lists of edges: DARTS and its forks, pt.darts, AutoDL, FairDARTS and NASLib."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from acatool.console import warn
from acatool.errors import UserError, brief, within
from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, joining_all
from acatool.genotype.spaces import CONVOLUTIONS, POOLS, SKIP, spelled

NUMBERED_OPERATIONS = (*POOLS, SKIP, *CONVOLUTIONS)  # the order of NASLib and of NNI's examples


def operation_name(op: Any) -> Any:
    """AutoDL has its own names for the convolutions."""
    if isinstance(op, str):
        op = re.sub(r"(?i)^dua_sepc_", "sep_conv_", re.sub(r"(?i)^dil_sepc_", "dil_conv_", op))
    return spelled(op)


def numbered_operation(index: Any) -> str:
    if type(index) is not int or not 0 <= index < len(NUMBERED_OPERATIONS):
        last = len(NUMBERED_OPERATIONS) - 1
        raise UserError(f"operations are numbered 0 to {last}, not {brief(index)}.")
    return NUMBERED_OPERATIONS[index]


def paired(cells: Mapping[str, Any], read: Callable[[str], Cell]) -> Genotype:
    """Other programs search with skips and allocate no channels, whatever strengths they print."""
    for kind, other in (("normal", "reduce"), ("reduce", "normal")):
        if not cells.get(kind):
            found = f"a {other} cell without its partner" if cells.get(other) else "no cell"
            raise UserError(f"this is {found}: a genotype needs a {kind} cell too.")
    with within("normal cell"):
        normal = read("normal")
    with within("reduction cell"):
        return Genotype(normal, read("reduce"), "none")


def _is_edge(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) in (2, 3) and isinstance(entry[0], str)


def _edge(entry: Any) -> Edge:
    if not _is_edge(entry):
        raise UserError(f"an edge is (operation, source), not {brief(entry)}.")
    return Edge(operation_name(entry[0]), *entry[1:])


def _from_triples(triples: list[Any]) -> Cell:
    """As FairDARTS runs them: a node without edges is absent, and so are the edges from it."""
    arriving = defaultdict(list)
    for op, target, source in triples:
        edge = _edge([op, source])
        if type(target) is not int or target < max(INPUTS, source + 1):
            raise UserError(f"{brief((op, target, source))} must lead to a later node.")
        arriving[target].append(edge)
    numbers, nodes = {state: state for state in range(INPUTS)}, []
    for target, edges in sorted(arriving.items()):
        if node := tuple(Edge(e.op, numbers[e.source]) for e in edges if e.source in numbers):
            numbers[target] = len(numbers)
            nodes.append(node)
    if dropped := len(triples) - sum(map(len, nodes)):
        warn(f"edges that come from a missing node are left out, as in FairDARTS ({dropped}).")
    return joining_all(nodes)


def _cell(entries: Any, concat: Any) -> Cell:
    if not isinstance(entries, list) or not all(isinstance(entry, list) for entry in entries):
        raise UserError(f"a cell is a list of edges, not {brief(entries)}.")
    if all(_is_edge(entry) and type(entry[-1]) is int and len(entry) == 3 for entry in entries):
        return _from_triples(entries)
    if _is_edge(entries[0]):
        if len(entries) % 2:
            raise UserError(f"a flat list has two edges for each node, not {len(entries)} in all.")
        entries = [entries[start : start + 2] for start in range(0, len(entries), 2)]
    nodes = tuple(tuple(map(_edge, node)) for node in entries)
    if concat is None:
        return joining_all(nodes)
    if not isinstance(concat, list):
        raise UserError(f"concat is a list of states, not {brief(concat)}.")
    return Cell(nodes, tuple(concat))


def from_fields(value: Mapping[str, Any]) -> Genotype:
    fields = {key.lower(): item for key, item in value.items()}
    if "recurrent" in fields:
        raise UserError("this is a recurrent genotype, and acatool has only convolutional cells.")
    return paired(fields, lambda kind: _cell(fields[kind], fields.get(f"{kind}_concat")))


def from_compact(value: list[Any]) -> Genotype:
    def named(entry: Any) -> list[Any]:
        if not isinstance(entry, list) or len(entry) != 2:
            raise UserError(f"a NASLib edge is (source, operation's number), not {brief(entry)}.")
        return [numbered_operation(entry[1]), entry[0]]

    lists = [value] if isinstance(value[0][0], int) else value
    if len(lists) > 2 or not all(isinstance(entries, list) for entries in lists):
        raise UserError("NASLib's compact form is a normal and a reduction cell, and no more.")
    cells = dict(zip(("normal", "reduce"), lists, strict=False))
    return paired(cells, lambda kind: _cell(list(map(named, cells[kind])), None))
