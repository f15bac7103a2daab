"""When two cells are the same graph, and how far apart they are when they are not.

Only operations and wiring count. Nodes may be renumbered; the two inputs stay distinct.
An edge with `none` is no edge, and a node that no edge touches and that is not joined is no node.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from acatool.errors import UserError
from acatool.genotype.model import INPUTS, Cell, Edge, Node
from acatool.genotype.spaces import NONE

MAX_DISTANCE_NODES = 8


def _live(node: Node) -> list[Edge]:
    return [edge for edge in node if edge.op != NONE]


def _idle(cell: Cell) -> set[int]:
    edges = [(edge.source, state) for state, edge in cell.edges() if edge.op != NONE]
    return set(cell.states).difference(cell.concat, *edges)


def _signature(cell: Cell) -> tuple[int, ...]:
    """The same graphs have the same."""
    idle = _idle(cell)
    return tuple(sorted(each for state, each in enumerate(_unfolded(cell)) if state not in idle))


def _graph(cell: Cell) -> Any:
    import networkx

    graph = networkx.DiGraph()
    graph.add_nodes_from((state, {"role": f"input {state}"}) for state in range(INPUTS))
    graph.add_nodes_from((state, {"role": state in cell.concat}) for state in cell.states)
    parallel = defaultdict(list)
    for state, node in enumerate(cell.nodes, INPUTS):
        for edge in _live(node):
            parallel[edge.source, state].append(edge.op)
    graph.add_edges_from((*ends, {"ops": sorted(ops)}) for ends, ops in parallel.items())
    for state, unfolded in enumerate(_unfolded(cell)):  # spares the matcher hopeless pairings
        graph.nodes[state]["unfolded"] = unfolded
    graph.remove_nodes_from(_idle(cell))
    return graph


def _unfolded(cell: Cell) -> list[int]:
    """A hash of all that leads to each state. Renumbering only reorders them."""
    hashes = list(range(INPUTS))
    for state, node in enumerate(cell.nodes, INPUTS):
        edges = sorted((edge.op, hashes[edge.source]) for edge in _live(node))
        hashes.append(hash((state in cell.concat, *edges)))
    return hashes


def isomorphic(first: Cell, second: Cell) -> bool:
    if _signature(first) != _signature(second):
        return False
    import networkx

    return bool(networkx.is_isomorphic(_graph(first), _graph(second), dict.__eq__, dict.__eq__))


def classify(cells: Iterable[Cell]) -> list[int]:
    """For each cell, the position of the first that is the same graph."""
    known: dict[Cell, int] = {}
    founders: dict[tuple[int, ...], list[Cell]] = defaultdict(list)
    classes = []
    for position, cell in enumerate(cells):
        if cell not in known:
            alike = founders[_signature(cell)]
            twin = next((other for other in alike if isomorphic(cell, other)), None)
            known[cell] = position if twin is None else known[twin]
            if twin is None:
                alike.append(cell)
        classes.append(known[cell])
    return classes


def edit_distance(first: Cell, second: Cell) -> int:
    """The fewest edges to add, remove or replace, under the best matching of the nodes.

    An arrow into the output counts as an edge.
    """
    size = max(len(first.nodes), len(second.nodes))
    if size > MAX_DISTANCE_NODES:
        raise UserError(f"the limit for edit distances is {MAX_DISTANCE_NODES} nodes in a cell.")
    ours, theirs = (
        [[(e.op, e.source) for e in _live(node)] for node in cell.nodes]
        + [[]] * (size - len(cell.nodes))
        for cell in (first, second)
    )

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
