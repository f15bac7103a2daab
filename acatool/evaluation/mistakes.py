"""The images that a net got wrong, and the files that show a test in detail."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from acatool.data.images import Images
from acatool.draw.plots import confusion_plot, plot_kind
from acatool.errors import UserError
from acatool.evaluation.by_class import MAX_CONFUSED_CLASSES, by_class
from acatool.evaluation.scoring import Scores
from acatool.files import PathLike, for_spreadsheet, require_ours_or_new, write_atomically

HEADER = ("image", "label", "predicted", "probability", "loss")


@dataclass(frozen=True)
class Mistake:
    position: int  # in the split
    image: str | int  # its file within the data, or its number there from 0
    label: str
    predicted: str
    probability: float  # of the prediction
    loss: float


def mistakes(scores: Scores, split: Images, classes: Sequence[str]) -> list[Mistake]:
    """The worst first: those whose true class got the least probability."""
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


def as_csv(found: Sequence[Mistake]) -> bytes:
    rows = (
        [e.image, e.label, e.predicted, round(e.probability, 4), round(e.loss, 4)] for e in found
    )
    return for_spreadsheet(HEADER, rows)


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
        if self.confusion and len(classes) > MAX_CONFUSED_CLASSES:
            raise UserError(
                f"a confusion matrix has at most {MAX_CONFUSED_CLASSES:,} classes. "
                "Leave --confusion out."
            )

    def write(self, scores: Scores, split: Images, classes: Sequence[str]) -> None:
        if self.errors:
            write_atomically(self.errors, as_csv(mistakes(scores, split, classes)))
        if self.confusion and (counts := by_class(scores, classes).confusion):
            confusion_plot(classes, counts).write(self.confusion)
