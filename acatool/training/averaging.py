"""An exponential moving average of the weights, which is often better than their last values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class WeightAverage:
    """It forgets by the run's progress and not by steps, so it suits a schedule by the clock."""

    def __init__(self, weights: Sequence[Tensor], span: float) -> None:
        """`span` is the share of the run in which old values fall to 1/e."""
        self.weights, self.span = list(weights), span
        self.averages = [weight.detach().clone() for weight in weights]
        self.done = 0.0

    @torch.no_grad()
    def advance(self, done: float) -> None:
        """To this share of the run."""
        forgotten = -math.expm1((self.done - done) / self.span)
        torch._foreach_lerp_(self.averages, self.weights, max(forgotten, 0))
        self.done = done

    @torch.no_grad()
    def take(self) -> None:
        self.advance(1)
        torch._foreach_copy_(self.weights, self.averages)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": dict(enumerate(self.averages)), "done": self.done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for place, average in enumerate(self.averages):
            average.copy_(state["weights"][place])
        self.done = state["done"]
