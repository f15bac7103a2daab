"""Random genotypes: the baseline that a search has to beat."""

import math
from collections.abc import Sequence
from random import Random

from acatool import __version__
from acatool.errors import require_seed
from acatool.genotype.derive import EDGES_PER_NODE, rounded
from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, joining_all
from acatool.genotype.spaces import NONE, SKIP, Candidates, links, make_space, space_name


def _sample_cell(rng: Random, candidates: Candidates, nodes: int, strengths: bool) -> Cell:
    """Only `random()` is called: Python promises that its sequence never changes."""
    offered = dict(zip(links(nodes), candidates, strict=True))

    def edge(source: int, state: int) -> Edge:
        ops = [op for op in offered[source, state] if op != NONE]
        weights = [-math.log(1 - rng.random()) for _ in ops]  # normalised, uniform on the simplex
        strength = rounded(max(weights) / sum(weights))
        return Edge(ops[weights.index(max(weights))], source, strength if strengths else None)

    def sources(state: int) -> list[int]:
        return sorted(sorted(range(state), key=lambda _: rng.random())[:EDGES_PER_NODE])

    states = range(INPUTS, INPUTS + nodes)
    return joining_all(tuple(edge(source, state) for source in sources(state)) for state in states)


def sample(
    space: str | Sequence[str] = "s6",
    *,
    seed: int = 0,
    nodes: int = 4,
    allocation: str | None = None,
) -> Genotype:
    """A genotype drawn evenly from a space's cells.

    By default a space without the skip gets random strengths and adaptive allocation, like ACA's.
    """
    require_seed(seed)
    tables, rng = make_space(space, nodes), Random(seed)
    allocation = allocation or ("none" if any(SKIP in ops for ops in tables.normal) else "adaptive")
    strengths = allocation.strip().lower() == "adaptive"
    normal, reduce = (_sample_cell(rng, table, nodes, strengths) for table in tables.cells.values())
    origin = {"tool": f"acatool {__version__}", "method": "random", "space": space_name(space)}
    return Genotype(normal, reduce, allocation, {**origin, "seed": seed})
