"""NSA's training steps: with all labels, or with few."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.config.recipe import StochasticRecipe
from acatool.data.batches import Batch, Batches
from acatool.data.images import Images
from acatool.evaluation.scoring import in_torch, score
from acatool.kernels.backends import autocast
from acatool.nets.nsa.ensemble import ensemble_of
from acatool.nets.nsa.network import StochasticNet
from acatool.seeds import seeded
from acatool.store.files import Record
from acatool.training.loop import STOP
from acatool.training.optimiser import Metrics
from acatool.training.step import TrainingStep

VALIDATION_PASSES = 5


class StochasticStep(TrainingStep):
    """Trains under a random architecture for each image, or for each batch."""

    def __init__(self, net: StochasticNet, recipe: StochasticRecipe, device: torch.device) -> None:
        super().__init__(net, recipe, device)
        self.net, self.recipe = net, recipe
        self.shared: Tensor | None = None  # this step's architecture, if a batch shares one

    def draw_shared(self) -> Tensor | None:
        """Draw vanilla NSA's one architecture for all pieces of a batch, on all ranks."""
        return None if self.recipe.per_example else ranks.follow_leader(self.net.draw(1))

    def heads_under(self, shared: Tensor | None, images: Tensor) -> list[Tensor]:
        """Return the logits under the shared architecture, or else under one for each image."""
        index = self.net.draw(len(images)) if shared is None else shared
        with autocast(self.device, self.recipe.precision):
            return self.net.heads(images, self.net.choose(index))

    def heads(self, images: Tensor) -> list[Tensor]:
        return self.heads_under(self.shared, images)

    def show(self, images: Tensor) -> None:
        self.heads_under(self.draw_shared(), images)

    def __call__(self, *batches: Batch) -> Metrics:
        self.shared = self.draw_shared()
        return super().__call__(*batches)


class TwoViews(Batches):
    """Each image is augmented twice, and the two lie one after the other along the channels."""

    def augmented(self, images: Tensor, index: Tensor | None = None) -> Tensor:
        """Return both views. Each draws its own flip, even where the recipe alternates them."""
        return torch.cat([super().augmented(images), super().augmented(images)], 1)


def ramp(done: float) -> float:
    """Return the consistency loss's share of its full weight, which rises as a Gaussian."""
    return math.exp(-5 * (1 - min(done, 1)) ** 2)


class FewLabelsStep(StochasticStep):
    """Takes an unlabelled batch and a labelled one, and keeps the weights of its best epoch."""

    def __init__(
        self, net: StochasticNet, recipe: StochasticRecipe, device: torch.device, validation: Images
    ) -> None:
        super().__init__(net, recipe, device)
        self.validation = validation
        self.consistency = torch.zeros((), device=device)
        self.shared_by_target: Tensor | None = None
        self.best: dict[str, Any] = {"epoch": 0, "accuracy": -1.0, "loss": 0.0, "net": {}}
        self.epoch = 0

    def schedule(self, position: float) -> None:
        super().schedule(position)
        self.epoch = math.floor(position) + 1
        rising_epochs = self.recipe.ramp * self.recipe.epochs
        done = position / rising_epochs if rising_epochs else 1
        self.consistency.fill_(self.recipe.consistency * ramp(done))

    def measure_both(self, batch: Sequence[Tensor]) -> tuple[Tensor, Metrics]:
        """Return the labelled images' loss, plus the gap between the two views of all images."""
        labelled, labels, unlabelled = batch
        first_view, second_view = torch.cat([labelled, unlabelled]).chunk(2, 1)
        with torch.no_grad():  # before the other pass, whose backward needs the statistics intact
            target = self.heads_under(self.shared_by_target, second_view)[0]
        heads = self.heads(first_view)
        loss, metrics = self.loss([logits[: len(labels)] for logits in heads], labels)
        gap = F.mse_loss(heads[0].float(), target.float())
        return loss + self.consistency * gap, metrics | {"consistency_loss": gap.detach()}

    def __call__(self, *batches: Batch) -> Metrics:
        (unlabelled, _), labelled = batches
        if not self.recipe.consistency:  # unlabelled images must not even reach the batch norms
            return super().__call__(labelled)
        self.shared, self.shared_by_target = self.draw_shared(), self.draw_shared()
        return self.optimiser.minimise(self.measure_both, (*labelled, unlabelled))

    def summary(self) -> Record:
        """Validate, keep the weights if they are the best so far, and say whether to stop."""
        for statistic in self.net.buffers():
            ranks.follow_leader(statistic)
        members = in_torch(ensemble_of(self.net, passes=VALIDATION_PASSES), self.device)
        with seeded(self.device, self.epoch):
            found = score(members, self.validation, shared=True)
        self.net.train()
        if (found.accuracy, -found.loss) > (self.best["accuracy"], -self.best["loss"]):
            self.best = {
                "epoch": self.epoch,
                "accuracy": found.accuracy,
                "loss": found.loss,
                "net": {name: tensor.clone() for name, tensor in self.net.state_dict().items()},
            }
        return super().summary() | {
            "validation_loss": found.loss,
            "validation_accuracy": found.accuracy,
            "best_epoch": self.best["epoch"],
            STOP: 0 < self.recipe.patience <= self.epoch - self.best["epoch"],
        }

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best": self.best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        weights = {name: tensor.to(self.device) for name, tensor in state["best"]["net"].items()}
        self.best = {**state["best"], "net": weights}
