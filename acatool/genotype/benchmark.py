"""The true accuracy of every NAS-Bench-201 cell. It scores a search, and must never steer one.

The figures are those of Xuanyi Dong and Yi Yang (NAS-Bench-201, ICLR 2020; with Lu Liu, Katarzyna
Musial and Bogdan Gabrys, NATS-Bench, TPAMI 2021), under the MIT licence: test accuracies after
200 epochs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acatool.genotype.formats import operations_on_links, to_string
from acatool.genotype.model import Genotype
from acatool.genotype.spaces import NB201_LINKS, NB201_OPERATIONS

ACCURACIES_FILE = Path(__file__).with_name("nas-bench-201.npz")
DATA_SETS = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "imagenet16_120": "ImageNet16-120"}
ALL_CELLS = len(NB201_OPERATIONS) ** len(NB201_LINKS)
BY_OPERATIONS = (
    "It is scored by its operations alone: the table knows nothing of channel shares and refills."
)

SOURCE = (
    "Test accuracies after 200 epochs, from the table of NAS-Bench-201 (Dong and Yang, 2020) as "
    "NATS-Bench gives it"
)
# Searched on all of CIFAR-10 at 32 pixels, as later papers' tables give them; and GPU-seconds.
PUBLISHED = {
    "DARTS (Liu et al., 2019)": ((54.30, 15.61, 16.32), None),
    "PC-DARTS (Xu et al., 2020)": ((93.41, 67.48, 41.31), None),
    "GDAS (Dong and Yang, 2019)": ((93.61, 70.70, 41.71), 31_610),
    "RMI-NAS (Zheng et al., 2022)": ((94.28, 73.36, 46.34), 1_258),
    "DrNAS (Chen et al., 2021)": ((94.36, 73.51, 46.34), None),
    "β-DARTS (Ye et al., 2022)": ((94.36, 73.51, 46.34), None),
    "Λ-DARTS (Movahedi et al., 2023)": ((94.36, 73.51, 46.34), None),
}


@dataclass(frozen=True)
class BenchmarkScore:
    """A cell's test accuracies in per cent, and its ranks among all cells."""

    cell: str
    cifar10: float
    cifar100: float
    imagenet16_120: float
    rank: int  # on CIFAR-10: 1 more than the cells that are better
    ranks: dict[str, int]  # on each data set
    note: str | None = None
    source: str = SOURCE
    references: dict[str, dict[str, float]] = field(default_factory=dict)  # by name and data set
    budget: str | None = None  # that the random cell, the rule and the optimum keep within

    def __str__(self) -> str:
        figures = (
            f"{title} {getattr(self, name):.2f}% (rank {self.ranks[name]:,})"
            for name, title in DATA_SETS.items()
        )
        lines = [self.cell, f"Among NAS-Bench-201's {ALL_CELLS:,} cells: {', '.join(figures)}."]
        if self.references:
            others = (f"{name} {each['cifar10']:.2f}%" for name, each in self.references.items())
            lines.append(f"For comparison, on CIFAR-10: {', '.join(others)}.")
        if self.budget:
            lines.append(f"The random cell, the rule and the optimum keep within {self.budget}.")
        return "\n".join([*lines, f"{self.source}.", *filter(None, [self.note])])


@cache
def accuracies(data_set: str) -> NDArray[np.float64]:
    """Return a data set's table. It has an axis for each edge, along which the operations lie."""
    with np.load(ACCURACIES_FILE) as table:
        return np.asarray(table[data_set] / 100)  # stored in hundredths


def rank_of(accuracy: float, data_set: str) -> int:
    """Return 1 more than the number of cells that are better."""
    return 1 + int((accuracies(data_set) > accuracy).sum())


def _accuracy(ops: Sequence[str], data_set: str) -> float:
    return float(accuracies(data_set)[tuple(map(NB201_OPERATIONS.index, ops))])


def score_of(genotype: Genotype) -> BenchmarkScore | None:
    """Look a genotype up. Return None for another layout, or for a cell that the table lacks."""
    ops = operations_on_links(genotype) if genotype.is_nb201 else None
    if ops is None:
        return None
    found = {name: _accuracy(ops, name) for name in DATA_SETS}
    ranks = {name: rank_of(accuracy, name) for name, accuracy in found.items()}
    cifar10, cifar100, imagenet = found.values()
    note = None if genotype.allocation == "none" else BY_OPERATIONS
    return BenchmarkScore(
        to_string(genotype), cifar10, cifar100, imagenet, ranks["cifar10"], ranks, note
    )
