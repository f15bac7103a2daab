"""DARTS's second-order gradient of α (its eq. 7 and 8)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from acatool.training.optimiser import Measured

RADIUS = 0.01  # how far the finite difference moves the weights

Tensors = Sequence[Tensor]
Gradient = Callable[[Tensors], Measured]  # of one loss at the current weights, by these tensors


def unrolled_gradient(
    weights: Tensors,
    alphas: Tensors,
    *,
    training: Gradient,
    validation: Gradient,
    precise_training: Gradient,
    drift: Tensors,
    rate: Tensor | float,
    radius: float = RADIUS,
) -> Measured:
    """Return α's gradient of the validation loss after one trial step, and its metrics.

    `drift` is what SGD adds to the gradient: momentum and weight decay. `precise_training` must
    resolve tiny changes of the weights, and draw the same random numbers each time.
    """
    values = [weight.detach() for weight in weights]
    start = torch._foreach_mul(values, 1)  # copies, in one launch

    def move(direction: Tensors, length: Tensor | float) -> None:
        shifts = [length * part for part in direction]
        torch._foreach_copy_(values, torch._foreach_add(start, shifts))

    try:
        slopes, _ = training(weights)
        move(torch._foreach_add(list(slopes), list(drift)), -rate)
        gradients, metrics = validation([*alphas, *weights])
        direct, direction = gradients[: len(alphas)], gradients[len(alphas) :]
        epsilon = radius / torch.nn.utils.get_total_norm(direction).clamp(min=1e-30)
        move(direction, epsilon)
        ahead, _ = precise_training(alphas)
        move(direction, -epsilon)
        behind, _ = precise_training(alphas)
    finally:
        torch._foreach_copy_(values, start)
    found = [
        own - rate * (plus - minus) / (2 * epsilon)
        for own, plus, minus in zip(direct, ahead, behind, strict=True)
    ]
    return found, metrics
