"""How a run spends a time limit, from top to bottom.

1. Each budget gets the best frame that fits it, and that can be trained for long enough.
2. The cell is searched only with time that the training can spare.
3. The trainings share the rest.

Nothing here measures: the paces and latencies are handed in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from acatool.budget.frames import Framed, largest_that_fits
from acatool.budget.stages import SURVIVORS, Rungs
from acatool.config.time_limit import TimeLimit
from acatool.console import clock
from acatool.plan.network import Plan
from acatool.plan.shape import Shape
from acatool.store.timetable import MOST_EPOCHS, TimePlan
from acatool.training.timing import (
    FORWARD_SHARE,
    Amounts,
    least_seconds,
    planned_net,
    testing_seconds,
    too_short,
)

# A smaller net that is trained for so long beats a larger one that is not.
ENOUGH_EPOCHS, LEAST_IMAGES, MOST_IMAGES = 20, 60_000, 400_000
FIRST_MACS, PACE_ROUNDS = 5e6, 3  # the first net whose pace is measured, and the most
# A search has gained a quarter of a point at most, which more epochs give until there are so many.
SATURATED_EPOCHS, SEARCH_SHARE = 100, 1 / 4
ASKED_SEARCH_SHARE = 1 / 3  # where the user wants one
FITTING_SECONDS = 2.0  # to find a candidate's width, by timing its files
EXPORT_SECONDS, REPORT_SECONDS = 3.0, 2.5  # the first with the timing of the file

# 1. The frames


def slowest_pace(seconds: float, images: int, most_epochs: int | None) -> float:
    """In seconds an image, for a net that is to be trained on so many."""
    enough = min(max(ENOUGH_EPOCHS * images, LEAST_IMAGES), MOST_IMAGES)
    return seconds / min(enough, (most_epochs or MOST_EPOCHS) * images)


def choose_frame(
    nets: Sequence[Framed],
    fits: Callable[[Shape], bool],
    pace: Callable[[Shape], float],
    slowest: float,
) -> Shape | None:
    """From `nets` of rising cost. Each round predicts paces from that of the last one's choice,
    so that no net is timed that is far too large. None if nothing fits."""

    def up_to(macs: float) -> Sequence[Framed]:
        return [each for each in nets if each.macs <= macs] or nets[:1]

    if not nets:
        return None
    best = up_to(FIRST_MACS)[-1]
    for _ in range(PACE_ROUNDS):
        affordable = up_to(best.macs * slowest / pace(best.shape))
        if (fitting := largest_that_fits(affordable, fits)) is None:
            return None
        if fitting != affordable[-1]:  # the budget bars all larger ones
            nets = up_to(fitting.macs)
        best = fitting
    return best.shape


# 2. The search


@dataclass(frozen=True)
class SearchCost:
    supernet_seconds: float
    epoch_seconds: float  # of one candidate
    rungs: Rungs

    def seconds(self, candidates: int) -> float:
        """Besides the proposals, the residual net runs both rungs, and a wider winner the last."""
        survivors = max(round(SURVIVORS * candidates), 1)
        epochs = (candidates + 1) * self.rungs.first + (survivors + 2) * self.rungs.last
        return (
            self.supernet_seconds + epochs * self.epoch_seconds + (candidates + 3) * FITTING_SECONDS
        )

    def pays(self, candidates: int, seconds: float, trainings: int) -> bool:
        """Within so many `seconds` for it and for all trainings."""
        own = self.seconds(candidates)
        epochs = (seconds - own) / trainings / self.epoch_seconds
        return own <= SEARCH_SHARE * seconds and epochs >= SATURATED_EPOCHS

    def affordable(self, most: int, seconds: float) -> int:
        """The candidates of a search that the user has asked for."""
        counts = range(1, most + 1)
        return max(
            (n for n in counts if self.seconds(n) <= ASKED_SEARCH_SHARE * seconds), default=1
        )


def why_skipped(search_seconds: float) -> str:
    return (
        f"The cell is not searched, which would take over {clock(search_seconds)}. The time is "
        f"better spent on training the shipped residual cell. --compare searches all the same."
    )


# 3. The trainings


class Trainee(NamedTuple):
    name: str
    plan: Plan
    pace: float


def finishing_seconds(trainee: Trainee, amounts: Amounts) -> float:
    """Its file is tested too, at about the pace of a forward pass."""
    in_file = FORWARD_SHARE * trainee.pace * amounts.test
    return testing_seconds(trainee.pace, amounts) + EXPORT_SECONDS + in_file


def seconds_to_share(limit: TimeLimit, trainees: Sequence[Trainee], amounts: Amounts) -> float:
    """What is left for searching and training."""
    finishing = sum(finishing_seconds(each, amounts) for each in trainees)
    return limit.seconds - limit.elapsed() - amounts.teacher_seconds - finishing - REPORT_SECONDS


def share_out(
    limit: TimeLimit,
    trainees: Sequence[Trainee],
    amounts: Amounts,
    search_seconds: float,
    most_epochs: int | None,
) -> TimePlan:
    """Equally. A time that does not give each a few steps is refused."""
    seconds = (seconds_to_share(limit, trainees, amounts) - search_seconds) / len(trainees)
    least = max(least_seconds(each.pace, amounts) for each in trainees)
    if seconds < least:
        raise too_short(limit, limit.seconds + (least - seconds) * len(trainees))
    nets, most = [], most_epochs or MOST_EPOCHS
    for each in trainees:
        finishing = finishing_seconds(each, amounts) + (
            REPORT_SECONDS if each is trainees[-1] else 0
        )
        nets.append(planned_net(*each, amounts.train, seconds, finishing, most))
    return TimePlan(
        limit.seconds,
        limit.elapsed(),
        nets,
        search_seconds,
        teacher_seconds=amounts.teacher_seconds,
    )
