"""Changing a recipe: a user's values in its own types, and the settings that follow others."""

from collections.abc import Mapping
from dataclasses import fields, replace
from math import sqrt
from typing import Any

from acatool.config.recipe import R, Recipe
from acatool.config.values import SWITCH, as_text, typed
from acatool.errors import choose

OWN = "own_settings"  # the field of a search recipe that holds those which its method declares


def typed_changes(recipe: Recipe, changes: Mapping[str, object]) -> dict[str, Any]:
    """A user's settings, from text or values, in the types that the recipe holds."""
    kinds: dict[str, Any] = {each.name: each.type for each in fields(recipe) if each.name != OWN}
    declared: Mapping[str, Any] = getattr(recipe, OWN, {})
    kinds |= {name: type(default) for name, default in declared.items()}
    texts = {name: as_text(value) for name, value in changes.items()}
    if (switch := texts.get("auxiliary_skip")) in SWITCH:
        texts["auxiliary_skip"] = "linear" if SWITCH[switch] else "off"
    found = {
        name: typed(name, choose("setting", name, kinds), text) for name, text in texts.items()
    }
    own = {name: found.pop(name) for name in declared if name in found}
    return found | {OWN: {**declared, **own}} if own else found


def rescaled(recipe: R, leader: str, factor: float) -> R:
    """Scale the settings that follow `leader`."""
    scaled: dict[str, Any] = {}
    for setting in fields(recipe):
        if setting.metadata.get("follows") == leader:
            value = getattr(recipe, setting.name) * factor
            scaled[setting.name] = int(value) if setting.type is int else float(f"{value:.12g}")
    return replace(recipe, **scaled)


def customised(recipe: R, changes: Mapping[str, Any]) -> R:
    """Apply changes. A setting that follows another is scaled with it, unless it is set too."""
    changed = replace(recipe, **changes)
    for leader in ("epochs", "batch_size", "weight_decay"):
        if not getattr(recipe, leader):
            continue
        factor = getattr(changed, leader) / getattr(recipe, leader)
        if leader == "batch_size" and recipe.optimiser == "muon":
            factor = sqrt(factor)  # its steps have one length, however large the gradient is
        changed = rescaled(changed, leader, factor)
    changed = replace(changed, **changes)
    return replace(
        changed, final_learning_rate=min(changed.final_learning_rate, changed.learning_rate)
    )
