"""What a study or a training will cost, from timing a few steps of each kind."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

import torch

from acatool.data.batches import Batches
from acatool.experiments.trials import Arm, Trial, training
from acatool.genotype.model import Genotype
from acatool.kernels.tuning import recycled_memory, tuned_kernels
from acatool.plan.network import make_plan
from acatool.search.methods import METHODS
from acatool.search.progressive import ProgressiveSearch, divided
from acatool.search.recipe import SearchRecipe
from acatool.seeds import seeded
from acatool.training.capture import WARM_UP_STEPS, launcher
from acatool.training.devices import synchronise
from acatool.training.loop import Step, endless
from acatool.training.recipe import TrainingRecipe
from acatool.training.setup import Job, Setup
from acatool.training.train import training_step

TIMED_STEPS = 2
WEIGHTS_ONLY_SHARE = 0.55  # of a whole search step


def _epoch_seconds(step: Step, streams: Sequence[Batches]) -> float:
    device = streams[0].device
    take, draws = launcher(step, device), zip(*map(endless, streams), strict=True)
    with seeded(device, 0), tuned_kernels(), recycled_memory():
        for count in (WARM_UP_STEPS + 1 if device.type == "cuda" else 1, TIMED_STEPS):
            started = time.perf_counter()
            for batches in islice(draws, count):
                take(*batches)
            synchronise(device)
    return (time.perf_counter() - started) / TIMED_STEPS * len(streams[0])


def _first_stage_epochs(recipe: SearchRecipe) -> float:
    """A whole search's work, in such epochs. It grows with the cells and the operations."""
    operations = len(recipe.search_space.normal[0])
    kept = [min(count, operations) for count in (operations, *recipe.prune_to)]
    stages = sum(recipe.cells_in(stage) * count for stage, count in enumerate(kept))
    epochs = recipe.epochs - (1 - WEIGHTS_ONLY_SHARE) * recipe.weights_only_epochs
    trained = epochs * stages / (recipe.cells * operations) + recipe.tuning_epochs
    return trained if recipe.trains else 0


def training_seconds(job: Job[TrainingRecipe], genotype: Genotype) -> float:
    step = training_step(job, make_plan(genotype, job.shape))
    stream = job.batches(job.setup.data.train, job.recipe.cutout)
    return job.recipe.epochs * _epoch_seconds(step, [stream])


def estimate(trials: Sequence[Trial], setup: Setup) -> float:
    """The seconds that what is left of the trials would take on one device."""
    timed: dict[Arm, float] = {}

    def search(arm: Arm) -> float:
        job, any_length = arm.search(setup), replace(arm, search_epochs=None)
        if any_length not in timed:
            streams = list(map(job.batches, divided(setup, job.recipe)))
            step = ProgressiveSearch(job, METHODS[str(arm.method)])
            timed[any_length] = _epoch_seconds(step, streams)
        return timed[any_length] * _first_stage_epochs(job.recipe)

    @cache
    def train(kind: Arm) -> float:
        genotype = kind.unsearched(0, *kind.allocations)
        return training_seconds(training(trials[0].design, setup, genotype), genotype)

    seconds = sum(search(trial.arm) for trial in trials if trial.needs_search)
    for trial in trials:
        arm = trial.arm
        alike = arm if arm.genotype else Arm("", arm.space, arm.nodes, (), chain=arm.chain)
        for allocation in trial.untrained:
            seconds += train(replace(alike, allocations=(allocation,)))
    torch.cuda.empty_cache()
    return seconds
