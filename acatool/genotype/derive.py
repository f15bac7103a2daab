"""From the strengths of every candidate operation to a genotype."""

from collections.abc import Mapping, Sequence

from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, joining_all
from acatool.genotype.spaces import NONE, Candidates, Space, links

EDGES_PER_NODE = 2
Table = Sequence[Sequence[float]]  # edges × operations


def rounded(strength: float) -> float:
    """Six digits: about all that float32 α holds. A softmax that underflowed stays above 0."""
    return max(float(f"{strength:.6g}"), 1e-45)


def derive_cell(strengths: Table, candidates: Candidates, nodes: int) -> Cell:
    """Keep each node's two strongest operations from different sources (ACA eq. 3 and 4).

    `none` is never kept. Ties go to the lower source, then to the earlier operation.
    """
    offers: list[list[tuple[float, str, int]]] = [[] for _ in range(nodes)]
    for (source, state), row, ops in zip(links(nodes), strengths, candidates, strict=True):
        usable = [(p, op, source) for p, op in zip(row, ops, strict=True) if op != NONE]
        offers[state - INPUTS].append(max(usable, key=lambda offer: offer[0]))
    ranked = (sorted(node, key=lambda offer: -offer[0])[:EDGES_PER_NODE] for node in offers)
    return joining_all(tuple(Edge(op, s, rounded(p)) for p, op, s in node) for node in ranked)


def derive(strengths: Mapping[str, Table], space: Space, allocation: str) -> Genotype:
    normal, reduce = (
        derive_cell(strengths[kind], candidates, space.nodes)
        for kind, candidates in space.cells.items()
    )
    return Genotype(normal, reduce, allocation)
