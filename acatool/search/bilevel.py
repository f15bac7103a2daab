"""The search step: α learns from a validation batch, then the weights from a training batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from acatool.config.search import SearchRecipe
from acatool.data.batches import Batch
from acatool.errors import UserError
from acatool.kernels.backends import autocast, full_precision
from acatool.nets.cells.supernet import SuperNet
from acatool.search.methods.table import Method, require_fitting
from acatool.search.model import SearchModel, WeightStep
from acatool.search.unrolled import unrolled_gradient
from acatool.seeds import forked_random
from acatool.training.loss import accuracy, cross_entropy
from acatool.training.optimiser import (
    Measured,
    Metrics,
    WeightOptimiser,
    clip,
    gradients,
    restore_moments,
)

TRAIN, VALIDATION = "train", "validation"
ALPHA_BETAS = (0.5, 0.999)
TUNING_RATE = 0.1  # as a share of the first learning rate
# A part of a weight's name in the super-net, and what the checkpoint format has for it.
STORED_NAMES = {"mixed_ops": "fans", "ops": "branches"}


def _stored_name(name: str) -> str:
    return ".".join(STORED_NAMES.get(part, part) for part in name.split("."))


class BilevelStep(SearchModel):
    """One stage of a search: a super-net, its α, and their optimisers."""

    def __init__(
        self,
        net: SuperNet,
        method: Method,
        recipe: SearchRecipe,
        device: torch.device,
        *,
        pruned: bool = False,
    ) -> None:
        super().__init__(net, method.mix, recipe, device, prunes=pruned or method.prune is not None)
        self.method = method
        self.optimiser = WeightOptimiser(net, recipe, sparse=recipe.sparse)
        self.alphas = list(self.architecture.parameters())  # α, and then any β
        self.alpha_optimiser = torch.optim.Adam(
            self.alphas,
            recipe.alpha_learning_rate,
            ALPHA_BETAS,
            weight_decay=recipe.alpha_weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.learns_alpha = recipe.learns_alpha
        self.log_shares: Mapping[str, Tensor | None] = {}  # of each split's classes, if balanced

    def schedule(self, stage: int, position: float) -> None:
        """Set the rates and the schedules for a position in the stage, counted in epochs."""
        epoch = int(position)
        if epoch < self.recipe.epochs:
            self.optimiser.schedule(position)
        else:
            self.optimiser.set_rate(TUNING_RATE * self.recipe.learning_rate)
        self.learns_alpha = self.recipe.learns_alpha_in(epoch)
        self.progress.epoch.fill_(epoch)
        self.auxiliary_skip.fill_(self.recipe.auxiliary_skip_in(epoch))
        if self.skip_dropout is not None:
            self.skip_dropout.fill_(self.recipe.skip_dropout_in(stage, epoch))

    @contextmanager
    def learning_only(self, wanted: Sequence[Tensor]) -> Iterator[None]:
        """Let only these tensors require gradients, which saves the others' time and memory."""
        chosen, tensors = set(map(id, wanted)), [*self.alphas, *self.optimiser.weights]
        try:
            for tensor in tensors:
                tensor.requires_grad_(id(tensor) in chosen)
            yield
        finally:
            for tensor in tensors:
                tensor.requires_grad_(True)

    def mix(self, *, perturbed: bool = False) -> Tensor:
        """Return the operations' weights for one pass."""
        strengths = self.method.mix(self.architecture.alpha, self.progress)
        require_fitting("mix", strengths, self.architecture.alpha.shape, needs_gradient=False)
        if perturbed and self.method.perturb:
            strengths = self.method.perturb(strengths, self.progress)
        return self.architecture.among_kept(strengths)

    def loss(
        self,
        batch: Batch,
        strengths: Tensor,
        precision: str | None = None,
        split: str = TRAIN,
        *,
        by_cell: bool = False,
    ) -> tuple[Tensor, Metrics]:
        """Return the loss and the metrics of a batch under the given strengths."""
        images, labels = batch
        with autocast(self.device, precision or self.recipe.precision):
            logits = self.logits(images, strengths, by_cell=by_cell)
        loss = cross_entropy(logits.to(strengths.dtype), labels, self.log_shares.get(split))
        return loss, {"loss": loss.detach(), "accuracy": accuracy(logits, labels)}

    def measure(
        self,
        batch: Batch,
        precision: str | None = None,
        *,
        split: str = TRAIN,
        perturbed: bool = False,
    ) -> tuple[Tensor, Metrics]:
        """Return the loss and the metrics of a batch under a fresh mix."""
        return self.loss(batch, self.mix(perturbed=perturbed), precision, split)

    def _gradients(
        self, split: str, batch: Batch, wanted: Sequence[Tensor], precision: str | None = None
    ) -> Measured:
        with self.learning_only(wanted):
            measure = partial(self.measure, precision=precision, split=split)
            scaling = self.optimiser.scaling
            return gradients(measure, batch, wanted, self.recipe.accumulate, scaling)

    def _precise_gradients(self, batch: Batch, wanted: Sequence[Tensor]) -> Measured:
        with forked_random(self.device), full_precision():
            return self._gradients(TRAIN, batch, wanted, "float32")

    def alpha_gradient(self, training: Batch, validation: Batch) -> Measured:
        """Return the gradients of α and any β, with the method's penalty, and the metrics."""
        if self.recipe.order == 1:
            found, metrics = self._gradients(VALIDATION, validation, self.alphas)
        else:
            found, metrics = unrolled_gradient(
                self.optimiser.weights,
                self.alphas,
                training=partial(self._gradients, TRAIN, training),
                validation=partial(self._gradients, VALIDATION, validation),
                precise_training=partial(self._precise_gradients, training),
                drift=self.optimiser.drift(),
                rate=self.optimiser.rate,
            )
        if self.method.penalty:
            penalty = self.method.penalty(self.architecture.alpha, self.progress)
            require_fitting("penalty", penalty, (), needs_gradient=True)
            of_penalty = torch.autograd.grad(penalty, self.alphas, materialize_grads=True)
            found = torch._foreach_add(list(found), list(of_penalty))
        return found, metrics

    def _step_alpha(self, training: Batch, validation: Batch) -> Metrics:
        found, metrics = self.alpha_gradient(training, validation)
        for alpha, gradient in zip(self.alphas, found, strict=True):
            alpha.grad = gradient.contiguous()
        clip(self.alphas, self.recipe.alpha_gradient_clip)
        self.alpha_optimiser.step()
        return metrics

    def _step_weights(self, training: Batch) -> Metrics:
        with self.learning_only(self.optimiser.weights):
            if self.method.weight_step is None:
                return self.optimiser.minimise(partial(self.measure, perturbed=True), training)
            mix = self.mix(perturbed=True)
            step = WeightStep(self, self.optimiser.weights, mix, training, self.loss)
            found = self.method.weight_step(step)
        sizes = [weight.shape for weight in step.weights]
        if not isinstance(found, Sequence) or [each.shape for each in found] != sizes:
            raise UserError(
                "the method's weight_step must give a gradient for each of step.weights."
            )
        if self.recipe.draws_in_a_pass:  # its passes have put back what they drew
            torch.rand(1, device=self.device)
        self.optimiser.descend(found)
        return step.metrics

    def __call__(self, *batches: Batch) -> Metrics:
        training, validation = batches
        self.batch = validation
        by_split = {TRAIN: self._step_weights(training)} if self.recipe.weights_first else {}
        if self.learns_alpha:
            by_split[VALIDATION] = self._step_alpha(training, validation)
        if not self.recipe.weights_first:
            by_split = {TRAIN: self._step_weights(training), **by_split}
        self.batch = None
        metrics = {f"{split}_{name}": own[name] for split, own in by_split.items() for name in own}
        return metrics | self.take_logged()

    def state_dict(self) -> dict[str, Any]:
        """Return the weights under their stored names, α, and both optimisers' moments."""
        state = self.optimiser.state_dict()
        return state | {
            "net": {_stored_name(name): tensor for name, tensor in state["net"].items()},
            "architecture": self.architecture.state_dict(),
            "alpha_optimiser": self.alpha_optimiser.state_dict()["state"],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        own_names = {_stored_name(name): name for name in self.net.state_dict()}
        weights = {own_names.get(name, name): tensor for name, tensor in state["net"].items()}
        self.optimiser.load_state_dict({**state, "net": weights})
        self.architecture.load_state_dict(state["architecture"])
        restore_moments(self.alpha_optimiser, state["alpha_optimiser"])
