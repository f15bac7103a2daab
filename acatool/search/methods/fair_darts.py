"""FairDARTS (Chu et al., 2020): each operation has a gate of its own, so they do not compete."""

from collections import defaultdict

from torch import Tensor

from acatool.genotype.derive import rounded
from acatool.genotype.model import Edge, Genotype, Node, joining_all, of_nb201
from acatool.genotype.spaces import Candidates
from acatool.search.methods.table import register_method
from acatool.search.model import Progress, Searched

MOST_ON_AN_EDGE = 2


def gates(alpha: Tensor, _: Progress) -> Tensor:
    """Weight each operation by the sigmoid of its own α."""
    return alpha.sigmoid()


def zero_one_loss(alpha: Tensor, progress: Progress) -> Tensor:
    """Return the term that pushes each gate towards 0 or 1."""
    weight: float = progress.settings["zero_one_weight"]
    return -weight * (alpha.sigmoid() - 0.5).square().mean()


def _edges(searched: Searched, table: Tensor, names: Candidates) -> dict[int, list[list[Edge]]]:
    """Return the operations by node and then by edge, the most open first."""
    nodes = defaultdict(list)
    for (source, state), row, ops in zip(searched.edges, table.tolist(), names, strict=True):
        edges = [Edge(op, source, rounded(gate)) for op, gate in zip(ops, row, strict=True)]
        nodes[state].append(sorted(edges, key=_gate, reverse=True))
    return nodes


def _gate(edge: Edge) -> float:
    return edge.strength or 0


def _open(edges: list[list[Edge]], threshold: float) -> Node:
    """Return a node's open operations, or its strongest if none is open."""
    offers = [edge for ranked in edges for edge in ranked[:MOST_ON_AN_EDGE] if edge.op != "none"]
    return tuple(edge for edge in offers if _gate(edge) >= threshold) or (max(offers, key=_gate),)


def _open_or_none(edges: list[list[Edge]], threshold: float) -> Node:
    strongest = (ranked[0] for ranked in edges)
    return tuple(e if _gate(e) >= threshold else Edge("none", e.source, 1) for e in strongest)


def above_threshold(searched: Searched) -> Genotype:
    """Keep the operations whose gates reach the threshold."""
    threshold, allocation = searched.settings["threshold"], searched.recipe.allocation
    pairs = zip(searched.strengths(), searched.operations, strict=True)
    cells = [_edges(searched, table, names).values() for table, names in pairs]
    if searched.keeps_every_edge:
        return of_nb201((_open_or_none(node, threshold) for node in cells[0]), allocation)
    normal, reduce = (joining_all(_open(node, threshold) for node in cell) for cell in cells)
    return Genotype(normal, reduce, allocation)


register_method(
    "fair-darts",
    summary="FairDARTS: a sigmoid gate for each operation, and those that open are kept",
    declares={"zero_one_weight": 10.0, "threshold": 0.85},
    settings={"space": "no-none"},
    paper={"batch_size": 128, "learning_rate": 0.005, "alpha_learning_rate": 3e-3},
    nb201={"left_out": "none", "alpha_learning_rate": 3e-3},
    mix=gates,
    penalty=zero_one_loss,
    select=above_threshold,
)
