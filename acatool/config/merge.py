"""The one merge of what a user asks for. A later layer wins over an earlier one:

1. the named recipe
2. the file's flags, such as `epochs`; then its other settings
3. the call's flags; then its `settings`, which the command line calls `--set`

Among one layer's settings, `search.x` and `train.x` win over a bare `x`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args, get_type_hints

from acatool.config.budget import BudgetOptions, read_budget, read_ladder
from acatool.config.options import Changes, Options, RunOptions
from acatool.config.recipe import Recipe
from acatool.config.time_limit import start_clock
from acatool.config.values import as_text, typed
from acatool.console import warn
from acatool.data.hints import Hints, take_hints
from acatool.errors import UserError, unknown
from acatool.files import PathLike, read_toml

PHASES = ("search", "train")
RECIPE_FLAGS = ("epochs", "batch_size", "accumulate", "channels", "cells")
SYNONYMS = {
    "lr": "learning_rate",
    "alpha_lr": "alpha_learning_rate",
    "k": "partial",
    "edge_normalization": "edge_normalisation",
}


Shortcuts = Mapping[str, tuple[str, ...]]  # each flag, and the `phase.setting` keys that it sets


def recipe_flags(phase: str) -> dict[str, tuple[str, ...]]:
    return {flag: (f"{phase}.{flag}",) for flag in RECIPE_FLAGS}


@dataclass(frozen=True)
class RunKind:
    """What one kind of run takes."""

    phases: Mapping[str, type[Recipe]]
    shortcuts: Shortcuts
    options: tuple[str, ...] = ()  # of its own, besides those of every run
    chooses_on_validation: bool = False  # then a val split counts as seen
    declared: Callable[[], Iterable[str]] = tuple  # the settings that search methods have added

    def takes(self) -> list[str]:
        return list(dict.fromkeys([*RunOptions.__annotations__, *self.options, *self.shortcuts]))

    def phases_with(self, name: str) -> list[str]:
        names = {phase: [each.name for each in fields(kind)] for phase, kind in self.phases.items()}
        if "search" in names:
            names["search"] += self.declared()
        if phases := [phase for phase in names if name in names[phase]]:
            return phases
        raise unknown("setting", name, sorted(set().union(*names.values())))


def _tidy(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def by_phase(kind: RunKind, settings: Mapping[str, object]) -> Changes:
    """One layer's settings. Those for a phase that the run lacks are left out."""
    changes: dict[str, dict[str, object]] = {phase: {} for phase in kind.phases}
    for key in sorted(settings, key=lambda key: "." in key):
        prefix, dot, name = map(_tidy, key.rpartition("."))
        name = SYNONYMS.get(name, name)
        if dot and prefix not in PHASES:
            raise unknown("stage", prefix, PHASES)
        if settings[key] is None:
            continue
        for phase in [prefix] if dot else kind.phases_with(name):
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


def _option(name: str, value: object) -> object:
    """From a file, which may quote a switch, or leave a name such as 2024 bare."""
    kind = (get_type_hints(Options) | get_type_hints(BudgetOptions) | get_type_hints(Hints))[name]
    if kind is bool or bool in get_args(kind):
        return typed(name, bool, value)
    is_text = kind is str or str in get_args(kind)
    return str(value) if is_text and not isinstance(value, list) else value


def _read_config(kind: RunKind, path: PathLike) -> dict[str, Any]:
    """A file, as the keyword arguments that would say the same."""
    arguments: dict[str, Any] = {"settings": {}}
    for key, value in _flattened(read_toml(Path(path))).items():
        if key.rpartition(".")[2] in ("plugin", "plugins"):
            raise UserError(f"{path} names a plugin, but a file never runs one. Give --plugin.")
        if key == "measure_with":
            raise UserError(
                f"{path} names a command, but a file never runs one. Give --measure-with."
            )
        if key == "search.method" and "method" in kind.options:
            key = "method"
        if key not in kind.takes() or key in ("config", "settings"):
            arguments["settings"][key] = value
        else:
            arguments[key] = value if key in kind.shortcuts else _option(key, value)
    return arguments


def merge(kind: RunKind, call: Mapping[str, Any]) -> Options:
    for key in call:
        if key not in kind.takes():
            raise unknown("option", key, kind.takes())
    for key in call.get("settings") or ():  # a file may serve several commands, but not a call
        if (phase := _tidy(key.rpartition(".")[0])) in set(PHASES) - set(kind.phases):
            warn(f"the setting {key} has no effect, since this run does not {phase}.")
    file = _read_config(kind, call["config"]) if call.get("config") else {}
    options: dict[str, Any] = {}
    changes: dict[str, dict[str, object]] = {phase: {} for phase in kind.phases}
    for layer in (file, call):
        given = {name: value for name, value in layer.items() if value is not None}
        settings = given.pop("settings", {})
        flagged: dict[str, object] = {}
        for flag, keys in kind.shortcuts.items():
            if flag in given:
                flagged |= dict.fromkeys(keys, given.pop(flag))
        for each in (flagged, settings):
            for phase, own in by_phase(kind, each).items():
                changes[phase] |= own
        options |= given
    options.pop("config", None)
    limits = {name: options.pop(name, None) for name in BudgetOptions.__annotations__}
    *lower, budget = read_ladder(limits) if "compare" in kind.options else [read_budget(limits)]
    options["hints"] = take_hints(options)
    if "max_time" in options:
        options["max_time"] = start_clock(options["max_time"])
    return Options(
        **options, budget=budget, lower_budgets=tuple(filter(None, lower)), changes=changes
    )


def as_arguments(changes: Changes, shortcuts: Shortcuts) -> dict[str, Any]:
    """Flags and `settings` that merge into these changes, from which a page gives the command."""
    left = {f"{phase}.{name}": own[name] for phase, own in changes.items() for name in own}
    arguments = {}
    for flag, keys in shortcuts.items():
        values = {as_text(left[key]) if key in left else None for key in keys}
        if len(values) == 1 and None not in values:
            arguments[flag] = left[keys[0]]
            left = {key: value for key, value in left.items() if key not in keys}
    if len(changes) == 1:
        left = {key.partition(".")[2]: value for key, value in left.items()}
    return arguments | {"settings": {key: as_text(value) for key, value in left.items()}}
