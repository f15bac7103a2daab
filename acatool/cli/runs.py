"""The commands that search and train, and those of `acatool nsa`."""

from dataclasses import asdict, fields
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

import acatool
from acatool.cli.flags import (
    DATA,
    DEVICE,
    PICK,
    RUN,
    flag,
    flags_of,
    open_argument,
    settings_of,
    taking,
    with_numbers,
)
from acatool.cli.output import exit_if_missed, print_json, show, show_result, show_table, suggest
from acatool.config.options import NsaOptions, SearchOptions, TrainOptions
from acatool.config.recipe import StochasticRecipe, TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.config.time_limit import require_plan, start_clock
from acatool.config.values import as_text
from acatool.genotype.spaces import NSA_NODES
from acatool.option import flag_of

REPEATED = ("config", *DATA, "image_size", "limit", "recipe", "layout")  # by the next command
RECIPES = {"search": SearchRecipe, "train": TrainingRecipe, "nsa train": StochasticRecipe}
ESTIMATE = flag(bool, "Print the plan for --max-time only.", "--estimate")
# The settings of a search that have flags of their own.
_PARTS = {"nodes", "partial", "shuffle", "auxiliary_skip", "edge_normalisation", "chain", "order"}
_PARTS |= {"score", "candidates"}
PARTS = {
    each.name: flag(each.type, each.metadata["help"], panel="Method")
    for each in fields(SearchRecipe)
    if each.name in _PARTS
}

TrainedGenotype = Annotated[
    str | None, typer.Argument(help="A genotype in any form. acatool's own --weights bring theirs.")
]
NsaRun = Annotated[Path, typer.Argument(help="An NSA run's folder.")]
Wirings = Annotated[
    list[str] | None,
    typer.Argument(help="Indices from 0, seed:N, residual, JSON files or an NSA run."),
]

nsa = typer.Typer(no_args_is_help=True, help="Networks with stochastic architectures.")


def _list_settings() -> None:
    meanings: dict[tuple[str, str], list[str]] = {}
    for command, recipe in RECIPES.items():
        for each in fields(recipe):
            if each.metadata:
                meanings.setdefault((each.name, each.metadata["help"]), []).append(command)
    rows = ((name, ", ".join(commands), text) for (name, text), commands in meanings.items())
    show_table(("setting", "of", "meaning"), sorted(rows))
    raise typer.Exit


def _arguments(flags: dict[str, Any], *parts: str) -> dict[str, Any]:
    """Turn flags into keyword arguments. `--set` and a method's `parts` become `settings`."""
    arguments = with_numbers(flags, "mean", "std")
    settings = {name: arguments.pop(name) for name in parts if name in arguments}
    if "help" in arguments.get("settings", ()):
        _list_settings()
    settings |= settings_of(arguments.pop("settings", ()))
    if "max_time" in arguments:  # before torch is imported, which takes seconds
        arguments["max_time"] = start_clock(arguments["max_time"])
    return arguments | {"settings": settings}


def _show_outcome(outcome: Any, as_json: bool) -> None:
    """Print the result of a run, or the plan for one, which has no folder."""
    if as_json:
        print_json(outcome)
    elif hasattr(outcome, "folder"):
        show_result(outcome.folder)
    else:
        show(str(outcome))


@taking(RUN, PARTS, estimate=ESTIMATE)
def run(as_json: bool, estimate: bool = False, **flags: Any) -> None:
    """Search, draw, train, export and benchmark, into one folder."""
    options = _arguments(flags, *PARTS)
    outcome = acatool.plan_time(None, **options) if estimate else acatool.run(**options)
    _show_outcome(outcome, as_json)
    exit_if_missed(outcome)


@taking(flags_of(SearchOptions, "se"), PARTS)
def search(as_json: bool, **flags: Any) -> None:
    """Search for a genotype. --channels and --cells size the super-net."""
    options = _arguments(flags, *PARTS)
    found = acatool.run_search(**options)
    _show_outcome(found, as_json)
    is_beaten = getattr(found, "chosen", "searched") != "searched"
    repeated = [
        word for name in REPEATED if name in options for word in (flag_of(name), options[name])
    ]
    suggest("train", found.folder / "chosen.json" if is_beaten else found.folder, *repeated)


