"""The user's own Python files, run before a command. Nothing else ever imports one."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from acatool.errors import UserError

PLUGIN_FILES: list[Path] = []  # for the commands that are suggested and reported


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


def run_plugins(files: Sequence[Path]) -> None:
    """Run each file, and report an error in one with its line."""
    PLUGIN_FILES[:] = files
    for file in files:
        _run(file)
