"""The whole job in one folder: search, draw, train, export, test and benchmark."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from acatool import ranks
from acatool.console import say, warn
from acatool.deploy.bench import Timing, bench
from acatool.deploy.classifiers import Members, open_classifier
from acatool.deploy.evaluate import evaluate_on
from acatool.deploy.export import export
from acatool.deploy.weights import Weights
from acatool.draw.render import render
from acatool.errors import UserError, unknown
from acatool.files import write_json
from acatool.genotype.model import Genotype
from acatool.plan.network import make_plan, resolve
from acatool.plan.shape import Shape, ShapeOptions
from acatool.reports.report import report
from acatool.search.methods import METHODS
from acatool.search.recipe import SearchRecipe
from acatool.search.run import run_search_job, search_job
from acatool.training.recipes import TrainingRecipe, setting_name
from acatool.training.runs import DIAGRAM_FILE, ONNX_FILE, RESULT_FILE, RESULT_HEADER, check_free
from acatool.training.setup import Job, RunOptions, Setup, prepare
from acatool.training.train import Trained, train_job, training_job

SETTINGS = {
    "search": [setting.name for setting in fields(SearchRecipe)],
    "train": [setting.name for setting in fields(TrainingRecipe)],
}


@dataclass(frozen=True)
class Outcome:
    folder: Path
    genotype: Genotype
    test_accuracy: float
    test_loss: float
    test_images: int
    test_split: str
    parameters: int
    macs: int
    onnx_accuracy: float
    latency: list[Timing]


def _addressed(settings: Mapping[str, object]) -> dict[str, object]:
    """Give each bare setting the prefix of every stage that has it."""
    addressed: dict[str, object] = {}
    for key, value in settings.items():
        if "." not in key:
            stages = [stage for stage, names in SETTINGS.items() if setting_name(key) in names]
            if not stages:
                raise unknown("setting", key, sorted(set().union(*SETTINGS.values())))
            addressed |= {f"{stage}.{key}": value for stage in stages}
    return addressed | {key: value for key, value in settings.items() if "." in key}


def make_jobs(
    setup: Setup, method: str, space: str | None, search_epochs: int | None
) -> tuple[Job[SearchRecipe], Job[TrainingRecipe]]:
    """The shape options size the trained net, and `paper` trains it as the method's paper does."""
    setup = setup.changed({"settings": _addressed(setup.options.get("settings") or {})})
    epochs = setup.options.get("epochs") if search_epochs is None else search_epochs
    own: RunOptions = {"channels": None, "cells": None, "align": None, "se": None, "epochs": epochs}
    search = search_job(setup.changed(own), method, space)
    if setup.recipe_name == "paper":
        setup = replace(setup, recipe_name=METHODS[method.lower()].evaluation)
    return search, training_job(setup)


def _draw(genotype: Genotype, shape: Shape, folder: Path) -> None:
    try:
        size: ShapeOptions = {"channels": shape.channels, "align": shape.align}
        render(genotype, folder / DIAGRAM_FILE, strengths=True, **size)
    except UserError as error:  # a bare GPU node has no graphviz, and should still train
        warn(f"no diagram was drawn: {error}")


def _deploy(setup: Setup, folder: Path, genotype: Genotype, trained: Trained) -> Outcome:
    onnx_file = export(trained.folder, folder / ONNX_FILE).path
    device = "cpu" if setup.device.type == "cpu" else "auto"
    classifier = open_classifier(onnx_file, device, Weights(), {}, Members())
    tested = evaluate_on(classifier, setup.data, setup.seed)
    figures = {name: value for name, value in vars(trained).items() if name != "folder"}
    latency = bench(onnx_file, device=device).results
    outcome = Outcome(folder, genotype, **figures, onnx_accuracy=tested.accuracy, latency=latency)
    stored = {k: v for k, v in asdict(outcome).items() if k not in ("folder", "genotype")}
    write_json(folder / RESULT_FILE, RESULT_HEADER | stored)
    report(folder)
    return outcome


def run(
    method: str = "aca",
    *,
    space: str | None = None,
    search_epochs: int | None = None,
    allocation: str | None = None,
    **options: Unpack[RunOptions],
) -> Outcome:
    """Search, train the genotype found, and export it."""
    setup = prepare(options)
    search, training = make_jobs(setup, method, space, search_epochs)
    # Whatever would stop the training should do so now, and not hours from now.
    make_plan(resolve(search.recipe.stand_in(), {"allocation": allocation})[0], training.shape)
    setup.data.open_test()
    if out := options.get("out"):
        for stage in SETTINGS:
            resume = bool(options.get("resume"))
            ranks.on_leader(partial(check_free, Path(out, stage), resume=resume))

    stages = {"search": asdict(search.recipe), "train": asdict(training.recipe)}
    details = {
        "method": method.lower(),
        "allocation": allocation,
        "shape": training.shape.to_dict(),
    }
    folder = setup.open_folder("run", {}, **details, **stages).path
    say(f"Running into {folder}: search, draw, train, export, benchmark.", style="bold")
    found = run_search_job(search.into(folder / "search"), method)
    genotype, _ = resolve(found.genotype, {"allocation": allocation})
    ranks.on_leader(lambda: _draw(genotype, training.shape, folder))
    trained = train_job(training.into(folder / "train"), genotype)
    return ranks.on_leader(lambda: _deploy(setup, folder, genotype, trained))
