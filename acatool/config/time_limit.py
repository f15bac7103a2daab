"""The time that a user gives a run, and the plan for spending it."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from acatool.console import clock
from acatool.errors import UserError, brief
from acatool.plan.shape import make_shape

UNITS = {
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}
PART = r"(\d{1,9}(?:\.\d{1,20})?) ?([a-z]*) ?"
BACKBONE_IN_WORDS = "{blocks} blocks of {name}, at {sides[0]}×{sides[1]} pixels"
PREPARING = "reading the images, and measuring and scoring the candidates"
MOST_DAYS = 100
MOST_EPOCHS = 1000  # more only learn a few images by heart, so such a run ends early


@dataclass(frozen=True)
class TimeLimit:
    """A number of seconds, and the clock that has been running since they were given."""

    seconds: float
    started: float  # on the clock
    clock: Callable[[], float]

    def elapsed(self) -> float:
        """Return the seconds that have passed in this process."""
        return self.clock() - self.started


def start_clock(limit: "str | float | TimeLimit") -> TimeLimit:
    """Start a limit of `10min`, `1h30min` or so many seconds. One that runs is left alone."""
    if isinstance(limit, TimeLimit):
        return limit
    text = str(limit).strip().lower()
    parts = re.findall(PART, text)
    is_clear = len(parts) == 1 or all(unit for _, unit in parts)
    is_known = re.fullmatch(f"(?:{PART}){{1,3}}", text) and all(unit in UNITS for _, unit in parts)
    if not (is_known and is_clear):
        raise UserError(
            f"--max-time takes a time such as 90s, 10min or 1h30min, not {brief(limit)}."
        )
    seconds = sum(float(amount) * UNITS[unit] for amount, unit in parts)
    if seconds > MOST_DAYS * 24 * 3600:
        raise UserError(f"--max-time is at most {MOST_DAYS} days.")
    return TimeLimit(seconds, time.monotonic(), time.monotonic)


def spelled_time(seconds: float) -> str:
    """Spell a time as --max-time takes it."""
    return f"{seconds / 60:g}min" if seconds >= 60 and seconds % 30 == 0 else f"{seconds:.10g}s"


@dataclass(frozen=True)
class PlannedNet:
    """One training of a plan. Without a time limit, it has no seconds."""

    name: str
    shape: dict[str, Any]
    macs: int
    epochs: int  # that its time should allow. The clock has the last word.
    seconds: float = 0
    finishing_seconds: float = 0  # to test it, and in a run to export and time it
    backbone: dict[str, Any] | None = None  # its architecture, if it has no shape
    repeats: bool = False  # then the next budget of its ladder has this net, and trains it


@dataclass(frozen=True)
class TimePlan:
    """What a run will do: whether it searches, and which nets it trains for how long."""

    seconds: float | None  # the limit
    preparing_seconds: float  # that reading the images and measuring took
    nets: list[PlannedNet]  # the chosen candidate, any others, and then a ladder's lower nets
    search_seconds: float = 0  # with the candidates' short trainings
    candidates: int = 0  # the cells that the search may propose; 0 if it is skipped
    teacher_seconds: float = 0
    reasons: list[str] = field(default_factory=list)
    backbones: list[dict[str, Any]] = field(default_factory=list)  # each cut that was scored

    def steps(self) -> Iterator[tuple[float, str]]:
        """Yield the seconds and the description of each step."""
        yield self.preparing_seconds, PREPARING
        if self.teacher_seconds:
            yield self.teacher_seconds, "showing the teacher each image that it has not seen"
        if self.candidates:
            yield self.search_seconds, "searching, and trying the candidates"
        for net in (each for each in self.nets if not each.repeats):
            shape = (
                BACKBONE_IN_WORDS.format_map(net.backbone)
                if net.backbone
                else make_shape(net.shape)
            )
            yield net.seconds, f"training {net.name}, about {net.epochs} epochs: {shape}"
            yield net.finishing_seconds, "testing and saving it"

    def __str__(self) -> str:
        if self.seconds is None:
            return " ".join(self.reasons)
        lines = (f"  {clock(seconds):>9}  {work}" for seconds, work in self.steps())
        return "\n".join([f"The plan for {clock(self.seconds)}:", *lines, *self.reasons])


def require_plan(plan: TimePlan | None) -> TimePlan:
    """Refuse to estimate a run that has no time limit, and so no plan."""
    if plan is None:
        raise UserError("--estimate shows how a time is spent. Give one, as in --max-time 10min.")
    return plan
