"""What a search method is: a row of settings, and the functions in which it differs from DARTS.

The first four functions run inside the step, which a CUDA graph may replay. So they compute with
tensors alone, and read no value back.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acatool.config.changes import customised, typed_changes
from acatool.config.presets import IMAGENET_AUGMENTATION, MUON, NB201_QUICK_SEARCH, NB201_SEARCH
from acatool.config.search import SearchRecipe
from acatool.errors import UserError, brief
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.spaces import NB201_NODES
from acatool.nets.behaviour import Behaviour, digest_of_code, sketch, waves
from acatool.search.searched import Searched
from acatool.search.weight_step import WeightStep
from acatool.seeds import forked_random, seeded


class _Epochs(NamedTuple):
    epoch: Tensor  # a scalar on the device, from 0
    epochs: int


class Progress(_Epochs):
    """How far a stage has come. It unpacks into those two, and also has the method's `settings`."""

    settings: Mapping[str, Any] = {}


def progress_of(recipe: SearchRecipe, epoch: Tensor) -> Progress:
    progress = Progress(epoch, recipe.epochs)
    progress.settings = recipe.own_settings
    return progress


OnTables = Callable[[Tensor, Progress], Tensor]


def softmax(alpha: Tensor, _: Progress) -> Tensor:
    """ACA eq. 1."""
    return alpha.softmax(-1)


def strongest(searched: Searched) -> Genotype:
    """ACA eq. 3 and 4."""
    return searched.derive()


def changed(recipe: SearchRecipe, *layers: Mapping[str, Any]) -> SearchRecipe:
    """A later layer wins. Each may name the settings that the method declares."""
    for layer in layers:
        recipe = replace(recipe, **typed_changes(recipe, layer))
    return recipe


def _sketch_of(function: OnTables, recipe: SearchRecipe, *, of_alpha: bool) -> list[float]:
    """Early and late in a search, since it may follow a schedule."""
    table, results = waves(*recipe.search_space.alpha_size), []
    six_epochs = replace(recipe, epochs=6)
    for epoch in (0, 1, 3, 5):
        given = (table if of_alpha else table.softmax(-1)).clone().requires_grad_()
        with seeded(torch.device("cpu"), 0), torch.enable_grad():
            result = function(given, progress_of(six_epochs, torch.tensor(float(epoch))))
        results.append(result)
        if result.requires_grad:
            pull = waves(*result.shape, phase=2)
            results += torch.autograd.grad(result, given, pull, materialize_grads=True)
    return sketch(*results)


@dataclass(frozen=True)
class Method:
    summary: str
    recipe: SearchRecipe  # as published for CIFAR
    evaluation: str = "paper"  # the training recipe that its paper judges genotypes by
    imagenet: SearchRecipe | None = None
    # Its own changes in the short recipes, in NAS-Bench-201's, and in its quick one alone.
    short: Mapping[str, Any] = field(default_factory=dict)
    nb201: Mapping[str, Any] = field(default_factory=dict)
    nb201_quick: Mapping[str, Any] = field(default_factory=dict)

    # α and the weights of the operations are both kinds of cell × edges × operations.
    mix: OnTables = softmax  # from α to those weights, in every pass
    penalty: OnTables | None = None  # from α to a term of its loss
    perturb: OnTables | None = None  # those weights, in the weight step
    weight_step: Callable[[WeightStep], Sequence[Tensor]] | None = None  # gives their gradients
    prune: Callable[[Searched], None] | None = None  # after each epoch; it may zero `kept`
    select: Callable[[Searched], Genotype] = strongest  # once, after the last epoch
    on_epoch: Callable[[dict[str, Any]], object] | None = None  # sees the record; true stops

    def weights(self, alpha: Tensor, progress: Progress) -> Tensor:
        """What its mix gives. If that is drawn at random, α's softmax stands for it."""
        with forked_random(alpha.device):
            first, second = self.mix(alpha, progress), self.mix(alpha, progress)
        return first if torch.equal(first, second) else softmax(alpha, progress)

    def behaviour(self, recipe: SearchRecipe) -> Behaviour:
        """The functions of tables are tried out, with their gradients. The others are read."""
        parts: dict[str, Any] = {}
        for name in ("mix", "penalty", "perturb"):
            if function := getattr(self, name):
                parts[name] = _sketch_of(function, recipe, of_alpha=name != "perturb")
        for name in ("weight_step", "prune", "select"):
            function = getattr(self, name)
            if function and not getattr(function, "__module__", "").startswith("acatool."):
                parts[name] = digest_of_code(function)
        defaults = asdict(SearchRecipe())
        own = {name: each for name, each in asdict(self.recipe).items() if each != defaults[name]}
        changes = (own, self.short, self.nb201, self.nb201_quick)
        return parts | {"settings": json.dumps([*changes, self.evaluation], sort_keys=True)}

    def check(self, recipe: SearchRecipe) -> None:
        """Refuse a function that gives the wrong shape. Broadcasting would hide it."""
        size = recipe.search_space.alpha_size
        table = torch.full(size, 1 / size[-1], requires_grad=True)
        progress = progress_of(recipe, torch.zeros(()))
        for name, wanted in (("mix", table.shape), ("perturb", table.shape), ("penalty", ())):
            if (function := getattr(self, name)) is None:
                continue
            with forked_random(table.device):
                result = function(table, progress)
            if not (isinstance(result, Tensor) and result.shape == wanted):
                found = list(result.shape) if isinstance(result, Tensor) else brief(result)
                raise UserError(
                    f"the method's {name} must give a tensor of shape {list(wanted)}, not {found}."
                )
            if name != "perturb" and not result.requires_grad:
                raise UserError(f"the method's {name} passes no gradient back to α.")

    def _nb201_recipes(self) -> dict[str, SearchRecipe]:
        """The benchmark's way to train, with all that makes this method what it is."""
        space = {"space": NB201, "nodes": NB201_NODES}
        paper = changed(self.recipe, NB201_SEARCH, self.nb201, space)
        quick = changed(paper, NB201_QUICK_SEARCH, self.short, self.nb201_quick, space)
        if quick.order == 2:  # it unrolls SGD
            quick = replace(quick, optimiser="sgd")
        return {"paper": paper, "quick": quick, "modern": quick}

    def recipes(self, layout: str) -> dict[str, SearchRecipe]:
        """`quick` keeps the method, with an α rate that moves the strengths in a hundred steps."""
        if layout == NB201:
            return self._nb201_recipes()
        short = customised(self.recipe, {"epochs": 3 if self.recipe.prune_to else 6})
        quick = replace(short, batch_size=64, learning_rate=0.05, alpha_learning_rate=0.03)
        modern = replace(quick, **MUON) if quick.order == 1 else quick  # the second unrolls SGD
        quick, modern = (changed(each, self.short) for each in (quick, modern))
        if layout == "cifar":
            return {"paper": self.recipe, "quick": quick, "modern": modern}
        recipes = {"paper": self.imagenet or self.recipe, "quick": quick, "modern": modern}
        return {name: replace(recipe, **IMAGENET_AUGMENTATION) for name, recipe in recipes.items()}
