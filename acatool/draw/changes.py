"""Two genotypes drawn over each other."""

from typing import Any

from acatool.draw.cells import CONCAT, cell_frame, labelled_edge
from acatool.draw.dot import PALE, escaped, legend, new_graph, rows, small
from acatool.genotype.difference import pair_edges, paired_nodes
from acatool.genotype.model import Edge, Genotype, Node

REMOVED, ADDED = "#d55e00", "#0072b2"


def _strength(edge: Edge) -> str:
    return f"{edge.strength:.3g}" if edge.strength else "no strength"


def _draw_node(cluster: Any, name: str, state: int, old: Node, new: Node) -> None:
    def arrow(edge: Edge, colour: str, *lines: str) -> None:
        label = rows(*(lines or (escaped(edge.op),)))
        width = "1.2" if colour == PALE else "2.2"
        ends = f"{name}_{edge.source}", f"{name}_{state}"
        labelled_edge(cluster, ends, label, colour, color=colour, penwidth=width)

    for kind, before, after in pair_edges(old, new):
        if before and after and kind in ("same", "strength"):
            moved = [small(f"{_strength(before)} → {_strength(after)}")] * (kind == "strength")
            arrow(after, PALE, escaped(after.op), *moved)
            continue
        for edge, colour, sign in ((before, REMOVED, "−"), (after, ADDED, "+")):
            if edge:
                arrow(edge, colour, f'<font color="{colour}">{sign} {escaped(edge.op)}</font>')


def changes_graph(first: Genotype, second: Genotype) -> Any:
    key = legend({"only in the first": REMOVED, "only in the second": ADDED, "in both": PALE})
    graph = new_graph(nodesep="0.22", ranksep="0.42", fontsize="11", label=key)
    for name in reversed(first.cells):
        old, new = first.cells[name], second.cells[name]
        with cell_frame(graph, name, max(old, new, key=lambda cell: len(cell.nodes))) as cluster:
            for state, *nodes in paired_nodes(old, new):
                _draw_node(cluster, name, state, *nodes)
            for state in sorted({*old.concat, *new.concat}):
                colour = (
                    ADDED if state not in old.concat else CONCAT if state in new.concat else REMOVED
                )
                cluster.edge(f"{name}_{state}", f"{name}_out", style="dashed", color=colour)
    return graph
