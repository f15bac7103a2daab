"""The size of a search space, and the variety among given genotypes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from math import comb, factorial, gcd, prod

from acatool.errors import require_whole
from acatool.genotype.difference import classify, edit_distance, has_distances, kinds_of
from acatool.genotype.model import INPUTS, Cell, Edge
from acatool.genotype.sources import Opened, Source, open_all
from acatool.genotype.spaces import NONE, NSA_NODES, NSA_STAGES, make_space, space_name

MAX_COUNTED_CHANNELS = 1_000_000
DARTS_CHOICES = 7  # its operations besides none, which is never kept
MAX_COMPARED = 200  # distinct genotypes; the pairs grow as its square
# S1's cells of 1 to 4 nodes, up to isomorphism. Each edge has its own two operations, so no formula
# applies; the tests list them all.
S1_CLASSES = {"normal": (4, 48, 1_105, 42_776), "reduce": (4, 47, 1_077, 35_401)}
Cycles = tuple[int, ...]  # the cycle lengths of a renumbering of the nodes, longest first


def count_wirings(nodes: int = NSA_NODES) -> int:
    """Count NSA's architectures: in each stage, every skip between tensors is there or is not."""
    return 1 << NSA_STAGES * comb(nodes + 1, 2)


def _count_cells(nodes: int, operations: int) -> int:
    """Count cells as numbered: each node takes two earlier states, and an operation for each."""
    return prod(comb(states, 2) * operations**2 for states in range(INPUTS, INPUTS + nodes))


def _partitions(total: int, largest: int) -> Iterator[Cycles]:
    if not total:
        yield ()
    for first in range(min(total, largest), 0, -1):
        yield from ((first, *rest) for rest in _partitions(total - first, first))


