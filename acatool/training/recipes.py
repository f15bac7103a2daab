"""Recipes: the settings of a run, their limits, and how a user's changes apply to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar, get_args, get_origin

from acatool.errors import UserError, brief, choose, unknown
from acatool.plan.shape import MAX_CELLS, MAX_CHANNELS

MAX_EPOCHS, MAX_BATCH_SIZE = 100_000, 1_000_000
SYNONYMS = {"lr": "learning_rate", "alpha_lr": "alpha_learning_rate", "k": "partial"}
SYNONYMS |= {"edge_normalization": "edge_normalisation"}
SWITCH = {"true": True, "on": True, "yes": True, "1": True}
SWITCH |= {"false": False, "off": False, "no": False, "0": False}


def number(default: Any, least: float = 0, most: float = 1e30, *, follows: str = "") -> Any:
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
    accumulate: int = number(1, 1, MAX_BATCH_SIZE)  # a batch passes through in this many pieces
    learning_rate: float = number(0.025, follows="batch_size")
    final_learning_rate: float = number(0, follows="batch_size")
    warmup_epochs: float = number(0, follows="epochs")
    schedule: str = one_of("cosine", "linear", "exponential", "steps")
    milestones: tuple[float, ...] = number((), 0, 1)  # for steps, as shares of the run
    schedule_every: str = one_of("epoch", "step")
    momentum: float = number(0.9, 0, 0.999)
    nesterov: bool = False
    weight_decay: float = number(3e-4)
    gradient_clip: float = number(5)  # 0 turns it off
    crop_padding: int = number(4, 0, 10_000, follows="side")
    flip: bool = True
    resized_crop: bool = False
    jitter: float = number(0, 0, 1)
    precision: str = one_of("auto", "float32", "bfloat16")
    cuda_graph: bool = True

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if choices := setting.metadata.get("choices"):
                if value not in choices:
                    raise unknown(setting.name, value, choices)
            elif (limits := setting.metadata.get("range")) and value is not None:
                least, most = limits
                if not all(
                    least <= n <= most for n in (value if type(value) is tuple else [value])
                ):
                    raise UserError(
                        f"{setting.name} must be from {least:,g} to {most:,g}, not {brief(value)}."
                    )

    def _remaining(self, position: float) -> float:
        """The schedule, from 1 at the start. Each is stretched to the length of the run."""
        done = position / self.epochs
        if self.schedule == "linear":  # its last 5 epochs of 250 fall more gently
            tail = self.epochs / 50
            left = self.epochs - position
            return (left - tail if left > tail else left / max(tail, 1)) / (self.epochs - tail)
        if self.schedule == "exponential":  # 0.97 an epoch, over 250 epochs
            return float(0.97 ** (250 * done))
        if self.schedule == "steps":
            return 0.2 ** sum(done >= milestone for milestone in self.milestones)
        return (1 + math.cos(math.pi * done)) / 2

    def rate_at(self, position: float) -> float:
        """The learning rate `position` epochs into the run."""
        if self.schedule_every == "epoch":
            position = math.floor(position)
            if position < self.warmup_epochs:
                return self.learning_rate * min((position + 1) / self.warmup_epochs, 1)
        warmed = position / self.warmup_epochs if position < self.warmup_epochs else 1
        span = self.learning_rate - self.final_learning_rate
        return warmed * (self.final_learning_rate + span * self._remaining(position))


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    cutout: int = number(16, 0, 10_000, follows="side")
    drop_path: float = number(0.2, 0, 0.99)  # reached at the end, rising from 0
    auxiliary_weight: float = number(0.4)  # 0 leaves the auxiliary head out
    label_smoothing: float = number(0, 0, 1)


IMAGENET_AUGMENTATION: dict[str, Any] = {"crop_padding": 0, "resized_crop": True}
_CIFAR = TrainingRecipe(channels=36, cells=20, epochs=600, batch_size=96)
_IMAGENET = TrainingRecipe(
    channels=48,
    cells=14,
    epochs=250,
    batch_size=256,
    learning_rate=0.1,
    schedule="linear",
    weight_decay=3e-5,
    jitter=0.4,
    cutout=0,
    drop_path=0,
    label_smoothing=0.1,
    **IMAGENET_AUGMENTATION,
)
_IMAGENET_LARGE_BATCH = replace(_IMAGENET, batch_size=1024, learning_rate=0.5, warmup_epochs=5)
_QUICK = TrainingRecipe(
    epochs=10,
    learning_rate=0.1,
    warmup_epochs=1,
    schedule_every="step",
    cutout=0,
    drop_path=0,
    auxiliary_weight=0,
    label_smoothing=0.1,
)

# By layout. `paper` is ACA's, which follows DARTS on CIFAR and PC-DARTS on ImageNet.
TRAINING_RECIPES = {
    "cifar": {
        "paper": _CIFAR,
        "quick": _QUICK,
        "darts": _CIFAR,
        "darts-minus": _CIFAR,
        "pc-darts": replace(_CIFAR, drop_path=0.3),
        "p-darts": replace(_CIFAR, drop_path=0.3, batch_size=128),
    },
    "imagenet": {
        "paper": _IMAGENET_LARGE_BATCH,
        "quick": replace(_QUICK, **IMAGENET_AUGMENTATION),
        "darts": replace(_IMAGENET, batch_size=128, schedule="exponential"),
        "darts-minus": _IMAGENET,
        "pc-darts": _IMAGENET_LARGE_BATCH,
        "p-darts": _IMAGENET,
    },
}

R = TypeVar("R", bound=Recipe)


def as_typed(value: object) -> str:
    """A setting's value as `--set` takes it."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return text.strip().lower() if text and value is not None else "off"


def _typed(name: str, kind: Any, value: object) -> Any:
    text = as_typed(value)
    if kind is bool:
        return choose(f"value for {name}", text, SWITCH)
    if inner := get_args(kind):  # a list, or a number that can be turned off
        off = text in ("", "off", "none", "no", "false")
        if get_origin(kind) is not tuple:
            return None if off else _typed(name, inner[0], text)
        parts = [] if off else text.strip("[]()").replace(",", " ").split()
        return tuple(_typed(name, inner[0], part) for part in parts)
    if name == "auxiliary_skip" and text in SWITCH:
        return "linear" if SWITCH[text] else "off"
    try:
        return kind(text)
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise UserError(f"{name} must be {wanted}, not {brief(value)}.") from None


def setting_name(key: str) -> str:
    name = key.strip().lower().replace("-", "_")
    return SYNONYMS.get(name, name)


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
