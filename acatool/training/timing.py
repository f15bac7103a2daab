"""How long a step takes on this machine."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise, repeat
from statistics import median

import torch

from acatool import ranks
from acatool.config.presets import SHORT_RECIPES
from acatool.config.recipe import TrainingRecipe
from acatool.console import warn
from acatool.data.batches import Batch, Batches
from acatool.devices import device_name, synchronise
from acatool.kernels.backends import recycled_memory, tuned_kernels
from acatool.kernels.eager import channels_last
from acatool.nets.classifier import Architecture
from acatool.seeds import seeded
from acatool.training.capture import WARM_UP_STEPS, Capturable, launcher
from acatool.training.step import ClassifierStep

TIMED_SECONDS, LEAST_TIMED_STEPS = 0.3, 2
FED_BATCHES = 16  # workers deliver several at once, so a few would seem to take no time
MANY_HOURS = 2


def endless(stream: Batches) -> Iterator[Batch]:
    """Yield a stream's batches, epoch after epoch."""
    while True:
        yield from stream


class StepTimer:
    """Is told of each step's end, and times the first few that are past the warm-up."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.warm_up = WARM_UP_STEPS + 2 if device.type == "cuda" else 1
        self.ends: list[float] = []
        self.seconds: float | None = None  # the median step's, once enough have been timed

    def step_ended(self) -> None:
        """Note the time."""
        synchronise(self.device)
        self.ends.append(time.perf_counter())
        times = [end - start for start, end in pairwise(self.ends[self.warm_up - 1 :])]
        if len(times) >= LEAST_TIMED_STEPS and sum(times) >= TIMED_SECONDS:
            self.seconds = median(times)


def seconds_per_step(
    step: Capturable, draws: Iterator[Sequence[Batch]], device: torch.device
) -> float:
    """Take a few steps on these batches, and return the leader's time for one."""
    take, timer = launcher(step, device), StepTimer(device)
    with seeded(device, 0), tuned_kernels(), recycled_memory():
        while (seconds := ranks.on_leader(lambda: timer.seconds)) is None:
            take(*next(draws))
            timer.step_ended()
    return seconds


def seconds_per_image(
    architecture: Architecture, recipe: TrainingRecipe, device: torch.device
) -> float:
    """Return the time that training takes for each image, from a few steps on noise."""
    count = max(recipe.batch_size // ranks.count(), 2)
    with seeded(device, 0):
        net = architecture.build(auxiliary=recipe.auxiliary_weight > 0)
        images = channels_last(torch.rand(count, *architecture.input, device=device))
    labels = torch.zeros(count, dtype=torch.long, device=device)
    step = ClassifierStep(net, replace(recipe, compile=False), device)
    step.schedule(recipe.epochs * 0.99)  # where drop-path is on, and the rate does no harm
    return seconds_per_step(step, repeat([(images, labels)]), device) / recipe.batch_size


def seconds_to_feed(stream: Batches) -> float:
    """Return the time that a real stream takes to fetch and augment each image."""
    timer = StepTimer(stream.device)
    with seeded(stream.device, 0):
        for _ in islice(endless(stream), timer.warm_up + FED_BATCHES):
            timer.step_ended()
    ends = timer.ends[timer.warm_up - 1 :]
    return (ends[-1] - ends[0]) / (FED_BATCHES * stream.batch_size)


def warn_if_long(title: str, seconds: float, device: torch.device, recipe: str) -> None:
    """Warn of a search or a training that will take many hours, and name cheaper ways."""
    hours = seconds / 3600
    if hours < MANY_HOURS:
        return
    cheaper = "--limit, --image-size or --epochs"
    if recipe not in SHORT_RECIPES:
        cheaper = f"--recipe quick, or with {cheaper}"
    warn(
        f"the {title} epochs will take about {hours:,.0f} hours on {device_name(device)}. "
        f"For a cheaper run, stop this one and start anew with {cheaper}."
    )
