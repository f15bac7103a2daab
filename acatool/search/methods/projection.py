"""Choosing by perturbation: what a super-net misses most, when it is taken away, is kept.

First each edge is left one operation, and then each node two edges. A decision is made in each
kind of cell, the normal one first. `scores` notes what the loss of each kept operation cost.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from acatool.genotype.model import Genotype
from acatool.search.searched import Searched

EDGES_PER_NODE = 2
LEAST_STRENGTH = 0.01  # of an operation that was not missed at all

Score = Callable[[Tensor], float]  # of the super-net under a table of weights; more is better


def _without(weights: Tensor, *place: int) -> Tensor:
    """The rest is not renormalised."""
    changed = weights.clone()
    changed[place] = 0
    return changed


def _any_of(choices: list[int]) -> int:
    return choices[int(torch.randint(len(choices), ()))]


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
    while len(rows := _rows_into(searched, cell, state)) > EDGES_PER_NODE:
        left = {row: score(_without(searched.weights(), cell, row)) for row in reversed(rows)}
        searched.kept[cell, max(left, key=left.__getitem__)] = 0


def all_decisions(searched: Searched) -> int:
    of_nodes = 0 if searched.keeps_every_edge else searched.recipe.nodes - 1  # not of the first
    return len(searched.edges) + of_nodes


def decisions_left(searched: Searched) -> int:
    return len(_open_edges(searched, 0)) + len(_open_nodes(searched, 0))


@torch.no_grad()
def decide(searched: Searched, new_score: Callable[[Searched], Score]) -> None:
    """The candidates of one decision are all scored on the same images."""
    for cell in range(len(searched.operations)):
        if rows := _open_edges(searched, cell):
            _decide_edge(searched, cell, _any_of(rows), new_score(searched))
        else:
            _decide_node(searched, cell, _any_of(_open_nodes(searched, cell)), new_score(searched))


def projected(searched: Searched, new_score: Callable[[Searched], Score]) -> Genotype:
    """After any decisions that are left. Strengths are shares of the greatest loss."""
    while decisions_left(searched):
        decide(searched, new_score)
    lost = searched.scores * searched.kept
    return searched.derive((lost / lost.max()).clamp(min=LEAST_STRENGTH) * searched.kept)
