"""Turning a run's flags, and the TOML file that may stand in for them, into the API's options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acatool.cli.flags import PARTS
from acatool.errors import UserError, brief
from acatool.files import read_toml

TEXT_FLAGS = (
    "method",
    "variant",
    "space",
    "data",
    "data_dir",
    "recipe",
    "layout",
    "device",
    "out",
    "allocation",
)


def _flattened(table: Mapping[str, Any]) -> dict[str, Any]:
    """`[search]` and `[train]` tables become prefixes, and `[settings]` none."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            prefix = "" if key.lower() == "settings" else f"{key}."
            flat |= {prefix + name: item for name, item in value.items()}
        else:
            flat[key] = ",".join(map(str, value)) if isinstance(value, list) else value
    return {key.lower().replace("-", "_"): value for key, value in flat.items()}


def run_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags win over the file. Whatever in it is not a flag is a recipe's setting."""
    options = dict(flags)
    config: Path | None = options.pop("config")
    pairs, settings = options.pop("settings") or (), {}
    for key, value in _flattened(read_toml(config) if config else {}).items():
        name = key.removeprefix("search.") if key in ("search.method", "search.space") else key
        if name not in options:
            if flags.get(name.rpartition(".")[2]) is None:
                settings[name] = value
        elif options[name] is None:
            options[name] = str(value) if name in TEXT_FLAGS else value
    parts = PARTS if "method" in options else ()  # a search's parts are settings of its recipe
    settings |= {name: value for name in parts if (value := options.pop(name, None)) is not None}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, as in learning_rate=0.1, not {brief(pair)}.")
        settings[key] = value
    return {name: value for name, value in options.items() if value is not None} | {
        "settings": settings
    }
