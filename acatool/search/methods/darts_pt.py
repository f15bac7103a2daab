"""DARTS-PT (Wang et al., 2021): after DARTS, keep what the super-net's accuracy misses most."""

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.genotype.model import Genotype
from acatool.search.methods.projection import (
    Score,
    all_decisions,
    decide,
    decisions_left,
    projected,
)
from acatool.search.methods.table import register_method
from acatool.search.searched import Searched


def accuracy(searched: Searched) -> Score:
    """The loss breaks ties: it adds less than one image's worth."""
    batches = list(searched.batches(searched.recipe.scoring_batches))
    labels = torch.cat([labels for _, labels in batches])

    def score(weights: Tensor) -> float:
        logits = torch.cat([searched.logits(images, weights) for images, _ in batches])
        right = (logits.argmax(1) == labels).sum().item()
        return (right + 1 / (2 + F.cross_entropy(logits, labels).item())) / len(labels)

    return score


def decide_when_due(searched: Searched) -> None:
    """The decisions open the tuning epochs at even intervals, from the first to the last."""
    recipe, total = searched.recipe, all_decisions(searched)
    tuned = searched.epoch - (recipe.all_epochs - recipe.tuning_epochs)
    if tuned < 0:
        return
    due = 1 + tuned * (total - 1) // max(recipe.tuning_epochs - 1, 1)
    while decisions_left(searched) > max(total - due, 0):
        decide(searched, accuracy)


def select(searched: Searched) -> Genotype:
    return projected(searched, accuracy)


register_method(
    "darts-pt",
    summary="DARTS-PT: DARTS, and then one edge at a time keeps what accuracy misses most",
    settings={"space": "no-none"},
    paper={"tuning_epochs": 81},
    quick={"cells": 5, "tuning_epochs": 3, "scoring_batches": 4},
    nb201_quick={"cells": 8, "epochs": 4, "tuning_epochs": 2},
    prune=decide_when_due,
    select=select,
)
