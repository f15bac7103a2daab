"""NAS-Bench-201's string for a cell, as in |nor_conv_3x3~0|+|none~0|skip_connect~1|+|…|."""

import re
from collections import defaultdict
from collections.abc import Sequence

from acatool.errors import UserError, brief, choose
from acatool.genotype.model import INPUTS, Edge, Genotype, nodes_of, of_nb201
from acatool.genotype.spaces import NB201_NODES, NB201_OPERATIONS, NONE, links

THEIR_NAMES = {op: f"nor_{op}" if op.startswith("conv") else op for op in NB201_OPERATIONS}
OUR_NAMES = {name: op for op, name in THEIR_NAMES.items()}
LINKS = links(NB201_NODES, first=1)  # its state 0 is our state 1
_NODE = r"\|(?: *+\w++ *+~ *+\d{1,9}+ *+\|)++"
STRING = re.compile(rf"{_NODE}(?: *+\+ *+{_NODE})*+")


def from_operations(ops: Sequence[str]) -> Genotype:
    """Make the genotype that has these operations on the `LINKS`."""
    edges = [(state, Edge(op, source)) for (source, state), op in zip(LINKS, ops, strict=True)]
    return of_nb201(nodes_of(edges))


def from_string(text: str) -> Genotype:
    """Read a cell from the benchmark's string."""
    edges = sorted(
        (state, 1 + int(source), name.lower())
        for state, node in enumerate(text.split("+"), INPUTS)
        for name, source in re.findall(r"(\w++) *+~ *+(\d++)", node)
    )
    if [(source, state) for state, source, _ in edges] != LINKS:
        raise UserError(
            "a NAS-Bench-201 cell has three nodes, each with one edge from every earlier state: "
            f"|op~0|+|op~0|op~1|+|op~0|op~1|op~2|. This is {brief(text, 150)}."
        )
    return from_operations([choose("NAS-Bench-201 operation", op, OUR_NAMES) for *_, op in edges])


def operations_on_links(genotype: Genotype) -> list[str] | None:
    """List the operations on the `LINKS`, or return None if the benchmark has no such cell."""
    cell = genotype.normal
    edges = list(cell.edges())
    ops = {(edge.source, state): edge.op for state, edge in edges}
    is_one_cell = genotype.is_nb201 or genotype.normal == genotype.reduce
    ends_alike = cell.concat == (LINKS[-1][1],) and len(cell.nodes) == NB201_NODES
    has_its_edges = len(ops) == len(edges) and ops.keys() <= set(LINKS)
    if is_one_cell and ends_alike and has_its_edges and set(ops.values()) <= THEIR_NAMES.keys():
        return [ops.get(link, NONE) for link in LINKS]
    return None


def to_string(genotype: Genotype) -> str:
    """Write a cell as the benchmark's string, in which a missing edge is `none`."""
    ops = operations_on_links(genotype)
    if ops is None:
        raise UserError(
            "this is no NAS-Bench-201 cell. That has one input and three nodes, of which the last "
            f"is its output, and only the operations {', '.join(THEIR_NAMES)}."
        )
    nodes: dict[int, str] = defaultdict(lambda: "|")
    for (source, state), op in zip(LINKS, ops, strict=True):
        nodes[state] += f"{THEIR_NAMES[op]}~{source - 1}|"
    return "+".join(nodes.values())
