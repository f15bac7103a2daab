"""Training a network of any architecture: in full into a run's folder, or briefly for a score."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace

from acatool import ranks
from acatool.config.recipe import TrainingRecipe, customised
from acatool.console import say
from acatool.data.images import Images
from acatool.evaluation.novelty import features_in_torch, write_familiar
from acatool.evaluation.results import DetailFiles, by_class
from acatool.evaluation.scoring import in_torch
from acatool.nets.backbone.net import BackboneNet
from acatool.nets.classifier import Architecture, Classifier
from acatool.seeds import seeded
from acatool.store.folder import RunFolder
from acatool.store.model import fingerprint
from acatool.store.timetable import ClockSchedule
from acatool.training.backbones import FromBackbone
from acatool.training.distillation import DistillationTargets, Teacher
from acatool.training.fine_tuning import Pretrained, freeze
from acatool.training.finishing import (
    fold_temperature,
    keep_the_better,
    recompute_statistics,
    score_on,
)
from acatool.training.initialisation import initialise
from acatool.training.job import Job
from acatool.training.loop import run_briefly, run_epochs
from acatool.training.step import ClassifierStep, DistillationStep
from acatool.training.testing import Trained, beside_teacher, save_and_test, write_result

TIMED_NORM_IMAGES, TRIAL_NORM_IMAGES = 2048, 512  # for precise batch norm, where time counts


Start = Pretrained | FromBackbone


def fresh_net(
    job: Job[TrainingRecipe],
    architecture: Architecture,
    start: Start | None = None,
    images: Images | None = None,
) -> Classifier:
    """Build a network with its first weights: the recipe's, or those that it goes on from.

    A `start` may fit a head to the `images`, by default to all that train.
    """
    with seeded(job.device, job.seed):
        net = architecture.build(auxiliary=job.recipe.auxiliary_weight > 0)
        initialise(net, job.recipe, job.data)
        if start:
            freeze(net, job.recipe.freeze)
            start.load_into(net, job, images or job.data.train)
        else:
            net.set_normalisation(*job.data.statistics)
    return net


def training_step(
    job: Job[TrainingRecipe], net: Classifier, targets: DistillationTargets | None = None
) -> ClassifierStep:
    """Return the step that trains a network on its labels, and on a teacher's targets if any."""
    with seeded(job.device, job.seed):
        if targets:
            step: ClassifierStep = DistillationStep(net, job.recipe, job.device, targets)
        else:
            step = ClassifierStep(net, job.recipe, job.device)
    step.log_shares = job.log_shares(job.data.train)
    return step


def train_fully(
    job: Job[TrainingRecipe],
    net: Classifier,
    images: Images,
    calibrating: Images | None,
    folder: RunFolder,
    *,
    teacher: Teacher | None,
    by_clock: ClockSchedule | None,
    details: DetailFiles,
) -> Trained:
    """Train on `images`, fit the temperature on the `calibrating` ones, and save and test."""
    recipe, targets = job.recipe, None
    if teacher:
        targets = teacher.targets(images)
        say(f"  a teacher on {len(targets.images):,} images, of which {len(images):,} have labels")
    first = deepcopy(net) if isinstance(net, BackboneNet) else None
    step = training_step(job, net, targets)
    batches = job.batches(targets.images if targets else images, recipe.cutout)
    run_epochs("train", step, [batches], recipe.epochs, job.seed, folder, by_clock=by_clock)
    step.finish()
    if recipe.precise_norm or recipe.average_over:
        recompute_statistics(step, batches, job.seed, TIMED_NORM_IMAGES if by_clock else None)
    if first and calibrating:
        keep_the_better(job, net, first, calibrating)
    calibration = fold_temperature(job, net, calibrating) if calibrating else None
    seen = job.data.seen.with_calibrating(calibrating)
    job = replace(job, data=replace(job.data, seen=seen))
    trained, _ = save_and_test(job, net, folder.path, details, calibration)
    features = features_in_torch(net, in_torch(net, job.device))
    with seeded(job.device, job.seed):
        ranks.on_leader(lambda: write_familiar(folder.path, features, images, fingerprint(net)))
    if teacher and targets:
        trained = beside_teacher(trained, teacher.accuracy(targets), job.data.train.size)
    return ranks.on_leader(lambda: write_result(trained))


@dataclass(frozen=True)
class Trial:
    """A short training, scored on validation images. Both figures are balanced if it was."""

    epochs: int
    accuracy: float
    loss: float | None  # None if it diverged


def train_briefly(
    job: Job[TrainingRecipe],
    architecture: Architecture,
    epochs: int,
    images: Images,
    validation: Images,
    targets: DistillationTargets | None,
    start: Start | None = None,
) -> Trial:
    """Train through a whole short schedule, since half of a long one says little, and score."""
    job = replace(job, recipe=customised(job.recipe, {"epochs": epochs}))
    step = training_step(job, fresh_net(job, architecture, start, images), targets)
    batches = job.batches(targets.images if targets else images, job.recipe.cutout)
    run_briefly("trial", step, batches, epochs, job.seed)
    step.finish()
    recompute_statistics(step, batches, job.seed, TRIAL_NORM_IMAGES)
    scores = score_on(job, step.net, validation)
    if not math.isfinite(scores.loss):
        return Trial(epochs, 0, None)
    if not job.recipe.balance:
        return Trial(epochs, scores.accuracy, scores.loss)
    labels = scores.labels.cpu()
    losses = [scores.losses[labels == label].mean().item() for label in labels.unique()]
    balanced = by_class(scores, job.data.classes).balanced_accuracy
    return Trial(epochs, balanced, sum(losses) / len(losses))
