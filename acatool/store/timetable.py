"""Keeping to a time limit. The plan and the time spent are stored, so that a run can resume."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from acatool import ranks
from acatool.config.time_limit import MOST_EPOCHS, PlannedNet, TimeLimit, TimePlan, spelled_time
from acatool.console import say
from acatool.files import PathLike, write_json
from acatool.store.files import PLAN_FILE, RESULT_HEADER, read_result

LEAST_SHARE = 0.1  # a training that is late still gets this share of its remaining planned time
OVERRUN = 0.1  # of a time limit, by which a run may be late
# A step that takes so many seconds, and so many times the one before, was stopped or suspended.
PAUSE_SECONDS, PAUSE_STEPS = 2, 20


def read_plan(folder: PathLike | None) -> tuple[TimePlan | None, float]:
    """Return a run's stored plan, and the seconds that it had spent when it last saved."""
    stored = read_result(Path(folder), PLAN_FILE) if folder else {}
    if not stored:
        return None, 0
    nets = [PlannedNet(**net) for net in stored["plan"]["nets"]]
    return TimePlan(**stored["plan"] | {"nets": nets}), stored["seconds_spent"]


def write_plan(folder: Path, plan: TimePlan, seconds_spent: float = 0) -> None:
    """Store a run's plan, with the seconds that it has spent."""
    record = {"plan": asdict(plan), "seconds_spent": seconds_spent}
    if ranks.leads():
        write_json(folder / PLAN_FILE, RESULT_HEADER | record)


@dataclass
class Timetable:
    """The plan of the run in a folder, and its clock."""

    plan: TimePlan
    limit: TimeLimit
    folder: Path
    spent_earlier: float  # by the processes before this one
    paused: float = 0  # the seconds in which this process could not run, which do not count

    def spent(self) -> float:
        """Return the seconds that the run has used."""
        return self.spent_earlier + self.limit.elapsed() - self.paused

    def left(self) -> float:
        """Return the seconds that remain, which are negative once the run is late."""
        return self.limit.seconds - self.spent()

    def missed_limits(self) -> list[str]:
        """Say so if the run has taken over a tenth more than its time."""
        if -self.left() <= OVERRUN * self.limit.seconds:
            return []
        limit = spelled_time(self.limit.seconds)
        return [f"the run took {self.spent():,.0f} seconds, and --max-time is {limit}."]

    def save(self) -> None:
        """Store the seconds that the run has used."""
        write_plan(self.folder, self.plan, self.spent())

    def seconds_for(self, number: int, done: float) -> float:
        """Return the time for the rest of a training, which shares any delay with later ones."""
        net, *later = self.plan.nets[number:]
        free = self.left() - sum(each.finishing_seconds for each in (net, *later))
        own = net.seconds * (1 - done)
        return max(free * own / (own + sum(each.seconds for each in later)), LEAST_SHARE * own)


def start_timetable(folder: Path, plan: TimePlan, limit: TimeLimit) -> Timetable:
    """Store a plan in a run's folder, and go on from any time that the run has spent there."""
    _, spent = ranks.on_leader(lambda: read_plan(folder))
    timetable = Timetable(plan, limit, folder, spent)
    timetable.save()
    return timetable


class ClockSchedule:
    """A training's place in its schedule. It follows the clock, so the training ends on time."""

    def __init__(self, timetable: Timetable, number: int, most_epochs: int | None) -> None:
        """`number` is the training's place in the plan."""
        self.timetable, self.number = timetable, number
        self.epochs = timetable.plan.nets[number].epochs
        self.most_epochs = most_epochs or MOST_EPOCHS
        self.done = self.first = self.started = self.seconds = 0.0
        self.last_end, self.last_step = 0.0, math.inf

    def start(self, done: float) -> None:
        """Start the clock, from the share of the schedule that an earlier process has done."""
        self.done = self.first = done
        self.started = self.last_end = self.timetable.spent()
        self.seconds = self.timetable.seconds_for(self.number, done) if done < 1 else 0

    @property
    def position(self) -> float:
        """The place in the schedule, in its planned epochs."""
        return self.done * self.epochs

    @property
    def is_over(self) -> bool:
        return self.done >= 1

    def seconds_left(self) -> float:
        """Estimate the rest from the speed so far, since --epochs may end it before its time."""
        if self.done == self.first:
            return self.seconds
        return (self.timetable.spent() - self.started) * (1 - self.done) / (self.done - self.first)

    def _discount_any_pause(self) -> None:
        step = self.timetable.spent() - self.last_end
        if step > max(PAUSE_SECONDS, PAUSE_STEPS * self.last_step):
            self.timetable.paused += step - self.last_step
            say(f"The run stood still for {step:,.0f} seconds, which do not count as its time.")
        self.last_end, self.last_step = self.timetable.spent(), step

    def step_ended(self, epochs_passed: float) -> None:
        """Move the schedule on, by the leader's clock."""
        self._discount_any_pause()
        share = (self.timetable.spent() - self.started) / self.seconds
        by_clock = self.first + (1 - self.first) * share
        by_steps = epochs_passed / self.most_epochs
        self.done = ranks.on_leader(lambda: min(max(by_clock, by_steps), 1))
