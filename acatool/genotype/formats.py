"""The forms that acatool writes: its own JSON, NAS-Bench-201's string, DARTS's and NNI's.

The first two are also read here. `dialects` finds them in a file, and reads the rest.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from acatool.errors import UserError, brief, choose, parsing, unknown, within
from acatool.files import check_format
from acatool.genotype.model import INPUTS, KINDS, NB201, Cell, Edge, Genotype, nodes_of, of_nb201
from acatool.genotype.spaces import NB201_LINKS, NB201_NODES, NB201_OPERATIONS, NONE, spelled

FORMAT, VERSION = "acatool.genotype", 1
MAX_PROVENANCE_DEPTH = 32
SHAPE_KEYS = ("channels", "cells", "classes", "input", "align", "se", "stem", "padded")
NB201_NAMES = {op: f"nor_{op}" if op.startswith("conv") else op for op in NB201_OPERATIONS}


def _fields(value: Any, required: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"expected an object with {', '.join(required)}, not {brief(value)}.")
    fields = {str(key).strip().lower(): item for key, item in value.items()}
    for key in fields:
        # A mistyped "strength" would silently change the allocation.
        if key not in required + optional:
            raise unknown("key", key, required + optional)
    for key in required:
        if key not in fields:
            raise UserError(f'"{key}" is missing.')
    return fields


def _read_edge(value: Any) -> Edge:
    fields = _fields(value, ("op", "from"), ("strength",))
    return Edge(spelled(fields["op"]), fields["from"], fields.get("strength"))


def _read_cell(value: Any) -> Cell:
    fields = _fields(value, ("nodes",), ("concat",))
    nodes = []
    for state, node in enumerate(fields["nodes"], INPUTS):
        with within(f"state {state}"):
            nodes.append(tuple(map(_read_edge, node)))
    return Cell(tuple(nodes), fields.get("concat", range(INPUTS, INPUTS + len(nodes))))


def _check_depth(value: Any, room: int = MAX_PROVENANCE_DEPTH) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise UserError(f"provenance is nested more than {MAX_PROVENANCE_DEPTH} levels deep.")
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, room - 1)


def from_dict(value: Any) -> Genotype:
    """Read a genotype from the value of its JSON, and refuse what the format does not allow."""
    if isinstance(value, dict):  # first, because a later version may have other keys
        check_format({str(key).lower(): item for key, item in value.items()}, FORMAT, VERSION)
    fields = _fields(value, ("format", "version", *KINDS), ("allocation", "shape", "provenance"))
    cells = {}
    for kind in KINDS:
        with within(f"{kind} cell"), parsing():
            cells[kind] = _read_cell(fields[kind])
    provenance = fields.get("provenance", {})
    _check_depth(provenance)
    with within("shape"):
        shape = _fields(fields["shape"], ("layout",), SHAPE_KEYS) if "shape" in fields else {}
    allocation = fields.get("allocation") or "auto"
    return Genotype(cells["normal"], cells["reduce"], allocation, provenance, shape)


def _edge_to_dict(edge: Edge) -> dict[str, Any]:
    strength = {} if edge.strength is None else {"strength": edge.strength}
    return {"op": edge.op, "from": edge.source, **strength}


def to_dict(genotype: Genotype) -> dict[str, Any]:
    """Return the value that a genotype's JSON holds."""
    value: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    value["allocation"] = genotype.allocation
    for kind, cell in genotype.cells.items():
        nodes = [list(map(_edge_to_dict, node)) for node in cell.nodes]
        value[kind] = {"nodes": nodes, "concat": list(cell.concat)}
    if genotype.shape:
        value["shape"] = dict(genotype.shape)
    return {**value, "provenance": genotype.provenance}


def to_json(genotype: Genotype) -> str:
    """Return the file's text, with a line for each node so that it reads and diffs well."""
    entries = []
    for key, value in to_dict(genotype).items():
        if key in genotype.cells:
            nodes = ",\n".join(f"    {json.dumps(node)}" for node in value["nodes"])
            text = f'{{\n  "nodes": [\n{nodes}\n  ],\n  "concat": {value["concat"]}\n}}'
        else:
            text = json.dumps(value, indent=None if key == "shape" else 2)
        entries.append(f'  "{key}": ' + text.replace("\n", "\n  "))
    return "{\n" + ",\n".join(entries) + "\n}\n"


