"""What a training takes on this machine, and how many epochs a time allows."""

import math
import time
from dataclasses import dataclass, replace
from statistics import median

import torch

from acatool import ranks
from acatool.config.recipe import TrainingRecipe
from acatool.config.time_limit import TimeLimit, spelled_time
from acatool.devices import synchronise
from acatool.errors import UserError
from acatool.kernels.eager import channels_last
from acatool.kernels.tuning import recycled_memory, tuned_kernels
from acatool.nets.cells.target import TargetNet
from acatool.plan.network import Plan
from acatool.seeds import seeded
from acatool.store.timetable import MOST_EPOCHS, PlannedNet, TimePlan
from acatool.training.capture import launcher
from acatool.training.pace import warm_up_steps
from acatool.training.setup import Job
from acatool.training.step import TargetStep

TIMED_SECONDS, LEAST_TIMED_STEPS = 0.3, 2
FORWARD_SHARE = 0.4  # of a step; and in evaluation, where no kernel is fused, about a whole one
TIMED_NORM_IMAGES = 2048  # for precise batch norm, when time counts
SAVING_SECONDS = 0.5
LEAST_STEPS = 30  # fewer are not worth the wait
SPARE = 1.3  # times the least time, so that it still does when it is measured again


@dataclass(frozen=True)
class Amounts:
    """Of images, and the seconds that a teacher needs for them."""

    train: int
    test: int
    batch: int
    teacher_seconds: float


def amounts_of(job: Job[TrainingRecipe]) -> Amounts:
    setup, teacher = job.setup, job.setup.teacher
    test, seconds = (
        len(setup.open_test().images),
        ranks.on_leader(teacher.seconds) if teacher else 0,
    )
    return Amounts(setup.images_in_an_epoch(), test, job.recipe.batch_size, seconds)


def seconds_an_image(plan: Plan, recipe: TrainingRecipe, device: torch.device) -> float:
    """In training, from a few steps on noise. With several ranks each takes its part of a batch."""
    recipe = replace(recipe, compile=False)
    with seeded(device, 0), tuned_kernels(), recycled_memory():
        step = TargetStep(TargetNet(plan, auxiliary=recipe.auxiliary_weight > 0), recipe, device)
        count = max(recipe.batch_size // ranks.count(), 2)
        images = channels_last(torch.rand(count, *plan.shape.input, device=device))
        labels = torch.zeros(count, dtype=torch.long, device=device)
        take, times = launcher(step, device), list[float]()
        step.schedule(recipe.epochs * 0.99)
        warm_up = warm_up_steps(device)
        while ranks.on_leader(
            lambda: len(times) < warm_up + LEAST_TIMED_STEPS or sum(times[warm_up:]) < TIMED_SECONDS
        ):
            started = time.perf_counter()
            take((images, labels))
            synchronise(device)
            times.append(time.perf_counter() - started)
    return ranks.on_leader(lambda: median(times[warm_up:]) / recipe.batch_size)


def testing_seconds(pace: float, amounts: Amounts) -> float:
    """After the last epoch, at a `pace` in seconds an image."""
    norms = FORWARD_SHARE * min(TIMED_NORM_IMAGES, amounts.train)
    return SAVING_SECONDS + pace * (norms + amounts.test)


def least_seconds(pace: float, amounts: Amounts) -> float:
    return LEAST_STEPS * amounts.batch * pace


def too_short(limit: TimeLimit, least: float) -> UserError:
    enough = math.ceil(SPARE * least / 5) * 5
    return UserError(
        f"--max-time {spelled_time(limit.seconds)} is too short for these images on this machine. "
        f"The least that would do is {spelled_time(enough)}."
    )


def planned_net(
    name: str, plan: Plan, pace: float, images: int, seconds: float, finishing: float, most: int
) -> PlannedNet:
    """A training of so many `seconds`, but of at `most` so many epochs."""
    epochs = min(max(round(seconds / (pace * images)), 1), most)
    seconds = min(seconds, most * pace * images)
    return PlannedNet(name, plan.shape.to_dict(), plan.cost.macs, epochs, seconds, finishing)


def plan_training(
    limit: TimeLimit, plan: Plan, pace: float, amounts: Amounts, most_epochs: int | None
) -> TimePlan:
    """For one net that is given."""
    preparing, finishing = limit.elapsed(), testing_seconds(pace, amounts)
    spent = preparing + amounts.teacher_seconds
    if limit.seconds < (least := spent + least_seconds(pace, amounts) + finishing):
        raise too_short(limit, least)
    seconds, most = limit.seconds - spent - finishing, most_epochs or MOST_EPOCHS
    net = planned_net("the net", plan, pace, amounts.train, seconds, finishing, most)
    return TimePlan(limit.seconds, preparing, [net], teacher_seconds=amounts.teacher_seconds)
