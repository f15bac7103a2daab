"""The test accuracies that papers report for the shipped cells."""

from dataclasses import dataclass
from functools import cache

from acatool.genotype.benchmark import score_of
from acatool.genotype.difference import edit_distance
from acatool.genotype.model import KINDS, Genotype
from acatool.genotype.sources import load_shipped


@dataclass(frozen=True)
class Published:
    """An accuracy in per cent. Each paper has its own recipe, so they compare only roughly."""

    accuracy: float
    deviation: float | None
    source: str
    data: str = "CIFAR-10"


OF_THE_METHOD = "mean of the method's searches"
PUBLISHED = {
    "nasnet": Published(97.35, None, "Zoph et al., 2018"),
    "amoebanet": Published(96.66, None, "Real et al., 2019"),
    "darts_v1": Published(97.00, 0.14, "Liu et al., 2019"),
    "darts_v2": Published(97.24, 0.09, "Liu et al., 2019"),
    "gdas_v1": Published(97.07, None, "Dong and Yang, 2019"),
    "pdarts": Published(97.50, None, "Chen et al., 2019"),
    "pc_darts_cifar": Published(97.43, None, "Xu et al., 2020"),
    "pc_darts_image": Published(75.8, None, "Xu et al., 2020", "ImageNet"),
    "sdarts_rs_cifar10": Published(97.33, 0.03, "Chen and Hsieh, 2020"),
    "drnas_cifar10": Published(97.54, 0.03, "Chen et al., 2021"),
    "darts_pt_cifar10": Published(97.39, 0.08, f"Wang et al., 2021; {OF_THE_METHOD}"),
    "darts_minus_cifar10_s0": Published(97.41, 0.08, f"Chu et al., 2021; {OF_THE_METHOD}"),
}


@cache
def _published_genotypes() -> dict[str, Genotype]:
    return {name: load_shipped(name) for name in PUBLISHED}


def _have_same_graphs(first: Genotype, second: Genotype) -> bool:
    pairs = [(first.cells[kind], second.cells[kind]) for kind in KINDS]
    return all(len(a.nodes) == len(b.nodes) and not edit_distance(a, b) for a, b in pairs)


def published_for(genotype: Genotype) -> Published | None:
    """Return the published accuracy of these cells, under whatever name the user holds them."""
    if genotype.allocation != "none":  # which no published cell has
        return None
    if score := score_of(genotype):
        return Published(score.cifar10, None, "NAS-Bench-201 (Dong and Yang, 2020)")
    for name, other in _published_genotypes().items():
        if _have_same_graphs(genotype, other):
            return PUBLISHED[name]
    return None
