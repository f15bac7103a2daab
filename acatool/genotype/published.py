"""The test accuracies that papers report for the shipped cells and methods."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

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


class MethodResult(NamedTuple):
    """A search method's result on CIFAR-10, with the full-size net of its paper."""

    name: str
    error: float  # in per cent
    deviation: float | None
    parameters: float | None
    gpu_hours: float | None


METHOD_RESULTS = {
    "darts": MethodResult("DARTS, first order (Liu et al., 2019)", 3.00, 0.14, 3.3e6, 9.6),
    "darts-v2": MethodResult("DARTS, second order (Liu et al., 2019)", 2.76, 0.09, 3.3e6, None),
    "gdas": MethodResult("GDAS (Dong and Yang, 2019)", 2.93, None, 3.4e6, 7.2),
    "p-darts": MethodResult("P-DARTS (Chen et al., 2019)", 2.50, None, 3.4e6, 7.2),
    "pc-darts": MethodResult("PC-DARTS (Xu et al., 2020)", 2.57, None, 3.6e6, None),
    "sdarts": MethodResult("SDARTS-RS (Chen and Hsieh, 2020)", 2.67, 0.03, 3.4e6, 9.6),
    "darts-minus": MethodResult("DARTS- (Chu et al., 2021)", 2.59, 0.08, 3.5e6, None),
    "drnas": MethodResult("DrNAS (Chen et al., 2021)", 2.46, 0.03, 4.1e6, 14.4),
    "darts-pt": MethodResult("DARTS-PT (Wang et al., 2021)", 2.61, 0.08, 3.0e6, 19.2),
    "beta-darts": MethodResult("β-DARTS (Ye et al., 2022)", 2.53, 0.08, None, 9.6),
    "aca": MethodResult("ACA-DARTS (Li et al., 2022)", 2.75, 0.07, 3.8e6, 0.9),
    "p-aca": MethodResult("P-ACA (Li et al., 2022)", 2.80, None, None, 2.2),
    "pc-aca": MethodResult("PC-ACA (Li et al., 2022)", 2.74, None, None, 1.2),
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
