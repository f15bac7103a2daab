"""The step of every training with labels. A kind of net says only how its heads are computed."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from acatool.config.recipe import SupervisedRecipe, TrainingRecipe
from acatool.console import clock, say
from acatool.data.batches import Batch
from acatool.devices import synchronise
from acatool.kernels.precision import autocast
from acatool.nets.cells.target import TargetNet
from acatool.store.files import Record
from acatool.training.averaging import WeightAverage
from acatool.training.balance import cross_entropy
from acatool.training.optimiser import Metrics, WeightOptimiser, accuracy


class TrainingStep(ABC):
    def __init__(self, net: nn.Module, recipe: SupervisedRecipe, device: torch.device) -> None:
        self.device = device
        net.to(device)
        self.optimiser = WeightOptimiser(net, recipe)
        self.label_smoothing = recipe.label_smoothing
        self.auxiliary_weight = recipe.auxiliary_weight
        self.log_shares: Tensor | None = None  # of the classes, to balance them
        self.variant = "train" if recipe.cuda_graph else None

    @abstractmethod
    def heads(self, images: Tensor) -> list[Tensor]:
        """The logits, and then any auxiliary head's."""

    @abstractmethod
    def show(self, images: Tensor) -> None:
        """Pass images through the net, for its batch norms to see, with no path dropped."""

    def loss(self, heads: Sequence[Tensor], labels: Tensor) -> tuple[Tensor, Metrics]:
        main, *auxiliary = (
            cross_entropy(logits.float(), labels, self.log_shares, self.label_smoothing)
            for logits in heads
        )
        metrics = {"train_loss": main.detach(), "train_accuracy": accuracy(heads[0], labels)}
        return main + self.auxiliary_weight * sum(auxiliary), metrics

    def measure(self, batch: Batch) -> tuple[Tensor, Metrics]:
        images, labels = batch
        return self.loss(self.heads(images), labels)

    def schedule(self, position: float) -> None:
        self.optimiser.schedule(position)

    def __call__(self, *batches: Batch) -> Metrics:
        return self.optimiser.minimise(self.measure, *batches)

    def summary(self) -> Record:
        return {"learning_rate": self.optimiser.rate.item()}

    def state_dict(self) -> dict[str, Any]:
        return self.optimiser.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimiser.load_state_dict(state)


class TargetStep(TrainingStep):
    def __init__(self, net: TargetNet, recipe: TrainingRecipe, device: torch.device) -> None:
        super().__init__(net, recipe, device)
        self.net, self.recipe = net, recipe
        self.drop_path = torch.zeros((), device=device) if recipe.drop_path else None
        self.run_heads = torch.compile(net.heads, dynamic=False) if recipe.compile else net.heads
        self.compile_seconds: float | None = None
        self.average = (
            WeightAverage(self.optimiser.weights, recipe.average_over)
            if recipe.average_over
            else None
        )

    def __call__(self, *batches: Batch) -> Metrics:
        if not self.recipe.compile or self.compile_seconds is not None:
            return super().__call__(*batches)
        say("Compiling the net, which can take minutes.")
        started = time.perf_counter()
        metrics = super().__call__(*batches)
        synchronise(self.device)
        self.compile_seconds = time.perf_counter() - started
        say(f"The first step took {clock(self.compile_seconds)} with torch.compile.")
        return metrics

    def summary(self) -> Record:
        if self.compile_seconds is None:
            return super().summary()
        return super().summary() | {"compile_seconds": self.compile_seconds}

    def schedule(self, position: float) -> None:
        super().schedule(position)
        if self.average:
            self.average.advance(position / self.recipe.epochs)
        if self.drop_path is not None:
            done = math.floor(position) / self.recipe.epochs
            self.drop_path.fill_(self.recipe.drop_path * done)

    def finish(self) -> None:
        """After the last epoch: the average replaces the last weights, if the recipe has one."""
        if self.average:
            self.average.take()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {"average": self.average.state_dict()} if self.average else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.average:
            self.average.load_state_dict(state["average"])

    def heads(self, images: Tensor) -> list[Tensor]:
        with autocast(self.device, self.recipe.precision):
            return self.run_heads(images, self.drop_path)

    def show(self, images: Tensor) -> None:
        with autocast(self.device, self.recipe.precision):
            self.net(images)
