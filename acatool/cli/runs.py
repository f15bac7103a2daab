"""The commands that search and train."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Annotated, Any

import typer

import acatool
from acatool import ranks
from acatool.cli.deployment import with_numbers
from acatool.cli.flags import (
    DATA,
    PARTS,
    PICK,
    RUN,
    AsJson,
    flags_of,
    open_argument,
    taking,
    without,
)
from acatool.cli.output import print_json, show, show_result, show_table, suggest
from acatool.config.options import SearchOptions, TrainOptions
from acatool.config.recipe import StochasticRecipe, TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.config.time_limit import start_clock
from acatool.config.values import as_text
from acatool.errors import UserError, brief
from acatool.option import flag_of

REPEATED = ("config", *DATA, "image_size", "limit", "recipe", "layout")  # by the next command
RECIPES = {"search": SearchRecipe, "train": TrainingRecipe, "nsa train": StochasticRecipe}
Estimate = Annotated[bool, typer.Option("--estimate", help="Print the plan for --max-time only.")]


def _list_settings() -> None:
    meanings: dict[tuple[str, str], list[str]] = {}
    for command, recipe in RECIPES.items():
        for each in fields(recipe):
            if each.metadata:
                meanings.setdefault((each.name, each.metadata["help"]), []).append(command)
    rows = ((name, ", ".join(commands), text) for (name, text), commands in meanings.items())
    show_table(("setting", "of", "meaning"), sorted(rows))
    raise typer.Exit


def run_arguments(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Turn flags into keyword arguments. `--set` and a method's parts become `settings`."""
    arguments = {name: value for name, value in flags.items() if value is not None}
    parts = PARTS if "method" in flags else ()
    settings = {name: arguments.pop(name) for name in parts if name in arguments}
    for pair in arguments.pop("settings", ()):
        if pair == "help":
            _list_settings()
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, as in learning_rate=0.1, not {brief(pair)}.")
        settings.pop(key, None)  # so that the last one given is the last one applied
        settings[key] = value
    if "max_time" in arguments:  # before torch is imported, which takes seconds
        arguments["max_time"] = start_clock(arguments["max_time"])
    return arguments | {"settings": settings}


def show_outcome(outcome: Any, as_json: bool) -> None:
    """Print the result of a run, as JSON or for people."""
    if as_json:
        print_json(outcome)
    elif ranks.leads():
        show_result(outcome.folder)


def _show_plan(genotype: Any, options: Mapping[str, Any], as_json: bool) -> None:
    plan = acatool.plan_time(genotype, **options)
    if as_json:
        print_json(plan)
    else:
        show(str(plan))


@taking(RUN, PARTS)
def run(estimate: Estimate = False, as_json: AsJson = False, **flags: Any) -> None:
    """Search, draw, train, export and benchmark, into one folder."""
    options = run_arguments(flags)
    if estimate:
        _show_plan(None, options, as_json)
    else:
        show_outcome(acatool.run(**options), as_json)


@taking(without(flags_of(SearchOptions), "se"), PARTS)
def search(as_json: AsJson = False, **flags: Any) -> None:
    """Search for a genotype. --channels and --cells size the super-net."""
    options = run_arguments(flags)
    found = acatool.run_search(**options)
    show_outcome(found, as_json)
    is_beaten = getattr(found, "chosen", "searched") != "searched"
    repeated = [
        word for name in REPEATED if name in options for word in (flag_of(name), options[name])
    ]
    suggest("train", found.folder / "chosen.json" if is_beaten else found.folder, *repeated)


@taking(flags_of(TrainOptions), PICK)
def train(
    genotype: Annotated[
        str | None,
        typer.Argument(help="A genotype in any form. acatool's own --weights bring theirs."),
    ] = None,
    estimate: Estimate = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Train a genotype's network, afresh or on from --weights, and test its last epoch."""
    opened = open_argument(genotype, flags) if genotype else None
    options = run_arguments(with_numbers(flags))
    if estimate and (opened or "weights" in options):
        _show_plan(opened, options, as_json)
        return
    trained = acatool.train(opened, **options)
    show_outcome(trained, as_json)
    suggest("export", trained.folder, trained.folder / "model.onnx")


def methods(as_json: AsJson = False) -> None:
    """List the search methods, each with the settings in which it differs from DARTS."""
    from acatool.search.methods import DARTS, METHODS

    if as_json:
        print_json(
            {name: {"summary": m.summary, **asdict(m.recipe)} for name, m in METHODS.items()}
        )
        return
    for name, method in METHODS.items():
        own = {k: v for k, v in asdict(method.recipe).items() if v != getattr(DARTS, k)}
        shown = own or asdict(DARTS)
        shown |= shown.pop("own_settings", {})
        show(f"{name}: {method.summary}", style="bold")
        show("  " + " ".join(f"{key}={as_text(value)}" for key, value in shown.items()))


PANEL = "Search and train"
COMMANDS = {"run": run, "search": search, "train": train, "methods": methods}
