"""Whether one kind of network beats another, beyond the luck of seeds and of test images."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import fmean, variance
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acatool.store.files import ANSWERS_FILE, RIGHT_IN_FILE, read_result

SIGNIFICANCE = 0.05
TABLE_ROUNDING = 5e-5
LEAST_SEEDS = 3  # two agree by chance too often, and then seem to have no spread at all


@dataclass(frozen=True)
class Tested:
    """One training's result on the test images."""

    accuracy: float
    images: int  # 0 for a figure from a table, which counts as exact
    right: NDArray[np.bool_] | None = None  # for each image, if the run has kept it
    groups: NDArray[np.int64] | None = None  # likewise, if its images belong together

    @property
    def units(self) -> int:
        """The number of independent samples: the groups, or else the images."""
        return self.images if self.groups is None else len(np.unique(self.groups))


@dataclass(frozen=True)
class Comparison:
    """By how much one kind of network beats another, and whether that is significant."""

    difference: float  # of the accuracies, over the seeds that both have if there are any
    p_value: float | None  # two-sided
    verdict: str  # better, worse, within noise, or too few seeds
    interval: tuple[float, float] | None = None  # of the difference, at 95%


def read_test(folder: Path, accuracy: float, images: int) -> Tested:
    """Return a training's test, with its ONNX file's answers if that has fewer bits."""
    stored = read_result(folder, ANSWERS_FILE)
    marks, groups = stored.get(RIGHT_IN_FILE, stored.get("right")), stored.get("groups")
    right = np.array([mark == "1" for mark in marks]) if marks else None
    return Tested(accuracy, images, right, np.array(groups) if groups else None)


def variance_of_mean(values: NDArray[Any], groups: NDArray[np.int64] | None) -> float:
    """Return the variance of the images' mean, if other images or other groups were drawn."""
    if groups is None:
        return float(values.var()) / len(values)
    _, own = np.unique(groups, return_inverse=True)
    sums = np.bincount(own, values - values.mean())
    return float(np.square(sums).sum()) / len(values) ** 2 * len(sums) / max(len(sums) - 1, 1)


def _variance_from_images(pairs: list[tuple[Tested, Tested]]) -> float:
    """Return the mean difference's variance over test sets, which more seeds do not remove."""
    units = min(tested.units for pair in pairs for tested in pair)
    gains = [
        first.right.astype(float) - second.right
        for first, second in pairs
        if first.right is not None and second.right is not None
    ]
    if len(gains) == len(pairs):
        of_mean = variance_of_mean(np.mean(gains, axis=0), pairs[0][0].groups)
    else:  # as if the two erred on unrelated images, which is the careful guess
        accuracies = (fmean(each.accuracy for each in row) for row in zip(*pairs, strict=True))
        of_mean = sum(accuracy * (1 - accuracy) for accuracy in accuracies) / units
    return max(of_mean, 1 / units**2)  # never less than one image or group


def _t_test(difference: float, total: float, freedom: float) -> Comparison:
    """Test a difference whose variance is `total`, with so many degrees of freedom."""
    from scipy.stats import t as student  # a bare GPU node trains without it

    p_value = 2 * float(student.sf(abs(difference) / sqrt(total), freedom))
    margin = sqrt(total) * float(student.isf(SIGNIFICANCE / 2, freedom))
    direction = "better" if difference > 0 else "worse"
    verdict = direction if p_value < SIGNIFICANCE else "within noise"
    return Comparison(difference, p_value, verdict, (difference - margin, difference + margin))


def compare(first: Mapping[int, Tested], second: Mapping[int, Tested]) -> Comparison:
    """Compare two networks by a paired t-test over seeds, with the test images' variance added."""
    pairs = [(first[seed], second[seed]) for seed in first if seed in second]
    if not pairs:
        means = [fmean(tested.accuracy for tested in row.values()) for row in (first, second)]
        return Comparison(means[0] - means[1], None, "too few seeds")
    differences = [ours.accuracy - theirs.accuracy for ours, theirs in pairs]
    difference, seeds = fmean(differences), len(pairs)
    images = min(ours.units for ours, _ in pairs)
    if seeds < LEAST_SEEDS:
        return Comparison(difference, None, "too few seeds")
    of_seeds = variance(differences) / seeds
    if not images:
        return _t_test(difference, max(of_seeds, TABLE_ROUNDING**2), seeds - 1)
    of_images = _variance_from_images(pairs)
    total = of_seeds + of_images
    freedom = total**2 / (of_seeds**2 / (seeds - 1) + of_images**2 / images)  # Satterthwaite's
    return _t_test(difference, total, freedom)


def compare_on_images(first: Tested, second: Tested) -> Comparison:
    """Compare two trainings image by image, which ignores the luck of their seeds."""
    of_images = _variance_from_images([(first, second)])
    return _t_test(first.accuracy - second.accuracy, of_images, first.units)
