"""What a study or a training will cost, from timing a few steps of each kind."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from acatool.config.recipe import TrainingRecipe
from acatool.genotype.model import Genotype
from acatool.jobs.trials import Arm, Trial, training
from acatool.plan.network import make_plan
from acatool.search.estimate import first_stage_epochs, search_epoch_seconds
from acatool.training.loop import epoch_seconds
from acatool.training.setup import Job, Setup
from acatool.training.train import training_step


def training_seconds(job: Job[TrainingRecipe], genotype: Genotype) -> float:
    step = training_step(job, make_plan(genotype, job.shape))
    stream = job.batches(job.setup.data.train, job.recipe.cutout)
    return job.recipe.epochs * epoch_seconds(step, [stream])


def estimate(trials: Sequence[Trial], setup: Setup) -> float:
    """The seconds that what is left of the trials would take on one device."""
    timed: dict[Arm, float] = {}

    def search(arm: Arm) -> float:
        job, any_length = arm.search(setup), replace(arm, search_epochs=None)
        if any_length not in timed:
            timed[any_length] = search_epoch_seconds(job)
        return timed[any_length] * first_stage_epochs(job.recipe)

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
