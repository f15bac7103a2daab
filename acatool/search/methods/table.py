"""What a search method is, the table of methods, and adding to it.

A method is settings, and the functions in which it differs from DARTS. Those with settings alone
are here, and the others in their papers' files.

The first four functions run inside the step, which a CUDA graph may replay. So they compute with
tensors alone, and read no value back.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from acatool.config.presets import (
    IMAGENET_AUGMENTATION,
    MUON,
    NB201_QUICK_SEARCH,
    NB201_SEARCH,
    TRAINING_RECIPES,
)
from acatool.config.recipe import customised, typed_changes
from acatool.config.search import SearchRecipe
from acatool.config.values import as_text
from acatool.errors import UserError, brief, choose, how_to_supply, unknown
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.spaces import AVG_POOL, NB201_NODES, NONE, SKIP
from acatool.nets.behaviour import Behaviour, digest_of_code, sketch, waves
from acatool.nets.cells.custom import behaviours_of
from acatool.search.model import NoSuperNetError, OnTables, Progress, Searched, WeightStep
from acatool.search.scores import OWN_SCORES, names_in
from acatool.seeds import forked_random, seeded

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell
SETTING = re.compile(r"[a-z][a-z0-9_]{0,39}")

DARTS = SearchRecipe()
PC_DARTS = replace(
    DARTS,
    partial=4,
    shuffle=True,
    edge_normalisation=True,
    batch_size=256,
    learning_rate=0.1,
    final_learning_rate=0,
    alpha_learning_rate=6e-4,
    weights_only_epochs=15,
)
PC_DARTS_IMAGENET = replace(
    PC_DARTS,
    partial=2,
    batch_size=1024,
    learning_rate=0.5,
    warmup_epochs=5,
    alpha_learning_rate=6e-3,
    alpha_gradient_clip=5,
    weights_only_epochs=35,
    data_share=0.125,
    alpha_every=5,
)
P_DARTS = replace(
    DARTS,
    cells=5,
    added_cells=6,
    prune_to=(5, 3),
    skip_dropout=(0.1, 0.4, 0.7),
    skip_limit=2,
    epochs=25,
    batch_size=96,
    final_learning_rate=0,
    alpha_learning_rate=6e-4,
    alpha_gradient_clip=5,
    weights_only_epochs=10,
)
SAMPLING = replace(DARTS, sampler="random", candidates=600, cells=5, epochs=1)
EVOLUTION = replace(SAMPLING, sampler="evolution")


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


def require_fitting(
    role: str, result: object, shape: Sequence[int], *, needs_gradient: bool
) -> None:
    """Refuse what a method's function has returned if its shape is wrong, or if it ignores α."""
    if not (isinstance(result, Tensor) and result.shape == shape):
        found = list(result.shape) if isinstance(result, Tensor) else brief(result)
        raise UserError(
            f"the method's {role} must give a tensor of shape {list(shape)}, not {found}."
        )
    if needs_gradient and not result.requires_grad:
        raise UserError(f"the method's {role} passes no gradient back to α.")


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
            if function is None:
                continue
            try:
                parts[name] = _sketch_of(function, recipe, of_alpha=name != "perturb")
            except NoSuperNetError:
                parts[name] = digest_of_code(function)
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
            with forked_random(table.device), suppress(NoSuperNetError):  # then the step checks it
                needs_gradient = name != "perturb" and recipe.learns_alpha
                require_fitting(
                    name, function(table, progress), wanted, needs_gradient=needs_gradient
                )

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
        if self.recipe.samples:  # it is quick as it is
            space = {"space": NB201, "nodes": NB201_NODES}
            recipe = changed(self.recipe, self.nb201, space) if layout == NB201 else self.recipe
            return dict.fromkeys(("paper", "quick", "modern"), recipe)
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


def _allocating(recipe: SearchRecipe) -> SearchRecipe:
    """Apply ACA to a recipe: no skip to choose, a shallow super-net, and refills."""
    return replace(recipe, space="s6", cells=5, allocation="adaptive")


# In NAS-Bench-201's space, what `s6` is in DARTS's.
CONVOLUTIONS_ONLY = {"left_out": (NONE, SKIP, AVG_POOL)}

METHODS = {
    "aca": Method(
        "ACA-DARTS: searches convolutions only, then refills weak edges with skips",
        replace(
            _allocating(DARTS),
            partial=4,
            shuffle=True,
            auxiliary_skip="linear",
            batch_size=512,
            learning_rate=0.2,
        ),
        imagenet=replace(_allocating(PC_DARTS_IMAGENET), auxiliary_skip="linear", data_share=1),
        nb201=CONVOLUTIONS_ONLY,
        nb201_quick={"partial": 2},
    ),
    "darts": Method("DARTS, first order", DARTS, "darts"),
    "darts-v2": Method("DARTS, second order", replace(DARTS, order=2), "darts"),
    "darts-s": Method(
        "DARTS without the skip; every edge gets 8 skip channels",
        replace(DARTS, space="s5", allocation="fixed:8"),
        "darts",
        nb201={"left_out": (SKIP,)},
    ),
    "darts-minus": Method(
        "DARTS-: a decaying auxiliary skip beside every edge",
        replace(DARTS, auxiliary_skip="linear"),
        "darts-minus",
    ),
    "pc-darts": Method(
        "PC-DARTS: partial channels and edge normalisation",
        PC_DARTS,
        "pc-darts",
        PC_DARTS_IMAGENET,
        nb201_quick={"partial": 2},
    ),
    "p-darts": Method(
        "P-DARTS: three ever deeper stages with ever fewer operations", P_DARTS, "p-darts"
    ),
    "p-aca": Method(
        "P-DARTS with ACA, and without its skip dropout and skip limit",
        replace(_allocating(P_DARTS), prune_to=(3, 2), skip_dropout=(), skip_limit=None),
        "p-darts",
    ),
    "pc-aca": Method(
        "PC-DARTS with ACA, on half the channels and without the shuffle",
        replace(_allocating(PC_DARTS), partial=2, shuffle=False),
        "pc-darts",
        replace(_allocating(PC_DARTS_IMAGENET), shuffle=False),
        nb201=CONVOLUTIONS_ONLY,
    ),
    "chain": Method(
        "Ours, for budgets: DARTS on chains of two nodes, with dense convolutions",
        replace(DARTS, space="dense", nodes=2, chain=True, cells=3),
        short={"epochs": 3},
    ),
    "random": Method("Random search: the best-scoring of some random cells", SAMPLING),
    "evolution": Method("Regularised evolution, under any score", EVOLUTION),
    "freerea": Method(
        "FreeREA: evolution without training, by NASWOT, LogSynflow, long shortcuts and size",
        # The paper's sum is naswot+logsynflow+skips. Within a budget that prefers many small
        # convolutions, and pools, which LogSynflow cannot tell from skips.
        replace(EVOLUTION, score="naswot+logsynflow+shortcuts+parameters"),
    ),
}
SHIPPED: dict[str, Method] = {}  # the package fills it once every paper's file has registered


