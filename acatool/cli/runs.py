"""The commands that search and train."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import acatool
from acatool import ranks
from acatool.cli.config import run_arguments
from acatool.cli.deployment import show_timings, with_numbers
from acatool.cli.flags import (
    BUDGET,
    DATA,
    FREEZE,
    METHOD,
    PICK,
    RESULTS,
    RUN,
    SHAPE,
    TEACHER,
    THUMBNAILS,
    TIME,
    TRAINED_SHAPE,
    WEIGHTS,
    AsJson,
    only,
    open_argument,
    taking,
)
from acatool.cli.output import (
    print_json,
    show,
    show_classes,
    show_genotype,
    show_table,
    suggest,
    with_interval,
)
from acatool.console import percent, say
from acatool.plan.shape import make_shape

if TYPE_CHECKING:
    from acatool.budget.outcome import BudgetedOutcome

REPEATED = ("config", *DATA, "image_size", "limit", "recipe", "layout")


def _repeated(options: Mapping[str, Any]) -> list[object]:
    """The flags that the next command should repeat."""
    given = (name for name in REPEATED if name in options)
    return [part for name in given for part in (f"--{name.replace('_', '-')}", options[name])]


def _show_teacher(accuracy: float | None) -> None:
    if accuracy is not None:
        show(f"The teacher's accuracy on them: {accuracy:.2%}")


def _show_plan(genotype: Any, options: Mapping[str, Any], as_json: bool) -> None:
    plan = acatool.plan_time(genotype, **options)
    if as_json:
        print_json(plan)
    else:
        show(str(plan))


def _show_finalists(outcome: "BudgetedOutcome") -> None:
    rows = (
        (
            each.name,
            percent(each.validation_accuracy),
            percent(each.test_accuracy),
            f"{each.latency_ms:.3g}",
            each.parameters,
        )
        for each in filter(None, (outcome.searched, *outcome.baselines))
    )
    show_table(("network", ">validation, short training", ">test", ">ms", ">parameters"), rows)


def _show_choice(outcome: object) -> None:
    from acatool.budget.outcome import BudgetedOutcome

    if not isinstance(outcome, BudgetedOutcome):
        return
    show()
    how = "Trained without a search"
    if outcome.searched:
        _show_finalists(outcome)
        how = "\nChosen on validation images"
    show(f"{how}: {outcome.chosen}, {make_shape(outcome.genotype.shape)}.")
    least, most = outcome.latency_range_ms or (0, 0)
    verdict = f", which is {'within' if outcome.within_budget else 'NOT within'} the budget"
    show(
        f"Its file takes {outcome.latency_ms:.3g} ms and {outcome.file_bytes:,} bytes"
        f"{verdict if outcome.budget and not outcome.ladder else ''}. "
        f"Nine in ten timings lay from {least:.3g} to {most:.3g} ms."
    )
    if outcome.ladder:
        rows = (
            (
                f"{each.budget:g}",
                f"{each.latency_ms:.3g}",
                "yes" if each.within_budget else "NO",
                percent(each.test_accuracy),
                each.path,
            )
            for each in outcome.ladder
        )
        show()
        show_table((">budget, ms", ">ms", "within", ">accuracy", "file"), rows)


@taking(BUDGET, TIME, TEACHER, METHOD, RUN, TRAINED_SHAPE, RESULTS, THUMBNAILS)
def run(
    search_epochs: Annotated[
        int | None, typer.Option(help="--epochs for the search alone.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Search, draw, train, export and benchmark, into one folder."""
    options = run_arguments({**flags, "search_epochs": search_epochs})
    if options.pop("estimate", False):
        _show_plan(None, options, as_json)
        return
    outcome = acatool.run(**options)
    if as_json:
        print_json(outcome)
    elif ranks.leads():
        show_genotype(outcome.genotype)
        show(f"{outcome.parameters:,} parameters, {outcome.macs:,} multiply-adds\n")
        show_classes(outcome.classes, outcome.balanced_accuracy)
        show(
            f"Accuracy on {outcome.test_images:,} {outcome.test_split} images: "
            f"{outcome.torch_accuracy:.2%} in torch, {outcome.onnx_accuracy:.2%} in onnxruntime "
            f"{with_interval(outcome.test_interval)}\n"
        )
        _show_teacher(outcome.teacher_accuracy)
        show_timings(outcome.latency)
        _show_choice(outcome)
        files = sorted(path.name for path in outcome.folder.glob("[!.]*"))
        show(f"\nIn {outcome.folder}: {', '.join(files)}")
    suggest("inspect", outcome.folder)


@taking(BUDGET, METHOD, RUN, only(SHAPE, "layout", "channels", "cells", "stem"))
def search(as_json: AsJson = False, **flags: Any) -> None:
    """Search for a genotype. --channels and --cells size the super-net."""
    options = run_arguments(flags)
    found = acatool.run_search(**options)
    if as_json:
        print_json(found)
    else:
        show_genotype(found.genotype)
        if "channels" in found.genotype.shape:
            show(f"{make_shape(found.genotype.shape)}")
        show(f"Wrote {found.folder / 'genotype.json'}")
    best = found.folder
    if (chosen := getattr(found, "chosen", "searched")) != "searched":
        best = found.folder / "chosen.json"
        say(f"{chosen} beat this searched net on the validation images. It is in {best}.", "bold")
    suggest("train", best, *_repeated(options))


@taking(
    RUN, only(TIME, "max_time", "estimate"), TEACHER, TRAINED_SHAPE, WEIGHTS, FREEZE, RESULTS, PICK
)
def train(
    genotype: Annotated[
        str | None,
        typer.Argument(help="A genotype in any form. acatool's own --weights bring theirs."),
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Train a genotype's network, afresh or on from --weights, and test its last epoch."""
    opened = open_argument(genotype, flags) if genotype else None
    options = run_arguments(with_numbers(flags))
    if options.pop("estimate", False) and (opened or "weights" in options):
        _show_plan(opened, options, as_json)
        return
    trained = acatool.train(opened, **options)
    if as_json:
        print_json(trained)
    else:
        show_classes(trained.classes, trained.balanced_accuracy)
        images = f"{trained.test_images:,} {trained.test_split} images"
        interval = with_interval(trained.test_interval)
        show(f"Accuracy on {images}: {trained.test_accuracy:.2%} {interval}")
        _show_teacher(trained.teacher_accuracy)
        show(f"Wrote {trained.folder / 'model.safetensors'}")
    suggest("export", trained.folder, trained.folder / "model.onnx")


def methods(as_json: AsJson = False) -> None:
    """List the search methods, each with the settings in which it differs from DARTS."""
    from acatool.config.values import as_text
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
