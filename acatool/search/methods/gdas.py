"""GDAS (Dong and Yang, 2019): in each pass an edge draws one operation, and runs only that."""

import torch.nn.functional as F
from torch import Tensor

from acatool.genotype.model import Edge, Genotype, Node, joining_all
from acatool.search.methods.table import register_method
from acatool.search.model import Progress, Searched, offers, strength_of

FIRST_TEMPERATURE, LAST_TEMPERATURE = 10, 0.1


def draw(alpha: Tensor, progress: Progress) -> Tensor:
    """Return 1 for the drawn operation, with the gradient of its Gumbel-softmax probability."""
    done = (progress.epoch / max(progress.epochs - 1, 1)).clamp(max=1)
    temperature = FIRST_TEMPERATURE + (LAST_TEMPERATURE - FIRST_TEMPERATURE) * done
    gumbel = -alpha.new_empty(alpha.shape).exponential_().clamp(min=1e-30).log()
    probabilities = ((alpha.log_softmax(-1) + gumbel) / temperature).softmax(-1)
    drawn = F.one_hot(probabilities.argmax(-1), alpha.shape[-1])
    return drawn * (1 + (probabilities - probabilities.detach()))


def _two_strongest(edges: list[list[Edge]]) -> Node:
    ops = [edge for ranked in edges for edge in ranked if edge.op != "none"]
    return tuple(sorted(ops, key=strength_of, reverse=True)[:2])


def two_best(searched: Searched) -> Genotype:
    """Keep each node's two strongest operations. Unlike in DARTS, both may read the same state."""
    if searched.keeps_every_edge:
        return searched.derive()
    normal, reduce = (joining_all(map(_two_strongest, offers(searched, kind))) for kind in (0, 1))
    return Genotype(normal, reduce, searched.recipe.allocation)


register_method(
    "gdas",
    summary="GDAS: each edge runs one operation, drawn by the Gumbel softmax",
    settings={"sparse": True, "cells": 6, "nesterov": True, "weight_decay": 5e-4},
    paper={"epochs": 250, "batch_size": 256},
    quick={"epochs": 20},
    nb201={"cells": 17, "epochs": 250},
    nb201_quick={"cells": 8},
    mix=draw,
    select=two_best,
)
