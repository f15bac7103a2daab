"""Saying early that a run will take many hours."""

import time

import torch

from acatool.console import warn
from acatool.training.capture import WARM_UP_STEPS
from acatool.training.devices import device_name, synchronise
from acatool.training.presets import SHORT_RECIPES

MANY_HOURS = 2
TIMED_STEPS = 2


class Forecast:
    """Told of each step's end, it times the first few that are past any warm-up."""

    def __init__(self, title: str, steps_left: int, device: torch.device, recipe: str) -> None:
        self.title, self.steps_left, self.device, self.recipe = title, steps_left, device, recipe
        self.warm_up = WARM_UP_STEPS + 2 if device.type == "cuda" else 1
        self.done, self.started = 0, 0.0

    def step_ended(self) -> None:
        self.done += 1
        if self.done == self.warm_up:
            synchronise(self.device)
            self.started = time.perf_counter()
        elif self.done == self.warm_up + TIMED_STEPS:
            synchronise(self.device)
            seconds_a_step = (time.perf_counter() - self.started) / TIMED_STEPS
            warn_if_long(self.title, seconds_a_step * self.steps_left, self.device, self.recipe)


def warn_if_long(title: str, seconds: float, device: torch.device, recipe: str) -> None:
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
