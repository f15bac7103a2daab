"""Precise batch norm: the running statistics, measured again for the final weights.

They are a moving average over the steps, and so lag behind the weights. After a short run they
still hold much of their first values, and the net tests far worse than it trained.
"""

from itertools import islice

import torch
from torch import nn

from acatool.data.batches import Batches
from acatool.seeds import seeded
from acatool.training.step import TrainingStep

IMAGES = 8192


@torch.no_grad()
def recompute_statistics(
    step: TrainingStep, batches: Batches, seed: int, most: int = IMAGES
) -> None:
    """As plain averages over training batches, for one epoch at most. Frozen norms are left."""
    modules = step.optimiser.net.modules()
    norms = [each for each in modules if isinstance(each, nn.BatchNorm2d) and each.training]
    momenta = [norm.momentum for norm in norms]
    batches.epoch = 0  # the same flips, whether or not this process ran the epochs
    with seeded(batches.device, seed):
        shown = islice(batches, max(most // batches.batch_size, 1))
        for count, (images, _) in enumerate(shown, 1):
            for norm in norms:
                norm.momentum = 1 / count
            step.show(images)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
