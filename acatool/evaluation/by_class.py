"""A test's results for each class. One accuracy hides a class that is never predicted."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from acatool.errors import brief
from acatool.evaluation.scoring import Scores

MAX_CONFUSED_CLASSES, MAX_NAMED = 1000, 5


@dataclass(frozen=True)
class ClassResult:
    name: str
    images: int
    recall: float | None  # the share of its images that were found; None without images
    precision: float | None  # the share of its predictions that were right; None without any


@dataclass(frozen=True)
class ByClass:
    balanced_accuracy: float  # the mean recall, over the classes that have images
    classes: list[ClassResult]
    confusion: list[list[int]] | None  # a row for each true class, a column for each predicted one
    warnings: list[str]


def _listed(classes: Sequence[ClassResult]) -> str:
    names = ", ".join(brief(each.name) for each in classes[:MAX_NAMED])
    more = len(classes) - MAX_NAMED
    return f"{names} and {more:,} more" if more > 0 else names


def _warnings(classes: Sequence[ClassResult], accuracy: float) -> list[str]:
    warnings = []
    tested = [each for each in classes if each.images]
    if dead := [each for each in tested if each.precision is None]:
        warnings.append(f"the net never predicts {_listed(dead)}.")
    commonest = max(tested, key=lambda each: each.images)
    guessing = commonest.images / sum(each.images for each in tested)
    if len(tested) > 1 and accuracy <= guessing:
        warnings.append(
            f"the net's {accuracy:.1%} is no better than always guessing {brief(commonest.name)}, "
            f"the commonest class, which gives {guessing:.1%}."
        )
    if untested := [each for each in classes if not each.images]:
        warnings.append(
            f"no image here is of {_listed(untested)}, so the figures leave that out, "
            "and cannot show a net that never predicts it."
        )
    return warnings


def by_class(scores: Scores, names: Sequence[str]) -> ByClass:
    count = len(names)
    images = scores.labels.bincount(minlength=count).tolist()
    predicted = scores.predictions.bincount(minlength=count).tolist()
    found = scores.labels[scores.right].bincount(minlength=count).tolist()
    classes = [
        ClassResult(
            name=name,
            images=images[label],
            recall=found[label] / images[label] if images[label] else None,
            precision=found[label] / predicted[label] if predicted[label] else None,
        )
        for label, name in enumerate(names)
    ]
    confusion = None
    if count <= MAX_CONFUSED_CLASSES:
        pairs = scores.labels * count + scores.predictions
        confusion = pairs.bincount(minlength=count**2).view(count, count).tolist()
    balanced = fmean(each.recall for each in classes if each.recall is not None)
    return ByClass(balanced, classes, confusion, _warnings(classes, scores.accuracy))
