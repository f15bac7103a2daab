"""What a search method is: a row of settings, and the functions in which it differs from DARTS.

The first four functions run inside the step, which a CUDA graph may replay. So they compute with
tensors alone, and read no value back.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from acatool.config.presets import IMAGENET_AUGMENTATION, MUON, NB201_QUICK_SEARCH, NB201_SEARCH
from acatool.config.recipe import customised, typed_changes
from acatool.config.search import SearchRecipe
from acatool.errors import UserError, brief
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.spaces import NB201_NODES
from acatool.nets.behaviour import Behaviour, digest_of_code, sketch, waves
from acatool.search.model import OnTables, Progress, Searched, WeightStep
from acatool.seeds import forked_random, seeded


def softmax(alpha: Tensor, _: Progress) -> Tensor:
    """Mix each edge's operations by the softmax of α (ACA eq. 1)."""
    return alpha.softmax(-1)


def changed(recipe: SearchRecipe, *layers: Mapping[str, Any]) -> SearchRecipe:
    """Return the recipe with these changes, which may name declared settings. Later ones win."""
    for layer in layers:
        recipe = replace(recipe, **typed_changes(recipe, layer))
    return recipe


def _sketch_of(function: OnTables, recipe: SearchRecipe, *, of_alpha: bool) -> list[float]:
    """Sketch the function's results and gradients, early and late in a search of six epochs."""
    table, results = waves(*recipe.search_space.alpha_size), []
    for epoch in (0, 1, 3, 5):
        given = (table if of_alpha else table.softmax(-1)).clone().requires_grad_()
        progress = Progress(torch.tensor(float(epoch)), 6, recipe.own_settings)
        with seeded(torch.device("cpu"), 0), torch.enable_grad():
            result = function(given, progress)
        results.append(result)
        if result.requires_grad:
            pull = waves(*result.shape, phase=2)
            results += torch.autograd.grad(result, given, pull, materialize_grads=True)
    return sketch(*results)


@dataclass(frozen=True)
class Method:
    """A search method: its recipes, and its functions."""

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
    select: Callable[[Searched], Genotype] = Searched.derive  # once, after the last epoch
    on_epoch: Callable[[dict[str, Any]], object] | None = None  # sees the record; true stops

    def behaviour(self, recipe: SearchRecipe) -> Behaviour:
        """Return its fingerprint: functions of tables are run, and the others' code is hashed."""
        parts: dict[str, Any] = {}
        for name in ("mix", "penalty", "perturb"):
            function = getattr(self, name)
            if function:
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
        progress = Progress(torch.zeros(()), recipe.epochs, recipe.own_settings)
        for name, wanted in (("mix", table.shape), ("perturb", table.shape), ("penalty", ())):
            function = getattr(self, name)
            if function is None:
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
        """Return NAS-Bench-201's recipes, with the settings that define this method."""
        space = {"space": NB201, "nodes": NB201_NODES}
        paper = changed(self.recipe, NB201_SEARCH, self.nb201, space)
        quick = changed(paper, NB201_QUICK_SEARCH, self.short, self.nb201_quick, space)
        if quick.order == 2:  # it unrolls SGD
            quick = replace(quick, optimiser="sgd")
        return {"paper": paper, "quick": quick, "modern": quick}

    def recipes(self, layout: str) -> dict[str, SearchRecipe]:
        """Return its recipes by name. `quick` has an α rate that moves α in a hundred steps."""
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
