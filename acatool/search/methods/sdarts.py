"""SDARTS-RS (Chen and Hsieh, 2020): the weights learn under randomly shaken strengths."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.search.methods.table import register_method
from acatool.search.model import Progress

FIRST_RADIUS, LAST_RADIUS = 0.03, 0.3


def shake(weights: Tensor, progress: Progress) -> Tensor:
    """Add uniform noise of a growing radius, and make each edge's weights sum to 1 again."""
    radius = FIRST_RADIUS + (LAST_RADIUS - FIRST_RADIUS) * progress.epoch / progress.epochs
    shaken = weights + radius * (2 * torch.rand_like(weights) - 1)
    clamped = shaken.clamp(0, 1)
    is_empty = clamped.sum(-1, keepdim=True) == 0
    repaired = clamped + is_empty * F.one_hot(shaken.argmax(-1), weights.shape[-1])
    return repaired / repaired.sum(-1, keepdim=True)


register_method(
    "sdarts",
    summary="SDARTS-RS: DARTS with random noise on the strengths in the weight step",
    settings={"space": "no-none"},
    perturb=shake,
)
