"""A test in detail: results by class, mistakes, and what qualifies its accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import fmean

from torch import Tensor

from acatool.console import warn
from acatool.data.images import Images, are_skewed
from acatool.draw.plots import confusion_plot, plot_kind
from acatool.errors import UserError, brief
from acatool.evaluation.comparison import variance_of_mean
from acatool.evaluation.scoring import Bin, Scores, calibration_error
from acatool.files import PathLike, for_spreadsheet, require_ours_or_new, write_atomically

MAX_CONFUSED_CLASSES, MAX_NAMED = 1000, 5
HEADER = ("image", "label", "predicted", "probability", "loss")
Z = 1.959964  # of the normal distribution, for 95%
GOOD = 0.9  # an accuracy that is no poor result, however few images show it


@dataclass(frozen=True)
class ClassResult:
    """One class's test images, recall and precision."""

    name: str
    images: int
    recall: float | None  # the share of its images that were found; None without images
    precision: float | None  # the share of its predictions that were right; None without any


@dataclass(frozen=True)
class ByClass:
    """The results of all classes. One accuracy would hide a class that is never predicted."""

    balanced_accuracy: float  # the mean recall, over the classes that have images
    classes: list[ClassResult]
    confusion: list[list[int]] | None  # a row for each true class, a column for each predicted one
    warnings: list[str]


def _listed(classes: Sequence[ClassResult]) -> str:
    names = ", ".join(brief(each.name) for each in classes[:MAX_NAMED])
    more = len(classes) - MAX_NAMED
    return f"{names} and {more:,} more" if more > 0 else names


def _warnings(classes: Sequence[ClassResult], accuracy: float, balanced: float) -> list[str]:
    warnings = []
    tested = [each for each in classes if each.images]
    never_predicted = [each for each in tested if each.precision is None]
    if never_predicted:
        warnings.append(f"the net never predicts {_listed(never_predicted)}.")
    commonest = max(tested, key=lambda each: each.images)
    guessing = commonest.images / sum(each.images for each in tested)
    # A balanced net gives up some of a common class's images to find those of the rare ones.
    is_informed = are_skewed([each.images for each in tested]) and balanced > 1 / len(tested)
    if len(tested) > 1 and accuracy <= guessing and not is_informed:
        warnings.append(
            f"the net's {accuracy:.1%} is no better than always guessing {brief(commonest.name)}, "
            f"the commonest class, which gives {guessing:.1%}."
        )
    untested = [each for each in classes if not each.images]
    if untested:
        warnings.append(
            f"no image here is of {_listed(untested)}, so the figures leave that out, "
            "and cannot show a net that never predicts it."
        )
    return warnings


def by_class(scores: Scores, names: Sequence[str]) -> ByClass:
    """Return each class's results and the confusion matrix, with warnings of what they show."""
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
    return ByClass(balanced, classes, confusion, _warnings(classes, scores.accuracy, balanced))


@dataclass(frozen=True)
class Mistake:
    """An image that the net got wrong."""

    position: int  # in the split
    image: str | int  # its file within the data, or its number there from 0
    label: str
    predicted: str
    probability: float  # of the prediction
    loss: float


def mistakes(scores: Scores, split: Images, classes: Sequence[str]) -> list[Mistake]:
    """Return the mistakes, first those whose true class got the least probability."""
    names = split.members()
    worst_first = scores.losses.argsort(descending=True, stable=True)
    return [
        Mistake(
            position=position,
            image=names[position],
            label=classes[int(scores.labels[position])],
            predicted=classes[int(scores.predictions[position])],
            probability=float(scores.confidence[position]),
            loss=float(scores.losses[position]),
        )
        for position in worst_first[~scores.right[worst_first]].tolist()
    ]


@dataclass(frozen=True)
class DetailFiles:
    """The files that a user asked for. Making this checks them, before any work."""

    errors: PathLike | None = None
    confusion: PathLike | None = None

    def __post_init__(self) -> None:
        if self.confusion:
            plot_kind(self.confusion)
        if self.errors:
            require_ours_or_new(Path(self.errors), HEADER, "errors")

    def check(self, classes: Sequence[str]) -> None:
        """Refuse a confusion matrix of too many classes."""
        if self.confusion and len(classes) > MAX_CONFUSED_CLASSES:
            raise UserError(
                f"a confusion matrix has at most {MAX_CONFUSED_CLASSES:,} classes. "
                "Leave --confusion out."
            )

    def write(self, scores: Scores, split: Images, classes: Sequence[str]) -> None:
        """Write the list of mistakes and the confusion matrix, as far as they were asked for."""
        if self.errors:
            rows = [
                (e.image, e.label, e.predicted, round(e.probability, 4), round(e.loss, 4))
                for e in mistakes(scores, split, classes)
            ]
            write_atomically(self.errors, for_spreadsheet(HEADER, rows))
        if self.confusion:
            counts = by_class(scores, classes).confusion
            if counts:
                confusion_plot(classes, counts).write(self.confusion)


@dataclass(frozen=True)
class Figures(ByClass):
    """The figures that every test reports, after a training or in `evaluate`."""

    calibration_error: float
    reliability: list[Bin]


def report_figures(
    scores: Scores,
    test: Images,
    classes: Sequence[str],
    details: DetailFiles,
    caveats: Sequence[str] = (),
) -> Figures:
    """Return a test's figures, give its warnings and `caveats`, and write the files asked for."""
    details.write(scores, test, classes)
    results, bins = by_class(scores, classes), scores.reliability()
    results.warnings.extend(caveats)
    for warning in results.warnings:
        warn(warning)
    return Figures(**vars(results), calibration_error=calibration_error(bins), reliability=bins)


def accuracy_interval(right: Tensor, groups: Tensor | None) -> tuple[float, float]:
    """Return Wilson's 95% interval for the accuracy, widened where images come in groups."""
    accuracy, images = float(right.double().mean()), float(len(right))
    if groups is not None:  # the effective sample size lies between the groups and the images
        of_mean = variance_of_mean(right.double().numpy(), groups.numpy())
        effective = accuracy * (1 - accuracy) / of_mean if of_mean else 0
        images = min(max(effective, len(groups.unique())), images)
    spread = Z**2 / images
    margin = Z * sqrt(accuracy * (1 - accuracy) / images + spread / images / 4)
    centre = accuracy + spread / 2
    return (centre - margin) / (1 + spread), min((centre + margin) / (1 + spread), 1)


def flip_warnings(scores: Scores) -> list[str]:
    """Warn if a net that was trained with flips is not clearly better than guessing."""
    counts = scores.labels.bincount().tolist()
    guessing = max(counts) / sum(counts)
    low, _ = accuracy_interval(scores.right, None)
    if guessing == 1 or low > guessing or scores.accuracy > GOOD or are_skewed(counts):
        return []
    return [
        f"{scores.accuracy:.1%} is not clearly better than guessing. The training flipped its "
        "images: if a mirror image belongs to another class, give --set flip=off."
    ]
