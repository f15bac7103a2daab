"""The table of search methods, and the way into it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from acatool.errors import UserError, brief, choose, how_to_supply, unknown
from acatool.genotype.model import Genotype
from acatool.nets.behaviour import Behaviour
from acatool.nets.custom import behaviours_of
from acatool.search.method import Method, OnTables
from acatool.search.methods.family import FAMILY
from acatool.search.searched import Searched
from acatool.settings.changes import typed_changes
from acatool.settings.presets import TRAINING_RECIPES
from acatool.settings.search import SearchRecipe

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell

METHODS = dict(FAMILY)
TAKEN_NAMES = {"random"}  # a study's baseline, and the built-in methods once all are in


def method_named(name: str) -> Method:
    if name.lower() not in METHODS:
        raise UserError(f"{unknown('method', name, METHODS)} {how_to_supply('method')}")
    return METHODS[name.lower()]


def own_methods() -> dict[str, Method]:
    return {name: method for name, method in METHODS.items() if name not in TAKEN_NAMES}


def register_method(
    name: str,
    base: str = "darts",
    *,
    summary: str = "",
    settings: Mapping[str, object] | None = None,
    paper: Mapping[str, object] | None = None,
    quick: Mapping[str, object] | None = None,
    evaluation: str | None = None,
    mix: OnTables | None = None,
    penalty: OnTables | None = None,
    perturb: OnTables | None = None,
    prune: Callable[[Searched], None] | None = None,
    select: Callable[[Searched], Genotype] | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
) -> None:
    """Add a search method: the `base`, with other settings and functions. See docs/extending.md.

    `settings` hold in every recipe. The short recipes may replace those of `paper`, and `quick`
    is for them alone. Registering a name of your own again replaces it.
    """
    key = str(name).lower()
    if not NAME.fullmatch(key):
        raise UserError(f"name the method {brief(name)} with up to 40 letters, digits and dashes.")
    if key in TAKEN_NAMES:
        raise UserError(f"the name {key} is taken. Give your method another.")
    parent = method_named(base)
    functions: dict[str, Any] = {"mix": mix, "penalty": penalty, "perturb": perturb}
    functions |= {"prune": prune, "select": select, "on_epoch": on_epoch}
    given = {role: function for role, function in functions.items() if function is not None}
    for role, function in given.items():
        if not callable(function):
            raise UserError(f"a method's {role} is a function, not {brief(function)}.")
    everywhere, published, short = (
        typed_changes(parent.recipe, changes or {}) for changes in (settings, paper, quick)
    )
    evaluation = (evaluation or parent.evaluation).lower()
    choose("recipe", evaluation, TRAINING_RECIPES["cifar"])
    METHODS[key] = replace(
        parent,
        summary=summary or f"Your own, based on {base}",
        recipe=replace(parent.recipe, **everywhere | published),
        imagenet=parent.imagenet and replace(parent.imagenet, **everywhere | published),
        short={**parent.short, **everywhere, **short},
        evaluation=evaluation,
        **given,
    )


def behaviours_in(recipe: SearchRecipe, method: str | None) -> dict[str, Behaviour]:
    """Of what a search needs that acatool does not bring. A method may have an operation's name."""
    behaviours = behaviours_of(recipe.operations)
    if method and method in own_methods():
        behaviours[method] = {**behaviours.get(method, {}), **METHODS[method].behaviour(recipe)}
    return behaviours
