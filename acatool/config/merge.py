"""The one merge of what a user asks for. A later layer wins over an earlier one:

1. the named recipe
2. the file's flags, such as `epochs`; then its other settings
3. the call's flags; then its `settings`, which the command line calls `--set`

Among one layer's settings, `search.x` and `train.x` win over a bare `x`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, cast, get_args

from acatool.config.options import SIZES, Options, RunKind, is_limited
from acatool.config.recipe import Recipe
from acatool.config.values import typed
from acatool.console import warn
from acatool.errors import UserError, require_whole, unknown
from acatool.files import PathLike, read_toml
from acatool.option import Option, declared, flag_of

PHASES = ("search", "train")
Changes = dict[str, dict[str, object]]

# Settings that do nothing unless something else is on, with what that is and a test for it.
NEEDS: dict[tuple[str, ...], tuple[str, Callable[[Any, Options], object]]] = {
    ("milestones",): ("schedule=steps", lambda recipe, _: recipe.schedule == "steps"),
    ("muon_rate", "muon_momentum", "muon_weight_decay"): (
        "optimiser=muon",
        lambda recipe, _: recipe.optimiser == "muon",
    ),
    ("momentum", "weight_decay"): ("optimiser=sgd", lambda recipe, _: recipe.optimiser != "adam"),
    ("nesterov",): ("momentum", lambda recipe, _: recipe.momentum),
    ("crop_fill",): ("crop_padding", lambda recipe, _: recipe.crop_padding),
    ("alternating_flip",): ("flip=on", lambda recipe, _: recipe.flip),
    ("shuffle",): ("partial above 1", lambda recipe, _: recipe.partial > 1),
    ("added_cells",): ("prune_to", lambda recipe, _: recipe.prune_to),
    ("epochs", "learning_rate", "alpha_learning_rate", "alpha_weight_decay", "tuning_epochs"): (
        "trains=on",
        lambda recipe, _: getattr(recipe, "trains", True),
    ),
    ("candidates",): (
        "a sampling method, a budget or a time limit",
        lambda recipe, options: recipe.samples or is_limited(options),
    ),
    ("random_baselines",): ("a budget or a time limit", lambda _, options: is_limited(options)),
    ("score", "score_size", "initialisations"): (
        "a sampling method",
        lambda recipe, _: recipe.samples,
    ),
    ("population", "tournament"): (
        "sampler=evolution",
        lambda recipe, _: recipe.sampler == "evolution",
    ),
    ("teacher_size",): ("--teacher", lambda _, options: "teacher" in options),
    ("consistency", "ramp", "patience"): ("--labels", lambda _, options: "labels" in options),
}


def _tidy(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _parsed(name: str, kind: Any, option: Option, value: Any) -> Any:
    """Check one option. A file may quote a switch or a number, or leave a name like 2024 bare."""
    is_text = kind is str or (str in get_args(kind) and type(value) is int and not option.parse)
    if option.sets:  # the recipe checks it
        return value
    if kind is bool:
        return typed(name, bool, value)
    if is_text:
        value = str(value)
    elif kind is int and isinstance(value, str):
        value = typed(name, int, value)
    if option.within:
        require_whole(option.flag or flag_of(name), value, *option.within)
    return option.parse(value) if option.parse else value


def parse_options(group: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check options against their declarations in a TypedDict. Those that are None are dropped."""
    known = declared(group)
    for name in given.keys() - known.keys():
        raise unknown("option", name, known)
    return {name: _parsed(name, *known[name], v) for name, v in given.items() if v is not None}


def shortcuts_of(kind: RunKind) -> dict[str, str]:
    """Return each option that is short for a setting, with that setting's key."""
    options = declared(kind.options)
    keys = {name: option.sets for name, (_, option) in options.items() if option.sets}
    for name in SIZES:  # last, since NSA calls its cells nodes
        keys[name] = f"{kind.sized}.{keys.pop(name)}"
    return keys


def by_phase(kind: RunKind, settings: Mapping[str, object], own: Sequence[str] = ()) -> Changes:
    """Sort one layer's settings by phase. `own` are those that search methods have declared."""
    names = {phase: [each.name for each in fields(kind.phases[phase])] for phase in kind.phases}
    names.get("search", []).extend(own)
    changes: Changes = {phase: {} for phase in kind.phases}
    for key in sorted(settings, key=lambda key: "." in key):
        prefix, dot, name = map(_tidy, key.rpartition("."))
        if dot and prefix not in PHASES:
            raise unknown("stage", prefix, PHASES)
        phases = [prefix] if dot else [phase for phase in names if name in names[phase]]
        if not phases:
            raise unknown("setting", name, sorted(set().union(*names.values())))
        for phase in phases:
            if phase in changes and settings[key] is not None:
                changes[phase][name] = settings[key]
    return changes


def _read_config(kind: RunKind, path: PathLike) -> dict[str, Any]:
    """Read a TOML file into the keyword arguments that would say the same."""
    flat: dict[str, Any] = {}
    for key, value in read_toml(Path(path)).items():
        if isinstance(value, dict):
            flat |= {_tidy(f"{key}.{name}"): item for name, item in value.items()}
        else:
            flat[_tidy(key)] = value
    names = declared(kind.options).keys() - {"config", "settings"}
    if "search.method" in flat and "method" in names:
        flat["method"] = flat.pop("search.method")
    if any(key.rpartition(".")[2] in ("plugin", "plugins") for key in flat):
        raise UserError(f"{path} names a plugin, but a file never runs one. Give --plugin.")
    if "measure_with" in flat:
        raise UserError(f"{path} names a command, but a file never runs one. Give --measure-with.")
    settings = {key: flat.pop(key) for key in list(flat) if key not in names}
    return flat | {"settings": settings}


def merge(kind: RunKind, call: Mapping[str, Any], own: Sequence[str] = ()) -> Options:
    """Merge the defaults, any `config` file and a call's keyword arguments into a run's options.

    `own` names the settings that search methods have declared.
    """
    for key in call.get("settings") or ():  # not a file's, which may serve several commands
        phase = _tidy(key.rpartition(".")[0])
        if phase in PHASES and phase not in kind.phases:
            warn(f"the setting {key} has no effect, since this run does not {phase}.")
    defaults = {name: option.default for name, (_, option) in declared(kind.options).items()}
    file = _read_config(kind, call["config"]) if call.get("config") else {}
    options: dict[str, Any] = {}
    changes: Changes = {phase: {} for phase in kind.phases}
    for layer in (defaults, file, call):
        given = parse_options(kind.options, layer)
        flagged = {
            key: given.pop(name) for name, key in shortcuts_of(kind).items() if name in given
        }
        for settings in (flagged, given.pop("settings", {})):
            for phase, changed in by_phase(kind, settings, own).items():
                changes[phase] |= changed
            alone = (by_phase(kind, {key: settings[key]}, own) for key in settings)
            if any(each.get("search") and not each.get("train") for each in alone):
                options["has_search_settings"] = True
        options |= given
    return cast(Options, options | {"changes": changes})


def warn_of_idle_settings(recipe: Recipe, changed: Iterable[str], options: Options) -> None:
    """Warn of each setting that the user has turned on, and that does nothing in this run."""
    for name in changed:
        for names, (need, is_met) in NEEDS.items():
            if name in names and getattr(recipe, name) and not is_met(recipe, options):
                warn(f"the setting {name} has no effect without {need}.")
