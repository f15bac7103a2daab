"""NAS-Bench-201's cells as other programs hold them. Each function reads one form."""

from collections.abc import Iterable, Sequence
from typing import Any

from acatool.errors import UserError, brief, choose
from acatool.genotype.formats import NB201_NAMES
from acatool.genotype.model import Edge, Genotype, nodes_of, of_nb201
from acatool.genotype.spaces import AVG_POOL, NB201_LINKS, NONE, SKIP

OPERATIONS = {name: op for op, theirs in NB201_NAMES.items() for name in (op, theirs)}
NASLIB_OPERATIONS = (SKIP, NONE, "conv_3x3", "conv_1x1", AVG_POOL)


def _cell(edges: Iterable[tuple[int, int, str]]) -> Genotype:
    """Make a cell from each edge's source, target and operation, with the input as state 0."""
    ours = sorted(
        (target + 1, source + 1, choose("NAS-Bench-201 operation", str(op), OPERATIONS))
        for source, target, op in edges
    )
    if [(source, state) for state, source, _ in ours] != NB201_LINKS:
        raise UserError(
            "a NAS-Bench-201 cell has six edges: one from each state to each later one."
        )
    return of_nb201(nodes_of((state, Edge(op, source)) for state, source, op in ours))


def from_pairs(pairs: Sequence[Any]) -> Genotype:
    """Read six pairs of an operation and its source, node by node, as search logs print them."""
    return _cell(
        (source, state - 1, op) for (op, source), (_, state) in zip(pairs, NB201_LINKS, strict=True)
    )


def from_choices(choices: dict[str, Any]) -> Genotype:
    """Read NNI's choices, whose keys end in the source and the target, as in `0_1`."""
    places = {key: key.rpartition("/")[2].split("_") for key in choices}
    return _cell((int(places[key][0]), int(places[key][1]), op) for key, op in choices.items())


def from_indices(indices: Sequence[int]) -> Genotype:
    """Read NASLib's six numbers. It lists the edges by their source."""
    if not all(0 <= index < len(NASLIB_OPERATIONS) for index in indices):
        raise UserError(f"NASLib numbers the operations from 0 to 4, and this is {brief(indices)}.")
    edges = zip(sorted(NB201_LINKS), indices, strict=True)
    return _cell((source - 1, state - 1, NASLIB_OPERATIONS[at]) for (source, state), at in edges)
