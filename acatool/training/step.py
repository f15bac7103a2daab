"""The step of a training: with labels alone, or with a teacher too."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.config.recipe import SupervisedRecipe, TrainingRecipe
from acatool.console import clock, say
from acatool.data.batches import Batch
from acatool.data.images import NO_LABEL
from acatool.devices import synchronise
from acatool.kernels.backends import autocast
from acatool.nets.classifier import Classifier
from acatool.store.files import Record
from acatool.training.distillation import DistillationTargets, Head
from acatool.training.loss import accuracy, cross_entropy
from acatool.training.optimiser import Metrics, WeightAverage, WeightOptimiser

HINTED = 128  # of the teacher's components, which the net's last features must predict
TEMPERATURE, LABEL_WEIGHT, TEACHER_WEIGHT, HINT_WEIGHT = 2, 0.5, 0.5, 4


class TrainingStep(ABC):
    """One step of the optimiser on a batch. A subclass says how the logits are computed."""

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
        """Return the logits, and then any auxiliary head's."""

    @abstractmethod
    def show(self, images: Tensor) -> None:
        """Pass images through the net, for its batch norms to see, with no path dropped."""

    def loss(self, heads: Sequence[Tensor], labels: Tensor) -> tuple[Tensor, Metrics]:
        """Return the loss of all heads, and the metrics of the first."""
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


class ClassifierStep(TrainingStep):
    """The step of `train`, with drop-path, an average of the weights, and torch.compile."""

    def __init__(self, net: Classifier, recipe: TrainingRecipe, device: torch.device) -> None:
        super().__init__(net, recipe, device)
        self.net, self.recipe = net, recipe
        self.drop_path = torch.zeros((), device=device) if recipe.drop_path else None
        self.run_heads = torch.compile(net.heads, dynamic=False) if recipe.compile else net.heads
        self.compile_seconds: float | None = None
        self.average: WeightAverage | None = None
        if recipe.average_over:
            self.average = WeightAverage(self.optimiser.weights, recipe.average_over)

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
        """Replace the last weights by their average, if the recipe keeps one."""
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


class DistillationStep(ClassifierStep):
    """Learns from a teacher's logits and features too (Hinton et al., 2015; Romero et al., 2015).

    A batch has its images' positions in the targets, in place of their labels.
    """

    def __init__(
        self,
        net: Classifier,
        recipe: TrainingRecipe,
        device: torch.device,
        targets: DistillationTargets,
    ) -> None:
        self.labels, self.components = targets.labels.to(device), targets.components.to(device)
        self.head = Head(*(each.to(device) for each in targets.head))
        self.hint = nn.Linear(net.classifier().in_features, min(HINTED, self.components.shape[1]))
        for parameter in self.hint.parameters():
            nn.init.zeros_(parameter)
        net.add_module("hint", self.hint)  # so that it learns, is shared and resumes with the net
        self.features = torch.empty(0)
        self.hook = net.classifier().register_forward_pre_hook(self._keep_features)
        super().__init__(net, recipe, device)

    def _keep_features(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        (self.features,) = inputs

    def measure(self, batch: Batch) -> tuple[Tensor, Metrics]:
        images, positions = batch
        labels, components = self.labels[positions], self.components[positions].float()
        theirs = self.head(components)
        softened = (theirs / TEMPERATURE).log_softmax(1)

        def loss(logits: Tensor) -> Tensor:
            shifted = logits if self.log_shares is None else logits + self.log_shares
            by_labels = F.cross_entropy(shifted, labels, ignore_index=NO_LABEL, reduction="sum")
            ours = (shifted / TEMPERATURE).log_softmax(1)
            by_teacher = TEMPERATURE**2 * F.kl_div(ours, softened, reduction="sum", log_target=True)
            return (LABEL_WEIGHT * by_labels + TEACHER_WEIGHT * by_teacher) / len(labels)

        heads = self.heads(images)
        main, *auxiliary = (loss(logits.float()) for logits in heads)
        # Normalised, so that the hint does not depend on how a layout scales its features.
        features = F.layer_norm(self.features.float(), self.features.shape[1:])
        hinted = self.hint(features) / features.shape[1] ** 0.5
        by_hint = (hinted - components[:, :HINTED]).square().sum(1).mean()
        best = torch.where(labels == NO_LABEL, theirs.argmax(1), labels)
        metrics = {"train_loss": main.detach(), "train_accuracy": accuracy(heads[0], best)}
        return main + self.auxiliary_weight * sum(auxiliary) + HINT_WEIGHT * by_hint, metrics

    def finish(self) -> None:
        """Also remove the layer that predicted the teacher's features."""
        super().finish()
        self.hook.remove()
        del self.net.hint
