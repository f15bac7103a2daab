"""How a run spends its time: on a search if that pays, and the rest equally on its trainings.

Nothing here measures or stores. The speeds are handed in.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from acatool.budget.fitting import Net
from acatool.config.time_limit import MOST_EPOCHS, PlannedNet, TimeLimit, TimePlan, spelled_time
from acatool.errors import UserError
from acatool.evaluation.results import MAX_CONFUSED_CLASSES
from acatool.plan.network import Plan
from acatool.training.train import TIMED_NORM_IMAGES

# A smaller net that is trained for so long beats a larger one that is not.
ENOUGH_EPOCHS, LEAST_IMAGES, MOST_IMAGES = 20, 60_000, 400_000
# A search has gained a quarter of a point at most. Below so many epochs, more of them gain more.
SATURATED_EPOCHS, SEARCH_SHARE = 100, 1 / 4
ASKED_SEARCH_SHARE = 1 / 3  # where the user wants one
# The shapes are chosen before the images are read, so these shares are set aside by guess.
FINISHING_SHARE, TEACHER_SHARE = 0.1, 0.3
TEST_SHARE = 0.25  # the guessed number of test images, for each training image

TRIAL_EPOCHS, LEAST_TRIAL_STEPS = 3, 100  # fewer steps tell candidates apart by luck
LEAST_STEPS = 30  # a shorter training is not worth the wait
FORWARD_SHARE = 0.4  # of a step. In evaluation no kernel is fused, so a pass takes a whole one.
AFTER_TUNING_IMAGES = 800  # that pass through a backbone, to check and to calibrate it
SAVING_SECONDS, FITTING_SECONDS, EXPORT_SECONDS, REPORT_SECONDS = 0.5, 2.0, 2.0, 1.5
CONFUSION_SECONDS = 2e-6  # to store and draw one entry of the confusion matrix
FILE_RUNS = 50  # of one image, that check a slow file and time it
INT8_PASSES = 4  # of the test images: for calibration, in both precisions, and for the result
MEASUREMENTS = 12  # that it takes to fit a net to a latency, and to time its file
SPARE = 1.3  # times the least time, so that it still does when it is measured again

NOT_SEARCHED = (
    f"The cell is not searched, since that pays only in a run of {SATURATED_EPOCHS} epochs or "
    "more. The shipped residual cell is trained. --compare searches all the same."
)


@dataclass(frozen=True)
class Workload:
    """The images that each training of a run works through."""

    train: int  # in an epoch
    test: int
    batch: int
    most_epochs: int
    teacher_seconds: float = 0  # that a teacher still needs to look at them
    classes: int = 0
    timing_seconds: float = 0  # that the user's own command takes to time a trained file
    stream_seconds: float = 0  # to fetch and augment one image
    file_seconds: float = 0  # that the CPU works on the ONNX file when a GPU trains
    file_passes: int = 1  # of the test images through ONNX files


class Training(NamedTuple):
    """A net that is to be trained, and how fast that goes."""

    name: str
    plan: Net
    seconds_per_image: float
    exported: bool = True
    repeats: bool = False  # whether the next budget of its ladder has the same net

    def planned(self, epochs: int, seconds: float = 0, finishing_seconds: float = 0) -> PlannedNet:
        """Return it as a plan stores it. One that repeats another takes no time."""
        net = self.plan
        if isinstance(net, Plan):
            planned = PlannedNet(self.name, net.shape.to_dict(), net.cost.macs, 0)
        else:
            planned = PlannedNet(self.name, {}, net.cost.macs, 0, backbone=net.to_dict()[net.kind])
        if self.repeats:
            return replace(planned, repeats=True)
        return replace(planned, epochs=epochs, seconds=seconds, finishing_seconds=finishing_seconds)


def seconds_for_a_net(seconds: float, nets: int, *, searches: bool, teaches: bool) -> float:
    """Guess the time that each training will get, before anything has been measured."""
    seconds *= 1 - FINISHING_SHARE
    if searches:
        seconds *= 1 - ASKED_SEARCH_SHARE
    if teaches:
        seconds *= 1 - TEACHER_SHARE
    return seconds / nets


def slowest_training(seconds: float, images: int, most_epochs: int | None) -> float:
    """Return the seconds an image that a net may take, and still be trained for long enough."""
    enough = min(max(ENOUGH_EPOCHS * images, LEAST_IMAGES), MOST_IMAGES)
    return seconds / min(enough, (most_epochs or MOST_EPOCHS) * images)


def trial_epochs(images: int, batch: int, epochs: int) -> int:
    """Return the length of a candidate's short training, in a run of so many `epochs`."""
    steps = max(images // batch, 1)
    return min(max(TRIAL_EPOCHS, math.ceil(LEAST_TRIAL_STEPS / steps)), epochs)


def choosing_seconds(candidates: int, training: Training, work: Workload) -> float:
    """Estimate the time to fit so many candidates, and to train each of them briefly."""
    images = trial_epochs(work.train, work.batch, work.most_epochs) * work.train
    return candidates * (FITTING_SECONDS + images * training.seconds_per_image)


def search_pays(plan: TimePlan) -> bool:
    """Say whether a plan's training is so long that more epochs would gain less than a search."""
    return plan.nets[0].epochs >= SATURATED_EPOCHS


def _finishing_seconds(training: Training, work: Workload) -> float:
    """Estimate the time after the last epoch: for batch norm, the test, and any ONNX file."""
    images = FORWARD_SHARE * min(TIMED_NORM_IMAGES, work.train) + work.test
    if not isinstance(training.plan, Plan):  # which has no batch norms, and no fused kernel
        images = FORWARD_SHARE * (min(AFTER_TUNING_IMAGES, work.train) + work.test)
    if training.repeats:
        return 0
    if not training.exported:
        return SAVING_SECONDS + images * training.seconds_per_image
    images += FORWARD_SHARE * work.test * work.file_passes
    exporting = EXPORT_SECONDS + work.timing_seconds + work.file_seconds
    return SAVING_SECONDS + exporting + images * training.seconds_per_image


def seconds_with_file(seconds_per_image: float, tested: int, threads: int) -> float:
    """Estimate the time in which the CPU checks, tests and times a file of this latency."""
    return seconds_per_image * (FILE_RUNS + tested / threads)


def require_time_to_measure(limit: TimeLimit, seconds: float) -> None:
    """Refuse a limit that would be spent on timing files, each of which takes these seconds."""
    if MEASUREMENTS * seconds > limit.seconds:
        raise UserError(
            f"--measure-with takes {seconds:.3g} seconds, and a run needs it about {MEASUREMENTS} "
            f"times. Give a --max-time of {spelled_time(math.ceil(2 * MEASUREMENTS * seconds))}."
        )


def share_out(
    limit: TimeLimit, trainings: Sequence[Training], work: Workload, search_seconds: float = 0
) -> TimePlan:
    """Divide what is left of a limit equally among the trainings.

    A limit that does not give each of them a few steps is refused, with one that would.
    """
    elapsed = limit.elapsed()
    finishing = [_finishing_seconds(each, work) for each in trainings]
    if trainings[-1].exported:
        finishing[-1] += (
            REPORT_SECONDS + CONFUSION_SECONDS * min(work.classes, MAX_CONFUSED_CLASSES) ** 2
        )
    fixed = elapsed + work.teacher_seconds + search_seconds + sum(finishing)
    slowest = max(each.seconds_per_image for each in trainings) + work.stream_seconds
    least_images = min(LEAST_STEPS * work.batch, work.most_epochs * work.train)
    count = sum(not each.repeats for each in trainings)
    least = fixed + count * least_images * slowest
    if limit.seconds < least:
        enough = math.ceil(SPARE * least / 5) * 5
        raise UserError(
            f"--max-time {spelled_time(limit.seconds)} is too short for these images on this "
            f"machine. The least that would do is {spelled_time(enough)}."
        )
    nets = []
    for each, last_seconds in zip(trainings, finishing, strict=True):
        epoch = (each.seconds_per_image + work.stream_seconds) * work.train
        seconds = min((limit.seconds - fixed) / count, work.most_epochs * epoch)
        nets.append(each.planned(max(round(seconds / epoch), 1), seconds, last_seconds))
    return TimePlan(limit.seconds, elapsed, nets, search_seconds, 0, work.teacher_seconds)
