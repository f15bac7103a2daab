"""Scores that rank cells with little or no training, and adding to them. More is always better."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.config.presets import MODERN, TRAINING_RECIPES
from acatool.config.search import SearchRecipe
from acatool.data.images import Images, evenly
from acatool.errors import UserError, brief, how_to_supply, unknown
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.spaces import POOLS, SKIP
from acatool.kernels.backends import full_precision
from acatool.nets.cells.target import CellArchitecture, TargetNet
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan
from acatool.seeds import seeded
from acatool.training.job import Job
from acatool.training.train import train_briefly

NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")
JITTER = 1e-6  # in NASWOT's kernel, where two equal images would make the determinant 0
VALIDATION_EVERY = 5

# It is given a fresh net, a batch of N×C×H×W pixels in [0, 1], and their labels.
NetScore = Callable[[TargetNet, Tensor, Tensor], float]


@torch.no_grad()
def log_det_of_signs(net: nn.Module, run: Callable[[], object]) -> float:
    """Return log |det K|. K(i, j) counts the ReLU inputs on whose sign images i and j agree."""
    agreements: list[Tensor] = []

    def count(_: nn.Module, inputs: Any) -> None:
        pixels = inputs[0].movedim(1, -1)  # as they lie in memory, which spares a copy
        signs = torch.where(pixels.flatten(1) > 0, 1.0, -1.0)
        agreements.append(((signs @ signs.T).double() + signs.shape[1]) / 2)

    with ExitStack() as hooks:
        for module in net.modules():
            if isinstance(module, nn.ReLU):
                hooks.enter_context(module.register_forward_pre_hook(count))
        run()
    kernel = torch.stack(agreements).sum(0)
    kernel.diagonal().add_(JITTER)
    return float(kernel.slogdet().logabsdet)


def naswot(net: TargetNet, images: Tensor, _labels: Tensor) -> float:
    """NASWOT (Mellor et al., 2021): how differently the ReLUs respond to different images."""
    return log_det_of_signs(net, lambda: net(images))


def log_synflow(net: TargetNet, images: Tensor, _labels: Tensor) -> float:
    """LogSynflow (Cavagnero et al., 2023): how much signal can flow through the weights.

    Without batch norms and with positive weights, an image of ones passes through in float64.
    With g the gradient of the summed logits, the score is Σ |w| · log(1 + g). It reads no image.
    """
    for parent in list(net.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm2d):
                parent.add_module(name, nn.Identity())
    net.double().eval()
    net.mean.zero_()
    net.std.fill_(1)
    for parameter in net.parameters():
        parameter.detach().abs_()
    weights = [each.weight for each in net.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    total = net(torch.ones_like(images[:1], dtype=torch.float64)).sum()
    gradients = torch.autograd.grad(total, weights, materialize_grads=True)
    terms = (w.detach() * g.abs().log1p() for w, g in zip(weights, gradients, strict=True))
    return float(sum(term.sum() for term in terms))


class Scorer:
    """Scores cells in a small net, all on the same images and from the same seed."""

    def __init__(self, job: Job[SearchRecipe]) -> None:
        self.job, self.recipe = job, job.recipe
        self.names = names_in(job.recipe.score)
        layout = NB201 if job.shape.layout == NB201 else "cifar"  # which suits small images
        self.shape = replace(job.shape, layout=layout, stem=None)

    def __call__(self, genotype: Genotype) -> list[float]:
        """Return each term of the recipe's score."""
        return [SCORES[name](self, genotype) for name in self.names]

    def plan(self, genotype: Genotype) -> Plan:
        """Plan the small net, for images of the data's own size."""
        return make_plan(genotype, self.shape)

    @cached_property
    def batch(self) -> tuple[Tensor, Tensor]:
        """Images of all classes, shrunk to the recipe's `score_size`, and their labels."""
        images = evenly(self.job.data.train, self.recipe.batch_size, self.job.seed)
        pixels, labels = (torch.cat(each) for each in zip(*images.chunks(), strict=True))
        scale = min(self.recipe.score_size / max(images.size[1:]), 1)
        height, width = (max(round(scale * side), 1) for side in images.size[1:])
        pixels = F.adaptive_avg_pool2d(pixels, (height, width))
        return pixels.to(self.job.device), labels.to(self.job.device)

    def fresh_nets(self, genotype: Genotype) -> Iterator[TargetNet]:
        """Yield a net for each of the `initialisations`, with Kaiming's fan-out weights."""
        plan = make_plan(genotype, replace(self.shape, input=Size(*self.batch[0].shape[1:])))
        for number in range(self.recipe.initialisations):
            with seeded(self.job.device, self.job.seed, number):
                net = TargetNet(plan)
                for layer in net.modules():
                    if isinstance(layer, nn.Conv2d | nn.Linear):
                        nn.init.kaiming_normal_(layer.weight, mode="fan_out")
                net.set_normalisation(*self.job.data.statistics)
                yield net.to(self.job.device)

    @cached_property
    def splits(self) -> tuple[Images, Images]:
        """The images for a short training, and those that score it."""
        data = self.job.data
        if data.validation is not None:
            return data.train, data.validation
        return self.job.hold_out("validation", data.train, VALIDATION_EVERY)


