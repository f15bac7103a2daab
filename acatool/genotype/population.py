"""How varied a set of genotypes is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from statistics import fmean

from acatool.genotype import structure
from acatool.genotype.difference import has_distances, kinds_of
from acatool.genotype.identity import classify, edit_distance
from acatool.genotype.model import Cell, Edge, Genotype
from acatool.genotype.spaces import NONE

MAX_COMPARED = 200  # distinct genotypes; the pairs grow as its square


@dataclass(frozen=True)
class Topology:
    """A wiring, whatever its operations."""

    sources: list[list[int]]  # of each node, in the first cell that has this wiring
    concat: tuple[int, ...]
    depth: int
    width: float
    count: int


@dataclass(frozen=True)
class Population:
    genotypes: int
    distinct: int  # by operations and wiring as numbered
    distinct_up_to_isomorphism: int
    representatives: list[int]  # the first of each class, counted from 1
    distances: list[list[int]] | None  # between the representatives; None past the limits
    mean_distance: float | None
    operations: dict[str, dict[str, int]]
    topologies: dict[str, list[Topology]]


def _bare(cell: Cell, op: str | None = None) -> Cell:
    """Without strengths and edge order, and with `op` in place of every operation if given."""

    def name(edge: Edge) -> str:
        return op if op and edge.op != NONE else edge.op

    nodes = (sorted((edge.source, name(edge)) for edge in node) for node in cell.nodes)
    edges = tuple(tuple(Edge(each, source) for source, each in node) for node in nodes)
    return Cell(edges, tuple(sorted(cell.concat)))


def _topologies(cells: Sequence[Cell]) -> list[Topology]:
    wirings = [_bare(cell, "edge") for cell in cells]
    found = []
    for first, count in Counter(classify(wirings)).most_common():
        cell = wirings[first]
        sources = [[edge.source for edge in node if edge.op != NONE] for node in cell.nodes]
        shape = structure.depth(cell), structure.width(cell)
        found.append(Topology(sources, cell.concat, *shape, count))
    return found


def describe(genotypes: Sequence[Genotype]) -> Population:
    cells = {kind: [_bare(g.cells[kind]) for g in genotypes] for kind in kinds_of(*genotypes)}
    classes = list(zip(*map(classify, cells.values()), strict=True))
    firsts: dict[tuple[int, ...], int] = {}
    for position, pair in enumerate(classes):
        firsts.setdefault(pair, position)

    @cache
    def apart(kind: str, one: int, other: int) -> int:
        return edit_distance(cells[kind][one], cells[kind][other])

    def distance(first: tuple[int, ...], second: tuple[int, ...]) -> int:
        """Between two genotypes, each given as the classes of its cells."""
        total = 0
        for kind, one, other in zip(cells, first, second, strict=True):
            total += apart(kind, min(one, other), max(one, other))  # one order halves the cache
        return total

    matrix, mean = None, None
    if len(firsts) <= MAX_COMPARED and has_distances(*genotypes):
        matrix = [[distance(first, second) for second in firsts] for first in firsts]
        pairs = combinations(range(len(firsts)), 2)
        mean = fmean([matrix[row][column] for row, column in pairs] or [0])
    return Population(
        len(genotypes),
        len(set(zip(*cells.values(), strict=True))),
        len(firsts),
        [position + 1 for position in firsts.values()],
        matrix,
        mean,
        {
            kind: dict(Counter(e.op for cell in each for _, e in cell.edges()).most_common())
            for kind, each in cells.items()
        },
        {kind: _topologies(each) for kind, each in cells.items()},
    )
