"""Arguments and groups of flags that several commands share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin

import typer

from acatool.config.budget import BudgetOptions
from acatool.config.options import (
    DataOptions,
    ImageOptions,
    MethodOptions,
    ResultOptions,
    RunOptions,
    TeacherOptions,
    TimeOptions,
    WeightOptions,
)
from acatool.config.search import SearchRecipe
from acatool.errors import UserError, brief
from acatool.genotype.sources import Opened, open_source
from acatool.option import declared, flag_of
from acatool.plan.shape import ShapeOptions
from acatool.plugins import run_plugins

Command = TypeVar("Command", bound=Callable[..., None])
Flags = Mapping[str, Any]  # a keyword argument's name to its annotation

GenotypeArgument = Annotated[
    str,
    typer.Argument(
        metavar="GENOTYPE",
        help="A genotype file, a shipped name, a run folder, a model, an nb201 string, or -.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(help="A Python file that registers your own operations and methods."),
]
Nodes = Annotated[int, typer.Option(help="The nodes in a cell.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]


PANELS = {  # of the help. An option stands in that of the first group that has it.
    BudgetOptions: "Budget",
    TimeOptions: "Budget",
    ImageOptions: "Data",
    TeacherOptions: "Few labels",
    MethodOptions: "Method",
    ShapeOptions: "Network",
    WeightOptions: "Weights",
    ResultOptions: "Results",
}


def _flag(kind: Any, text: str, panel: str, *spellings: str) -> Any:
    """Annotate a flag. Without a value it is None, so that a file or a default may give one."""
    return Annotated[kind | None, typer.Option(*spellings, help=text, rich_help_panel=panel)]


def _typed_as(kind: Any) -> Any:
    """Return the type in which the command line reads an option of this Python type."""
    if kind in (bool, int):
        return kind
    return list[str] if get_origin(kind) in (Mapping, Sequence) else str


def flags_of(group: Any) -> Flags:
    """Derive a flag from each option that a TypedDict declares."""
    flags = {}
    for name, (kind, option) in declared(group).items():
        text = option.help + (f" By default {option.default}." if option.default else "")
        panel = next(
            (title for each, title in PANELS.items() if name in each.__annotations__), "Run"
        )
        flags[name] = _flag(_typed_as(kind), text, panel, option.flag or flag_of(name))
    return flags


def only(flags: Flags, *names: str) -> Flags:
    """Keep the named flags."""
    return {name: flags[name] for name in names}


def without(flags: Flags, *names: str) -> Flags:
    """Leave the named flags out."""
    return {name: flag for name, flag in flags.items() if name not in names}


DATA, SHAPE, BUDGET = flags_of(DataOptions), flags_of(ShapeOptions), flags_of(BudgetOptions)
WEIGHTS, RESULTS, RUN = flags_of(WeightOptions), flags_of(ResultOptions), flags_of(RunOptions)
# The settings of a search that have flags of their own.
_PARTS = ("nodes", "partial", "shuffle", "auxiliary_skip", "edge_normalisation", "chain", "order")
PARTS = {
    each.name: _flag(each.type, each.metadata["help"], "Method")
    for each in fields(SearchRecipe)
    if each.name in _PARTS
}
PICK = {
    "pick": _flag(str, "Which of several: a name, a number from 1, or -1.", "Genotype file"),
    "ops": _flag(str, "α's columns: darts, pt.darts, a space's name, or a list.", "Genotype file"),
}
MEMBERS = {
    "architecture": _flag(str, "One, not the ensemble: an index, seed:N or a file.", "NSA runs"),
    "passes": _flag(int, "The most architectures in the ensemble. By default 100.", "NSA runs"),
}
UNCERTAINTY = {
    "ood": _flag(str, "Other data or any folder of images, to tell from its own.", "Results"),
    "plot": _flag(Path, "Draw the reliability plot into this .svg, .png or .pdf.", "Results"),
}


def taking(*groups: Flags) -> Callable[[Command], Command]:
    """Make groups of flags the `**options` of a command."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        flags = {name: annotation for group in groups for name, annotation in group.items()}
        shared = (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in flags.items()
        )
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *shared])
        command.__annotations__.update(flags)
        return command

    return decorate


def with_plugins(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flag --plugin, and run those files before it."""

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


def open_argument(name: str, options: dict[str, Any]) -> Opened:
    """Open a genotype, taking the `PICK` flags out of `options`."""
    return open_source(name, pick=options.pop("pick"), ops=options.pop("ops"))


def numbers(flag: str, texts: list[str]) -> list[float]:
    """Return a flag's numbers, whether it was repeated or given a list."""
    try:
        return [float(part) for text in texts for part in text.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"{flag} takes numbers with commas between, not {brief(texts)}.") from None
