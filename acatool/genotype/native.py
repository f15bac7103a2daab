"""Reading and writing acatool's own JSON form of a genotype."""

import json
from pathlib import Path
from typing import Any

from acatool.errors import UserError, brief, unknown, within
from acatool.files import PathLike, check_format, write_atomically
from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, joining_all
from acatool.genotype.spaces import spelled
from acatool.genotype.stored import require_expendable

FORMAT, VERSION = "acatool.genotype", 1
MAX_PROVENANCE_DEPTH = 32
SHAPE_KEYS = ("channels", "cells", "classes", "input", "align", "se", "stem", "padded")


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


def _list(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise UserError(f"{name} must be a list, not {brief(value)}.")
    return value


def _read_edge(value: Any) -> Edge:
    fields = _fields(value, ("op", "from"), ("strength",))
    return Edge(spelled(fields["op"]), fields["from"], fields.get("strength"))


def _read_cell(value: Any) -> Cell:
    fields = _fields(value, ("nodes",), ("concat",))
    nodes = []
    for state, node in enumerate(_list('"nodes"', fields["nodes"]), INPUTS):
        with within(f"state {state}"):
            nodes.append(tuple(map(_read_edge, _list("a node", node))))
    if "concat" not in fields:
        return joining_all(nodes)
    return Cell(tuple(nodes), tuple(_list('"concat"', fields["concat"])))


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
    required = ("format", "version", "normal", "reduce")
    fields = _fields(value, required, ("allocation", "shape", "provenance"))
    with within("normal cell"):
        normal = _read_cell(fields["normal"])
    with within("reduction cell"):
        reduce = _read_cell(fields["reduce"])
    provenance = fields.get("provenance", {})
    _check_depth(provenance)
    with within("shape"):
        shape = _fields(fields["shape"], ("layout",), SHAPE_KEYS) if "shape" in fields else {}
    return Genotype(normal, reduce, fields.get("allocation") or "auto", provenance, shape)


def _edge_to_dict(edge: Edge) -> dict[str, Any]:
    strength = {} if edge.strength is None else {"strength": edge.strength}
    return {"op": edge.op, "from": edge.source, **strength}


def to_dict(genotype: Genotype) -> dict[str, Any]:
    """Return the value that a genotype's JSON holds."""
    cells = {
        kind: {
            "nodes": [list(map(_edge_to_dict, node)) for node in cell.nodes],
            "concat": list(cell.concat),
        }
        for kind, cell in genotype.cells.items()
    }
    header = {"format": FORMAT, "version": VERSION, "allocation": genotype.allocation}
    shape = {"shape": dict(genotype.shape)} if genotype.shape else {}
    return {**header, **cells, **shape, "provenance": genotype.provenance}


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


def save(genotype: Genotype, path: PathLike) -> Path:
    """Write a genotype as JSON."""
    require_expendable(path)
    return write_atomically(path, to_json(genotype))
