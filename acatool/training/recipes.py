"""Recipes: the settings of a run, their limits, and how a user's changes apply to them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from acatool.errors import UserError, brief, choose, unknown
from acatool.plan.shape import MAX_CELLS, MAX_CHANNELS

MAX_EPOCHS, MAX_BATCH_SIZE = 100_000, 1_000_000
SWITCH = {"true": True, "on": True, "yes": True, "1": True}
SWITCH |= {"false": False, "off": False, "no": False, "0": False}


def number(default: float, least: float = 0, most: float = 1e30, *, follows: str = "") -> Any:
    """A numeric setting. It scales with the setting that it `follows`, unless it is set too."""
    return field(default=default, metadata={"range": (least, most), "follows": follows})


def one_of(*choices: str) -> Any:
    """A setting that is one of a few words, by default the first."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What search and training share."""

    channels: int = number(16, 1, MAX_CHANNELS)
    cells: int = number(5, 1, MAX_CELLS)
    epochs: int = number(50, 1, MAX_EPOCHS)
    batch_size: int = number(64, 2, MAX_BATCH_SIZE)
    learning_rate: float = number(0.025, follows="batch_size")
    final_learning_rate: float = number(0, follows="batch_size")
    warmup_epochs: float = number(0, follows="epochs")
    schedule_every: str = one_of("epoch", "step")
    momentum: float = number(0.9, 0, 0.999)
    weight_decay: float = number(3e-4)
    gradient_clip: float = number(5)  # 0 turns it off
    crop_padding: int = number(4, 0, 10_000, follows="side")
    flip: bool = True
    precision: str = one_of("auto", "float32", "bfloat16")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if choices := setting.metadata.get("choices"):
                if value not in choices:
                    raise unknown(setting.name, value, choices)
            elif limits := setting.metadata.get("range"):
                least, most = limits
                if not least <= value <= most:
                    raise UserError(
                        f"{setting.name} must be from {least:,g} to {most:,g}, not {brief(value)}."
                    )

    def rate_at(self, position: float) -> float:
        """The learning rate `position` epochs into the run: a cosine, under a linear warm-up."""
        by_epoch = self.schedule_every == "epoch"
        position = math.floor(position) if by_epoch else position
        remaining = (1 + math.cos(math.pi * position / self.epochs)) / 2
        span = self.learning_rate - self.final_learning_rate
        warmed = min((position + by_epoch) / self.warmup_epochs, 1) if self.warmup_epochs else 1
        return warmed * (self.final_learning_rate + span * remaining)


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    cutout: int = number(16, 0, 10_000, follows="side")
    drop_path: float = number(0.2, 0, 0.99)  # reached at the end, rising from 0
    auxiliary_weight: float = number(0.4)  # 0 leaves the auxiliary head out
    label_smoothing: float = number(0, 0, 1)


TRAINING_RECIPES = {
    "paper": TrainingRecipe(channels=36, cells=20, epochs=600, batch_size=96),
    "quick": TrainingRecipe(
        epochs=10,
        learning_rate=0.1,
        warmup_epochs=1,
        schedule_every="step",
        cutout=0,
        drop_path=0,
        auxiliary_weight=0,
        label_smoothing=0.1,
    ),
}

R = TypeVar("R", bound=Recipe)


def _typed(name: str, kind: Callable[[str], Any], value: object) -> Any:
    text = str(value).strip().lower()
    if kind is bool:
        return choose(f"value for {name}", text, SWITCH)
    try:
        return kind(text)
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise UserError(f"{name} must be {wanted}, not {brief(value)}.") from None


def setting_name(key: str) -> str:
    name = key.strip().lower().replace("-", "_")
    return {"lr": "learning_rate", "alpha_lr": "alpha_learning_rate"}.get(name, name)


def read_changes(recipe: Recipe, changes: Mapping[str, object]) -> dict[str, Any]:
    """A user's settings, from text or values, in the types that the recipe holds."""
    kinds: dict[str, Any] = {setting.name: setting.type for setting in fields(recipe)}
    named = {setting_name(key): value for key, value in changes.items() if value is not None}
    return {key: _typed(key, choose("setting", key, kinds), value) for key, value in named.items()}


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
        changed = rescaled(changed, leader, getattr(changed, leader) / getattr(recipe, leader))
    changed = replace(changed, **changes)
    return replace(
        changed, final_learning_rate=min(changed.final_learning_rate, changed.learning_rate)
    )
