"""What follows the last epoch: measuring batch norm again, and fitting a temperature."""

import math
from itertools import islice
from typing import Any

import torch
from torch import nn

from acatool import ranks
from acatool.config.recipe import TrainingRecipe
from acatool.console import warn
from acatool.data.batches import Batches
from acatool.data.images import Images, held_one_in
from acatool.data.seen import SeenImages, apart_from
from acatool.data.splits import Data, split_by_members
from acatool.evaluation.calibration import calibrate
from acatool.evaluation.scoring import Scores, in_torch, require_finite, score
from acatool.nets.classifier import Classifier
from acatool.seeds import seeded
from acatool.store.model import Calibration
from acatool.training.job import Job
from acatool.training.step import TrainingStep

NORM_IMAGES = 8192
# A temperature is one number, so a few hundred images do.
CALIBRATION_EVERY, LEAST_IMAGES, MOST_IMAGES, MOST_OF_VALIDATION = 12, 16, 500, 5000


@torch.no_grad()
def recompute_statistics(
    step: TrainingStep, batches: Batches, seed: int, images: int | None = None
) -> None:
    """Measure the running statistics again for the final weights, over at most one epoch.

    They are a moving average, and lag behind the weights. After a short run they still hold much
    of their first values, and the net tests far worse than it trained. Frozen norms are left.
    """
    modules = step.optimiser.net.modules()
    norms = [each for each in modules if isinstance(each, nn.BatchNorm2d) and each.training]
    if not norms:
        return
    momenta = [norm.momentum for norm in norms]
    batches.epoch = 0  # the same flips, whether or not this process ran the epochs
    with seeded(batches.device, seed):
        shown = islice(batches, max((images or NORM_IMAGES) // batches.batch_size, 1))
        for count, (pixels, _) in enumerate(shown, 1):
            for norm in norms:
                norm.momentum = 1 / count  # which makes it a plain average
            step.show(pixels)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum


def _take_leaders_statistics(net: Classifier) -> None:
    for statistic in net.buffers():
        ranks.follow_leader(statistic)


def score_on(job: Job[Any], net: Classifier, images: Images) -> Scores:
    """Score the leader's net on some images, which the ranks share among them."""
    _take_leaders_statistics(net)
    with seeded(job.device, job.seed):
        return score(in_torch(net, job.device), images, shared=True)


def keep_the_better(job: Job[Any], net: Classifier, first: Classifier, images: Images) -> None:
    """Go back to the `first` weights if they are clearly better on images that have not trained."""
    before, after = (score_on(job, each, images).right for each in (first, net))
    lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
    if lost - gained > math.sqrt(lost + gained):
        net.load_state_dict(first.state_dict())
        warn(
            f"fine-tuning lost {lost - gained:,} of {len(images):,} validation images, so the net "
            "keeps the weights that it began with."
        )


def _unseen_validation(data: Data, past: SeenImages) -> Images | None:
    if data.validation is None:
        return None
    fresh = data.validation.select(~past.has_trained_on(data.validation))
    own = apart_from(fresh, data.train, data.open_test().images)
    if len(own) < LEAST_IMAGES:
        return None
    return own.select(slice(None, None, math.ceil(len(own) / MOST_OF_VALIDATION)))


def calibration_split(job: Job[TrainingRecipe], past: SeenImages) -> tuple[Images, Images | None]:
    """Return the images that train, and those that fit the temperature, if there are enough.

    These are the val split's, or else a few of the training images. None of them has taught
    the weights that the training starts from, though it may have calibrated them in the `past`.
    """
    train = job.data.train
    if not job.recipe.calibrate:
        return train, None
    if validation := _unseen_validation(job.data, past):
        return train, validation
    members = job.stored_splits.get("calibration")
    if members is None:
        every = max(CALIBRATION_EVERY, len(train) // MOST_IMAGES)
        held = held_one_in(train, every, job.seed, of_every_class=False)
        held = held & ~past.has_trained_on(train) | past.has_calibrated_on(train)
        drawn = train.select(held)
        if train.all_clusters is None:  # else the draw has kept all copies together
            drawn = apart_from(drawn, train.select(~held))
        members = drawn.members()
    return split_by_members(train, members) if len(members) >= LEAST_IMAGES else (train, None)


@torch.no_grad()
def fold_temperature(job: Job[TrainingRecipe], net: Classifier, images: Images) -> Calibration:
    """Fit a temperature and divide the classifier's weights by it, so it holds in any runtime."""
    _take_leaders_statistics(net)
    members = in_torch(net, job.device)
    with seeded(job.device, job.seed):
        logits = torch.cat([members(pixels)[:, 0] for pixels, _ in images.chunks()])
    require_finite(logits)
    calibration = ranks.on_leader(lambda: calibrate(logits, images.labels))
    for parameter in net.classifier().parameters():
        parameter.div_(calibration.temperature)
    return calibration
