"""FairDARTS (Chu et al., 2020): each operation has a gate of its own, so they do not compete."""

from torch import Tensor

from acatool.genotype.model import Edge, Genotype, Node, joining_all, of_nb201
from acatool.search.methods.table import register_method
from acatool.search.model import Progress, Searched, offers, strength_of

EDGES_PER_NODE = MOST_ON_AN_EDGE = 2


def gates(alpha: Tensor, _: Progress) -> Tensor:
    """Weight each operation by the sigmoid of its own α."""
    return alpha.sigmoid()


def zero_one_loss(alpha: Tensor, progress: Progress) -> Tensor:
    """Return the term that pushes each gate towards 0 or 1."""
    weight: float = progress.settings["zero_one_weight"]
    return -weight * (alpha.sigmoid() - 0.5).square().mean()


def _open(edges: list[list[Edge]], threshold: float, sparse: bool) -> Node:
    """Return a node's open operations, or its strongest if none is open.

    A `sparse` node keeps two edges at most, with one operation each.
    """
    on_edges = ([edge for edge in ranked if edge.op != "none"] for ranked in edges)
    ops = [edge for ranked in on_edges for edge in ranked[: 1 if sparse else MOST_ON_AN_EDGE]]
    if sparse:
        ops = sorted(ops, key=strength_of, reverse=True)[:EDGES_PER_NODE]
    opened = tuple(edge for edge in ops if strength_of(edge) >= threshold)
    return opened or (max(ops, key=strength_of),)


def _open_or_none(edges: list[list[Edge]], threshold: float) -> Node:
    """Return each edge's strongest operation, or `none` if that is not open."""
    return tuple(
        best if strength_of(best) >= threshold else Edge("none", best.source, 1)
        for best, *_ in edges
    )


def above_threshold(searched: Searched) -> Genotype:
    """Keep the operations whose gates reach the threshold."""
    threshold, allocation = searched.settings["threshold"], searched.recipe.allocation
    if searched.keeps_every_edge:
        return of_nb201(
            (_open_or_none(node, threshold) for node in offers(searched, 0)), allocation
        )
    sparse = searched.settings.get("two_edges", False)  # which a stored search may lack
    normal, reduce = (
        joining_all(_open(node, threshold, sparse) for node in offers(searched, kind))
        for kind in (0, 1)
    )
    return Genotype(normal, reduce, allocation)


register_method(
    "fair-darts",
    summary="FairDARTS: a sigmoid gate for each operation, and those that open are kept",
    declares={"zero_one_weight": 10.0, "threshold": 0.85, "two_edges": True},
    settings={"space": "no-none", "alpha_scale": 0},
    paper={"batch_size": 128, "learning_rate": 0.005, "alpha_learning_rate": 3e-3},
    nb201={"left_out": "none", "alpha_learning_rate": 3e-3, "batch_size": 128},
    nb201_quick={"batch_size": 64},
    mix=gates,
    penalty=zero_one_loss,
    select=above_threshold,
)
