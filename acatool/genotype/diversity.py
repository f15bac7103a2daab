"""The size of a search space, and the variety among given genotypes."""

from collections.abc import Sequence
from dataclasses import dataclass

from acatool.errors import require_whole
from acatool.genotype.counts import count_cells, count_nb201, count_space, count_wirings
from acatool.genotype.population import Population, describe
from acatool.genotype.sources import Source, load_all
from acatool.genotype.spaces import SPACES, make_space, space_name

DARTS_OPERATIONS = len(SPACES["s"]) - 1  # none is never kept
MAX_COUNTED_CHANNELS = 1_000_000


@dataclass(frozen=True)
class Allocations:
    """The ways to allocate one architecture's channels, under three readings."""

    lower_bound: int
    one_width: int
    network: int


@dataclass(frozen=True)
class Diversity:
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
        nodes, reductions, reduction_classes, allocations = tables.nodes, 1, 1, Allocations(1, 1, 1)
    else:
        counts = {table: count_space(nodes, table) for table in set(tables.cells.values())}
        cells, classes = counts[tables.normal]
        reductions, reduction_classes = counts[tables.reduce]
        per_node = (channels, 2 * channels - 1, 8 * channels - 1)
        allocations = Allocations(*(ways ** (2 * nodes) for ways in per_node))
    architectures, of_darts = cells * reductions, count_cells(nodes, DARTS_OPERATIONS) ** 2
    factors = {"architectures": 1, **vars(allocations)}
    population = [genotype for source in genotypes for genotype in load_all(source)]
    return Diversity(
        space_name(space),
        nodes,
        channels,
        cells,
        classes,
        reduction_classes,
        architectures,
        allocations,
        {name: architectures * factor / of_darts for name, factor in factors.items()},
        describe(population) if population else None,
    )
