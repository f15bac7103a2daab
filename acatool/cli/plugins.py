"""`--plugin`, which every command takes."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from acatool.plugins import run_plugins

Plugins = Annotated[
    list[Path] | None,
    typer.Option(help="A Python file that registers your own operations and methods."),
]


def with_plugins(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(plugin: list[Path] | None = None, **arguments: Any) -> None:
        run_plugins(plugin or [])
        command(**arguments)

    signature = inspect.signature(command)
    flag = inspect.Parameter(
        "plugin", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Plugins
    )
    vars(run)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), flag]
    )
    run.__annotations__ = {**command.__annotations__, "plugin": Plugins}
    return run
