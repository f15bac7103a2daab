"""The whole job in one folder: search, draw, train, export, test and benchmark."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from acatool import ranks
from acatool.budgeted.run import prepare_budgeted, run_within, search_within
from acatool.budgeted.stages import with_defaults
from acatool.console import say
from acatool.deploy.delivery import Outcome, deliver, draw_cells
from acatool.experiments.estimate import training_seconds
from acatool.files import PathLike
from acatool.genotype.benchmark import score_of
from acatool.genotype.model import Genotype
from acatool.nets.stack import require_buildable
from acatool.plan.budget import BudgetOptions
from acatool.plan.network import make_plan, resolve
from acatool.reports.report import report
from acatool.runs.description import Description
from acatool.runs.folder import check_free
from acatool.search.methods.table import behaviours_in, declared_settings
from acatool.search.preflight import require_exportable, try_own_operations
from acatool.search.run import SEARCH, Found, make_jobs, method_of, run_search_job, search_job
from acatool.settings.merge import RunKind, merge
from acatool.settings.options import BudgetedRunOptions
from acatool.settings.presets import SHORT_RECIPES
from acatool.settings.recipe import TrainingRecipe
from acatool.settings.search import SearchRecipe
from acatool.training.pace import warn_if_long
from acatool.training.setup import Job, Setup, make_setup
from acatool.training.testing import DETAILS, write_result
from acatool.training.train import train_job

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
    options=("method", "allocation", "thumbnails", *DETAILS, *BudgetOptions.__annotations__),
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
    setup: Setup, search: Job[SearchRecipe], training: Job[TrainingRecipe]
) -> Description:
    return replace(
        setup.describe("run", setup.options.changes, RUN.shortcuts),
        method=method_of(setup),
        allocation=setup.options.allocation,
        budget=setup.options.budget,
        search=search.recipe,
        train=training.recipe,
        shape=training.shape,
        behaviours=behaviours_in(search.recipe, method_of(setup)),
    )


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

    Within a budget it also chooses the shape, and delivers a residual net if that is better.
    """
    own = {"method": method, "space": space, "search_epochs": search_epochs}
    shown = {"errors": errors, "confusion": confusion, "thumbnails": thumbnails}
    merged = merge(RUN, {**options, **own, **shown, "allocation": allocation})
    budget = merged.budget
    setup = make_setup(RUN, with_defaults(merged, budget) if budget else merged)
    budgeted = budget and prepare_budgeted(setup, budget)
    search, training = (budgeted.search, budgeted.training) if budgeted else make_jobs(setup)
    stand_in = _preflight(search, training)
    with setup.open_folder(_describe(setup, search, training), {}) as opened:
        folder = opened.path
        say(f"Running into {folder}: search, draw, train, export, benchmark.", style="bold")
        if setup.recipe_name not in SHORT_RECIPES and not (folder / "train").exists():
            # A published training outlasts its search by far, and would only say so after it.
            seconds = training_seconds(training, stand_in)
            warn_if_long("train", seconds, setup.device, setup.recipe_name)
        outcome = (
            run_within(budgeted, folder) if budgeted else _run_freely(search, training, folder)
        )
        ranks.on_leader(lambda: _finish(setup, outcome))
    return outcome