def method_named(name: str) -> Method:
    """Return the method of this name, in any case, or refuse an unknown one."""
    if name.lower() not in METHODS:
        raise UserError(f"{unknown('method', name, METHODS)} {how_to_supply('method')}")
    return METHODS[name.lower()]


def own_methods() -> dict[str, Method]:
    """Return the methods that the user has registered."""
    return {name: method for name, method in METHODS.items() if method is not SHIPPED.get(name)}


def declared_settings() -> list[str]:
    """Return the names of the settings that any method declares."""
    return [name for method in METHODS.values() for name in method.recipe.own_settings]


def _declared(defaults: Mapping[str, object]) -> dict[str, object]:
    for name, default in defaults.items():
        if not SETTING.fullmatch(name) or name in asdict(SearchRecipe()):
            raise UserError(f"name the setting {brief(name)} otherwise: in lower case, and anew.")
        if type(default) not in (bool, int, float, str):
            raise UserError(f"the default of {name} must be a switch, a number or a word.")
    return dict(defaults)


def register_method(
    name: str,
    base: str = "darts",
    *,
    summary: str = "",
    declares: Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
    paper: Mapping[str, object] | None = None,
    quick: Mapping[str, object] | None = None,
    nb201: Mapping[str, object] | None = None,
    nb201_quick: Mapping[str, object] | None = None,
    evaluation: str | None = None,
    mix: OnTables | None = None,
    penalty: OnTables | None = None,
    perturb: OnTables | None = None,
    weight_step: Callable[[WeightStep], Sequence[Tensor]] | None = None,
    prune: Callable[[Searched], None] | None = None,
    select: Callable[[Searched], Genotype] | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
) -> None:
    """Add a search method: the `base`, with other settings and functions.

    `settings` hold in every recipe. The short recipes may replace those of `paper`, and `quick`
    is for them alone. `declares` adds settings of its own, with their defaults. A method that has
    this name already, even a built-in one, is replaced for this process.
    """
    key = str(name).lower()
    if not NAME.fullmatch(key):
        raise UserError(f"name the method {brief(name)} with up to 40 letters, digits and dashes.")
    if key == "random":  # a study's baseline
        raise UserError(f"the name {key} is taken. Give your method another.")
    parent = method_named(base)
    functions: dict[str, Any] = {
        "mix": mix,
        "penalty": penalty,
        "perturb": perturb,
        "weight_step": weight_step,
        "prune": prune,
        "select": select,
        "on_epoch": on_epoch,
    }
    given = {role: function for role, function in functions.items() if function is not None}
    for role, function in given.items():
        if not callable(function):
            raise UserError(f"a method's {role} is a function, not {brief(function)}.")
    declared = {**parent.recipe.own_settings, **_declared(declares or {})}
    everywhere, published = settings or {}, paper or {}

    def as_published(recipe: SearchRecipe) -> SearchRecipe:
        return changed(replace(recipe, own_settings=declared), everywhere, published)

    def joined(*layers: Mapping[str, object] | None) -> dict[str, str]:
        """Merge the layers as text, and refuse a wrong setting now."""
        layer = {name: value for each in layers for name, value in (each or {}).items()}
        changed(as_published(parent.recipe), layer)
        return {name: as_text(value) for name, value in layer.items()}

    evaluation = (evaluation or parent.evaluation).lower()
    choose("recipe", evaluation, TRAINING_RECIPES["cifar"])
    METHODS[key] = replace(
        parent,
        summary=summary or f"Your own, based on {base}",
        recipe=as_published(parent.recipe),
        imagenet=as_published(parent.imagenet) if parent.imagenet else None,
        short=joined(parent.short, everywhere, quick),
        nb201=joined(parent.nb201, everywhere, nb201),
        nb201_quick=joined(parent.nb201_quick, everywhere, quick, nb201_quick),
        evaluation=evaluation,
        **given,
    )


def behaviours_in(recipe: SearchRecipe, method: str | None) -> dict[str, Behaviour]:
    """Return the behaviours of the user's own operations, scores and method that a search needs."""
    behaviours = behaviours_of(recipe.operations)
    for name in OWN_SCORES.keys() & names_in(recipe.score):
        behaviours[f"score {name}"] = {"code": digest_of_code(OWN_SCORES[name])}
    if method and method in own_methods():  # it may share its name with an operation
        behaviours[method] = {**behaviours.get(method, {}), **METHODS[method].behaviour(recipe)}
    return behaviours
