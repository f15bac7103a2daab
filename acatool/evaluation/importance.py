"""What a trained net loses without one of its edges, and whether the strengths foretell that."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import combinations
from math import isnan, sqrt

import torch
from torch import Tensor

from acatool.console import progress
from acatool.data.images import Images
from acatool.evaluation.comparison import variance_of_mean
from acatool.evaluation.results import Z
from acatool.evaluation.scoring import Scores, in_torch, require_finite, score
from acatool.genotype.edits import EdgeName
from acatool.genotype.model import Genotype
from acatool.nets.cells.target import TargetNet
from acatool.plan.inspection import Agreement, Removal
from acatool.seeds import seeded

LEAST_RANKED = 3  # edges, for a rank correlation


@contextmanager
def without(net: TargetNet, name: EdgeName, *, only_refill: bool = False) -> Iterator[None]:
    """Zero an edge's output, or just its refilled channels, in every cell of its kind."""
    with ExitStack() as hooks:
        for edge in net.edges_by_name()[name]:
            kept = edge.widths[0] if only_refill else 0

            def zeroed(_module: object, _inputs: object, y: Tensor, kept: int = kept) -> Tensor:
                return torch.cat([y[:, :kept], torch.zeros_like(y[:, kept:])], 1)

            hooks.enter_context(edge.register_forward_hook(zeroed))
        yield


def _mean_and_interval(changes: Tensor, images: Images) -> tuple[float, tuple[float, float]]:
    """Return the mean of each image's change, with its 95% interval."""
    groups, mean = images.groups(), float(changes.mean())
    margin = Z * sqrt(variance_of_mean(changes.numpy(), None if groups is None else groups.numpy()))
    return mean, (mean - margin, mean + margin)


def _removal(whole: Scores, ablated: Scores, images: Images) -> Removal:
    loss = _mean_and_interval(ablated.losses - whole.losses, images)
    accuracy = _mean_and_interval(whole.right.double() - ablated.right.double(), images)
    return Removal(*loss, *accuracy)


def removals(
    net: TargetNet, images: Images, device: torch.device
) -> tuple[Scores, dict[EdgeName, Removal], dict[EdgeName, Removal]]:
    """Score the whole net, then the net without each edge, and then without each edge's refill."""
    members, edges = in_torch(net, device), net.edges_by_name()
    refilled = [name for name in edges if any(edge.refill is not None for edge in edges[name])]

    def scored() -> Scores:
        with seeded(device, 0):  # so that the noise operation draws the same in each pass
            scores = score(members, images)
        require_finite(scores.losses)
        return scores

    whole = scored()
    of_edges, of_refills = {}, {}
    with progress("importance", len(edges)) as advance:
        for name in edges:
            with without(net, name):
                of_edges[name] = _removal(whole, scored(), images)
            if name in refilled:
                with without(net, name, only_refill=True):
                    of_refills[name] = _removal(whole, scored(), images)
            advance()
    return whole, of_edges, of_refills


def agreement(genotype: Genotype, importances: Mapping[EdgeName, float]) -> Agreement | None:
    """Tell how well the strengths rank the importances, if the genotype has strengths."""
    from scipy.stats import spearmanr

    if not genotype.has_strengths:
        return None
    edges = genotype.named_edges()
    strengths = {name: edges[name].strength or 0 for name in importances}
    by_node = defaultdict(list)
    for name in importances:
        by_node[name.kind, name.state].append(name)
    pairs = [
        (strengths[first] - strengths[second]) * (importances[first] - importances[second])
        for node in by_node.values()
        for first, second in combinations(node, 2)
        if strengths[first] != strengths[second]
    ]
    spearman = p_value = None
    columns = list(strengths.values()), list(importances.values())
    if len(importances) >= LEAST_RANKED and all(len(set(each)) > 1 for each in columns):
        spearman, p_value = (None if isnan(each) else float(each) for each in spearmanr(*columns))
    return Agreement(spearman, p_value, len(pairs), sum(product > 0 for product in pairs))
