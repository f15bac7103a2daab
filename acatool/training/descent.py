"""The gradient step on a network's weights, which every kind of run takes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from acatool.training.recipes import Recipe


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def descend(optimiser: torch.optim.Optimizer, clip: float) -> None:
    """Apply the gradients that the optimiser's parameters hold, and clear them."""
    if clip:
        nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], clip, foreach=True)
    optimiser.step()
    optimiser.zero_grad()


class WeightDescent:
    """Fused SGD on a recipe's schedule. The rate is a tensor, so a captured step sees it change."""

    def __init__(self, net: nn.Module, recipe: Recipe) -> None:
        self.net, self.recipe, self.weights = net, recipe, list(net.parameters())
        self.rate = torch.tensor(recipe.learning_rate, device=self.weights[0].device)
        self.optimiser = torch.optim.SGD(
            self.weights, self.rate, recipe.momentum, weight_decay=recipe.weight_decay, fused=True
        )

    def schedule(self, position: float) -> None:
        self.rate.fill_(self.recipe.rate_at(position))

    def minimise(self, loss: Tensor) -> None:
        torch.autograd.backward(loss)
        descend(self.optimiser, self.recipe.gradient_clip)

    def state_dict(self) -> dict[str, Any]:
        return {"net": self.net.state_dict(), "optimiser": self.optimiser.state_dict()["state"]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.net.load_state_dict(state["net"])
        restore_moments(self.optimiser, state["optimiser"])
        self.optimiser.param_groups[0]["lr"] = self.rate  # loading put a copy there


def restore_moments(optimiser: torch.optim.Optimizer, moments: Mapping[int, Any]) -> None:
    """Checkpoints hold no optimiser options: they follow from the recipe and from the device."""
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
