"""How long a step takes, and saying early that a run will take many hours."""

import time

import torch

from acatool.config.presets import SHORT_RECIPES
from acatool.console import warn
from acatool.devices import device_name, synchronise
from acatool.training.capture import WARM_UP_STEPS

MANY_HOURS = 2
TIMED_STEPS = 2


def warm_up_steps(device: torch.device) -> int:
    return WARM_UP_STEPS + 2 if device.type == "cuda" else 1


class Pace:
    """Told of each step's end, it times the first few that are past any warm-up."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.warm_up = warm_up_steps(device)
        self.done, self.started = 0, 0.0

    def step_ended(self) -> float | None:
        """The seconds that a step takes, just once."""
        self.done += 1
        if self.done == self.warm_up:
            synchronise(self.device)
            self.started = time.perf_counter()
        elif self.done == self.warm_up + TIMED_STEPS:
            synchronise(self.device)
            return (time.perf_counter() - self.started) / TIMED_STEPS
        return None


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
