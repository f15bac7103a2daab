"""Random genotypes: the baseline that a search has to beat."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from acatool import __version__
from acatool.errors import require_seed
from acatool.genotype.derive import EDGES_PER_NODE, derive, rounded
from acatool.genotype.model import (
    BY_STRENGTH,
    INPUTS,
    Cell,
    Edge,
    Genotype,
    ending_in_last,
    joining_all,
)
from acatool.genotype.nb201 import from_operations
from acatool.genotype.spaces import NONE, SKIP, Space, links, make_space, space_name


def _sample_cell(rng: Random, space: Space, kind: str, strengths: bool) -> Cell:
    """Only `random()` is called: Python promises that its sequence never changes."""
    offered = dict(zip(links(space.nodes), space.cells[kind], strict=True))

    def choices(source: int, state: int) -> list[str]:
        return [op for op in offered[source, state] if op != NONE]

    def edge(source: int, state: int) -> Edge:
        ops = choices(source, state)
        weights = [-math.log(1 - rng.random()) for _ in ops]  # normalised, uniform on the simplex
        strength = rounded(max(weights) / sum(weights))
        return Edge(ops[weights.index(max(weights))], source, strength if strengths else None)

    def sources(state: int) -> list[int]:
        if not space.chain:
            return sorted(sorted(range(state), key=lambda _: rng.random())[:EDGES_PER_NODE])
        # An entry for each way to have a second edge, and one for having none.
        ways = [[source] for source in range(state - 1) for _ in choices(source, state)]
        if all(NONE in offered[source, state] for source in range(state - 1)):
            ways.append([])
        return [state - 1, *ways[int(rng.random() * len(ways))]]

    states = range(INPUTS, INPUTS + space.nodes)
    nodes = (tuple(edge(source, state) for source in sources(state)) for state in states)
    return ending_in_last(nodes) if space.chain else joining_all(nodes)


def _sample_nb201(rng: Random, space: Space, allocation: str) -> Genotype:
    draws = [[-math.log(1 - rng.random()) for _ in ops] for ops in space.normal]
    table = [[draw / sum(row) for draw in row] for row in draws]
    genotype = derive({"normal": table}, space, allocation)
    if genotype.allocation in BY_STRENGTH:
        return genotype
    bare = from_operations([edge.op for _, edge in genotype.normal.edges()])
    return replace(bare, allocation=allocation)


def sample(
    space: str | Sequence[str] = "s6",
    *,
    seed: int = 0,
    nodes: int = 4,
    allocation: str | None = None,
    chain: bool = False,
) -> Genotype:
    """A genotype drawn evenly from a space's cells.

    By default a space without the skip gets random strengths and adaptive allocation, like ACA's.
    """
    require_seed(seed)
    tables, rng = make_space(space, nodes, chain=chain), Random(seed)
    allocation = allocation or ("none" if any(SKIP in ops for ops in tables.normal) else "adaptive")
    strengths = allocation.strip().lower() in BY_STRENGTH
    origin = {"tool": f"acatool {__version__}", "method": "random", "space": space_name(space)}
    if tables.is_nb201:
        genotype = _sample_nb201(rng, tables, allocation)
    else:
        normal, reduce = (_sample_cell(rng, tables, kind, strengths) for kind in tables.cells)
        genotype = Genotype(normal, reduce, allocation)
    return replace(genotype, provenance={**origin, "seed": seed})
