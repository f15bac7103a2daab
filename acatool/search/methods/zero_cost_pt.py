"""Zero-Cost-PT (Xiang et al., 2023): DARTS-PT's decisions, untrained and by NASWOT's score."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from acatool.genotype.model import Genotype
from acatool.nets.cells.target import build
from acatool.search.methods.darts_pt import Score, projected
from acatool.search.methods.table import register_method
from acatool.search.model import Searched

JITTER = 1e-6  # two equal images would make the determinant 0


@torch.no_grad()
def naswot(net: nn.Module, run: Callable[[], object]) -> float:
    """Return log |det K|. K(i, j) counts the ReLU inputs on whose sign images i and j agree."""
    agreements: list[Tensor] = []

    def count(_: nn.Module, inputs: Any) -> None:
        signs = torch.where(inputs[0].flatten(1) > 0, 1.0, -1.0)
        agreements.append(((signs @ signs.T).double() + signs.shape[1]) / 2)

    with ExitStack() as hooks:
        for module in net.modules():
            if isinstance(module, nn.ReLU):
                hooks.enter_context(module.register_forward_pre_hook(count))
            elif isinstance(module, nn.BatchNorm2d):  # a fresh one in evaluation changes nothing
                hooks.enter_context(module.register_forward_hook(lambda _, given, __: given[0]))
        run()
    kernel = torch.stack(agreements).sum(0)
    kernel.diagonal().add_(JITTER)
    return float(kernel.slogdet().logabsdet)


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
