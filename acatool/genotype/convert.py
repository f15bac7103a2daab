"""Writing a genotype for other programs."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from acatool.errors import choose
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.native import to_json
from acatool.genotype.nb201 import to_string
from acatool.genotype.sources import Source, load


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


def convert(genotype: Source, to: str = "json") -> Converted:
    """Write a genotype as `json`, `darts`, `nni` or `nb201`, and say what that form loses."""
    return choose("format", to, WRITERS)(load(genotype))
