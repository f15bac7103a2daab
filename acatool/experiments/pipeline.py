"""The whole job in one folder: search, draw, train, export, test and benchmark."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from acatool import ranks
from acatool.console import say, warn
from acatool.deploy.bench import Timing, bench
from acatool.deploy.export import export
from acatool.deploy.predictors import open_predictor
from acatool.deploy.runtime import usable_device
from acatool.draw.render import render
from acatool.errors import UserError
from acatool.experiments.estimate import training_seconds
from acatool.files import PathLike
from acatool.genotype.model import Genotype
from acatool.models.opening import ModelOptions
from acatool.models.scoring import score
from acatool.nets.stack import require_buildable
from acatool.plan.network import make_plan, resolve
from acatool.plan.shape import Shape, ShapeOptions
from acatool.reports.report import report
from acatool.search.methods import METHODS
from acatool.search.recipe import SearchRecipe
from acatool.search.run import method_of, run_search_job, search_job
from acatool.training.ending import DETAILS, Trained, write_result
from acatool.training.forecast import warn_if_long
from acatool.training.recipe import TrainingRecipe
from acatool.training.runs import DIAGRAM_FILE, ONNX_FILE, check_free
from acatool.training.settings import Command, RunOptions
from acatool.training.setup import Job, Setup, prepare
from acatool.training.train import train_job, training_job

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
    options=("method", "allocation", "thumbnails", *DETAILS),
)


@dataclass(frozen=True)
class Outcome(Trained):
    genotype: Genotype
    onnx_accuracy: float
    latency: list[Timing]


def make_jobs(setup: Setup) -> tuple[Job[SearchRecipe], Job[TrainingRecipe]]:
    """`paper` trains the net as the method's paper does."""
    search = search_job(setup.with_options(align=None, se=None))
    if setup.recipe_name == "paper":
        setup = replace(setup, recipe_name=METHODS[method_of(setup)].evaluation)
    return search, training_job(setup)


def _draw(genotype: Genotype, shape: Shape, folder: Path) -> None:
    try:
        size: ShapeOptions = {"channels": shape.channels, "align": shape.align}
        render(genotype, folder / DIAGRAM_FILE, strengths=True, **size)
    except UserError as error:  # a bare GPU node has no graphviz, and should still train
        warn(f"no diagram was drawn: {error}")


def _deploy(setup: Setup, folder: Path, genotype: Genotype, trained: Trained) -> Outcome:
    onnx_file = export(trained.folder, folder / ONNX_FILE).path
    device = usable_device(onnx_file, str(setup.device))
    predictor = open_predictor(onnx_file, device, ModelOptions())
    tested = score(predictor.members, setup.data.open_test().images)
    outcome = Outcome(
        **vars(replace(trained, folder=folder)),
        genotype=genotype,
        onnx_accuracy=tested.accuracy,
        latency=bench(onnx_file, device=device).results,
    )
    write_result(outcome)
    report(folder, thumbnails=bool(setup.options.get("thumbnails")), data=setup.options.get("data"))
    return outcome


def run(
    method: str | None = None,
    *,
    space: str | None = None,
    search_epochs: int | None = None,
    allocation: str | None = None,
    errors: PathLike | None = None,
    confusion: PathLike | None = None,
    thumbnails: bool | None = None,
    **options: Unpack[RunOptions],
) -> Outcome:
    """Search, by default with `aca`, train the genotype found, and export it."""
    own = {"method": method, "space": space, "search_epochs": search_epochs}
    shown = {"errors": errors, "confusion": confusion, "thumbnails": thumbnails}
    setup = prepare(RUN, {**options, **own, **shown, "allocation": allocation})
    allocation = setup.options.get("allocation")
    search, training = make_jobs(setup)
    # Whatever would stop the training should do so now, and not hours from now.
    stand_in, _ = resolve(search.recipe.stand_in(), {"allocation": allocation})
    require_buildable(make_plan(stand_in, training.shape).cost.parameters)
    setup.open_test()
    if out := setup.options.get("out"):
        resume = bool(setup.options.get("resume"))
        for phase in RUN.phases:
            ranks.on_leader(partial(check_free, Path(out, phase), resume=resume))

    opened = setup.open_folder(
        "run",
        {},
        method=method_of(setup),
        allocation=allocation,
        shape=training.shape.to_dict(),
        search=asdict(search.recipe),
        train=asdict(training.recipe),
        changes=setup.arguments(setup.changes, RUN.flags),
    )
    with opened:
        folder = opened.path
        say(f"Running into {folder}: search, draw, train, export, benchmark.", style="bold")
        if setup.recipe_name != "quick" and not (folder / "train").exists():
            # A published training outlasts its search by far, and would only say so after it.
            seconds = training_seconds(training, stand_in)
            warn_if_long("train", seconds, setup.device, setup.recipe_name)
        found = run_search_job(search.into(folder / "search"))
        genotype, _ = resolve(found.genotype, {"allocation": allocation})
        ranks.on_leader(lambda: _draw(genotype, training.shape, folder))
        trained = train_job(training.into(folder / "train"), genotype)
        return ranks.on_leader(lambda: _deploy(setup, folder, genotype, trained))
