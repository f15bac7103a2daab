"""`--plugin`: the user's own Python file, run before a command. Nothing else ever imports one."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from acatool.errors import UserError

Plugins = Annotated[
    list[Path] | None,
    typer.Option(help="A Python file that registers your own operations and methods."),
]

GIVEN: list[Path] = []  # for the command that is suggested next


def _run(file: Path) -> None:
    path = file.expanduser().resolve()
    if not path.is_file():
        raise UserError(f"--plugin takes a Python file, and {file} is none.")
    sys.path.append(str(path.parent))  # it may import the files beside it
    try:
        runpy.run_path(str(path))
    except Exception as error:  # the user's code may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{file}, line {lines[-1]}" if lines else file
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{place}: {kind}{error}") from error


def with_plugins(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(plugin: list[Path] | None = None, **arguments: Any) -> None:
        GIVEN[:] = plugin or []
        for file in GIVEN:
            _run(file)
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
