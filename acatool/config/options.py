"""What a run is asked for: as keyword arguments, and once they are merged, as one value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from acatool.config.budget import Budget, BudgetOptions
from acatool.config.time_limit import TimeLimit
from acatool.data.hints import HintOptions, Hints
from acatool.data.sources import DataSource
from acatool.files import PathLike

FRAME_OPTIONS = ("layout", "align", "se", "stem")  # the rest of a shape is the recipe's or data's
TEACHING = ("teacher", "unlabelled", "labels")
SIZES = ("channels", "cells")  # the recipe's
Changes = Mapping[str, Mapping[str, object]]  # by phase, the settings that differ from its recipe


class RunOptions(HintOptions, total=False):
    """The keyword arguments of every run; `None` leaves the default. See docs/commands.md."""

    data: DataSource | None
    data_dir: PathLike | None
    image_size: int | str | None
    limit: int | None
    recipe: str | None
    epochs: int | None
    batch_size: int | None
    accumulate: int | None
    settings: Mapping[str, object] | None
    config: PathLike | None
    layout: str | None
    channels: int | None
    cells: int | None
    align: int | None
    se: bool | None
    stem: int | None
    seed: int | None
    device: str | None
    out: PathLike | None
    resume: bool | None
    tensorboard: bool | None


class TrainingOptions(RunOptions, total=False):
    """Those of a run that trains a genotype's net."""

    max_time: str | float | TimeLimit | None
    teacher: PathLike | None
    unlabelled: PathLike | None
    labels: int | None


class BudgetedRunOptions(RunOptions, BudgetOptions, total=False):
    """Those of a run that searches."""


class WholeRunOptions(BudgetedRunOptions, TrainingOptions, total=False):
    compare: bool | None


@dataclass(frozen=True, kw_only=True)
class Options:
    """`None` leaves the choice to the data or the recipe."""

    data: DataSource | None = None
    data_dir: PathLike | None = None
    hints: Hints = field(default_factory=Hints)
    image_size: int | str | None = None
    limit: int | None = None
    recipe: str | None = None
    changes: Changes = field(default_factory=dict)
    layout: str | None = None
    align: int | None = None
    se: bool | None = None
    stem: int | None = None
    padded: bool | None = None
    seed: int = 0
    device: str = "auto"
    out: PathLike | None = None
    resume: bool = False
    tensorboard: bool = False
    # Only some kinds of run take these.
    method: str | None = None
    allocation: str | None = None
    budget: Budget | None = None
    lower_budgets: tuple[Budget, ...] = ()  # of a ladder, rising to `budget`
    max_time: TimeLimit | None = None
    compare: bool = False
    teacher: PathLike | None = None
    unlabelled: PathLike | None = None
    weights: PathLike | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    variant: str | None = None
    labels: int | None = None
    errors: PathLike | None = None
    confusion: PathLike | None = None
    thumbnails: bool = False

    def frame(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*FRAME_OPTIONS, "padded")}

    def shape(self) -> dict[str, Any]:
        """What they say of the trained network's shape."""
        asked = self.frame() | {name: self.changes["train"].get(name) for name in SIZES}
        return {name: value for name, value in asked.items() if value is not None}

    def with_changes(self, phase: str, changes: Mapping[str, object]) -> "Options":
        return replace(self, changes={**self.changes, phase: {**self.changes[phase], **changes}})

    def with_shape(self, shape: Mapping[str, Any]) -> "Options":
        """As if the user had asked to train a network of this shape."""
        frame = {name: shape[name] for name in self.frame() if name in shape}
        sizes = {name: shape[name] for name in SIZES if name in shape}
        return replace(self, **frame).with_changes("train", sizes)
