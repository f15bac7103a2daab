"""A candidate's short training, scored on validation images."""

import math
from dataclasses import replace
from functools import cached_property

from acatool import ranks
from acatool.budget.race import Rung
from acatool.config.changes import customised
from acatool.config.recipe import TrainingRecipe
from acatool.data.images import hold_out
from acatool.evaluation.by_class import by_class
from acatool.evaluation.scoring import in_torch, score
from acatool.plan.network import Plan
from acatool.seeds import seeded
from acatool.training.loop import run_briefly
from acatool.training.precise_norm import recompute_statistics
from acatool.training.setup import Job
from acatool.training.teacher.distillation import DistillationTargets
from acatool.training.train import training_step

VALIDATION_EVERY = 5
NORM_IMAGES = 512


class ShortTrainer:
    """Each is from scratch, with the whole schedule: half of a long one says little."""

    def __init__(self, job: Job[TrainingRecipe]) -> None:
        self.job, data = job, job.setup.data
        if data.validation is None:
            self.train, self.validation = hold_out(data.train, VALIDATION_EVERY, job.setup.seed)
        else:
            self.train, self.validation = data.train, data.validation

    @property
    def steps_in_an_epoch(self) -> int:
        return max(self.job.setup.images_in_an_epoch(self.train) // self.job.recipe.batch_size, 1)

    @cached_property
    def lesson(self) -> DistillationTargets | None:
        """Its head knows no label of the validation images."""
        teacher = self.job.setup.teacher
        return teacher.targets(self.train) if teacher else None

    def __call__(self, name: str, plan: Plan, epochs: int) -> Rung:
        setup, recipe = self.job.setup, customised(self.job.recipe, {"epochs": epochs})
        job = replace(self.job, recipe=recipe, shape=plan.shape)
        step = training_step(job, plan, lesson=self.lesson)
        batches = job.batches(self.lesson.images if self.lesson else self.train, recipe.cutout)
        run_briefly(name, step, batches, epochs, setup.seed)
        step.finish()
        recompute_statistics(step, batches, setup.seed, NORM_IMAGES)
        for statistic in step.net.buffers():
            ranks.follow_leader(statistic)
        with seeded(setup.device, setup.seed):
            scores = score(in_torch(step.net, setup.device), self.validation, shared=True)
        if not math.isfinite(scores.loss):
            return Rung(epochs, 0, None)
        if not recipe.balance:
            return Rung(epochs, scores.accuracy, scores.loss)
        labels = scores.labels.cpu()
        by_label = [scores.losses[labels == label].mean().item() for label in labels.unique()]
        balanced = by_class(scores, setup.data.classes).balanced_accuracy
        return Rung(epochs, balanced, sum(by_label) / len(by_label))