def from_string(text: str) -> Genotype:
    """Read a cell from NAS-Bench-201's string, whose state 0 is our state 1."""
    ours = {name: op for op, name in NB201_NAMES.items()}
    edges = [
        (state, Edge(choose("NAS-Bench-201 operation", name, ours), 1 + int(source)))
        for state, node in enumerate(text.split("+"), INPUTS)
        for name, source in re.findall(r"(\w++) *+~ *+(\d++)", node)
    ]
    edges.sort(key=lambda pair: (pair[0], pair[1].source))
    if [(edge.source, state) for state, edge in edges] != NB201_LINKS:
        raise UserError(
            "a NAS-Bench-201 cell has three nodes, each with one edge from every earlier state: "
            f"|op~0|+|op~0|op~1|+|op~0|op~1|op~2|. This is {brief(text, 150)}."
        )
    return of_nb201(nodes_of(edges))


def operations_on_links(genotype: Genotype) -> list[str] | None:
    """List the operations on NAS-Bench-201's six edges, or None if it has no such cell."""
    cell = genotype.normal
    edges = list(cell.edges())
    ops = {(edge.source, state): edge.op for state, edge in edges}
    is_one_cell = genotype.is_nb201 or genotype.normal == genotype.reduce
    ends_alike = cell.concat == (NB201_LINKS[-1][1],) and len(cell.nodes) == NB201_NODES
    has_its_edges = len(ops) == len(edges) and ops.keys() <= set(NB201_LINKS)
    if is_one_cell and ends_alike and has_its_edges and set(ops.values()) <= NB201_NAMES.keys():
        return [ops.get(link, NONE) for link in NB201_LINKS]
    return None


def to_string(genotype: Genotype) -> str:
    """Write a cell as NAS-Bench-201's string, in which a missing edge is `none`."""
    ops = operations_on_links(genotype)
    if ops is None:
        raise UserError(
            "this is no NAS-Bench-201 cell. That has one input and three nodes, of which the last "
            f"is its output, and only the operations {', '.join(NB201_NAMES)}."
        )
    nodes: dict[int, str] = defaultdict(lambda: "|")
    for (source, state), op in zip(NB201_LINKS, ops, strict=True):
        nodes[state] += f"{NB201_NAMES[op]}~{source - 1}|"
    return "+".join(nodes.values())


@dataclass(frozen=True)
class Converted:
    """A genotype's text in some form, and what the genotype has that the text does not."""

    text: str
    losses: list[str]


def _losses(genotype: Genotype) -> list[str]:
    """List what is lost in a form that has only operations and wiring."""
    losses = []
    if any(edge.strength for cell in genotype.cells.values() for _, edge in cell.edges()):
        losses.append("the strengths")
    if genotype.allocation != "none":
        losses.append(f"the allocation {genotype.allocation}, so every operation gets all channels")
    if genotype.shape:
        losses.append("the shape, so its layout, width and depth must be given again")
    if genotype.provenance:
        losses.append("the provenance")
    return losses


def _to_darts(genotype: Genotype) -> Converted:
    flat = all(len(node) == 2 for cell in genotype.cells.values() for node in cell.nodes)
    fields = []
    for kind, cell in genotype.cells.items():
        nodes = [[(edge.op, edge.source) for edge in node] for node in cell.nodes]
        listed = [edge for node in nodes for edge in node] if flat else nodes
        fields.append(f"{kind}={listed}, {kind}_concat={list(cell.concat)}")
    losses = _losses(genotype)
    if not flat:
        losses.append("the flat list, which needs two edges a node: this is pt.darts's form")
    return Converted(f"Genotype({', '.join(fields)})\n", losses)


def _to_nni(genotype: Genotype) -> Converted:
    choices: dict[str, object] = {}
    losses = _losses(genotype)
    for kind, cell in genotype.cells.items():
        for state, node in zip(cell.states, cell.nodes, strict=True):
            for place, edge in enumerate(node):
                choices[f"{kind}/op_{state}_{place}"] = edge.op
                choices[f"{kind}/input_{state}_{place}"] = [edge.source]
        if cell.concat != tuple(cell.states):
            losses.append(f"the {kind} cell's concat {list(cell.concat)}, so all nodes are joined")
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in choices.items())
    return Converted("{\n" + ",\n".join(lines) + "\n}\n", losses)


def _to_nb201(genotype: Genotype) -> Converted:
    implied = replace(genotype, shape={}) if genotype.shape == {"layout": NB201} else genotype
    return Converted(f"{to_string(genotype)}\n", _losses(implied))


WRITERS: dict[str, Callable[[Genotype], Converted]] = {
    "json": lambda genotype: Converted(to_json(genotype), []),
    "darts": _to_darts,
    "nni": _to_nni,
    NB201: _to_nb201,
}
