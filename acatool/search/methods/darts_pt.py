"""DARTS-PT (Wang et al., 2021) and Zero-Cost-PT (Xiang et al., 2023): selection by perturbation.

DARTS-PT keeps what a trained super-net's accuracy misses most, and Zero-Cost-PT what an untrained
one's NASWOT score does.

First each edge is left one operation, and then each node two edges. A decision is made in each
kind of cell, the normal one first. `scores` notes what the loss of each kept operation cost.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.genotype.model import Genotype
from acatool.nets.cells.target import build
from acatool.search.methods.table import register_method
from acatool.search.model import Searched
from acatool.search.scores import log_det_of_signs

EDGES_PER_NODE = 2
LEAST_STRENGTH = 0.01  # of an operation that was not missed at all

Score = Callable[[Tensor], float]  # of the super-net under a table of weights; more is better


def _without(weights: Tensor, *place: int) -> Tensor:
    """Return the weights with one place set to 0. The rest is not renormalised."""
    changed = weights.clone()
    changed[place] = 0
    return changed


def _open_edges(searched: Searched, cell: int) -> list[int]:
    return [row for row in range(len(searched.edges)) if not searched.scores[cell, row].any()]


def _rows_into(searched: Searched, cell: int, state: int) -> list[int]:
    rows = (row for row, (_, target) in enumerate(searched.edges) if target == state)
    return [row for row in rows if searched.kept[cell, row].any()]


def _open_nodes(searched: Searched, cell: int) -> list[int]:
    if searched.keeps_every_edge:
        return []
    states = sorted({state for _, state in searched.edges})
    return [each for each in states if len(_rows_into(searched, cell, each)) > EDGES_PER_NODE]


def _decide_edge(searched: Searched, cell: int, row: int, score: Score) -> None:
    weights, ops = searched.weights(), searched.operations[cell][row]
    unkept = () if searched.keeps_every_edge else ("none",)
    columns = [column for column, op in enumerate(ops) if op not in unkept]
    left = {column: score(_without(weights, cell, row, column)) for column in columns}
    most_missed = min(left, key=left.__getitem__)
    searched.scores[cell, row, most_missed] = max(score(weights) - left[most_missed], 1e-30)
    searched.kept[cell, row] = searched.scores[cell, row] > 0


def _decide_node(searched: Searched, cell: int, state: int, score: Score) -> None:
    while len(_rows_into(searched, cell, state)) > EDGES_PER_NODE:
        rows = _rows_into(searched, cell, state)
        left = {row: score(_without(searched.weights(), cell, row)) for row in reversed(rows)}
        searched.kept[cell, max(left, key=left.__getitem__)] = 0


def _decisions_left(searched: Searched) -> int:
    return len(_open_edges(searched, 0)) + len(_open_nodes(searched, 0))


@torch.no_grad()
def _decide(searched: Searched, new_score: Callable[[Searched], Score]) -> None:
    """Make one decision in each kind of cell. Its candidates are all scored on the same images."""
    for cell in range(len(searched.operations)):
        rows = _open_edges(searched, cell)
        decide = _decide_edge if rows else _decide_node
        choices = rows or _open_nodes(searched, cell)
        choice = choices[int(torch.randint(len(choices), ()))]
        decide(searched, cell, choice, new_score(searched))


def projected(searched: Searched, new_score: Callable[[Searched], Score]) -> Genotype:
    """Make the remaining decisions, and return the genotype.

    Its strengths are what each kept operation's removal cost, as shares of the greatest cost.
    """
    while _decisions_left(searched):
        _decide(searched, new_score)
    lost = searched.scores * searched.kept
    return searched.derive((lost / lost.max()).clamp(min=LEAST_STRENGTH) * searched.kept)


def accuracy(searched: Searched) -> Score:
    """Return a score by accuracy. The loss breaks ties: it adds less than one image's worth."""
    batches = list(searched.batches(searched.recipe.scoring_batches))
    labels = torch.cat([labels for _, labels in batches])

    def score(weights: Tensor) -> float:
        logits = torch.cat([searched.logits(images, weights) for images, _ in batches])
        right = (logits.argmax(1) == labels).sum().item()
        return (right + 1 / (2 + F.cross_entropy(logits, labels).item())) / len(labels)

    return score


def decide_when_due(searched: Searched) -> None:
    """Spread the decisions evenly over the tuning epochs, from the first to the last."""
    recipe = searched.recipe
    of_nodes = 0 if searched.keeps_every_edge else recipe.nodes - 1  # not of the first
    total = len(searched.edges) + of_nodes
    tuned = searched.epoch - (recipe.all_epochs - recipe.tuning_epochs)
    if tuned < 0:
        return
    due = 1 + tuned * (total - 1) // max(recipe.tuning_epochs - 1, 1)
    while _decisions_left(searched) > max(total - due, 0):
        _decide(searched, accuracy)


def select(searched: Searched) -> Genotype:
    """Finish the projection by accuracy."""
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


def naswot(net: nn.Module, run: Callable[[], object]) -> float:
    """Return the NASWOT score as in evaluation, where a fresh batch norm changes nothing."""
    with ExitStack() as hooks:
        for module in net.modules():
            if isinstance(module, nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_hook(lambda _, given, __: given[0]))
        return log_det_of_signs(net, run)


def on_one_batch(searched: Searched) -> Score:
    """Return a score by NASWOT on one new batch."""
    images, _ = next(searched.batches())
    return lambda weights: naswot(searched.net, partial(searched.logits, images, weights))


def best_projection(searched: Searched) -> Genotype:
    """Project several times, and return the genotype whose fresh net scores highest."""
    found = []
    for _ in range(searched.recipe.projections):
        searched.kept.fill_(1)
        searched.scores.zero_()
        found.append(projected(searched, on_one_batch))
    batches = [images for images, _ in searched.batches(searched.recipe.scoring_batches)]

    def score(genotype: Genotype) -> float:
        shape: dict[str, Any] = searched.shape.to_dict() | {"allocation": "none"}
        net = build(genotype, **shape).to(searched.alpha.device)
        net.load_state_dict({"mean": searched.net.mean, "std": searched.net.std}, strict=False)
        return sum(naswot(net, partial(net, images)) for images in batches)

    return max(found, key=score)


register_method(
    "zero-cost-pt",
    summary="Zero-Cost-PT: no training; each edge keeps what the NASWOT score misses most",
    settings={"space": "no-none", "trains": False, "sparse": True},
    paper={"projections": 10, "scoring_batches": 100},
    quick={"cells": 3, "projections": 2, "scoring_batches": 4},
    nb201_quick={"cells": 8},
    select=best_projection,
)
