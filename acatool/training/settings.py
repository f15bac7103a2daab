"""The one merge of what a user asks for. A later layer wins over an earlier one:

1. the named recipe
2. the file's flags, such as `epochs`; then its other settings
3. the call's flags; then its `settings`, which the command line calls `--set`

Among one layer's settings, `search.x` and `train.x` win over a bare `x`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypedDict

from acatool.data.sources import DataSource
from acatool.errors import UserError, unknown
from acatool.files import PathLike, read_toml
from acatool.plan.budget import BudgetOptions
from acatool.training.changes import as_text, as_type
from acatool.training.recipe import Recipe

PHASES = ("search", "train")
RECIPE_FLAGS = ("epochs", "batch_size", "accumulate", "channels", "cells")
FRAME_OPTIONS = ("layout", "align", "se", "stem")  # the rest of a shape is the recipe's or data's
SWITCHES = ("se", "resume", "tensorboard", "thumbnails")
# The other options are text.
NUMBERS = ("limit", "align", "stem", "seed", "labels", "image_size", "mean", "std", "threads")
SYNONYMS = {
    "lr": "learning_rate",
    "alpha_lr": "alpha_learning_rate",
    "k": "partial",
    "edge_normalization": "edge_normalisation",
}

Changes = dict[str, dict[str, object]]  # by phase, the settings that differ from its recipe
Flags = Mapping[str, tuple[str, ...]]  # each flag, and the `phase.setting` keys that it stands for


class RunOptions(TypedDict, total=False):
    """The keyword arguments of every run; `None` leaves the default. See docs/commands.md."""

    data: DataSource | None
    data_dir: PathLike | None
    image_size: int | str | None
    limit: int | None
    recipe: str | None
    epochs: int | None
    batch_size: int | None
    accumulate: int | None
    settings: Mapping[str, object] | None
    config: PathLike | None
    layout: str | None
    channels: int | None
    cells: int | None
    align: int | None
    se: bool | None
    stem: int | None
    seed: int | None
    device: str | None
    out: PathLike | None
    resume: bool | None
    tensorboard: bool | None


class BudgetedRunOptions(RunOptions, BudgetOptions, total=False):
    """Those of a run that searches."""


def recipe_flags(phase: str) -> dict[str, tuple[str, ...]]:
    return {flag: (f"{phase}.{flag}",) for flag in RECIPE_FLAGS}


@dataclass(frozen=True)
class Command:
    """What one kind of run takes."""

    phases: Mapping[str, type[Recipe]]
    flags: Flags
    options: tuple[str, ...] = ()  # of its own, besides those of every run

    def takes(self) -> list[str]:
        return list(dict.fromkeys([*RunOptions.__annotations__, *self.options, *self.flags]))

    def phases_with(self, name: str) -> list[str]:
        names = {phase: [each.name for each in fields(kind)] for phase, kind in self.phases.items()}
        if phases := [phase for phase in names if name in names[phase]]:
            return phases
        raise unknown("setting", name, sorted(set().union(*names.values())))


def _tidy(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def by_phase(command: Command, settings: Mapping[str, object]) -> Changes:
    """One layer's settings. Those for a phase that the command lacks are left out."""
    changes: Changes = {phase: {} for phase in command.phases}
    for key in sorted(settings, key=lambda key: "." in key):
        prefix, dot, name = map(_tidy, key.rpartition("."))
        name = SYNONYMS.get(name, name)
        if dot and prefix not in PHASES:
            raise unknown("stage", prefix, PHASES)
        if settings[key] is None:
            continue
        for phase in [prefix] if dot else command.phases_with(name):
            if phase in changes:
                changes[phase][name] = settings[key]
    return changes


def _flattened(table: Mapping[str, Any]) -> dict[str, Any]:
    """`[search]` and `[train]` tables become prefixes, and `[settings]` none."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            prefix = "" if _tidy(key) == "settings" else f"{key}."
            flat |= {_tidy(prefix + name): item for name, item in value.items()}
        else:
            flat[_tidy(key)] = value
    return flat


def _read_config(command: Command, path: PathLike) -> dict[str, Any]:
    """A file, as the keyword arguments that would say the same."""
    arguments: dict[str, Any] = {"settings": {}}
    for key, value in _flattened(read_toml(Path(path))).items():
        if key.rpartition(".")[2] in ("plugin", "plugins"):
            raise UserError(f"{path} names a plugin, but a file never runs one. Give --plugin.")
        if key == "search.method" and "method" in command.options:
            key = "method"
        if key not in command.takes() or key in ("config", "settings"):
            arguments["settings"][key] = value
        elif key in SWITCHES:
            arguments[key] = as_type(key, bool, value)
        else:
            arguments[key] = value if key in NUMBERS or key in command.flags else str(value)
    return arguments


def merge(command: Command, call: Mapping[str, Any]) -> tuple[dict[str, Any], Changes]:
    """The options that are no recipe's, and the changes to each phase's recipe."""
    for key in call:
        if key not in command.takes():
            raise unknown("option", key, command.takes())
    file = _read_config(command, call["config"]) if call.get("config") else {}
    options: dict[str, Any] = {}
    changes: Changes = {phase: {} for phase in command.phases}
    for layer in (file, call):
        given = {name: value for name, value in layer.items() if value is not None}
        settings = given.pop("settings", {})
        flagged: dict[str, object] = {}
        for flag, keys in command.flags.items():
            if flag in given:
                flagged |= dict.fromkeys(keys, given.pop(flag))
        for each in (flagged, settings):
            for phase, own in by_phase(command, each).items():
                changes[phase] |= own
        options |= given
    return options, changes


def as_arguments(changes: Changes, flags: Flags) -> dict[str, Any]:
    """Flags and `settings` that merge into these changes, from which a page gives the command."""
    left = {f"{phase}.{name}": own[name] for phase, own in changes.items() for name in own}
    arguments = {}
    for flag, keys in flags.items():
        values = {as_text(left[key]) if key in left else None for key in keys}
        if len(values) == 1 and None not in values:
            arguments[flag] = left[keys[0]]
            left = {key: value for key, value in left.items() if key not in keys}
    if len(changes) == 1:
        left = {key.partition(".")[2]: value for key, value in left.items()}
    return arguments | {"settings": {key: as_text(value) for key, value in left.items()}}
