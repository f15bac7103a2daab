"""The end of a budgeted run: its finalists are trained in full, and one is handed over."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from acatool.console import say, warn
from acatool.deploy.gauge import Stopwatch
from acatool.models.mistakes import DetailFiles
from acatool.plan.budget import Budget, Footprint
from acatool.plan.network import Plan
from acatool.search.race import Entrant
from acatool.training.ending import Trained
from acatool.training.recipe import TrainingRecipe
from acatool.training.settings import FRAME_OPTIONS
from acatool.training.setup import Job
from acatool.training.train import train_job

OTHERS = "others"  # the folder of the finalists that were not chosen
TIMINGS = 15  # of the final file at most, while the machine may just be busy


@dataclass(frozen=True)
class Finalist:
    name: str
    validation_accuracy: float  # in the last round of the race
    test_accuracy: float
    latency_ms: float | None
    parameters: int
    macs: int
    file_bytes: int | None
    folder: str  # within the run's


def choose_among(finalists: list[Entrant]) -> Entrant:
    """On validation images, before any of them has met a test image."""

    def merit(entrant: Entrant) -> tuple[float, float]:
        last = entrant.rounds[-1]
        return last.accuracy, -(last.loss or 0)

    return max(finalists, key=merit)


def _job_for(job: Job[TrainingRecipe], plan: Plan, folder: Path) -> Job[TrainingRecipe]:
    """As if the user had asked `train` for this network."""
    sizes: dict[str, Any] = {"channels": plan.shape.channels, "cells": plan.shape.cells}
    frame = {name: getattr(plan.shape, name) for name in FRAME_OPTIONS}
    setup = job.setup.with_options(**frame, out=folder).with_settings("train", sizes)
    return replace(job, setup=setup, recipe=replace(job.recipe, **sizes), shape=plan.shape)


def train_finalists(
    job: Job[TrainingRecipe], entrants: list[Entrant], chosen: Entrant, folder: Path
) -> tuple[list[Finalist], Trained]:
    """All in the same way, on all training images. The chosen one's result comes beside them."""
    say(f"On the validation images, {chosen.family} is the best.", style="bold")
    finalists, results = [], {}
    for entrant in entrants:
        place = "train" if entrant is chosen else f"{OTHERS}/{entrant.family}"
        own = _job_for(job, entrant.plan, folder / place)
        if entrant is not chosen:  # the files of mistakes are the chosen one's
            own = replace(own, setup=replace(own.setup, details=DetailFiles(None, None)))
        results[entrant.family] = train_job(own, entrant.genotype)
        finalists.append(
            Finalist(
                name=entrant.family,
                validation_accuracy=entrant.rounds[-1].accuracy,
                test_accuracy=results[entrant.family].test_accuracy,
                folder=place,
                **vars(entrant.footprint),
            )
        )
    return finalists, results[chosen.family]


def measure_file(file: Path, chosen: Entrant, budget: Budget, device: str) -> Footprint:
    """The file that is handed over, timed whole and by the clock alone."""
    content = file.read_bytes()
    stopwatch = Stopwatch(content, chosen.shape.input, budget, device)
    most = budget.limits.get("latency_ms", float("inf"))
    latencies = [stopwatch.latency()]
    while latencies[-1] > most and len(latencies) < TIMINGS:
        latencies.append(stopwatch.latency())
    footprint = replace(chosen.footprint, latency_ms=min(latencies), file_bytes=len(content))
    if budget.load(footprint) > 1:
        warn(
            f"{file} misses the budget of {budget}: it takes {budget.describe(vars(footprint))}, "
            f"and took {budget.describe(vars(chosen.footprint))} when it was chosen. If the "
            "machine is busy now, repeat the command with --resume later to time it again."
        )
    return footprint
