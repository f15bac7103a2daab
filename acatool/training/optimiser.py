"""Gradients over the pieces of a batch and over the ranks, and the step on a network's weights."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from acatool import ranks
from acatool.config.recipe import Recipe
from acatool.training.muon import Muon, matrix_convolutions
from acatool.training.schedules import learning_rate_at

Metrics = dict[str, Tensor]  # scalars for the history, left on the device
Measure = Callable[[Any], tuple[Tensor, Metrics]]  # a batch's mean loss, and its metrics


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def _pieces(batch: Sequence[Tensor], count: int) -> list[tuple[tuple[Tensor, ...], float]]:
    """Each with its share of the batch. Batch norm needs two images in a piece."""
    count = min(count, len(batch[0]) // 2)
    pieces = zip(*(tensor.tensor_split(count) for tensor in batch), strict=True)
    return [(piece, len(piece[0]) / len(batch[0])) for piece in pieces]


def _add_metrics(total: Metrics, metrics: Metrics, share: float) -> None:
    for name, value in metrics.items():
        total[name] = total.get(name, 0) + share * value


def gradients(
    measure: Measure, batch: Sequence[Tensor], wanted: Sequence[Tensor], pieces: int
) -> tuple[Sequence[Tensor], Metrics]:
    """Of the mean loss over the whole batch, on all ranks."""
    total: Sequence[Tensor] = ()
    means: Metrics = {}
    for piece, share in _pieces(batch, pieces):
        loss, metrics = measure(piece)
        found = torch.autograd.grad(share * loss, wanted, materialize_grads=True)
        total = torch._foreach_add(list(total), list(found)) if total else found
        _add_metrics(means, metrics, share)
    return ranks.mean(total), means


def clip(parameters: Sequence[Tensor], most: float) -> None:
    """Their gradients' joint norm. 0 is no limit."""
    if most:
        nn.utils.clip_grad_norm_(parameters, most, foreach=True)


class _Measured(nn.Module):
    """Makes any measure of a net its forward pass, which is all that DDP watches."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, measure: Measure, batch: Sequence[Tensor]) -> tuple[Tensor, Metrics]:
        return measure(batch)


class WeightOptimiser:
    """Fused SGD, and perhaps Muon, on a recipe's schedule.

    The rate is a tensor, so that a captured step sees it change.
    """

    def __init__(self, net: nn.Module, recipe: Recipe, *, sparse: bool = False) -> None:
        """In a `sparse` net a weight that did not run counts as having a gradient of 0."""
        self.net, self.recipe, self.sparse = net, recipe, sparse
        self.weights = [weight for weight in net.parameters() if weight.requires_grad]
        self.rate = torch.tensor(float(recipe.learning_rate), device=self.weights[0].device)
        self.muon: Muon | None = None
        if recipe.optimiser == "muon":
            self.muon = Muon(
                matrix_convolutions(net), recipe.muon_momentum, recipe.muon_weight_decay
            )
        taken = set(map(id, self.muon.weights)) if self.muon else set()
        others = [weight for weight in self.weights if id(weight) not in taken]
        self.rates, groups = [self.rate], [others]
        if recipe.shift_rate != 1:
            shifts = {id(each.bias) for each in net.modules() if isinstance(each, nn.BatchNorm2d)}
            self.rates.append(recipe.shift_rate * self.rate)
            groups = [
                [each for each in others if (id(each) in shifts) == is_shift]
                for is_shift in (False, True)
            ]
        self.sgd = torch.optim.SGD(
            [{"params": group, "lr": rate} for group, rate in zip(groups, self.rates, strict=True)],
            self.rate,
            recipe.momentum,
            weight_decay=recipe.weight_decay,
            nesterov=recipe.nesterov and recipe.momentum > 0,
            fused=True,
        )
        self.measured: nn.Module = _Measured(net)
        if ranks.count() > 1:  # a node that reaches no output leaves its weights unused
            self.measured = DistributedDataParallel(self.measured, find_unused_parameters=True)

    def schedule(self, position: float) -> None:
        self.set_rate(learning_rate_at(self.recipe, position))

    def set_rate(self, value: float) -> None:
        for rate, factor in zip(self.rates, (1, self.recipe.shift_rate), strict=False):
            rate.fill_(factor * value)

    def minimise(self, measure: Measure, batch: Sequence[Tensor]) -> Metrics:
        for weight in self.weights:  # first, because a failed capture leaves some behind
            weight.grad = None
        pieces = _pieces(batch, self.recipe.accumulate)
        unshared = getattr(self.measured, "no_sync", nullcontext)
        means: Metrics = {}
        for number, (piece, share) in enumerate(pieces, 1):
            is_last = number == len(pieces)  # the ranks exchange their sums just once
            with nullcontext() if is_last else unshared():
                loss, metrics = self.measured(measure, piece)
                (share * loss).backward()
            _add_metrics(means, metrics, share)
        for weight in self.weights if self.sparse else ():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self._step()
        return means

    def descend(self, found: Sequence[Tensor]) -> None:
        """Along gradients from elsewhere. The fused step needs each in its weight's layout."""
        for weight, gradient in zip(self.weights, found, strict=True):
            weight.grad = torch.empty_like(weight).copy_(gradient.detach())
        self._step()

    def _step(self) -> None:
        clip(self.weights, self.recipe.gradient_clip)
        self.sgd.step()
        if self.muon:
            self.muon.step(self.recipe.muon_rate * self.rate)

    def drift(self) -> list[Tensor]:
        """What the next step will add to each weight's gradient: momentum and weight decay."""
        recipe, state = self.recipe, self.sgd.state
        return [
            recipe.weight_decay * weight.detach()
            + recipe.momentum * state.get(weight, {}).get("momentum_buffer", 0)
            for weight in self.weights
        ]

    def state_dict(self) -> dict[str, Any]:
        state = {"net": self.net.state_dict(), "optimiser": self.sgd.state_dict()["state"]}
        return state | {"muon": self.muon.state_dict()} if self.muon else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.net.load_state_dict(state["net"])
        restore_moments(self.sgd, state["optimiser"])
        for group, rate in zip(self.sgd.param_groups, self.rates, strict=True):
            group["lr"] = rate  # loading put a copy there
        if self.muon:
            self.muon.load_state_dict(state["muon"])


def restore_moments(optimiser: torch.optim.Optimizer, moments: Mapping[int, Any]) -> None:
    """Checkpoints hold no optimiser options: they follow from the recipe and from the device."""
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
