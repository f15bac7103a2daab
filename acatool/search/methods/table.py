"""The table of search methods, and the way into it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from acatool.config.merge import SYNONYMS
from acatool.config.presets import TRAINING_RECIPES
from acatool.config.search import SearchRecipe
from acatool.config.values import as_text
from acatool.errors import UserError, brief, choose, how_to_supply, unknown
from acatool.genotype.model import Genotype
from acatool.nets.behaviour import Behaviour
from acatool.nets.cells.custom import behaviours_of
from acatool.search.method import Method, OnTables, changed
from acatool.search.methods.family import FAMILY
from acatool.search.searched import Searched
from acatool.search.weight_step import WeightStep

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell

SETTING = re.compile(r"[a-z][a-z0-9_]{0,39}")
METHODS = dict(FAMILY)
SHIPPED: dict[str, Method] = {}  # filled once all are in
TAKEN_NAMES = {"random"}  # a study's baseline, and the methods that no user could ever register


def method_named(name: str) -> Method:
    if name.lower() not in METHODS:
        raise UserError(f"{unknown('method', name, METHODS)} {how_to_supply('method')}")
    return METHODS[name.lower()]


def own_methods() -> dict[str, Method]:
    return {name: method for name, method in METHODS.items() if method is not SHIPPED.get(name)}


def declared_settings() -> list[str]:
    return [name for method in METHODS.values() for name in method.recipe.own_settings]


def _declared(defaults: Mapping[str, object]) -> dict[str, object]:
    for name, default in defaults.items():
        if not SETTING.fullmatch(name) or name in asdict(SearchRecipe()) or name in SYNONYMS:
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
    """Add a search method: the `base`, with other settings and functions. See docs/extending.md.

    `settings` hold in every recipe. The short recipes may replace those of `paper`, and `quick`
    is for them alone. `declares` adds settings of its own, with their defaults. Registering a name
    of your own again replaces it.
    """
    key = str(name).lower()
    if not NAME.fullmatch(key):
        raise UserError(f"name the method {brief(name)} with up to 40 letters, digits and dashes.")
    if key in TAKEN_NAMES:
        raise UserError(f"the name {key} is taken. Give your method another.")
    parent = method_named(base)
    functions: dict[str, Any] = {"mix": mix, "penalty": penalty, "perturb": perturb}
    functions |= {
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
        """As text, and checked now."""
        layer = {name: value for each in layers for name, value in (each or {}).items()}
        changed(as_published(parent.recipe), layer)
        return {name: as_text(value) for name, value in layer.items()}

    evaluation = (evaluation or parent.evaluation).lower()
    choose("recipe", evaluation, TRAINING_RECIPES["cifar"])
    METHODS[key] = replace(
        parent,
        summary=summary or f"Your own, based on {base}",
        recipe=as_published(parent.recipe),
        imagenet=parent.imagenet and as_published(parent.imagenet),
        short=joined(parent.short, everywhere, quick),
        nb201=joined(parent.nb201, everywhere, nb201),
        nb201_quick=joined(parent.nb201_quick, everywhere, quick, nb201_quick),
        evaluation=evaluation,
        **given,
    )


def behaviours_in(recipe: SearchRecipe, method: str | None) -> dict[str, Behaviour]:
    """Of what a search needs that acatool does not bring. A method may have an operation's name."""
    behaviours = behaviours_of(recipe.operations)
    if method and method in own_methods():
        behaviours[method] = {**behaviours.get(method, {}), **METHODS[method].behaviour(recipe)}
    return behaviours
