"""Changing a recipe: a user's values in its own types, and the settings that follow others."""

from collections.abc import Mapping
from dataclasses import fields, replace
from math import sqrt
from typing import Any, get_args, get_origin

from acatool.errors import UserError, brief, choose
from acatool.training.recipe import R, Recipe

SWITCH = {"true": True, "on": True, "yes": True, "1": True}
SWITCH |= {"false": False, "off": False, "no": False, "0": False}
OFF = ("", "off", "none", "no", "false")


def as_text(value: object) -> str:
    """A setting's value as `--set` takes it."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text.strip().lower() if text and value is not None else "off"


def as_type(name: str, kind: Any, value: object) -> Any:
    text = as_text(value)
    if kind is bool:
        return choose(f"value for {name}", text, SWITCH)
    if get_origin(kind) is tuple:
        parts = [] if text in OFF else text.strip("[]()").replace(",", " ").split()
        return tuple(as_type(name, get_args(kind)[0], part) for part in parts)
    if get_args(kind):  # a number that can be turned off
        return None if text in OFF else as_type(name, get_args(kind)[0], text)
    if name == "auxiliary_skip" and text in SWITCH:
        return "linear" if SWITCH[text] else "off"
    try:
        return kind(text)
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise UserError(f"{name} must be {wanted}, not {brief(value)}.") from None


def typed_changes(recipe: Recipe, changes: Mapping[str, object]) -> dict[str, Any]:
    """A user's settings, from text or values, in the types that the recipe holds."""
    kinds: dict[str, Any] = {setting.name: setting.type for setting in fields(recipe)}
    return {
        name: as_type(name, choose("setting", name, kinds), value)
        for name, value in changes.items()
    }


def rescaled(recipe: R, leader: str, factor: float) -> R:
    """Scale the settings that follow `leader`."""
    scaled: dict[str, Any] = {}
    for setting in fields(recipe):
        if setting.metadata.get("follows") == leader:
            value = getattr(recipe, setting.name) * factor
            scaled[setting.name] = int(value) if setting.type is int else float(f"{value:.12g}")
    return replace(recipe, **scaled)


def customised(recipe: R, changes: Mapping[str, Any]) -> R:
    """Apply changes. Rates follow the batch size, and warm-ups the epochs, unless they are set."""
    changed = replace(recipe, **changes)
    for leader in ("epochs", "batch_size"):
        factor = getattr(changed, leader) / getattr(recipe, leader)
        if leader == "batch_size" and recipe.optimiser == "muon":
            factor = sqrt(factor)  # its steps have one length, however large the gradient is
        changed = rescaled(changed, leader, factor)
    changed = replace(changed, **changes)
    return replace(
        changed, final_learning_rate=min(changed.final_learning_rate, changed.learning_rate)
    )
