"""Updating a network's weights: the rate's schedule, its optimisers, and a moving average."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from acatool import ranks
from acatool.config.recipe import Recipe
from acatool.kernels.backends import computing_type
from acatool.nets.classifier import Classifier
from acatool.training.scaling import LossScale

PUBLISHED_EPOCHS = 250  # the ImageNet schedules' own length
LINEAR_TAIL = 5  # of those, the last ones fall more gently
EXPONENTIAL_DECAY = 0.97  # in each of those
STEP_DECAY = 0.2
TRAPEZOID_SLOPE = 0.6  # the rate holds, and falls to the final one over this last share of the run

ITERATIONS = 3  # of Newton-Schulz, in Muon
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # a polynomial that lifts small singular values quickly

Metrics = dict[str, Tensor]  # scalars for the history, left on the device
Measured = tuple[Sequence[Tensor], Metrics]  # the gradients of a loss, and its metrics
Measure = Callable[[Any], tuple[Tensor, Metrics]]  # a batch's mean loss, and its metrics


def _remaining(recipe: Recipe, position: float) -> float:
    """Return how much of the way from the first rate to the final one is still left."""
    done = position / recipe.epochs
    if recipe.schedule == "linear":
        tail, left = recipe.epochs * LINEAR_TAIL / PUBLISHED_EPOCHS, recipe.epochs - position
        height = left - tail if left > tail else left / max(tail, 1)
        return height / (recipe.epochs - tail)
    if recipe.schedule == "exponential":
        return float(EXPONENTIAL_DECAY ** (PUBLISHED_EPOCHS * done))
    if recipe.schedule == "trapezoid":
        return min((1 - done) / TRAPEZOID_SLOPE, 1)
    if recipe.schedule == "steps":
        passed = sum(done >= milestone for milestone in recipe.milestones)
        return STEP_DECAY**passed
    return (1 + math.cos(math.pi * done)) / 2


def learning_rate_at(recipe: Recipe, position: float) -> float:
    """Return the rate `position` epochs into a run. Schedules stretch to the run's length."""
    if recipe.schedule_every == "epoch":
        position = math.floor(position)
        if position < recipe.warmup_epochs:
            return recipe.learning_rate * min((position + 1) / recipe.warmup_epochs, 1)
    warmed = position / recipe.warmup_epochs if position < recipe.warmup_epochs else 1
    span = recipe.learning_rate - recipe.final_learning_rate
    return warmed * (recipe.final_learning_rate + span * _remaining(recipe, position))


