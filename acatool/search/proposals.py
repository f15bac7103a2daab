"""From a super-net's strengths to several genotypes that are worth a real training."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import exp, log
from random import Random
from statistics import pstdev

from acatool.genotype.derive import Table, derive
from acatool.genotype.model import Cell, Genotype
from acatool.genotype.spaces import NONE, Candidates, Space, links
from acatool.plan.layers import Size, block
from acatool.plan.operations import operation

DRAWS = 1000
FIRST_NOISE, NOISE_GROWTH = 0.2, 1.05  # as a share of the log strengths' own deviation


def _shaken(table: Table, noise: float, rng: Random) -> Table:
    """With Gumbel noise, under which the strongest is a draw from the sharpened strengths."""
    logs = [[log(strength) for strength in row] for row in table]
    scale = noise * max(pstdev(value for row in logs for value in row), 1e-3)

    def gumbel() -> float:
        return -log(-log(rng.random() or 0.5))

    shaken = [[value + scale * gumbel() for value in row] for row in logs]
    highest = max(map(max, shaken))
    return [[exp(value - highest) for value in row] for row in shaken]


def _with_strengths(cell: Cell, table: Table, candidates: Candidates) -> Cell:
    """The super-net's own, without the noise."""
    rows = zip(links(len(cell.nodes)), candidates, table, strict=True)
    known = {link: dict(zip(ops, row, strict=True)) for link, ops, row in rows}
    nodes = (
        tuple(replace(edge, strength=known[edge.source, state][edge.op]) for edge in node)
        for state, node in zip(cell.states, cell.nodes, strict=True)
    )
    return Cell(tuple(nodes), cell.concat)


def _wiring(genotype: Genotype) -> frozenset[tuple[str, int, int, str]]:
    return frozenset(
        (kind, state, edge.source, edge.op)
        for kind, cell in genotype.cells.items()
        for state, edge in cell.edges()
    )


def proposals(
    selected: Genotype, strengths: Mapping[str, Table], space: Space, seed: int
) -> Iterator[Genotype]:
    """The method's own choice, and then different ones that lie ever further from it."""
    yield selected
    seen, rng, noise = {_wiring(selected)}, Random(seed), FIRST_NOISE
    for _ in range(DRAWS):
        shaken = {kind: _shaken(table, noise, rng) for kind, table in strengths.items()}
        drawn = derive(shaken, space, "none")
        noise = min(noise * NOISE_GROWTH, 10)
        if _wiring(drawn) not in seen:
            seen.add(_wiring(drawn))
            normal, reduce = (
                _with_strengths(cell, strengths[kind], space.cells[kind])
                for kind, cell in drawn.cells.items()
            )
            yield Genotype(normal, reduce, selected.allocation)


def cheapest(space: Space) -> Genotype:
    """The last resort, for a budget into which no proposal fits."""

    def thrift(op: str) -> float:
        cost = block(operation(op, 16, 1), Size(16, 1, 1)).cost
        return 1 if op == NONE else 1 / (2 + cost.macs + cost.activations)

    tables = {kind: [list(map(thrift, ops)) for ops in rows] for kind, rows in space.cells.items()}
    return derive(tables, space, "none")