@taking(flags_of(TrainOptions), PICK, estimate=ESTIMATE)
def train(
    as_json: bool, genotype: TrainedGenotype = None, estimate: bool = False, **flags: Any
) -> None:
    """Train a genotype's network or a --backbone, afresh or on from --weights, and test it."""
    is_picked = genotype and flags.keys() & PICK.keys()
    opened = open_argument(str(genotype), flags) if is_picked else genotype
    options = _arguments(flags)
    if estimate:
        from acatool.jobs.train import plan_training

        _show_outcome(require_plan(plan_training(opened, options).plan), as_json)
        return
    trained = acatool.train(opened, **options)
    _show_outcome(trained, as_json)
    exit_if_missed(trained)
    suggest("export", trained.folder, trained.folder / "model.onnx")


@taking()
def methods() -> object:
    """List the search methods, each with the settings in which it differs from DARTS."""
    from acatool.search.methods import DARTS, METHODS

    for name, method in METHODS.items():
        own = {k: v for k, v in asdict(method.recipe).items() if v != getattr(DARTS, k)}
        shown = own or asdict(DARTS)
        shown |= shown.pop("own_settings", {})
        show(f"{name}: {method.summary}", style="bold")
        show("  " + " ".join(f"{key}={as_text(value)}" for key, value in shown.items()))
    return {name: {"summary": m.summary, **asdict(m.recipe)} for name, m in METHODS.items()}


@nsa.command("train")
@taking(flags_of(NsaOptions, "cells", "align", "se", "stem"))
def nsa_train(as_json: bool, **flags: Any) -> None:
    """Train one set of weights under many random wirings, and test their ensemble."""
    trained = acatool.nsa_train(**_arguments(flags))
    _show_outcome(trained, as_json)
    suggest("nsa", "diagnose", trained.folder)


@nsa.command("diagnose")
@taking(
    DATA,
    architectures=flag(int, "How many to compare. By default 100."),
    limit=flag(int, "Use at most this many images."),
    device=DEVICE,
    out=flag(Path, "A folder. By default the run's."),
)
def nsa_diagnose(run: NsaRun, **flags: Any) -> object:
    """Measure the batch-norm gap, var(μ), unseen architectures and the ensemble's gain."""
    found = acatool.nsa_diagnose(run, **flags)
    for name, each in (("seen", found.seen), ("unseen", found.unseen)):
        if each:
            show(
                f"Mean accuracy of {len(each.running)} {name}: {fmean(each.running):.2%} with "
                f"running statistics, {fmean(each.batch):.2%} with batch statistics"
            )
    if found.seen_auc:
        show("AUC of seen against unseen: {running:.2f} and {batch:.2f}".format_map(found.seen_auc))
    else:
        show("Unseen architectures: none can run, since each has parameters of its own")
    show(f"Batch-norm gap: {found.batch_norm_gap:.2%}")
    show(f"var(μ) on {found.fixed_batch:,} images: {found.mean_variance:.3g}")
    show(f"Ensemble of {len(found.ensemble_accuracy)}: {found.ensemble_accuracy[-1]:.2%}")
    show(f"Wrote {found.figure} and {found.figure.with_suffix('.json')}")
    return found


@nsa.command("render")
@taking(
    out=flag(Path, "SVG, PNG or PDF; or JSON for one. By default wirings.svg.", "--out", "-o"),
    nodes=flag(int, f"In a stage, unless a file says. By default {NSA_NODES}."),
)
def nsa_render(
    architectures: Wirings = None, out: Path = Path("wirings.svg"), nodes: int = NSA_NODES
) -> object:
    """Draw an architecture stage by stage, or several side by side."""
    from acatool.draw.wirings import find_wirings, write_wirings

    wirings = find_wirings(architectures or (), nodes)
    path = write_wirings(wirings, out)
    show(f"Wrote {path}")
    return {"path": path, "wirings": [wiring.to_dict() for wiring in wirings]}


PANEL, COMMANDS = "Search and train", (run, search, train, methods)