def orthogonalised(matrices: Tensor) -> Tensor:
    """Push the singular values of N × rows × columns matrices towards 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices.mT if is_tall else matrices  # so that the Gram matrix is the smaller one
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    linear, cubic, quintic = NEWTON_SCHULZ
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # Each iteration multiplies x by a polynomial of its Gram matrix. So all of them can work on
    # that small matrix, and x is multiplied once.
    gram, product = x @ x.mT, identity
    for left in reversed(range(ITERATIONS)):
        factor = linear * identity + cubic * gram + quintic * gram @ gram
        product = factor @ product
        if left:
            gram = factor @ gram @ factor
    x = product @ x
    return x.mT if is_tall else x


def _matrix_convolutions(net: nn.Module) -> list[nn.Conv2d]:
    """Return the convolutions that mix channels, apart from the one that reads the image."""
    convs = [module for module in net.modules() if isinstance(module, nn.Conv2d)]
    learning = (conv for conv in convs[1:] if conv.weight.requires_grad and conv.weight.is_leaf)
    return [conv for conv in learning if conv.weight.shape[1] > 1]


class Muon:
    """Keller Jordan's Muon: momentum, with each update orthogonalised.

    Each group of a convolution is one matrix, so a super-net's stacked edges stay apart.
    """

    def __init__(self, net: nn.Module, momentum: float, decay: float) -> None:
        convs = _matrix_convolutions(net)
        self.momentum, self.decay = momentum, decay
        self.weights = [conv.weight for conv in convs]
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]
        # Matrices of one shape go through the iteration together.
        self.by_shape: dict[tuple[int, int], list[int]] = defaultdict(list)
        for place, conv in enumerate(convs):
            self.by_shape[conv.out_channels // conv.groups, conv.weight[0].numel()].append(place)

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        """Update the weights that have gradients."""
        for shape, places in self.by_shape.items():
            learning = [place for place in places if self.weights[place].grad is not None]
            if learning:  # a node that reaches no output has no gradient
                self._step_alike(shape, learning, rate)

    def _step_alike(self, shape: tuple[int, int], places: list[int], rate: Tensor) -> None:
        weights: list[Tensor] = [self.weights[place] for place in places]
        momenta = [self.momenta[place] for place in places]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        torch._foreach_mul_(momenta, self.momentum)
        torch._foreach_add_(momenta, gradients)
        nesterov = torch._foreach_add(gradients, momenta, alpha=self.momentum)
        matrices = [each.reshape(-1, *shape) for each in nesterov]
        steps = (rate * orthogonalised(torch.cat(matrices))).split([len(m) for m in matrices])
        pairs = zip(steps, weights, strict=True)
        torch._foreach_mul_(weights, 1 - self.decay * rate)
        torch._foreach_sub_(weights, [step.reshape(weight.shape) for step, weight in pairs])

    def state_dict(self) -> dict[int, dict[str, Tensor]]:
        return {place: {"momentum_buffer": each} for place, each in enumerate(self.momenta)}

    def load_state_dict(self, state: dict[int, dict[str, Tensor]]) -> None:
        for place, momentum in enumerate(self.momenta):
            momentum.copy_(state[place]["momentum_buffer"])


class RelativeAdam:
    """Adam, whose step for each filter is in proportion to the size that the filter began with.

    Pretrained filters differ in size by orders of magnitude, the more so once batch norms are
    folded in. One rate for all would wreck the small ones, or leave the large ones as they are.
    """

    def __init__(self, weights: Sequence[Tensor], head: Sequence[Tensor], rate: Tensor) -> None:
        """The weights of the `head`, biases and layers that begin as zeros take plain steps."""
        self.weights, self.sizes = list(weights), []
        for weight in (each.detach() for each in weights):
            size = weight.new_ones(())
            if weight.ndim > 1 and weight.any() and not any(map(weight.is_set_to, head)):
                size = weight.square().mean(tuple(range(1, weight.ndim)), keepdim=True).sqrt()
            self.sizes.append(size)
        self.steps = [torch.zeros_like(weight, requires_grad=False) for weight in weights]
        self.adam = torch.optim.Adam(self.steps, rate, fused=True, capturable=rate.is_cuda)

    @torch.no_grad()
    def step(self) -> None:
        """Let Adam move tensors of zeros, and add them to the weights in proportion."""
        for step, weight in zip(self.steps, self.weights, strict=True):
            step.grad = weight.grad
        self.adam.step()
        torch._foreach_addcmul_(self.weights, self.steps, self.sizes)
        torch._foreach_zero_(self.steps)


def _pieces(batch: Sequence[Tensor], count: int) -> list[tuple[tuple[Tensor, ...], float]]:
    """Split a batch, and give each piece's share of it. Batch norm needs two images in each."""
    count = min(count, len(batch[0]) // 2)
    pieces = zip(*(tensor.tensor_split(count) for tensor in batch), strict=True)
    return [(piece, len(piece[0]) / len(batch[0])) for piece in pieces]


def _add_metrics(total: Metrics, metrics: Metrics, share: float) -> None:
    for name, value in metrics.items():
        total[name] = total.get(name, 0) + share * value


def _scaled(loss: Tensor, scaling: LossScale | None) -> Tensor:
    return loss if scaling is None else loss * scaling.scale


def gradients(
    measure: Measure,
    batch: Sequence[Tensor],
    wanted: Sequence[Tensor],
    pieces: int,
    scaling: LossScale | None = None,
) -> Measured:
    """Return the gradients of the mean loss over the batch on all ranks, and the metrics."""
    total: Sequence[Tensor] = ()
    means: Metrics = {}
    for piece, share in _pieces(batch, pieces):
        loss, metrics = measure(piece)
        found = torch.autograd.grad(_scaled(share * loss, scaling), wanted, materialize_grads=True)
        total = torch._foreach_add(list(total), list(found)) if total else found
        _add_metrics(means, metrics, share)
    total = ranks.mean(total)
    if scaling:
        total = torch._foreach_mul(list(total), 1)  # copies, since gradients may share memory
        scaling.unscale(total)
    return total, means


def clip(parameters: Sequence[Tensor], most: float) -> None:
    """Limit the joint norm of the parameters' gradients. 0 is no limit."""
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
    """Fused SGD and perhaps Muon, or else Adam, on a recipe's schedule.

    The rate is a tensor, so that a captured step sees it change. In a `sparse` net, a weight that
    did not run counts as having a gradient of 0.
    """

    def __init__(self, net: nn.Module, recipe: Recipe, *, sparse: bool = False) -> None:
        self.net, self.recipe, self.sparse = net, recipe, sparse
        self.weights = [weight for weight in net.parameters() if weight.requires_grad]
        self.rate = torch.tensor(float(recipe.learning_rate), device=self.weights[0].device)
        in_float16 = computing_type(self.rate.device, recipe.precision) == torch.float16
        self.scaling = LossScale(self.rate.device) if in_float16 else None
        self.muon: Muon | None = None
        if recipe.optimiser == "muon":
            self.muon = Muon(net, recipe.muon_momentum, recipe.muon_weight_decay)
        taken = set(map(id, self.muon.weights)) if self.muon else set()
        others = [weight for weight in self.weights if id(weight) not in taken]
        groups = [{"params": others, "lr": self.rate}]
        self.shift_rate = recipe.shift_rate * self.rate  # of the batch norms' shifts
        if recipe.shift_rate != 1:
            shifts = {id(each.bias) for each in net.modules() if isinstance(each, nn.BatchNorm2d)}
            groups = [
                {"params": [each for each in others if id(each) not in shifts], "lr": self.rate},
                {"params": [each for each in others if id(each) in shifts], "lr": self.shift_rate},
            ]
        self.sgd = torch.optim.SGD(
            groups,
            self.rate,
            recipe.momentum,
            weight_decay=recipe.weight_decay,
            nesterov=recipe.nesterov and recipe.momentum > 0,
            fused=True,
        )
        self.adam: RelativeAdam | None = None
        if recipe.optimiser == "adam":
            head = list(net.classifier().parameters()) if isinstance(net, Classifier) else []
            self.adam = RelativeAdam(self.weights, head, self.rate)
        self.with_moments = self.adam.adam if self.adam else self.sgd
        self.measured: nn.Module = _Measured(net)
        if ranks.count() > 1:  # a node that reaches no output leaves its weights unused
            self.measured = DistributedDataParallel(self.measured, find_unused_parameters=True)

    def schedule(self, position: float) -> None:
        """Set the rate that the recipe has `position` epochs into the run."""
        self.set_rate(learning_rate_at(self.recipe, position))

    def set_rate(self, value: float) -> None:
        """Set the rate, and in proportion that of the batch norms' shifts."""
        self.rate.fill_(value)
        self.shift_rate.fill_(self.recipe.shift_rate * value)

    def minimise(self, measure: Measure, batch: Sequence[Tensor]) -> Metrics:
        """Take one step down the batch's loss, and return its metrics."""
        for weight in self.weights:  # first, because a failed capture leaves some behind
            weight.grad = None
        pieces = _pieces(batch, self.recipe.accumulate)
        unshared = getattr(self.measured, "no_sync", nullcontext)
        means: Metrics = {}
        for number, (piece, share) in enumerate(pieces, 1):
            is_last = number == len(pieces)  # the ranks exchange their sums just once
            with nullcontext() if is_last else unshared():
                loss, metrics = self.measured(measure, piece)
                _scaled(share * loss, self.scaling).backward()
            _add_metrics(means, metrics, share)
        for weight in self.weights:
            if self.sparse and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        if self.scaling:
            self.scaling.unscale([each.grad for each in self.weights if each.grad is not None])
        self._step()
        return means

    def descend(self, found: Sequence[Tensor]) -> None:
        """Take one step along given gradients, copied into the layout that fused SGD needs."""
        for weight, gradient in zip(self.weights, found, strict=True):
            weight.grad = torch.empty_like(weight).copy_(gradient.detach())
        self._step()

    def _step(self) -> None:
        clip(self.weights, self.recipe.gradient_clip)
        (self.adam or self.sgd).step()
        if self.muon:
            self.muon.step(self.recipe.muon_rate * self.rate)

    def drift(self) -> list[Tensor]:
        """Return what the next step adds to each gradient: momentum and weight decay."""
        recipe, state = self.recipe, self.sgd.state
        return [
            recipe.weight_decay * weight.detach()
            + recipe.momentum * state.get(weight, {}).get("momentum_buffer", 0)
            for weight in self.weights
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return the net's weights and the momenta, for a checkpoint."""
        state = {"net": self.net.state_dict(), "optimiser": self.with_moments.state_dict()["state"]}
        if self.scaling:
            state["scaling"] = self.scaling.state_dict()
        return state | {"muon": self.muon.state_dict()} if self.muon else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the net's weights and the momenta."""
        self.net.load_state_dict(state["net"])
        restore_moments(self.with_moments, state["optimiser"])
        if self.scaling and "scaling" in state:  # the run may have begun on another GPU
            self.scaling.load_state_dict(state["scaling"])
        if self.muon:
            self.muon.load_state_dict(state["muon"])


def restore_moments(optimiser: torch.optim.Optimizer, moments: Mapping[int, Any]) -> None:
    """Load an optimiser's moments. Its options stay, since they follow from recipe and device."""
    groups = optimiser.param_groups
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
    optimiser.param_groups = groups  # loading made copies, which a schedule would not reach


class WeightAverage:
    """An exponential moving average, in which old values fall to 1/e over `span` of the run.

    It forgets by the run's progress and not by steps, so it suits a schedule by the clock.
    """

    def __init__(self, weights: Sequence[Tensor], span: float) -> None:
        self.weights, self.span = list(weights), span
        self.averages = [weight.detach().clone() for weight in weights]
        self.done = 0.0

    @torch.no_grad()
    def advance(self, done: float) -> None:
        """Update the average, now that this share of the run is done."""
        forgotten = -math.expm1((self.done - done) / self.span)
        torch._foreach_lerp_(self.averages, self.weights, max(forgotten, 0))
        self.done = done

    @torch.no_grad()
    def take(self) -> None:
        """Replace the weights by their average."""
        self.advance(1)
        torch._foreach_copy_(self.weights, self.averages)

    def state_dict(self) -> dict[str, Any]:
        """Return the averages, for a checkpoint."""
        return {"weights": dict(enumerate(self.averages)), "done": self.done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the averages."""
        for place, average in enumerate(self.averages):
            average.copy_(state["weights"][place])
        self.done = state["done"]
