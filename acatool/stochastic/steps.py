"""The steps that NSA hands the loop: with all labels, or with few."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.data.batches import Batch, Batches
from acatool.data.splits import Images
from acatool.stochastic.ensemble import ensemble_of
from acatool.stochastic.network import StochasticNet
from acatool.stochastic.recipe import StochasticRecipe
from acatool.training.descent import Figures, WeightDescent, accuracy
from acatool.training.devices import autocast, seeded
from acatool.training.loop import STOP
from acatool.training.runs import Record
from acatool.training.scoring import score, torch_classifier

VALIDATION_PASSES = 5


class StochasticStep:
    def __init__(self, net: StochasticNet, recipe: StochasticRecipe, device: torch.device) -> None:
        self.net, self.recipe, self.device = net.to(device), recipe, device
        self.descent = WeightDescent(net, recipe)
        self.variant = "train" if recipe.cuda_graph else None

    def schedule(self, position: float) -> None:
        self.descent.schedule(position)

    def shared_draw(self) -> Tensor | None:
        """Vanilla NSA's one architecture holds for all pieces of a batch, on all ranks."""
        return None if self.recipe.per_example else ranks.follow_leader(self.net.draw(1))

    def heads(self, images: Tensor, shared: Tensor | None) -> list[Tensor]:
        choice = self.net.choose(self.net.draw(len(images)) if shared is None else shared)
        with autocast(self.device, self.recipe.precision):
            return [head.float() for head in self.net.heads(images, choice)]

    def supervised(self, heads: Sequence[Tensor], labels: Tensor) -> tuple[Tensor, Figures]:
        loss, *others = (F.cross_entropy(head[: len(labels)], labels) for head in heads)
        right = accuracy(heads[0][: len(labels)], labels)
        figures = {"train_loss": loss.detach(), "train_accuracy": right}
        return loss + self.recipe.auxiliary_weight * sum(others), figures

    def __call__(self, *batches: Batch) -> Figures:
        shared = self.shared_draw()
        return self.descent.minimise(
            lambda batch: self.supervised(self.heads(batch[0], shared), batch[1]), batches[-1]
        )

    def summary(self) -> Record:
        return {"learning_rate": self.descent.rate.item()}

    def state_dict(self) -> dict[str, Any]:
        return self.descent.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.descent.load_state_dict(state)


class TwoViews(Batches):
    """Each image is augmented twice, and the two lie one after the other along the channels."""

    def augmented(self, images: Tensor) -> Tensor:
        return torch.cat([super().augmented(images), super().augmented(images)], 1)


def ramp(done: float) -> float:
    return math.exp(-5 * (1 - min(done, 1)) ** 2)


class FewLabelsStep(StochasticStep):
    """Takes an unlabelled batch and a labelled one, and keeps the weights of its best epoch."""

    def __init__(
        self, net: StochasticNet, recipe: StochasticRecipe, device: torch.device, validation: Images
    ) -> None:
        super().__init__(net, recipe, device)
        self.validation, self.consistency = validation, torch.zeros((), device=device)
        self.best: dict[str, Any] = {"epoch": 0, "accuracy": -1.0, "loss": 0.0, "net": {}}
        self.epoch = 0

    def schedule(self, position: float) -> None:
        super().schedule(position)
        self.epoch, rising = math.floor(position) + 1, self.recipe.ramp * self.recipe.epochs
        self.consistency.fill_(self.recipe.consistency * ramp(position / rising if rising else 1))

    def measure(
        self, shared: Sequence[Tensor | None], batch: Sequence[Tensor]
    ) -> tuple[Tensor, Figures]:
        labelled, labels, unlabelled = batch
        first, second = torch.cat([labelled, unlabelled]).chunk(2, 1)
        with torch.no_grad():  # before the other pass, whose backward needs the statistics intact
            target = self.heads(second, shared[1])[0]
        heads = self.heads(first, shared[0])
        loss, figures = self.supervised(heads, labels)
        gap = F.mse_loss(heads[0], target)
        return loss + self.consistency * gap, figures | {"consistency_loss": gap.detach()}

    def __call__(self, *batches: Batch) -> Figures:
        if not self.recipe.consistency:  # unlabelled images must not even reach the batch norms
            return super().__call__(*batches)
        (unlabelled, _), labelled = batches
        shared = self.shared_draw(), self.shared_draw()
        return self.descent.minimise(partial(self.measure, shared), (*labelled, unlabelled))

    def summary(self) -> Record:
        for statistic in self.net.buffers():
            ranks.follow_leader(statistic)
        classify = torch_classifier(ensemble_of(self.net, passes=VALIDATION_PASSES), self.device)
        with seeded(self.device, self.epoch):
            found = score(classify, self.validation, shared=True)
        self.net.train()
        if (found.accuracy, -found.loss) > (self.best["accuracy"], -self.best["loss"]):
            weights = {name: t.clone() for name, t in self.net.state_dict().items()}
            figures = {"epoch": self.epoch, "accuracy": found.accuracy, "loss": found.loss}
            self.best = {**figures, "net": weights}
        stop = 0 < self.recipe.patience <= self.epoch - self.best["epoch"]
        figures = {"validation_loss": found.loss, "validation_accuracy": found.accuracy}
        return super().summary() | figures | {"best_epoch": self.best["epoch"], STOP: stop}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best": self.best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        weights = {name: t.to(self.device) for name, t in state["best"]["net"].items()}
        self.best = {**state["best"], "net": weights}
