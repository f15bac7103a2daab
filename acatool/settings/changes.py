"""Changing a recipe: a user's values in its own types, and the settings that follow others."""

from collections.abc import Mapping
from dataclasses import fields, replace
from math import sqrt
from typing import Any

from acatool.errors import choose
from acatool.settings.recipe import R, Recipe
from acatool.settings.values import SWITCH, as_text, typed


def typed_changes(recipe: Recipe, changes: Mapping[str, object]) -> dict[str, Any]:
    """A user's settings, from text or values, in the types that the recipe holds."""
    kinds: dict[str, Any] = {setting.name: setting.type for setting in fields(recipe)}
    texts = {name: as_text(value) for name, value in changes.items()}
    if (switch := texts.get("auxiliary_skip")) in SWITCH:
        texts["auxiliary_skip"] = "linear" if SWITCH[switch] else "off"
    return {name: typed(name, choose("setting", name, kinds), text) for name, text in texts.items()}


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
