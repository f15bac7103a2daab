"""The whole job in one folder: search, draw, train, export, test and benchmark."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from acatool import ranks
from acatool.budget.deliver import run_within
from acatool.budget.run import Budgeted, prepare_budgeted, search_within
from acatool.budget.stages import with_defaults
from acatool.budget.timed import prepare_timed
from acatool.config.budget import BudgetOptions
from acatool.config.merge import RunKind, merge
from acatool.config.options import TEACHING, BudgetedRunOptions, Options, WholeRunOptions
from acatool.config.presets import SHORT_RECIPES
from acatool.config.recipe import TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.console import say
from acatool.deploy.delivery import Outcome, deliver, draw_cells
from acatool.errors import UserError
from acatool.files import PathLike
from acatool.genotype.benchmark import score_of
from acatool.genotype.model import Genotype
from acatool.genotype.sources import Source
from acatool.jobs.estimate import training_seconds
from acatool.nets.stack import require_buildable
from acatool.plan.network import make_plan, resolve
from acatool.reports.report import report
from acatool.search.methods.table import behaviours_in, declared_settings
from acatool.search.preflight import require_exportable, try_own_operations
from acatool.search.run import SEARCH, Found, make_jobs, method_of, run_search_job, search_job
from acatool.store.description import Description
from acatool.store.folder import check_free
from acatool.store.timetable import TimePlan
from acatool.training.pace import warn_if_long
from acatool.training.setup import Job, Setup, make_setup
from acatool.training.testing import DETAILS, write_result
from acatool.training.train import prepare_training, timetable_of, train_job

RUN = RunKind(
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
    options=(
        *("method", "allocation", "thumbnails", "max_time", "compare"),
        *TEACHING,
        *DETAILS,
        *BudgetOptions.__annotations__,
    ),
    chooses_on_validation=True,
    declared=declared_settings,
)
# Its candidates are trained, so it takes `train.` settings too.
BUDGETED_SEARCH = replace(SEARCH, phases=RUN.phases)


def run_search(
    method: str | None = None, *, space: str | None = None, **options: Unpack[BudgetedRunOptions]
) -> Found:
    """Search for a genotype, by default with `aca`. Within a budget it comes with its shape."""
    call = {**options, "method": method, "space": space}
    merged = merge(BUDGETED_SEARCH, call)
    if budget := merged.budget:
        setup = make_setup(BUDGETED_SEARCH, with_defaults(merged, budget))
        return search_within(prepare_budgeted(setup, budget))
    found = run_search_job(search_job(make_setup(SEARCH, merge(SEARCH, call))))
    return replace(found, benchmark=score_of(found.genotype))


def _run_freely(search: Job[SearchRecipe], training: Job[TrainingRecipe], folder: Path) -> Outcome:
    setup = training.setup
    found = run_search_job(search.into(folder / "search"))
    genotype, _ = resolve(found.genotype, {"allocation": setup.options.allocation})
    ranks.on_leader(lambda: draw_cells(genotype, training.shape, folder))
    trained = train_job(training.into(folder / "train"), genotype)
    return ranks.on_leader(lambda: deliver(setup, folder, genotype, trained))


def _finish(setup: Setup, outcome: Outcome) -> None:
    write_result(outcome)
    report(outcome.folder, thumbnails=setup.options.thumbnails, data=setup.options.data)


def _preflight(search: Job[SearchRecipe], training: Job[TrainingRecipe]) -> Genotype:
    """Whatever would stop the training should do so now, and not hours from now. It returns a
    genotype that the search could find."""
    options = training.setup.options
    stand_in, _ = resolve(search.recipe.stand_in(), {"allocation": options.allocation})
    require_buildable(make_plan(stand_in, training.shape).cost.parameters)
    try_own_operations(search.recipe, training.shape, stand_in.allocation)
    require_exportable(search.recipe)
    training.setup.open_test()
    for phase in RUN.phases if options.out else ():
        out = Path(str(options.out), phase)
        ranks.on_leader(partial(check_free, out, resume=options.resume))
    return stand_in


def _describe(
    asked: Options, search: Job[SearchRecipe], training: Job[TrainingRecipe]
) -> Description:
    """With the options as they were `asked`, before a time limit chose the frame."""
    setup = replace(training.setup, options=asked, recipe_name=search.setup.recipe_name)
    return replace(
        setup.describe("run", asked.changes, RUN.shortcuts),
        method=asked.method if asked.max_time else method_of(setup),
        allocation=asked.allocation,
        budget=asked.budget,
        lower_latencies=[each.limits["latency_ms"] for each in asked.lower_budgets] or None,
        compare=asked.compare or None,
        search=search.recipe,
        train=training.recipe,
        shape=training.shape,
        behaviours=behaviours_in(search.recipe, method_of(search.setup)),
    )


def _within_limits(options: Options) -> Budgeted | None:
    if options.max_time:
        return prepare_timed(RUN, options, options.max_time)
    if options.compare and not options.budget:
        raise UserError("--compare trains a second finalist, so it needs --max-time or a budget.")
    if budget := options.budget:
        return prepare_budgeted(make_setup(RUN, with_defaults(options, budget)), budget)
    return None


def plan_time(genotype: Source | None = None, **options: Any) -> TimePlan:
    """How `run` would spend its `max_time`, or with a genotype or `weights`, how `train` would.

    It takes their keyword arguments, measures this machine for a few seconds, and writes nothing.
    """
    if genotype is not None or options.get("weights") is not None:
        training = prepare_training(genotype, options)
        if limit := training.job.setup.options.max_time:
            return timetable_of(training, limit).plan
    elif (merged := merge(RUN, options)).max_time:
        timetable = prepare_timed(RUN, merged, merged.max_time).timetable
        assert timetable is not None
        return timetable.plan
    raise UserError("--estimate shows how a time would be spent. Give one, as in --max-time 10min.")


def run(
    method: str | None = None,
    *,
    space: str | None = None,
    search_epochs: int | None = None,
    allocation: str | None = None,
    errors: PathLike | None = None,
    confusion: PathLike | None = None,
    thumbnails: bool | None = None,
    **options: Unpack[WholeRunOptions],
) -> Outcome:
    """Search, by default with `aca`, train the genotype found, and export it.

    Within a budget it also chooses the shape, and delivers a residual net if that is better.
    With `max_time` it chooses the image size too, and searches only with time to spare.
    """
    own = {"method": method, "space": space, "search_epochs": search_epochs}
    shown = {"errors": errors, "confusion": confusion, "thumbnails": thumbnails}
    merged = merge(RUN, {**options, **own, **shown, "allocation": allocation})
    budgeted = _within_limits(merged)
    search, training = (
        (budgeted.search, budgeted.training) if budgeted else make_jobs(make_setup(RUN, merged))
    )
    stand_in, setup = _preflight(search, training), training.setup
    asked = with_defaults(merged, budgeted.budget) if budgeted else merged
    if merged.max_time:  # where naming a method asks for a search
        asked = replace(asked, method=merged.method and method_of(search.setup))
    with setup.open_folder(_describe(asked, search, training), {}) as opened:
        folder = opened.path
        searching = "" if merged.max_time else ": search, draw, train, export, benchmark"
        say(f"Running into {folder}{searching}.", style="bold")
        is_long = setup.recipe_name not in SHORT_RECIPES and not merged.max_time
        if is_long and not (folder / "train").exists():
            # A published training outlasts its search by far, and would only say so after it.
            seconds = training_seconds(training, stand_in)
            warn_if_long("train", seconds, setup.device, setup.recipe_name)
        outcome = (
            run_within(budgeted, folder) if budgeted else _run_freely(search, training, folder)
        )
        ranks.on_leader(lambda: _finish(setup, outcome))
    return outcome