Score = Callable[[Scorer, Genotype], float]


def _of_fresh_nets(name: str, function: NetScore) -> Score:
    """Make a score that averages a function over the initialisations."""

    def score(scorer: Scorer, genotype: Genotype) -> float:
        images, labels = scorer.batch
        with full_precision():
            nets = scorer.fresh_nets(genotype)
            values = [function(net, images.clone(), labels.clone()) for net in nets]
        try:
            return fmean(map(float, values))
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"the score {name} must give a number, not {brief(values[0])}."
            ) from None

    return score


def _jumps(genotype: Genotype) -> list[int]:
    """Return the number of nodes that each of the normal cell's skips jumps over."""
    skips = [(state, edge) for state, edge in genotype.normal.edges() if edge.op == SKIP]
    return [state - max(edge.source, 1) - 1 for state, edge in skips]


def _skips(_: Scorer, genotype: Genotype) -> float:
    """Return the skips' mean jump, which is FreeREA's third term."""
    return fmean(_jumps(genotype) or [0])


def _shortcuts(_: Scorer, genotype: Genotype) -> float:
    """Return the same mean, with each pool counted as a skip that jumps over no node."""
    pools = [0 for _, edge in genotype.normal.edges() if edge.op in POOLS]
    return fmean(_jumps(genotype) + pools or [0])


def _edge_parameters(scorer: Scorer, genotype: Genotype) -> float:
    """Count the parameters on the cells' edges. Those of the stem and the head are left out."""
    cells = scorer.plan(genotype).cells
    return sum(edge.cost.parameters for cell in cells for node in cell.nodes for edge in node)


def _training(scorer: Scorer, genotype: Genotype) -> float:
    """Train for the recipe's `epochs`, and return minus the loss on validation images."""
    own = {name: getattr(scorer.recipe, name) for name in ("flip", "balance", "batch_size")}
    recipe = replace(TRAINING_RECIPES["cifar"][MODERN], **own)
    job: Job[Any] = Job(
        scorer.job.data, recipe, MODERN, scorer.shape, scorer.job.device, scorer.job.seed
    )
    net = CellArchitecture(scorer.plan(genotype))
    trial = train_briefly(job, net, scorer.recipe.epochs, *scorer.splits, None)
    return -math.inf if trial.loss is None else -trial.loss


SCORES: dict[str, Score] = {
    "naswot": _of_fresh_nets("naswot", naswot),
    "logsynflow": _of_fresh_nets("logsynflow", log_synflow),
    "skips": _skips,
    "shortcuts": _shortcuts,
    "parameters": _edge_parameters,
    "training": _training,
}
OWN_SCORES: dict[str, NetScore] = {}


def names_in(score: str) -> list[str]:
    """Return the terms of a score such as `naswot+skips`, and refuse an unknown one."""
    names = [name.strip() for name in score.lower().split("+")]
    for name in names:
        if name not in SCORES:
            raise UserError(f"{unknown('score', name, SCORES)} {how_to_supply('score')}")
    return names


def register_score(name: str, function: NetScore) -> None:
    """Add a score, for the sampling searches and for `score`.

    `function(net, images, labels)` is given a fresh net in training mode, which it may change, and
    a batch of pixels in [0, 1]. It returns a number that is higher for a better cell.
    """
    key = str(name).lower()
    if not NAME.fullmatch(key):
        raise UserError(f"name the score {brief(name)} with up to 40 letters, digits and dashes.")
    if not callable(function):
        raise UserError(f"a score is a function, not {brief(function)}.")
    if key in SCORES and key not in OWN_SCORES:
        raise UserError(f"the name {key} is taken. Give your score another.")
    SCORES[key], OWN_SCORES[key] = _of_fresh_nets(key, function), function
