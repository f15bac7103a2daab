"""The images that a net got wrong, and the files that show a test in detail."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from acatool.data.images import Images
from acatool.draw.plots import confusion_plot, plot_kind
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically
from acatool.models.by_class import MAX_CONFUSED_CLASSES, by_class
from acatool.models.scoring import Scores

HEADER = ("image", "label", "predicted", "probability", "loss")
STARTS_OF_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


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


def _as_text(value: str | int) -> str | int:
    """A spreadsheet would run a name such as `=cmd` as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(STARTS_OF_A_FORMULA)
    return f"'{value}" if is_formula else value


def as_csv(found: Sequence[Mistake]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(HEADER)
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for each in found:
        names = map(_as_text, (each.image, each.label, each.predicted))
        writer.writerow([*names, round(each.probability, 4), round(each.loss, 4)])
    return text.getvalue().encode(errors="replace")


@dataclass(frozen=True)
class DetailFiles:
    """The files that a user asked for. Making this checks them, before any work."""

    errors: PathLike | None = None
    confusion: PathLike | None = None

    def __post_init__(self) -> None:
        if self.confusion:
            plot_kind(self.confusion)
        if not self.errors:
            return
        path = Path(self.errors)
        if path.suffix.lower() != ".csv":
            raise UserError(f"cannot list the errors in {path}. End its name in .csv.")
        header = ",".join(HEADER).encode()
        if path.exists() and not header.startswith(path.read_bytes()[: len(header)]):
            raise UserError(f"{path} is there, and is no list of errors. Choose another name.")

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
