"""Comparing genotypes: whether they are the same graph, how far apart they are, and what changed.

As graphs, only operations and wiring count. Nodes may be renumbered; the two inputs stay distinct.
An edge with `none` is no edge, and a node that no edge touches and that is not joined is no node.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from acatool.genotype.model import INPUTS, KINDS, Cell, Edge, Genotype, Node
from acatool.genotype.spaces import NONE

MAX_DISTANCE_NODES = 8
# An edge is paired with the one most like it. What then differs names the change.
LIKENESSES: dict[str, Callable[[Edge], object]] = {
    "same": lambda edge: edge,
    "strength": lambda edge: (edge.op, edge.source),
    "operation": lambda edge: edge.source,
    "source": lambda edge: edge.op,
}


def _live(node: Node) -> list[tuple[str, int]]:
    return [(edge.op, edge.source) for edge in node if edge.op != NONE]


def _hashes(cell: Cell) -> dict[int, int]:
    """Hash all that leads to each state of the graph. Renumbering only reorders the hashes."""
    hashes = list(range(INPUTS))
    touched = {*range(INPUTS), *cell.concat}
    for state, node in enumerate(cell.nodes, INPUTS):
        edges = sorted((op, hashes[source]) for op, source in _live(node))
        hashes.append(hash((state in cell.concat, *edges)))
        for _, source in _live(node):
            touched |= {source, state}
    return {state: hashes[state] for state in touched}


def _graph(cell: Cell) -> Any:
    import networkx

    graph = networkx.DiGraph()
    for state, digest in _hashes(cell).items():  # the hash spares the matcher hopeless pairings
        graph.add_node(state, digest=digest, joined=state in cell.concat)
    for state, node in enumerate(cell.nodes, INPUTS):
        edges = sorted(_live(node))
        for _, source in edges:
            graph.add_edge(source, state, ops=[op for op, other in edges if other == source])
    return graph


def _isomorphic(first: Cell, second: Cell) -> bool:
    import networkx

    return bool(networkx.is_isomorphic(_graph(first), _graph(second), dict.__eq__, dict.__eq__))


def classify(cells: Iterable[Cell]) -> list[int]:
    """Return for each cell the position of the first that is the same graph."""
    known: dict[Cell, int] = {}
    founders: dict[tuple[int, ...], list[Cell]] = defaultdict(list)  # by their hashes
    classes = []
    for position, cell in enumerate(cells):
        if cell not in known:
            alike = founders[tuple(sorted(_hashes(cell).values()))]
            twin = next((other for other in alike if _isomorphic(cell, other)), None)
            known[cell] = position if twin is None else known[twin]
            if twin is None:
                alike.append(cell)
        classes.append(known[cell])
    return classes


def edit_distance(first: Cell, second: Cell) -> int:
    """Count the fewest edges to add, remove or replace, under the best matching of the nodes.

    An arrow into the output counts as an edge. The time is factorial, so ask `has_distances` first.
    """
    size = max(len(first.nodes), len(second.nodes))
    ours = list(map(_live, first.nodes)) + [[]] * (size - len(first.nodes))
    theirs = list(map(_live, second.nodes)) + [[]] * (size - len(second.nodes))

    def search(matched: list[int], cost: int, best: int) -> int:
        """Sources come before their nodes, so each match's cost is known when it is made."""
        state = len(matched)
        if state == size + INPUTS:
            return cost
        node = [(op, matched[source]) for op, source in ours[state - INPUTS]]
        for partner, other in enumerate(theirs, INPUTS):
            if partner not in matched:
                spare = list(other)
                for edge in node:
                    if edge in spare:
                        spare.remove(edge)
                edits = len(spare) + max(len(node) - len(other), 0)
                edits += (state in first.concat) != (partner in second.concat)
                if cost + edits < best:
                    best = search([*matched, partner], cost + edits, best)
        return best

    return search(list(range(INPUTS)), 0, sum(map(len, ours + theirs)) + size + 1)


