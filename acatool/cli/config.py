"""Turning a run's flags into the API's keyword arguments."""

from collections.abc import Mapping
from typing import Any

from acatool.cli.flags import PARTS
from acatool.config.time_limit import start_clock
from acatool.errors import UserError, brief


def run_arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given. `--set` and the flags for a method's parts become `settings`."""
    arguments = {name: value for name, value in flags.items() if value is not None}
    parts = PARTS if "method" in flags else ()
    settings = {name: arguments.pop(name) for name in parts if name in arguments}
    for pair in arguments.pop("settings", ()):
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, as in learning_rate=0.1, not {brief(pair)}.")
        settings.pop(key, None)  # so that the last one given is the last one applied
        settings[key] = value
    if "max_time" in arguments:  # before torch is imported, which takes seconds
        arguments["max_time"] = start_clock(arguments["max_time"])
    return arguments | {"settings": settings}
