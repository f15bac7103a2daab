"""From the strengths of every candidate operation to a genotype."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from acatool.genotype.model import (
    INPUTS,
    Cell,
    Edge,
    Genotype,
    Node,
    ending_in_last,
    joining_all,
    of_nb201,
)
from acatool.genotype.spaces import NONE, SKIP, Candidates, Space, links

EDGES_PER_NODE = 2
Table = Sequence[Sequence[float]]  # edges × operations


class Offer(NamedTuple):
    strength: float
    op: str
    source: int
    state: int


def rounded(strength: float) -> float:
    """Six digits: about all that float32 α holds. A softmax that underflowed stays above 0."""
    return max(float(f"{strength:.6g}"), 1e-45)


def derive_cell(
    strengths: Table, candidates: Candidates, nodes: int, skip_limit: int | None = None
) -> Cell:
    """Keep each node's two strongest operations from different sources (ACA eq. 3 and 4).

    `none` is never kept. Ties go to the lower source, then to the earlier operation. While there
    are more skips than the limit, the weakest gives way to whatever else its node has.
    """
    offers: dict[int, list[Offer]] = {state: [] for state in range(INPUTS, INPUTS + nodes)}
    for (source, state), row, ops in zip(links(nodes), strengths, candidates, strict=True):
        offers[state] += [
            Offer(p, op, source, state) for p, op in zip(row, ops, strict=True) if op != NONE
        ]
    demoted: set[Offer] = set()

    def strongest(node: list[Offer]) -> list[Offer]:
        by_source: dict[int, Offer] = {}
        for offer in sorted(node, key=lambda offer: (offer in demoted, -offer.strength)):
            by_source.setdefault(offer.source, offer)
        return list(by_source.values())[:EDGES_PER_NODE]

    while True:
        kept = list(map(strongest, offers.values()))
        skips = {offer for node in kept for offer in node if offer.op == SKIP}
        if skip_limit is None or len(skips) <= skip_limit or skips <= demoted:
            return joining_all(
                tuple(Edge(o.op, o.source, rounded(o.strength)) for o in node) for node in kept
            )
        demoted.add(min(skips - demoted))


def derive_chain(strengths: Table, candidates: Candidates, nodes: int) -> Cell:
    """Each node keeps the strongest operation on the state before it, and the strongest on any
    earlier state, if that beats its edge's `none`."""
    along: dict[int, Offer] = {}
    across: dict[int, list[Offer]] = {state: [] for state in range(INPUTS, INPUTS + nodes)}
    for (source, state), row, ops in zip(links(nodes), strengths, candidates, strict=True):
        by_op = dict(zip(ops, row, strict=True))
        of_none = by_op.pop(NONE, 0)
        op = max(by_op, key=by_op.__getitem__)
        offer = Offer(by_op[op], op, source, state)
        if source == state - 1:
            along[state] = offer
        elif offer.strength > of_none:
            across[state].append(offer)
    kept = []
    for state, offer in along.items():
        others = sorted(across[state], key=lambda other: -other.strength)
        offers = (offer, *others[: EDGES_PER_NODE - 1])
        kept.append(tuple(Edge(each.op, each.source, rounded(each.strength)) for each in offers))
    return ending_in_last(kept)


def derive_every_edge(strengths: Table, space: Space) -> list[Node]:
    """Each edge keeps its strongest operation, `none` included."""
    nodes: dict[int, list[Edge]] = defaultdict(list)
    for (source, state), row, ops in zip(space.links, strengths, space.normal, strict=True):
        strength = max(row)
        nodes[state].append(Edge(ops[list(row).index(strength)], source, rounded(strength)))
    return [tuple(node) for node in nodes.values()]


def derive(
    strengths: Mapping[str, Table], space: Space, allocation: str, skip_limit: int | None = None
) -> Genotype:
    if space.is_nb201:
        return of_nb201(derive_every_edge(strengths["normal"], space), allocation)
    if space.chain:
        normal = derive_chain(strengths["normal"], space.normal, space.nodes)
        reduce = derive_chain(strengths["reduce"], space.reduce, space.nodes)
        return Genotype(normal, reduce, allocation)
    normal = derive_cell(strengths["normal"], space.normal, space.nodes, skip_limit)
    return Genotype(normal, derive_cell(strengths["reduce"], space.reduce, space.nodes), allocation)


def pruned(space: Space, strengths: Mapping[str, Table], keep: int) -> Space:
    """Each edge keeps its strongest operations, in their order. `none` may be among them."""

    def best(ops: tuple[str, ...], row: Sequence[float]) -> tuple[str, ...]:
        ranked = sorted(range(len(ops)), key=lambda column: -row[column])
        return tuple(ops[column] for column in sorted(ranked[:keep]))

    tables = {kind: tuple(map(best, rows, strengths[kind])) for kind, rows in space.cells.items()}
    return replace(space, normal=tables["normal"], reduce=tables["reduce"])
