"""What changed between two genotypes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from acatool.genotype.identity import MAX_DISTANCE_NODES, edit_distance, isomorphic
from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, Node
from acatool.genotype.sources import Source, load

# An edge is paired with the one most like it. What then differs names the change.
LIKENESSES: dict[str, Callable[[Edge], object]] = {
    "same": lambda edge: edge,
    "strength": lambda edge: (edge.op, edge.source),
    "operation": lambda edge: edge.source,
    "source": lambda edge: edge.op,
}


def pair_edges(first: Node, second: Node) -> Iterator[tuple[str, Edge | None, Edge | None]]:
    before, after = list(first), list(second)
    for kind, likeness in LIKENESSES.items():
        for edge in list(before):
            if partner := next((e for e in after if likeness(e) == likeness(edge)), None):
                before.remove(edge)
                after.remove(partner)
                yield kind, edge, partner
    yield from (("removed", edge, None) for edge in before)
    yield from (("added", None, edge) for edge in after)


def paired_nodes(first: Cell, second: Cell) -> Iterator[tuple[int, Node, Node]]:
    for state, (old, new) in enumerate(zip_longest(first.nodes, second.nodes), INPUTS):
        yield state, old or (), new or ()


@dataclass(frozen=True)
class Change:
    """`kind` is strength, operation, source, removed, added, order, concat or allocation."""

    kind: str
    cell: str | None
    state: int | None
    before: Edge | tuple[int, ...] | str | None
    after: Edge | tuple[int, ...] | str | None


def kinds_of(*genotypes: Genotype) -> list[str]:
    """Those that any of them uses."""
    return list({kind: None for genotype in genotypes for kind in genotype.used_cells})


def _changes(first: Genotype, second: Genotype) -> Iterator[Change]:
    for name in kinds_of(first, second):
        cell, other = first.cells[name], second.cells[name]
        for state, old, new in paired_nodes(cell, other):
            changed = [pair for pair in pair_edges(old, new) if pair[0] != "same"]
            yield from (Change(kind, name, state, *edges) for kind, *edges in changed)
            if not changed and old != new:  # the same function, but saved weights follow the order
                sources = (tuple(edge.source for edge in node) for node in (old, new))
                yield Change("order", name, state, *sources)
        if cell.concat != other.concat:
            yield Change("concat", name, None, cell.concat, other.concat)
    if first.allocation != second.allocation:
        yield Change("allocation", None, None, first.allocation, second.allocation)


def distance(first: Genotype, second: Genotype) -> int:
    kinds = kinds_of(first, second)
    return sum(edit_distance(first.cells[kind], second.cells[kind]) for kind in kinds)


def has_distances(*genotypes: Genotype) -> bool:
    return all(len(c.nodes) <= MAX_DISTANCE_NODES for g in genotypes for c in g.cells.values())


@dataclass(frozen=True)
class Difference:
    identical: bool
    isomorphic: bool  # the same graphs up to renumbering, whatever the strengths and allocation
    edit_distance: int | None
    changes: list[Change]  # with the nodes as they are numbered


def diff(first: Source, second: Source) -> Difference:
    """Compare two genotypes."""
    old, new = load(first), load(second)
    return Difference(
        old == new,
        isomorphic(old.normal, new.normal) and isomorphic(old.reduce, new.reduce),
        distance(old, new) if has_distances(old, new) else None,
        list(_changes(old, new)),
    )
