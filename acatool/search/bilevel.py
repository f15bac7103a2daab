"""The search step: α learns from a validation batch, then the weights from a training batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.data.batches import Batch
from acatool.genotype.derive import derive, rounded
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_dict
from acatool.genotype.structure import skip_share
from acatool.nets.supernet import SuperNet
from acatool.search.methods import SearchRecipe
from acatool.training.descent import WeightDescent, accuracy, descend, restore_moments
from acatool.training.devices import autocast
from acatool.training.runs import Record

ALPHA_SCALE, ALPHA_BETAS = 1e-3, (0.5, 0.999)


@contextmanager
def _frozen(weights: list[nn.Parameter]) -> Iterator[None]:
    """Autograd then neither computes these gradients nor keeps what they would need."""
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


class BilevelStep:
    def __init__(self, net: SuperNet, recipe: SearchRecipe, device: torch.device) -> None:
        self.net, self.recipe, self.device = net.to(device), recipe, device
        self.space = recipe.search_space
        self.descent = WeightDescent(net, recipe)
        table = (len(self.space.cells), len(self.space.normal), len(self.space.normal[0]))
        self.alpha = (ALPHA_SCALE * torch.randn(table)).to(device).requires_grad_()
        self.alpha_optimiser = torch.optim.Adam(
            [self.alpha],
            recipe.alpha_learning_rate,
            ALPHA_BETAS,
            weight_decay=recipe.alpha_weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.auxiliary_skip = torch.ones((), device=device)

    def schedule(self, position: float) -> None:
        self.descent.schedule(position)
        self.auxiliary_skip.fill_(self.recipe.auxiliary_skip_at(position))

    def _measure(self, batch: Batch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = batch
        strengths = alpha.softmax(-1)  # ACA eq. 1
        with autocast(self.device, self.recipe.precision):
            logits = self.net(images, strengths, self.auxiliary_skip)
        return F.cross_entropy(logits.float(), labels), accuracy(logits, labels)

    def __call__(self, *batches: Batch) -> dict[str, Tensor]:
        training, validation = batches
        with _frozen(self.descent.weights):
            validation_loss, validation_accuracy = self._measure(validation, self.alpha)
            torch.autograd.backward(validation_loss)
        descend(self.alpha_optimiser, clip=0)
        train_loss, train_accuracy = self._measure(training, self.alpha.detach())
        self.descent.minimise(train_loss)
        return {
            "train_loss": train_loss.detach(),
            "train_accuracy": train_accuracy,
            "validation_loss": validation_loss.detach(),
            "validation_accuracy": validation_accuracy,
        }

    def strengths(self) -> dict[str, list[list[float]]]:
        tables = self.alpha.detach().cpu().double().softmax(-1).tolist()
        return {
            kind: [list(map(rounded, row)) for row in table]
            for kind, table in zip(self.space.cells, tables, strict=True)
        }

    def genotype(self) -> Genotype:
        return derive(self.strengths(), self.space, self.recipe.allocation)

    def summary(self) -> Record:
        genotype = self.genotype()
        return {
            "learning_rate": self.descent.rate.item(),
            "skip_share": skip_share(genotype.normal),
            "operations": self.space.cells,
            "strengths": self.strengths(),
            "genotype": to_dict(genotype),
        }

    def state_dict(self) -> dict[str, Any]:
        moments = self.alpha_optimiser.state_dict()["state"]
        return {
            **self.descent.state_dict(),
            "alpha": self.alpha.detach(),
            "alpha_optimiser": moments,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.descent.load_state_dict(state)
        self.alpha.detach().copy_(state["alpha"])
        restore_moments(self.alpha_optimiser, state["alpha_optimiser"])
