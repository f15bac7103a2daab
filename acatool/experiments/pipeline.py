"""The whole job in one folder: search, draw, train, export, test and benchmark."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from acatool import ranks
from acatool.console import say, warn
from acatool.deploy.bench import Timing, bench
from acatool.deploy.export import export
from acatool.deploy.predictors import open_predictor
from acatool.deploy.quantise import INT8
from acatool.deploy.runtime import usable_device
from acatool.draw.render import render
from acatool.errors import UserError
from acatool.experiments.budgeted import BudgetedSearch, with_defaults
from acatool.experiments.estimate import training_seconds
from acatool.experiments.handover import Finalist, choose_among, measure_file, train_finalists
from acatool.experiments.jobs import make_jobs
from acatool.files import PathLike
from acatool.genotype.model import Genotype
from acatool.models.opening import ModelOptions
from acatool.models.scoring import score
from acatool.nets.stack import require_buildable
from acatool.plan.budget import Budget, BudgetOptions, read_budget
from acatool.plan.network import make_plan, resolve
from acatool.plan.shape import Shape
from acatool.reports.report import report
from acatool.search.foresight import try_own_operations
from acatool.search.recipe import SearchRecipe
from acatool.search.run import method_of, registered_by_user, run_search_job
from acatool.training.ending import DETAILS, Trained, write_result
from acatool.training.forecast import warn_if_long
from acatool.training.presets import SHORT_RECIPES
from acatool.training.recipe import TrainingRecipe
from acatool.training.runs import DIAGRAM_FILE, ONNX_FILE, check_free
from acatool.training.settings import BudgetedRunOptions, Command, merge
from acatool.training.setup import Job, Setup, set_up
from acatool.training.train import train_job

RUN = Command(
    {"search": SearchRecipe, "train": TrainingRecipe},
    {
        "epochs": ("search.epochs", "train.epochs"),
        "batch_size": ("search.batch_size", "train.batch_size"),
        "accumulate": ("search.accumulate", "train.accumulate"),
        "search_epochs": ("search.epochs",),
        "space": ("search.space",),
        "channels": ("train.channels",),  # the shape options size the trained net
        "cells": ("train.cells",),
    },
    options=("method", "allocation", "thumbnails", *DETAILS, *BudgetOptions.__annotations__),
)


@dataclass(frozen=True)
class Outcome(Trained):
    genotype: Genotype
    onnx_accuracy: float
    latency: list[Timing]


@dataclass(frozen=True)
class BudgetedOutcome(Outcome):
    budget: dict[str, Any]  # the options that set it
    within_budget: bool
    latency_ms: float | None  # this and the size are of the final file
    file_bytes: int | None
    chosen: str  # `searched`, or a baseline's name
    searched: Finalist
    baselines: list[Finalist]


def _draw(genotype: Genotype, shape: Shape, folder: Path) -> None:
    try:
        shaped = replace(genotype, shape=shape.to_dict())
        render(shaped, folder / DIAGRAM_FILE, strengths=genotype.has_strengths)
    except UserError as error:  # a bare GPU node has no graphviz, and should still train
        warn(f"no diagram was drawn: {error}")


def _deploy(
    setup: Setup, folder: Path, genotype: Genotype, trained: Trained, budget: Budget | None = None
) -> Outcome:
    precision = budget.precision if budget else "fp32"
    calibration = setup.options.get("data") if precision == INT8 else None
    onnx_file = export(
        trained.folder, folder / ONNX_FILE, precision=precision, data=calibration
    ).path
    device = usable_device(onnx_file, str(setup.device))
    predictor = open_predictor(onnx_file, device, ModelOptions())
    tested = score(predictor.members, setup.data.open_test().images)
    if budget:
        timed = bench(onnx_file, device=device, providers=[budget.provider], threads=budget.threads)
    else:
        timed = bench(onnx_file, device=device)
    return Outcome(
        **vars(replace(trained, folder=folder)),
        genotype=genotype,
        onnx_accuracy=tested.accuracy,
        latency=timed.results,
    )


def _run_freely(search: Job[SearchRecipe], training: Job[TrainingRecipe], folder: Path) -> Outcome:
    setup = training.setup
    found = run_search_job(search.into(folder / "search"))
    genotype, _ = resolve(found.genotype, {"allocation": setup.options.get("allocation")})
    ranks.on_leader(lambda: _draw(genotype, training.shape, folder))
    trained = train_job(training.into(folder / "train"), genotype)
    return ranks.on_leader(lambda: _deploy(setup, folder, genotype, trained))


def _run_within(budgeted: BudgetedSearch, folder: Path) -> BudgetedOutcome:
    setup, budget = budgeted.training.setup, budgeted.budget
    budgeted.run(folder / "search")
    chosen = choose_among(budgeted.finalists)
    ranks.on_leader(lambda: _draw(chosen.genotype, chosen.shape, folder))
    finalists, trained = train_finalists(budgeted.training, budgeted.finalists, chosen, folder)
    outcome = ranks.on_leader(lambda: _deploy(setup, folder, chosen.genotype, trained, budget))
    device = str(setup.device)
    final = ranks.on_leader(lambda: measure_file(folder / ONNX_FILE, chosen, budget, device))
    searched, *baselines = finalists
    return BudgetedOutcome(
        **vars(outcome),
        budget=budget.options(),
        within_budget=budget.load(final) <= 1,
        latency_ms=final.latency_ms,
        file_bytes=final.file_bytes,
        chosen=chosen.family,
        searched=searched,
        baselines=baselines,
    )


def _finish(setup: Setup, outcome: Outcome) -> None:
    write_result(outcome)
    thumbnails, data = bool(setup.options.get("thumbnails")), setup.options.get("data")
    report(outcome.folder, thumbnails=thumbnails, data=data)


def run(
    method: str | None = None,
    *,
    space: str | None = None,
    search_epochs: int | None = None,
    allocation: str | None = None,
    errors: PathLike | None = None,
    confusion: PathLike | None = None,
    thumbnails: bool | None = None,
    **options: Unpack[BudgetedRunOptions],
) -> Outcome:
    """Search, by default with `aca`, train the genotype found, and export it.

    Within a budget it also chooses the shape, and hands over a residual net if that is better.
    """
    own = {"method": method, "space": space, "search_epochs": search_epochs}
    shown = {"errors": errors, "confusion": confusion, "thumbnails": thumbnails}
    merged, changes = merge(RUN, {**options, **own, **shown, "allocation": allocation})
    budget = read_budget(merged)
    setup = set_up(RUN, with_defaults(merged, budget) if budget else merged, changes)
    allocation = setup.options.get("allocation")
    search, training = make_jobs(setup)
    # Whatever would stop the training should do so now, and not hours from now.
    stand_in, _ = resolve(search.recipe.stand_in(), {"allocation": allocation})
    require_buildable(make_plan(stand_in, training.shape).cost.parameters)
    try_own_operations(search.recipe, training.shape, stand_in.allocation)
    setup.open_test()
    if out := setup.options.get("out"):
        resume = bool(setup.options.get("resume"))
        for phase in RUN.phases:
            ranks.on_leader(partial(check_free, Path(out, phase), resume=resume))
    budgeted = budget and BudgetedSearch(search, training, budget)

    opened = setup.open_folder(
        "run",
        {},
        method=method_of(setup),
        registered=registered_by_user(search),
        allocation=allocation,
        budget=budget and budget.options(),
        shape=training.shape.to_dict(),
        search=asdict(search.recipe),
        train=asdict(training.recipe),
        changes=setup.arguments(setup.changes, RUN.flags),
    )
    with opened:
        folder = opened.path
        say(f"Running into {folder}: search, draw, train, export, benchmark.", style="bold")
        if setup.recipe_name not in SHORT_RECIPES and not (folder / "train").exists():
            # A published training outlasts its search by far, and would only say so after it.
            seconds = training_seconds(training, stand_in)
            warn_if_long("train", seconds, setup.device, setup.recipe_name)
        outcome = (
            _run_within(budgeted, folder) if budgeted else _run_freely(search, training, folder)
        )
        ranks.on_leader(lambda: _finish(setup, outcome))
    return outcome
