"""Cells as lists of edges: those of DARTS and its many forks, and of NASLib."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from acatool.console import warn
from acatool.errors import UserError, brief, within
from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, Node, joining_all
from acatool.genotype.spaces import CONVOLUTIONS, NONE, OPERATIONS, POOLS, SKIP, spelled

NUMBERED_OPERATIONS = (*POOLS, SKIP, *CONVOLUTIONS)  # the order of NASLib and of NNI's examples


OTHER_NAMES = {  # the starts of AutoDL's, Katib's and MMRazor's
    "dua_sepc_": "sep_conv_",
    "dil_sepc_": "dil_conv_",
    "separable_convolution_": "sep_conv_",
    "dilated_convolution_": "dil_conv_",
    "max_pooling_": "max_pool_",
    "avg_pooling_": "avg_pool_",
    "skip_connection": SKIP,
    "identity": SKIP,
    "zero": NONE,
}


def operation_name(op: Any) -> Any:
    for theirs, ours in OTHER_NAMES.items():
        if isinstance(op, str) and op.lower().startswith(theirs):
            renamed = ours + op.lower().removeprefix(theirs)
            if renamed in OPERATIONS or ours.endswith("_"):
                return renamed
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


def agreed(cells: Iterable[Cell]) -> Cell:
    """The one cell of a program that lists several of a kind."""
    first, *others = cells
    if any(other != first for other in others):
        raise UserError("its cells of this kind differ from each other, and a genotype has one.")
    return first


def from_links(links: Sequence[Sequence[Any]], concat: Any) -> Cell:
    """From (operation, source, target)."""
    arriving = defaultdict(list)
    for op, source, target in links:
        arriving[target].append(_edge([op, source]))
    states = list(range(INPUTS, INPUTS + len(arriving)))
    if sorted(arriving) != states:
        raise UserError(f"its nodes must be states 2, 3 and so on, not {brief(sorted(arriving))}.")
    return _joined(tuple(tuple(arriving[state]) for state in states), concat)


def _joined(nodes: tuple[Node, ...], concat: Any) -> Cell:
    if concat is None:
        return joining_all(nodes)
    if not isinstance(concat, list):
        raise UserError(f"concat is a list of states, not {brief(concat)}.")
    return Cell(nodes, tuple(concat))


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
        if all(type(first) is int and first < second for _, first, second in entries):
            return from_links(entries, concat)  # NAT's and aw_nas's order
        return _from_triples(entries)
    if _is_edge(entries[0]):
        if len(entries) % 2:
            raise UserError(f"a flat list has two edges for each node, not {len(entries)} in all.")
        entries = [entries[start : start + 2] for start in range(0, len(entries), 2)]
    return _joined(tuple(tuple(map(_edge, node)) for node in entries), concat)


def from_fields(value: Mapping[str, Any]) -> Genotype:
    fields = {key.lower(): item for key, item in value.items()}
    if "recurrent" in fields:
        raise UserError("this is a recurrent genotype, and acatool has only convolutional cells.")
    # aw_nas numbers its groups of cells, as in normal_0 and reduce_1.
    keys = {
        kind: [key for key in fields if re.fullmatch(rf"{kind}(_\d+)?", key) and fields[key]]
        for kind in ("normal", "reduce")
    }

    def read(kind: str) -> Cell:
        return agreed(_cell(fields[key], fields.get(f"{key}_concat")) for key in keys[kind])

    return paired(keys, read)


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
