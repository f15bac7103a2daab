"""The search step: α learns from a validation batch, then the weights from a training batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.data.batches import Batch
from acatool.nets.fan import Mix
from acatool.nets.supernet import SuperNet
from acatool.search.architecture import Architecture
from acatool.search.recipe import SearchRecipe
from acatool.search.unrolled import unrolled_gradient
from acatool.training.descent import (
    Figures,
    WeightDescent,
    accuracy,
    descend,
    gradients,
    restore_moments,
)
from acatool.training.devices import autocast, forked_random, full_precision

ALPHA_BETAS = (0.5, 0.999)


@contextmanager
def _learning_only(wanted: Sequence[Tensor], among: Sequence[Tensor]) -> Iterator[None]:
    """Autograd then neither computes the other gradients nor keeps what they would need."""
    chosen = set(map(id, wanted))
    try:
        for tensor in among:
            tensor.requires_grad_(id(tensor) in chosen)
        yield
    finally:
        for tensor in among:
            tensor.requires_grad_(True)


class BilevelStep:
    """One stage of a search: a super-net, its α, and their optimisers."""

    def __init__(self, net: SuperNet, recipe: SearchRecipe, device: torch.device) -> None:
        self.net, self.recipe, self.device = net.to(device), recipe, device
        self.descent = WeightDescent(net, recipe)
        self.architecture = Architecture(net.space, edge_normalisation=recipe.edge_normalisation)
        self.alphas = list(self.architecture.to(device).parameters())
        self.alpha_optimiser = torch.optim.Adam(
            self.alphas,
            recipe.alpha_learning_rate,
            ALPHA_BETAS,
            weight_decay=recipe.alpha_weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.auxiliary_skip = torch.ones((), device=device)
        self.skip_dropout = torch.zeros((), device=device) if recipe.skip_dropout else None
        self.learns_alpha = True

    def schedule(self, stage: int, position: float) -> None:
        self.descent.schedule(position)
        self.learns_alpha = self.recipe.learns_alpha_in(int(position))
        self.auxiliary_skip.fill_(self.recipe.auxiliary_skip_in(int(position)))
        if self.skip_dropout is not None:
            self.skip_dropout.fill_(self.recipe.skip_dropout_in(stage, int(position)))

    def measure(self, batch: Batch, precision: str | None = None) -> tuple[Tensor, Figures]:
        images, labels = batch
        strengths, edge_weights = self.architecture()
        mix = Mix(strengths, edge_weights, self.auxiliary_skip, self.skip_dropout)
        with autocast(self.device, precision or self.recipe.precision):
            logits = self.net(images, mix)
        loss = F.cross_entropy(logits.to(strengths.dtype), labels)
        return loss, {"loss": loss.detach(), "accuracy": accuracy(logits, labels)}

    def _gradients(
        self, batch: Batch, wanted: Sequence[Tensor], precision: str | None = None
    ) -> tuple[Sequence[Tensor], Figures]:
        with _learning_only(wanted, [*self.alphas, *self.descent.weights]):
            measure = partial(self.measure, precision=precision)
            return gradients(measure, batch, wanted, self.recipe.accumulate)

    def alpha_gradient(
        self, training: Batch, validation: Batch
    ) -> tuple[Sequence[Tensor], Figures]:
        if self.recipe.order == 1:
            return self._gradients(validation, self.alphas)
        figures: Figures = {}

        def of_validation(wanted: Sequence[Tensor]) -> Sequence[Tensor]:
            found, measured = self._gradients(validation, wanted)
            figures.update(measured)
            return found

        def precisely(wanted: Sequence[Tensor]) -> Sequence[Tensor]:
            with forked_random(self.device), full_precision():
                return self._gradients(training, wanted, "float32")[0]

        found = unrolled_gradient(
            self.descent.weights,
            self.alphas,
            training=lambda wanted: self._gradients(training, wanted)[0],
            validation=of_validation,
            precise_training=precisely,
            drift=self.descent.drift(),
            rate=self.descent.rate,
        )
        return found, figures

    def __call__(self, *batches: Batch) -> Figures:
        training, validation = batches
        splits = {}
        if self.learns_alpha:
            found, splits["validation"] = self.alpha_gradient(training, validation)
            for alpha, gradient in zip(self.alphas, found, strict=True):
                alpha.grad = gradient.contiguous()
            descend(self.alpha_optimiser, self.recipe.alpha_gradient_clip)
        with _learning_only((), self.alphas):
            splits = {"train": self.descent.minimise(self.measure, training), **splits}
        return {f"{split}_{k}": v for split, figures in splits.items() for k, v in figures.items()}

    def state_dict(self) -> dict[str, Any]:
        moments = self.alpha_optimiser.state_dict()["state"]
        tables = self.architecture.state_dict()
        return {**self.descent.state_dict(), "architecture": tables, "alpha_optimiser": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.descent.load_state_dict(state)
        self.architecture.load_state_dict(state["architecture"])
        restore_moments(self.alpha_optimiser, state["alpha_optimiser"])
