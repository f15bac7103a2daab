"""Choosing a genotype from a space: by the strengths that a search found, or at random."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from acatool.errors import require_seed
from acatool.genotype.model import BY_STRENGTH, INPUTS, NB201, Cell, Edge, Genotype, Node
from acatool.genotype.spaces import NONE, PARAMETER_FREE, SKIP, Space, make_space, space_name
from acatool.version import __version__

EDGES_PER_NODE = 2
Table = Sequence[Sequence[float]]  # edges × operations


class _Candidate(NamedTuple):
    strength: float
    op: str
    source: int
    state: int


Nodes = list[list[_Candidate]]


def rounded(strength: float) -> float:
    """Round to the six digits that float32 α holds. A softmax that underflowed stays above 0."""
    return max(float(f"{strength:.6g}"), 1e-45)


def _by_node(strengths: Mapping[str, Table], space: Space, kind: str) -> Nodes:
    nodes = defaultdict(list)
    edges = zip(space.links, strengths[kind], space.cells[kind], strict=True)
    for (source, state), row, ops in edges:
        for strength, op in zip(row, ops, strict=True):
            nodes[state].append(_Candidate(strength, op, source, state))
    return list(nodes.values())


def _ranked(node: Iterable[_Candidate], demoted: Collection[_Candidate] = ()) -> list[_Candidate]:
    """Rank each source's strongest candidate. Ties go to the lower source, then the earlier op."""
    by_source: dict[int, _Candidate] = {}
    for candidate in sorted(node, key=lambda each: (each in demoted, -each.strength)):
        by_source.setdefault(candidate.source, candidate)
    return list(by_source.values())


def _as_node(kept: Iterable[_Candidate]) -> Node:
    return tuple(Edge(each.op, each.source, rounded(each.strength)) for each in kept)


def _darts_edges(nodes: Nodes, skip_limit: int | None) -> Nodes:
    """Keep each node's two strongest operations from different sources (ACA eq. 3 and 4).

    `none` is never kept. While there are more skips than the limit, the weakest gives way to
    whatever else its node has.
    """
    nodes = [[each for each in node if each.op != NONE] for node in nodes]
    demoted: set[_Candidate] = set()
    while True:
        kept = [_ranked(node, demoted)[:EDGES_PER_NODE] for node in nodes]
        skips = {each for node in kept for each in node if each.op == SKIP}
        if skip_limit is None or len(skips) <= skip_limit or skips <= demoted:
            return kept
        demoted.add(min(skips - demoted))


def _chain_edges(node: list[_Candidate]) -> list[_Candidate]:
    """Keep the edge from the state before, and the strongest other one that beats its `none`."""
    of_none = {each.source: each.strength for each in node if each.op == NONE}
    ranked = _ranked(each for each in node if each.op != NONE)
    along = next(each for each in ranked if each.source == each.state - 1)
    ranked.remove(along)
    across = [each for each in ranked if each.strength > of_none.get(each.source, 0)]
    return [along, *across][:EDGES_PER_NODE]


def _genotype(space: Space, cells: list[list[Node]], allocation: str) -> Genotype:
    """Make a genotype from each cell's nodes. NAS-Bench-201's one cell serves as both."""
    concat = tuple(range(INPUTS, INPUTS + space.nodes))[-space.outputs :]
    normal, reduce = Cell(tuple(cells[0]), concat), Cell(tuple(cells[-1]), concat)
    return Genotype(normal, reduce, allocation, shape={"layout": NB201} if space.is_nb201 else {})


def derive(
    strengths: Mapping[str, Table], space: Space, allocation: str, skip_limit: int | None = None
) -> Genotype:
    """Keep the strongest operations by the rule of the space. Each kind of cell has a table."""
    cells = []
    for kind in space.cells:
        nodes = _by_node(strengths, space, kind)
        if space.is_nb201:  # every edge stays, even as `none`
            kept = [sorted(_ranked(node), key=lambda each: each.source) for node in nodes]
        elif space.chain:
            kept = list(map(_chain_edges, nodes))
        else:
            kept = _darts_edges(nodes, skip_limit if kind == "normal" else None)
        cells.append(list(map(_as_node, kept)))
    return _genotype(space, cells, allocation)


