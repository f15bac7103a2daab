"""A run's plan for its time, and what it has spent. Both are stored, so that it can resume."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.config.time_limit import TimeLimit
from acatool.console import clock, say
from acatool.files import PathLike, write_json
from acatool.plan.shape import make_shape
from acatool.store.files import PLAN_FILE, RESULT_HEADER, read_result

MOST_EPOCHS = 1000  # more only learn a few images by heart, so such a run ends early
LEAST_SHARE = 0.1  # of its planned time: what is left of a schedule gets that, even if it is late


@dataclass(frozen=True)
class PlannedNet:
    """One training."""

    name: str
    shape: dict[str, Any]
    macs: int
    epochs: int  # that its time should allow. The clock has the last word.
    seconds: float
    finishing_seconds: float  # to test it, and in a run to export and time it


@dataclass(frozen=True)
class TimePlan:
    seconds: float  # the limit
    preparing_seconds: float  # that reading the images and measuring took
    nets: list[PlannedNet]  # in the order of their trainings
    search_seconds: float = 0  # with the race; 0 if it is skipped
    candidates: int = 0  # that the search may propose
    teacher_seconds: float = 0
    reasons: list[str] = field(default_factory=list)

    def steps(self) -> Iterator[tuple[float, str]]:
        """Each with its seconds."""
        yield self.preparing_seconds, "reading the images, and measuring this machine"
        if self.teacher_seconds:
            yield self.teacher_seconds, "showing the teacher each image that it has not seen"
        if self.candidates:
            yield (
                self.search_seconds,
                f"searching, and racing the cells proposed ({self.candidates})",
            )
        for net in self.nets:
            yield (
                net.seconds,
                f"training {net.name}, about {net.epochs} epochs: {make_shape(net.shape)}",
            )
            yield net.finishing_seconds, "testing and saving it"

    def __str__(self) -> str:
        lines = (f"  {clock(seconds)}  {work}" for seconds, work in self.steps())
        return "\n".join([f"The plan for {clock(self.seconds)}:", *lines, *self.reasons])


def read_plan(folder: PathLike | None) -> tuple[TimePlan | None, float]:
    """With the seconds that the run had spent when it last saved."""
    stored = read_result(Path(folder), PLAN_FILE) if folder else {}
    if not stored:
        return None, 0
    plan = stored["plan"]
    nets = [PlannedNet(**net) for net in plan["nets"]]
    return TimePlan(**plan | {"nets": nets}), stored["seconds_spent"]


@dataclass
class Timetable:
    plan: TimePlan
    limit: TimeLimit
    spent_earlier: float = 0
    folder: Path | None = None  # once the run has one

    def spent(self) -> float:
        return self.spent_earlier + self.limit.elapsed()

    def left(self) -> float:
        return self.plan.seconds - self.spent()

    def save(self) -> None:
        record = {"plan": asdict(self.plan), "seconds_spent": self.spent()}
        if self.folder and ranks.leads():
            write_json(self.folder / PLAN_FILE, RESULT_HEADER | record)

    def start_in(self, folder: Path) -> None:
        self.folder = folder
        self.save()
        say(str(self.plan))

    def seconds_for(self, number: int, done: float) -> float:
        """For the rest of a net's schedule. It shares gains and losses with the nets after it."""
        net, *later = self.plan.nets[number:]
        free = self.left() - sum(each.finishing_seconds for each in (net, *later))
        own = net.seconds * (1 - done)
        return max(free * own / (own + sum(each.seconds for each in later)), LEAST_SHARE * own)


class ClockSchedule:
    """A training's place in its schedule follows the clock, so it ends on time at any pace."""

    def __init__(self, timetable: Timetable, number: int, most_epochs: int | None) -> None:
        self.timetable, self.number = timetable, number
        self.epochs, self.most_epochs = (
            timetable.plan.nets[number].epochs,
            most_epochs or MOST_EPOCHS,
        )
        self.done = self.first = self.started = self.seconds = 0.0

    def start(self, done: float) -> None:
        """`done` is the share of the schedule that an earlier process has been through."""
        self.done = self.first = done
        self.started = self.timetable.spent()
        self.seconds = self.timetable.seconds_for(self.number, done) if done < 1 else 0

    @property
    def position(self) -> float:
        return self.done * self.epochs

    @property
    def is_over(self) -> bool:
        return self.done >= 1

    def seconds_left(self) -> float:
        """At the pace so far, since the most epochs may end a training before its time."""
        if self.done == self.first:
            return self.seconds
        return (self.timetable.spent() - self.started) * (1 - self.done) / (self.done - self.first)

    def step_ended(self, epochs_passed: float) -> None:
        """All ranks go by the leader's clock."""
        share = (self.timetable.spent() - self.started) / self.seconds
        by_clock = self.first + (1 - self.first) * share
        by_steps = epochs_passed / self.most_epochs
        self.done = ranks.on_leader(lambda: min(max(by_clock, by_steps), 1))