def _invariant_choices(length: int, sources: Cycles, operations: int) -> int:
    """Count the pairs of edges from `sources` that survive going round a cycle of `length` nodes.

    Either both sources come back to themselves, or they swap and have the same operation.
    """
    staying = INPUTS + sum(n for n in sources if length % n == 0)
    swapping = sum(n // 2 for n in sources if n == 2 * gcd(n, length))
    return comb(staying, 2) * operations**2 + swapping * operations


def _count_up_to_isomorphism(nodes: int, operations: int) -> int:
    """Burnside's lemma: the mean, over all renumberings, of the cells that each leaves unchanged.

    Every acyclic graph has nodes that feed no other, so those cells are counted by inclusion and
    exclusion over which of the renumbering's cycles consist of such sinks.
    """
    unchanged: dict[Cycles, int] = {(): 1}
    for size in range(1, nodes + 1):
        for cycles in _partitions(size, size):
            tally, total = Counter(cycles), 0
            for taken in product(*(range(count + 1) for count in tally.values())):
                if any(taken):
                    sinks = Counter(dict(zip(tally, taken, strict=True)))
                    rest = tuple((tally - sinks).elements())
                    total -= unchanged[rest] * prod(
                        comb(tally[n], count) * (-_invariant_choices(n, rest, operations)) ** count
                        for n, count in sinks.items()
                    )
            unchanged[cycles] = total
    fixed = 0
    for cycles in _partitions(nodes, nodes):
        symmetry = prod(n**count * factorial(count) for n, count in Counter(cycles).items())
        fixed += factorial(nodes) // symmetry * unchanged[cycles]
    return fixed // factorial(nodes)


def count_nb201(operations: int) -> tuple[int, int]:
    """Count NAS-Bench-201's cells: as numbered, and up to renumbering.

    With `none` between them the first two nodes can swap, which leaves the cell as it was if
    their edges from the input and to the output are alike.
    """
    swappable, symmetric = operations**5, operations**3
    return operations**6, operations**6 - (swappable - symmetric) // 2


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
    """How varied a set of genotypes is."""

    genotypes: int
    distinct: int  # by operations and wiring as numbered
    distinct_up_to_isomorphism: int
    representatives: list[int]  # the first of each class, counted from 1
    distances: list[list[int]] | None  # between the representatives; None past the limits
    mean_distance: float | None
    operations: dict[str, dict[str, int]]
    topologies: dict[str, list[Topology]]
    names: list[str]  # of all the genotypes, in their order


def _bare(cell: Cell, op: str | None = None) -> Cell:
    """Drop the strengths and the order of edges, and put any `op` in place of every operation."""
    nodes = []
    for node in cell.nodes:
        edges = [Edge(op if op and e.op != NONE else e.op, e.source) for e in node]
        nodes.append(tuple(sorted(edges, key=lambda edge: (edge.source, edge.op))))
    return Cell(tuple(nodes), tuple(sorted(cell.concat)))


def _topologies(cells: Sequence[Cell]) -> list[Topology]:
    wirings = [_bare(cell, "edge") for cell in cells]
    found = []
    for first, count in Counter(classify(wirings)).most_common():
        cell = wirings[first]
        sources = [[edge.source for edge in node if edge.op != NONE] for node in cell.nodes]
        found.append(Topology(sources, cell.concat, cell.depth, cell.width, count))
    return found


def _describe(sources: Sequence[Opened]) -> Population:
    genotypes, names = [each.genotype for each in sources], [each.name for each in sources]
    cells = {kind: [_bare(g.cells[kind]) for g in genotypes] for kind in kinds_of(*genotypes)}
    classes = list(zip(*map(classify, cells.values()), strict=True))
    firsts: dict[tuple[int, ...], int] = {}
    for position, pair in enumerate(classes):
        firsts.setdefault(pair, position)

    @cache
    def apart(kind: str, one: int, other: int) -> int:
        """The lower position comes first, which halves the cache."""
        return edit_distance(cells[kind][one], cells[kind][other])

    matrix, mean = None, None
    if len(firsts) <= MAX_COMPARED and has_distances(*genotypes):
        matrix = [[0] * len(firsts) for _ in firsts]
        for (row, first), (column, second) in combinations(enumerate(firsts), 2):
            pairs = zip(cells, first, second, strict=True)
            edits = sum(apart(kind, min(a, b), max(a, b)) for kind, a, b in pairs)
            matrix[row][column] = matrix[column][row] = edits
        mean = sum(map(sum, matrix)) / max(len(firsts) * (len(firsts) - 1), 1)
    operations, topologies = {}, {}
    for kind, each in cells.items():
        tally = Counter(edge.op for cell in each for _, edge in cell.edges())
        operations[kind] = dict(tally.most_common())
        topologies[kind] = _topologies(each)
    distinct = len(set(zip(*cells.values(), strict=True)))
    numbers = [position + 1 for position in firsts.values()]
    return Population(
        len(genotypes), distinct, len(firsts), numbers, matrix, mean, operations, topologies, names
    )


@dataclass(frozen=True)
class Allocations:
    """The ways to allocate one architecture's channels, under three readings."""

    lower_bound: int
    one_width: int
    network: int


@dataclass(frozen=True)
class Diversity:
    """The size of a space, and the variety among any genotypes that were given."""

    space: str
    nodes: int
    channels: int
    cells: int
    cells_up_to_isomorphism: int
    reduce_cells_up_to_isomorphism: int  # the same, except in s1
    architectures: int
    allocations: Allocations
    ratio_to_darts: dict[str, float]  # of the architectures, alone and with each allocation count
    population: Population | None
    nsa_wirings: int = count_wirings()  # NSA's space, for comparison


def diversity(
    *genotypes: Source, space: str | Sequence[str] = "s6", nodes: int = 4, channels: int = 36
) -> Diversity:
    """Count a search space exactly, and describe every genotype in the given sources."""
    require_whole("channels", channels, 1, MAX_COUNTED_CHANNELS)
    tables = make_space(space, nodes)
    if tables.is_nb201:  # its reductions are fixed, and its table has no allocations
        cells, classes = count_nb201(len(tables.normal[0]))
        reductions = reduction_classes = 1
        allocations = Allocations(1, 1, 1)
    else:
        choices = len(set(tables.normal[0]) - {NONE})
        cells = reductions = _count_cells(nodes, choices)
        classes = reduction_classes = _count_up_to_isomorphism(nodes, choices)
        if space_name(space) == "s1":
            classes, reduction_classes = (counts[nodes - 1] for counts in S1_CLASSES.values())
        per_node = (channels, 2 * channels - 1, 8 * channels - 1)
        allocations = Allocations(*(ways ** (2 * nodes) for ways in per_node))
    architectures = cells * reductions
    of_darts = _count_cells(tables.nodes, DARTS_CHOICES) ** 2
    factors = {"architectures": 1, **vars(allocations)}
    population = [each for source in genotypes for each in open_all(source)]
    return Diversity(
        space_name(space),
        tables.nodes,
        channels,
        cells,
        classes,
        reduction_classes,
        architectures,
        allocations,
        {name: architectures * factor / of_darts for name, factor in factors.items()},
        _describe(population) if population else None,
    )
