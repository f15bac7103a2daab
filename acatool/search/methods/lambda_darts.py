"""Λ-DARTS (Movahedi et al., 2023): the weights learn to make all cells want the same mix."""

import torch
from torch import Tensor

from acatool.search.methods.table import register_method
from acatool.search.model import WeightStep

RADIUS = 1e-4  # of the finite difference, over all cells


def alignment_gradient(of_mixes: Tensor) -> Tensor:
    """Return the gradient of Λ, the mean cosine over pairs of cells' gradients g, in each g."""
    g = of_mixes.flatten(1)  # cells × entries of the mix
    norms = g.norm(dim=1, keepdim=True).clamp(min=1e-30)
    u = g / norms
    total = u.sum(0)
    across = total - u * (u @ total)[:, None]  # (I − u uᵀ) Σ u
    pairs = max(len(g) * (len(g) - 1) / 2, 1)
    gradient: Tensor = across / (norms * pairs)
    return gradient.view_as(of_mixes)


def aligned(step: WeightStep) -> list[Tensor]:
    """Return the gradient of loss − λΛ, where Λ aligns the normal cells."""
    found = step.gradients()
    direction = torch.zeros_like(found.mixes)
    cells = [cell for cell, kind in enumerate(step.kinds) if kind == 0]
    directions = alignment_gradient(torch.stack([found.mixes[cell] for cell in cells]))
    for cell, own_direction in zip(cells, directions, strict=True):
        direction[cell] = own_direction
    epsilon = RADIUS / direction.norm().clamp(min=RADIUS)
    below = step.gradients(step.mixes - epsilon * direction).weights
    above = step.gradients(step.mixes + epsilon * direction).weights
    progress = step.progress
    weight = progress.settings["lambda_weight"] * progress.epoch / max(progress.epochs - 1, 1)
    differences = torch._foreach_mul(torch._foreach_sub(below, above), weight / (2 * epsilon))
    return list(torch._foreach_add(found.weights, differences))


register_method(
    "lambda-darts",
    summary="Λ-DARTS: the weights also align the cells' gradients of the mix",
    declares={"lambda_weight": 0.125},
    paper={"left_out": "none"},
    nb201={
        "left_out": (),
        "epochs": 100,
        "lambda_weight": 0.25,
        "alpha_learning_rate": 1e-4,
        "weight_decay": 3e-4,
        "nesterov": False,
    },
    weight_step=aligned,
)
