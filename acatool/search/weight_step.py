"""The weights' step, as a method that replaces it gets to see it."""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from acatool.data.batches import Batch
from acatool.kernels.precision import full_precision
from acatool.seeds import forked_random
from acatool.training.optimiser import Metrics, gradients

if TYPE_CHECKING:
    from acatool.search.bilevel import BilevelStep


class Gradients(NamedTuple):
    """Of the training loss."""

    weights: list[Tensor]
    mixes: Tensor  # cells × edges × operations


class WeightStep:
    """One batch. Each cell has its own copy of the mix, so that their gradients stay apart."""

    def __init__(self, step: "BilevelStep", batch: Batch) -> None:
        self._step, self._batch = step, batch
        self.progress, self.weights = step.progress, step.optimiser.weights
        self.kinds = [cell.kind for cell in step.net.mixing]  # each cell's table of α
        tables = step.mix(perturbed=True).detach()
        self.mixes = torch.stack([tables[kind] for kind in self.kinds])
        self.metrics: Metrics = {}  # of the first pass

    def gradients(self, mixes: Tensor | None = None) -> Gradients:
        """One pass, by default with `self.mixes`. It is in float32, so that passes can be told
        apart by small differences, and each pass of a step draws the same random numbers."""
        step = self._step
        given = (self.mixes if mixes is None else mixes).detach().requires_grad_()
        measure = partial(step.loss, strengths=given, precision="float32", by_cell=True)
        wanted = [*self.weights, given]
        same_draws = forked_random(step.device) if step.recipe.draws_in_a_pass else nullcontext()
        with same_draws, full_precision():
            (*of_weights, of_mixes), metrics = gradients(
                measure, self._batch, wanted, step.recipe.accumulate
            )
        self.metrics = self.metrics or metrics
        return Gradients(of_weights, of_mixes)
