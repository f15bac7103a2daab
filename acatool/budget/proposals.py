"""From a super-net's strengths to several genotypes that are worth a real training."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from math import exp, log
from random import Random
from statistics import fmean, pstdev

from acatool.genotype.derive import Table, derive
from acatool.genotype.model import INPUTS, Cell, Edge, Genotype, Node, ending_in_last
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.genotype.spaces import NONE, Candidates, Space, links
from acatool.plan.layers import Cost, Size, block
from acatool.plan.operations import operation

TYPICAL = Size(32, 8, 8)
THRIFT = 0.5  # in log strength: what a residual block's convolution must earn for its cost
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


def _drawn(strengths: Mapping[str, Table], space: Space, seed: int) -> Iterator[Genotype]:
    """Ever further from the strongest."""
    rng, noise = Random(seed), FIRST_NOISE
    for _ in range(DRAWS):
        shaken = {kind: _shaken(table, noise, rng) for kind, table in strengths.items()}
        yield derive(shaken, space, "none")
        noise = min(noise * NOISE_GROWTH, 10)


def _cost(op: str) -> Cost:
    return block(operation(op, TYPICAL.channels, 1), TYPICAL).cost


def macs_of(genotype: Genotype) -> int:
    """Of its edges, at one typical size."""
    return sum(_cost(edge.op).macs for cell in genotype.cells.values() for _, edge in cell.edges())


def _near(start: Genotype, strengths: Mapping[str, Table], space: Space) -> list[Genotype]:
    """A chain with one edge changed in both cells: for each edge, the change that the strengths
    favour most for its cost. The likeliest come first. None if the chain is not in the space."""
    edges, ops = links(space.nodes), space.normal[0]
    held = {(edge.source, state): edge.op for state, edge in start.normal.edges()}
    is_uniform = {*space.normal, *space.reduce} == {ops}
    if not (space.chain and is_uniform and space.nodes == len(start.normal.nodes)):
        return []
    if not {NONE, *held.values()} <= set(ops):
        return []

    def merit(row: int, op: str) -> float:
        liking = fmean(log(table[row][ops.index(op)]) for table in strengths.values())
        return liking - THRIFT * _cost(op).macs / _cost(held[edges[-1]]).macs

    changes = []
    for row, (source, state) in enumerate(edges):
        old, is_along = held.get((source, state), NONE), source == state - 1
        new = max(
            (op for op in ops if op != old and not (is_along and op == NONE)),
            key=partial(merit, row),
        )
        # A node has room for just one edge besides that from the state before it.
        others = {
            link: op
            for link, op in held.items()
            if is_along or link[1] != state or link[0] == state - 1
        }
        changes.append((merit(row, new) - merit(row, old), others | {(source, state): new}))
    cells = (
        _chain(wiring, space.nodes) for _, wiring in sorted(changes, key=lambda change: -change[0])
    )
    return [Genotype(cell, cell) for cell in cells]


def _chain(ops: Mapping[tuple[int, int], str], nodes: int) -> Cell:
    def node(state: int) -> Node:
        edges = (Edge(ops.get((source, state), NONE), source) for source in reversed(range(state)))
        return tuple(edge for edge in edges if edge.op != NONE)

    return ending_in_last(map(node, range(INPUTS, INPUTS + nodes)))


def proposals(
    selected: Genotype, strengths: Mapping[str, Table], space: Space, seed: int
) -> Iterator[Genotype]:
    """The method's own choice, then changes to the residual block, then draws. All differ.

    A super-net favours what learns soonest beside all the other operations, which is seldom what
    does best alone. So it is also asked the easier question of what to change in a good cell.
    """
    yield selected
    seen = {_wiring(selected)}
    near = _near(load_shipped(RESIDUAL), strengths, space)
    for genotype in chain(near, _drawn(strengths, space, seed)):
        if _wiring(genotype) not in seen:
            seen.add(_wiring(genotype))
            normal, reduce = (
                _with_strengths(cell, strengths[kind], space.cells[kind])
                for kind, cell in genotype.cells.items()
            )
            yield Genotype(normal, reduce, selected.allocation)


def cheapest(space: Space) -> Genotype:
    """The last resort, for a budget into which no proposal fits."""

    def thrift(op: str) -> float:
        cost = _cost(op)
        return 1 if op == NONE else 1 / (2 + cost.macs + cost.activations)

    tables = {kind: [list(map(thrift, ops)) for ops in rows] for kind, rows in space.cells.items()}
    return derive(tables, space, "none")
