"""Two genotypes drawn over each other, or apart where they differ much."""

from dataclasses import replace
from functools import partial
from typing import Any

from acatool.draw.cells import CONCAT, cell_frame, labelled_edge
from acatool.draw.dot import PALE, escaped, legend, new_graph, rows, small
from acatool.genotype.difference import kinds_of, pair_edges, paired_nodes
from acatool.genotype.model import Cell, Edge, Genotype, Node

REMOVED, ADDED = "#d55e00", "#0072b2"
MAX_OVERLAID = 6  # edges that only one of two cells has; with more, one drawing is a thicket


def _strength(edge: Edge) -> str:
    return f"{edge.strength:.3g}" if edge.strength else "no strength"


def _arrow(cluster: Any, name: str, state: int, edge: Edge, colour: str, *lines: str) -> None:
    width = "1.2" if colour == PALE else "2.2"
    ends = f"{name}_{edge.source}", f"{name}_{state}"
    labelled_edge(cluster, ends, rows(*lines), colour, color=colour, penwidth=width)


def _draw_node(cluster: Any, name: str, state: int, old: Node, new: Node) -> None:
    arrow = partial(_arrow, cluster, name, state)
    for kind, before, after in pair_edges(old, new):
        if before and after and kind in ("same", "strength"):
            moved = [small(f"{_strength(before)} → {_strength(after)}")] * (kind == "strength")
            arrow(after, PALE, escaped(after.op), *moved)
            continue
        for edge, colour, sign in ((before, REMOVED, "−"), (after, ADDED, "+")):
            if edge:
                arrow(edge, colour, f'<font color="{colour}">{sign} {escaped(edge.op)}</font>')


def _overlaid(graph: Any, kind: str, first: Genotype, second: Genotype) -> None:
    old, new = first.cells[kind], second.cells[kind]
    larger = first if len(old.nodes) >= len(new.nodes) else second
    if first.is_nb201 != second.is_nb201:  # then both inputs are needed
        larger = replace(larger, shape={})
    with cell_frame(graph, kind, larger) as cluster:
        for state, *nodes in paired_nodes(old, new):
            _draw_node(cluster, kind, state, *nodes)
        for state in sorted({*old.concat, *new.concat}):
            colour = CONCAT
            if state not in old.concat:
                colour = ADDED
            elif state not in new.concat:
                colour = REMOVED
            cluster.edge(f"{kind}_{state}", f"{kind}_out", style="dashed", color=colour)


def _alone(graph: Any, kind: str, genotype: Genotype, other: Cell, title: str, colour: str) -> None:
    """With the edges that the other cell lacks in colour."""
    cell = genotype.cells[kind]
    name, shared = f"{kind}_{colour[1:]}", _wiring(cell) & _wiring(other)
    with cell_frame(graph, kind, genotype, f" of {escaped(title)}", name) as cluster:
        for state, edge in cell.edges():
            ink = PALE if (state, edge.source, edge.op) in shared else colour
            _arrow(cluster, name, state, edge, ink, escaped(edge.op))
        for state in cell.concat:
            ink = CONCAT if state in other.concat else colour
            cluster.edge(f"{name}_{state}", f"{name}_out", style="dashed", color=ink)


def _wiring(cell: Cell) -> set[tuple[int, int, str]]:
    return {(state, edge.source, edge.op) for state, edge in cell.edges()}


def changes_graph(first: Genotype, second: Genotype, titles: tuple[str, str]) -> Any:
    of_first, of_second = titles
    if of_first == of_second:
        of_first, of_second = f"{of_first} (first)", f"{of_second} (second)"
    key = legend({f"only in {of_first}": REMOVED, f"only in {of_second}": ADDED, "in both": PALE})
    graph = new_graph(nodesep="0.22", ranksep="0.42", fontsize="11", label=key)
    for kind in reversed(kinds_of(first, second)):  # left to right, dot stacks clusters bottom up
        old, new = first.cells[kind], second.cells[kind]
        if len(_wiring(old) ^ _wiring(new)) <= MAX_OVERLAID:
            _overlaid(graph, kind, first, second)
        else:
            _alone(graph, kind, second, old, of_second, ADDED)
            _alone(graph, kind, first, new, of_first, REMOVED)
    return graph
