"""GDAS (Dong and Yang, 2019): in each pass an edge draws one operation, and runs only that."""

import torch.nn.functional as F
from torch import Tensor

from acatool.genotype.model import Cell, Edge, Genotype
from acatool.search.methods.table import register_method
from acatool.search.model import Progress, Searched

FIRST_TEMPERATURE, LAST_TEMPERATURE = 10, 0.1


def draw(alpha: Tensor, progress: Progress) -> Tensor:
    """Return 1 for the drawn operation, with the gradient of its Gumbel-softmax probability."""
    done = (progress.epoch / max(progress.epochs - 1, 1)).clamp(max=1)
    temperature = FIRST_TEMPERATURE + (LAST_TEMPERATURE - FIRST_TEMPERATURE) * done
    gumbel = -alpha.new_empty(alpha.shape).exponential_().clamp(min=1e-30).log()
    probabilities = ((alpha.log_softmax(-1) + gumbel) / temperature).softmax(-1)
    drawn = F.one_hot(probabilities.argmax(-1), alpha.shape[-1])
    return drawn * (1 + (probabilities - probabilities.detach()))


def two_best(searched: Searched) -> Genotype:
    """Keep each node's two strongest operations. Unlike in DARTS, both may read the same state."""
    if searched.keeps_every_edge:
        return searched.derive()
    cells = []
    for table, names in zip(searched.strengths().tolist(), searched.operations, strict=True):
        offers: dict[int, list[Edge]] = {}
        for (source, state), row, ops in zip(searched.edges, table, names, strict=True):
            node = offers.setdefault(state, [])
            for op, probability in zip(ops, row, strict=True):
                if op != "none":
                    node.append(Edge(op, source, float(f"{max(probability, 1e-45):.6g}")))
        ranked = (sorted(node, key=lambda edge: -(edge.strength or 0)) for node in offers.values())
        cells.append(Cell(tuple(tuple(node[:2]) for node in ranked), tuple(offers)))
    normal, reduce = cells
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
