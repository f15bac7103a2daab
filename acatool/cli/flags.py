"""The flags that commands share, and the decorator that makes a function a command."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from acatool.cli.output import exit_if_missed, print_json
from acatool.config import options
from acatool.config.budget import BudgetOptions
from acatool.errors import UserError, brief
from acatool.genotype.sources import Opened, open_source
from acatool.option import declared, flag_of
from acatool.plan.shape import ShapeOptions
from acatool.plugins import run_plugins

Command = Callable[..., object]
Flags = Mapping[str, Any]  # a keyword argument's name to its annotation

SOURCES = "A genotype file, a shipped name, a run folder, a model, an nb201 string, or -."
GenotypeArgument = Annotated[str, typer.Argument(metavar="GENOTYPE", help=SOURCES)]

PANELS = {  # of the help. An option stands in that of the first group that has it.
    BudgetOptions: "Budget",
    options.TimeOptions: "Budget",
    options.ImageOptions: "Data",
    options.TeacherOptions: "Few labels",
    options.MethodOptions: "Method",
    ShapeOptions: "Network",
    options.WeightOptions: "Weights",
    options.ResultOptions: "Results",
}


def flag(kind: Any, text: str, *spellings: str, panel: str | None = None) -> Any:
    """Declare a flag. Its default is that of the function which receives it."""
    return Annotated[kind | None, typer.Option(*spellings, help=text, rich_help_panel=panel)]


def flags_of(group: Any, *left_out: str) -> Flags:
    """Derive a flag from each option that a TypedDict declares, apart from the named ones."""
    flags = {}
    for name, (kind, option) in declared(group).items():
        if kind not in (bool, int):
            kind = list[str] if get_origin(kind) in (Mapping, Sequence) else str
        text = option.help + (f" By default {option.default}." if option.default else "")
        panels = (title for each, title in PANELS.items() if name in each.__annotations__)
        flags[name] = flag(kind, text, option.flag or flag_of(name), panel=next(panels, "Run"))
    return {name: each for name, each in flags.items() if name not in left_out}


DATA, SHAPE = flags_of(options.DataOptions), flags_of(ShapeOptions)
RUN = flags_of(options.RunOptions)
DEVICE = flag(str, "auto, cpu, cuda or cuda:N. By default auto.")
PICK = {
    "pick": flag(str, "Which of several: a name, a number from 1, or -1.", panel="Genotype file"),
    "ops": flag(str, "α's columns: darts, pt.darts, a space, or a list.", panel="Genotype file"),
}
COMMON = {
    "as_json": flag(bool, "Print one JSON value and nothing else.", "--json"),
    "plugin": flag(list[Path], "A Python file that registers your own operations and methods."),
}


def taking(*groups: Flags, **own: Any) -> Callable[[Command], Command]:
    """Make a function a command with these flags, and with --json and --plugin.

    The function receives only the flags that were given. It prints its result for people and
    returns it, and under --json the returned value replaces that text. A function that takes
    `as_json` does its own printing.
    """
    flags = {name: each for group in (own, *groups, COMMON) for name, each in group.items()}

    def decorate(function: Command) -> Command:
        named = signature(function).parameters

        @wraps(function)
        def command(as_json: bool | None, plugin: list[Path] | None, **arguments: Any) -> None:
            run_plugins(plugin or [])
            given = {name: value for name, value in arguments.items() if value is not None}
            if "as_json" in named:
                function(as_json=bool(as_json), **given)
            elif as_json:
                with redirect_stdout(io.StringIO()):
                    result = function(**given)
                print_json(result)
                exit_if_missed(result)
            else:
                exit_if_missed(function(**given))

        others = (each for name, each in named.items() if name not in flags)
        shown = [each for each in others if each.kind is not Parameter.VAR_KEYWORD]
        for name, kind in flags.items():
            shown.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind))
        vars(command)["__signature__"] = Signature(shown)  # typer reads both of these
        command.__annotations__ = {each.name: each.annotation for each in shown}
        return command

    return decorate


def open_argument(name: str, flags: dict[str, Any]) -> Opened:
    """Open a genotype, taking the `PICK` flags out of `flags`."""
    return open_source(name, pick=flags.pop("pick", None), ops=flags.pop("ops", None))


def words(texts: Sequence[str]) -> list[str]:
    """Return a flag's values, whether it was repeated or given a list."""
    return " ".join(texts).replace(",", " ").split()


def settings_of(pairs: Sequence[str]) -> dict[str, str]:
    """Return the settings that --set has given, in the order in which each was last given."""
    settings: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, as in learning_rate=0.1, not {brief(pair)}.")
        settings.pop(key, None)
        settings[key] = value
    return settings


def with_numbers(flags: dict[str, Any], *names: str, kind: type = float) -> dict[str, Any]:
    """Return the flags with the named ones parsed as lists of numbers."""
    parsed = dict(flags)
    for name in flags.keys() & names:
        try:
            parsed[name] = list(map(kind, words(flags[name])))
        except ValueError:
            wanted = "whole numbers" if kind is int else "numbers"
            raise UserError(
                f"{flag_of(name)} takes {wanted} with commas between, not {brief(flags[name])}."
            ) from None
    return parsed
