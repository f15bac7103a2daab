"""DrNAS (Chen et al., 2021): α is a Dirichlet distribution, from which each pass draws its mix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.search.methods.table import register_method
from acatool.search.model import Progress, Searched

SURVIVORS = 4  # of each edge's operations, in the second half


def draw(alpha: Tensor, _: Progress) -> Tensor:
    """Draw each edge's mix from the Dirichlet distribution of concentration elu(α) + 1."""
    concentration = (F.elu(alpha) + 1).clamp(min=1e-6)
    return torch.distributions.Dirichlet(concentration, validate_args=False).rsample()


def prune_halfway(searched: Searched) -> None:
    """Keep each edge's strongest operations once half of the epochs have ended."""
    if searched.epoch == searched.recipe.epochs // 2 and not searched.keeps_every_edge:
        best = searched.alpha.argsort(descending=True)[..., :SURVIVORS]
        searched.kept.zero_().scatter_(-1, best, 1)


register_method(
    "drnas",
    summary="DrNAS: mixes by a draw from a Dirichlet distribution, on partial channels",
    settings={"space": "no-none", "shuffle": True},
    paper={
        "cells": 20,
        "channels": 36,
        "partial": 6,
        "learning_rate": 0.1,
        "final_learning_rate": 0,
        "alpha_learning_rate": 6e-4,
        "weights_only_epochs": 10,
    },
    quick={"cells": 8, "channels": 16, "partial": 4},
    nb201={"partial": 1, "shuffle": False, "epochs": 100, "weights_only_epochs": 0},
    nb201_quick={"partial": 1, "shuffle": False, "channels": 8},
    evaluation="drnas",
    mix=draw,
    prune=prune_halfway,
)
