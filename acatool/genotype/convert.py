"""Writing a genotype for other programs."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from acatool.errors import choose
from acatool.genotype.model import NB201, Cell, Genotype
from acatool.genotype.native import to_json
from acatool.genotype.nb201 import to_string
from acatool.genotype.sources import Source, load


@dataclass(frozen=True)
class Converted:
    text: str
    losses: list[str]  # what the genotype has and the text does not


def _losses(genotype: Genotype) -> list[str]:
    edges = [edge for cell in genotype.cells.values() for _, edge in cell.edges()]
    lost = {
        "the strengths": any(edge.strength for edge in edges),
        f"the allocation {genotype.allocation}, so every operation gets all channels": (
            genotype.allocation != "none"
        ),
        "the shape, so its layout, width and depth must be given again": bool(genotype.shape),
        "the provenance": bool(genotype.provenance),
    }
    return [what for what, present in lost.items() if present]


def _to_darts(genotype: Genotype) -> Converted:
    flat = all(len(node) == 2 for cell in genotype.cells.values() for node in cell.nodes)

    def listed(cell: Cell) -> object:
        nodes = [[(edge.op, edge.source) for edge in node] for node in cell.nodes]
        return [edge for node in nodes for edge in node] if flat else nodes

    fields = (
        f"{kind}={listed(cell)}, {kind}_concat={list(cell.concat)}"
        for kind, cell in genotype.cells.items()
    )
    nested = (
        [] if flat else ["the flat list, which needs two edges a node: this is pt.darts's form"]
    )
    return Converted(f"Genotype({', '.join(fields)})\n", _losses(genotype) + nested)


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
    """A genotype as `json`, `darts`, `nni` or `nb201`, and what that form loses."""
    return choose("format", to, WRITERS)(load(genotype))
