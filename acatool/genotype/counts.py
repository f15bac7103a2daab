"""How many cells a space holds."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations, permutations, product
from math import comb, factorial, gcd, prod
from operator import itemgetter

from acatool.genotype.model import INPUTS
from acatool.genotype.spaces import NONE, Candidates, links

Cycles = tuple[int, ...]  # the cycle lengths of a renumbering of the nodes, longest first
NSA_STAGES, NSA_NODES = 3, 8


def count_wirings(nodes: int = NSA_NODES) -> int:
    """NSA's architectures: in each stage, every skip between its tensors is there or is not."""
    return 1 << NSA_STAGES * comb(nodes + 1, 2)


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


def _count_by_listing(nodes: int, candidates: Candidates) -> tuple[int, int]:
    """For a space whose edges have their own operations, where renumbering may leave the space."""
    offered = dict(zip(links(nodes), candidates, strict=True))
    states, cells = range(INPUTS, INPUTS + nodes), 0
    classes: dict[object, set[tuple[str, ...]]] = defaultdict(set)  # by wiring
    for sources in product(*(combinations(range(state), 2) for state in states)):
        edges = [(s, state) for state, pair in zip(states, sources, strict=True) for s in pair]
        renumbered = [
            sorted((numbers[source], numbers[state], i) for i, (source, state) in enumerate(edges))
            for numbers in ((*range(INPUTS), *order) for order in permutations(states))
        ]
        wirings = [tuple(edge[:2] for edge in each) for each in renumbered]
        least = min(wirings)
        orders = [
            itemgetter(*(edge[2] for edge in each))
            for each, wiring in zip(renumbered, wirings, strict=True)
            if wiring == least
        ]
        choices = list(product(*(offered[edge] for edge in edges)))
        cells += len(choices)
        forms = zip(*(map(order, choices) for order in orders), strict=True)
        classes[least].update(map(min, forms))
    return cells, sum(map(len, classes.values()))


def count_space(nodes: int, candidates: Candidates) -> tuple[int, int]:
    """How many cells one table of candidates allows: as numbered, and up to renumbering."""
    usable = tuple(tuple(op for op in ops if op != NONE) for ops in candidates)
    if len(set(usable)) > 1:
        return _count_by_listing(nodes, usable)
    return count_cells(nodes, len(usable[0])), count_cells_up_to_isomorphism(nodes, len(usable[0]))


def count_nb201(operations: int) -> tuple[int, int]:
    """As numbered, and up to renumbering. With `none` between them the first two nodes can swap,
    which leaves the cell as it was if their edges from the input and to the output are alike."""
    swappable, symmetric = operations**5, operations**3
    return operations**6, operations**6 - (swappable - symmetric) // 2