def pair_edges(first: Node, second: Node) -> Iterator[tuple[str, Edge | None, Edge | None]]:
    """Pair the edges of two nodes. Yield the kind of change, the edge before and the edge after."""
    before, after = list(first), list(second)
    for kind, likeness in LIKENESSES.items():
        for edge in list(before):
            partner = next((other for other in after if likeness(other) == likeness(edge)), None)
            if partner:
                before.remove(edge)
                after.remove(partner)
                yield kind, edge, partner
    yield from (("removed", edge, None) for edge in before)
    yield from (("added", None, edge) for edge in after)


def paired_nodes(first: Cell, second: Cell) -> Iterator[tuple[int, tuple[Node, Node]]]:
    """Yield each state with its node in either cell, which is empty in a shorter cell."""
    return enumerate(zip_longest(first.nodes, second.nodes, fillvalue=()), INPUTS)


@dataclass(frozen=True)
class Change:
    """`kind` is strength, operation, source, removed, added, order, concat or allocation."""

    kind: str
    cell: str | None
    state: int | None
    before: Edge | tuple[int, ...] | str | None
    after: Edge | tuple[int, ...] | str | None


def kinds_of(*genotypes: Genotype) -> list[str]:
    """List the kinds of cell that any of the genotypes uses."""
    return list({kind: None for genotype in genotypes for kind in genotype.used_cells})


def _changes(first: Genotype, second: Genotype) -> Iterator[Change]:
    for name in kinds_of(first, second):
        cell, other = first.cells[name], second.cells[name]
        for state, (old, new) in paired_nodes(cell, other):
            changed = [pair for pair in pair_edges(old, new) if pair[0] != "same"]
            yield from (Change(kind, name, state, *edges) for kind, *edges in changed)
            if not changed and old != new:  # the same function, but saved weights follow the order
                sources = (tuple(edge.source for edge in node) for node in (old, new))
                yield Change("order", name, state, *sources)
        if cell.concat != other.concat:
            yield Change("concat", name, None, cell.concat, other.concat)
    if first.allocation != second.allocation:
        yield Change("allocation", None, None, first.allocation, second.allocation)


def has_distances(*genotypes: Genotype) -> bool:
    """Tell whether all cells are small enough for edit distances."""
    return all(len(c.nodes) <= MAX_DISTANCE_NODES for g in genotypes for c in g.cells.values())


def distance(first: Genotype, second: Genotype) -> int | None:
    """Sum the edit distances of the cells, or return None if they are too large for that."""
    if not has_distances(first, second):
        return None
    return sum(edit_distance(first.cells[k], second.cells[k]) for k in kinds_of(first, second))


@dataclass(frozen=True)
class Difference:
    """How two genotypes compare."""

    identical: bool
    isomorphic: bool  # the same graphs up to renumbering, whatever the strengths and allocation
    edit_distance: int | None
    changes: list[Change]  # with the nodes as they are numbered
    same_where_used: bool  # isomorphic, once the nodes that reach no output are left out


def _used_part(cell: Cell) -> Cell:
    """Put `none` on every edge into a node that reaches no output."""
    used, nodes = cell.used_states, zip(cell.states, cell.nodes, strict=True)
    return Cell(
        tuple(node if state in used else (Edge(NONE, 0),) for state, node in nodes), cell.concat
    )


def diff(old: Genotype, new: Genotype) -> Difference:
    """Compare two genotypes as graphs, and list what changed from the first to the second."""
    pairs = [(old.cells[kind], new.cells[kind]) for kind in KINDS]
    isomorphic = all(classify(pair) == [0, 0] for pair in pairs)
    where_used = all(classify(map(_used_part, pair)) == [0, 0] for pair in pairs)
    return Difference(
        old == new, isomorphic, distance(old, new), list(_changes(old, new)), where_used
    )
