"""How many cells, architectures and channel allocations a space holds."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import comb, factorial, gcd, prod

from acatool.errors import require_whole
from acatool.genotype.model import INPUTS
from acatool.genotype.spaces import NONE, make_space

Cycles = tuple[int, ...]  # the cycle lengths of a renumbering of the nodes, longest first


def count_cells(nodes: int, operations: int) -> int:
    """Each node takes two different earlier states, and an operation for each."""
    return prod(comb(states, 2) * operations**2 for states in range(INPUTS, INPUTS + nodes))


def _partitions(total: int, largest: int) -> Iterator[Cycles]:
    if not total:
        yield ()
    for first in range(min(total, largest), 0, -1):
        yield from ((first, *rest) for rest in _partitions(total - first, first))


def _invariant_choices(length: int, sources: Cycles, operations: int) -> int:
    """The pairs of edges from `sources` that survive going once round a cycle of `length` nodes.

    Either both sources come back to themselves, or they swap and have the same operation.
    """
    staying = INPUTS + sum(n for n in sources if length % n == 0)
    swapping = sum(n // 2 for n in sources if n == 2 * gcd(n, length))
    return comb(staying, 2) * operations**2 + swapping * operations


def count_cells_up_to_isomorphism(nodes: int, operations: int) -> int:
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

    def renumberings(cycles: Cycles) -> int:
        symmetry: int = prod(n**count * factorial(count) for n, count in Counter(cycles).items())
        return factorial(nodes) // symmetry

    fixed = sum(renumberings(cycles) * unchanged[cycles] for cycles in _partitions(nodes, nodes))
    return fixed // factorial(nodes)


@dataclass(frozen=True)
class Allocations:
    """The ways to allocate one architecture's channels, under three readings."""

    lower_bound: int
    one_width: int
    network: int


def count_allocations(nodes: int, channels: int) -> Allocations:
    per_node = (channels, 2 * channels - 1, 8 * channels - 1)
    return Allocations(*(ways ** (2 * nodes) for ways in per_node))


@dataclass(frozen=True)
class Diversity:
    space: str
    nodes: int
    channels: int
    operations: int
    cells: int
    cells_up_to_isomorphism: int
    architectures: int
    allocations: Allocations


def diversity(space: str = "s6", *, nodes: int = 4, channels: int = 36) -> Diversity:
    """Count a search space exactly."""
    require_whole("channels", channels, 1, 1_000_000)
    operations = len(set(make_space(space, nodes).normal[0]) - {NONE})
    cells = count_cells(nodes, operations)
    return Diversity(
        space,
        nodes,
        channels,
        operations,
        cells,
        count_cells_up_to_isomorphism(nodes, operations),
        cells**2,
        count_allocations(nodes, channels),
    )