def pruned(space: Space, strengths: Mapping[str, Table], keep: int) -> Space:
    """Leave each edge its strongest operations, in their order. `none` may be among them."""

    def best(ops: tuple[str, ...], row: Sequence[float]) -> tuple[str, ...]:
        ranked = sorted(range(len(ops)), key=lambda column: -row[column])
        return tuple(ops[column] for column in sorted(ranked[:keep]))

    tables = {kind: tuple(map(best, rows, strengths[kind])) for kind, rows in space.cells.items()}
    return replace(space, normal=tables["normal"], reduce=tables["reduce"])


def skip_share(cell: Cell) -> float:
    """Return the share of a cell's edges that are skips."""
    return cell.share_of(SKIP)


def collapse_warning(genotype: Genotype) -> str | None:
    """Return a warning if most of the normal cell has nothing to learn, and else None."""
    ops = [edge.op for _, edge in genotype.normal.edges()]
    free = sum(op in PARAMETER_FREE for op in ops)
    # NAS-Bench-201 keeps every edge, and its residual block has only two of six that learn.
    if free <= (4 if genotype.is_nb201 else len(ops) // 2):
        return None
    return (
        f"{free} of the normal cell's {len(ops)} edges have no parameters, "
        "which is the mark of a collapsed search."
    )


def _sample_cell(rng: Random, space: Space, kind: str, with_strengths: bool) -> list[Node]:
    """Draw a cell with `random()` alone, the one method whose sequence Python keeps fixed."""
    offered = dict(zip(space.links, space.cells[kind], strict=True))

    def usable(source: int, state: int) -> list[str]:
        return [op for op in offered[source, state] if op != NONE or space.is_nb201]

    def edge(source: int, state: int) -> Edge:
        # As shares of their sum, these are a uniform point on the simplex.
        draws = {op: -math.log(1 - rng.random()) for op in usable(source, state)}
        op = max(draws, key=draws.__getitem__)
        strength = rounded(draws[op] / sum(draws.values()))
        return Edge(op, source, strength if with_strengths else None)

    def sources(state: int) -> Sequence[int]:
        if space.is_nb201:
            return range(1, state)
        if not space.chain:
            return sorted(sorted(range(state), key=lambda _: rng.random())[:EDGES_PER_NODE])
        # An entry for each way to have a second edge, and one for having none.
        ways = [[source] for source in range(state - 1) for _ in usable(source, state)]
        if all(NONE in offered[source, state] for source in range(state - 1)):
            ways.append([])
        return [state - 1, *ways[int(rng.random() * len(ways))]]

    states = range(INPUTS, INPUTS + space.nodes)
    return [tuple(edge(source, state) for source in sources(state)) for state in states]


def drawn_from(space: Space, rng: Random, allocation: str) -> Genotype:
    """Draw a genotype evenly from a space, with random strengths if its allocation reads any."""
    strengths = allocation.strip().lower() in BY_STRENGTH
    cells = [_sample_cell(rng, space, kind, strengths) for kind in space.cells]
    return _genotype(space, cells, allocation)


def sample(
    space: str | Sequence[str] = "s6",
    *,
    seed: int = 0,
    nodes: int = 4,
    allocation: str | None = None,
    chain: bool = False,
) -> Genotype:
    """Draw a genotype evenly from a space's cells: the baseline that a search has to beat.

    By default a space without the skip gets random strengths and adaptive allocation, like ACA's.
    """
    require_seed(seed)
    tables = make_space(space, nodes, chain=chain)
    allocation = allocation or ("none" if any(SKIP in ops for ops in tables.normal) else "adaptive")
    origin = {"tool": f"acatool {__version__}", "method": "random", "space": space_name(space)}
    return replace(
        drawn_from(tables, Random(seed), allocation), provenance={**origin, "seed": seed}
    )
