"""Which cells a sampling search tries: random ones, or those of FreeREA's regularised evolution."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

import numpy as np

from acatool.config.search import SearchRecipe
from acatool.genotype.derive import drawn_from
from acatool.genotype.model import Genotype, Node

MOST_DRAWS = 1000  # for one new cell, after which the space counts as exhausted
MOST_CHILDREN = 20  # for one new child, after which a random cell takes its place


def fitnesses(terms: Sequence[Sequence[float]]) -> list[float]:
    """Sum each cell's terms, each divided by the size of its best value among these cells.

    A cell with a term that is not finite comes last.
    """
    table = np.array(terms, float)
    is_finite = np.isfinite(table)
    best = np.abs(np.where(is_finite, table, -np.inf).max(0))
    shares = np.where(is_finite, table, 0) / np.where(best > 0, best, 1)
    return list(np.where(is_finite.all(1), shares.sum(1), -np.inf).tolist())


def ranked(cells: Sequence[Genotype], terms: Mapping[Genotype, Sequence[float]]) -> list[Genotype]:
    """Sort cells by their fitness among each other, the best first. A tie keeps their order."""
    fitness = dict(zip(cells, fitnesses([terms[cell] for cell in cells]), strict=True))
    return sorted(cells, key=lambda cell: -fitness[cell])


def _with_edge_of(node: Node, donor: Node, place: int) -> Node:
    """Take one edge from the donor, unless the node would then read a state twice."""
    mixed = (*node[:place], *donor[place : place + 1], *node[place + 1 :])
    return mixed if len({edge.source for edge in mixed}) == len(mixed) else node


def _places(genotype: Genotype, donor: Genotype) -> list[tuple[str, int, int]]:
    """List the kind of cell, the node and the place within it of every edge that either has."""
    return [
        (kind, number, place)
        for kind, cell in genotype.used_cells.items()
        for number, pair in enumerate(zip(cell.nodes, donor.cells[kind].nodes, strict=True))
        for place in range(max(map(len, pair)))
    ]


def with_edges_of(
    genotype: Genotype, donor: Genotype, places: Sequence[tuple[str, int, int]]
) -> Genotype:
    """Return the genotype with the donor's edges at these places."""
    nodes = {kind: list(cell.nodes) for kind, cell in genotype.used_cells.items()}
    for kind, number, place in places:
        given = donor.cells[kind].nodes[number]
        nodes[kind][number] = _with_edge_of(nodes[kind][number], given, place)
    cells = {kind: replace(genotype.cells[kind], nodes=tuple(own)) for kind, own in nodes.items()}
    return replace(genotype, normal=cells["normal"], reduce=cells.get("reduce", cells["normal"]))


class Sampler:
    """Yields new cells that fit. The caller puts each one's score into `terms` before the next.

    The cells follow from the seed and the scores alone, so a resumed search meets the same ones.
    """

    def __init__(self, recipe: SearchRecipe, seed: int, fits: Callable[[Genotype], bool]) -> None:
        self.recipe, self.space, self.fits = recipe, recipe.search_space, fits
        self.random = Random(seed)
        self.terms: dict[Genotype, Sequence[float]] = {}

    def _pick(self, count: int) -> int:
        """Use `random()` alone, the one method whose sequence Python keeps fixed."""
        return int(self.random.random() * count)

    def _drawn(self) -> Genotype:
        return drawn_from(self.space, self.random, self.recipe.allocation)

    def _mutant(self, parent: Genotype) -> Genotype:
        donor = self._drawn()
        places = _places(parent, donor)
        return with_edges_of(parent, donor, [places[self._pick(len(places))]])

    def _crossed(self, first: Genotype, second: Genotype) -> Genotype:
        return with_edges_of(first, second, [p for p in _places(first, second) if self._pick(2)])

    def _new(self, make: Callable[..., Genotype], *parents: Genotype) -> Genotype | None:
        """Return the first cell that `make` gives which is new and fits."""
        for _ in range(MOST_CHILDREN if parents else MOST_DRAWS):
            cell = make(*parents)
            if cell not in self.terms and self.fits(cell):
                return cell
        return None

    def _children(self, population: Sequence[Genotype]) -> Iterator[Genotype | None]:
        """Yield two mutants and a crossover of the best two in a tournament."""
        shuffled = sorted(population, key=lambda _: self.random.random())
        first, second, *_ = ranked(shuffled[: self.recipe.tournament], self.terms)
        yield self._new(self._mutant, first) or self._new(self._drawn)
        yield self._new(self._mutant, second) or self._new(self._drawn)
        yield self._new(self._crossed, first, second) or self._new(self._drawn)

    def __iter__(self) -> Iterator[Genotype]:
        size = self.recipe.population
        population: list[Genotype] = []  # the oldest first
        while True:
            breeds = self.recipe.sampler == "evolution" and len(population) == size
            for cell in self._children(population) if breeds else [self._new(self._drawn)]:
                if cell is None:
                    return
                yield cell
                population.append(cell)
            if breeds:  # the oldest goes, and then the worst
                best = set(ranked(population[1:], self.terms)[:size])
                population = [cell for cell in population if cell in best]
