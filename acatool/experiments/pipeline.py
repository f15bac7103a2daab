"""The whole job in one folder: search, draw, train, export, test and benchmark."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Unpack

from acatool.console import say, warn
from acatool.deploy.bench import Timing, bench
from acatool.deploy.evaluate import evaluate
from acatool.deploy.export import export
from acatool.draw.render import render
from acatool.errors import UserError, choose, unknown
from acatool.files import write_json
from acatool.genotype.model import Genotype
from acatool.plan.network import make_plan, resolve
from acatool.search.methods import SearchRecipe
from acatool.search.run import run_search_job, search_job
from acatool.training.recipes import TrainingRecipe, setting_name
from acatool.training.runs import DIAGRAM_FILE, ONNX_FILE, RESULT_FILE, RESULT_HEADER, check_free
from acatool.training.setup import RunOptions, Setup, prepare
from acatool.training.train import train_job, training_job

SETTINGS = {
    "search": [setting.name for setting in fields(SearchRecipe)],
    "train": [setting.name for setting in fields(TrainingRecipe)],
}


@dataclass(frozen=True)
class Outcome:
    folder: Path
    genotype: Genotype
    test_accuracy: float
    onnx_accuracy: float
    test_images: int
    parameters: int
    macs: int
    latency: list[Timing]


def _by_stage(settings: Mapping[str, object]) -> dict[str, dict[str, object]]:
    """`search.x` and `train.x` name a stage. A bare `x` goes to every stage that has it."""
    divided: dict[str, dict[str, object]] = {stage: {} for stage in SETTINGS}
    for key, value in sorted(settings.items(), key=lambda item: "." in item[0]):
        stage, _, name = key.rpartition(".")
        name = setting_name(name)
        if stage:
            choose("stage", stage.strip(), divided)[name] = value
        elif not (stages := [stage for stage, names in SETTINGS.items() if name in names]):
            raise unknown("setting", name, sorted(set().union(*SETTINGS.values())))
        else:
            for stage in stages:
                divided[stage][name] = value
    return divided


def _staged(setup: Setup, changes: RunOptions) -> Setup:
    return replace(setup, options=setup.options | changes)


def run(
    method: str = "aca",
    *,
    space: str | None = None,
    search_epochs: int | None = None,
    allocation: str | None = None,
    **options: Unpack[RunOptions],
) -> Outcome:
    """Search, train the genotype found, and export it. Shape options size the trained net."""
    setup = prepare(options)
    settings = _by_stage(options.get("settings") or {})
    epochs = options.get("epochs") if search_epochs is None else search_epochs
    own: RunOptions = {"channels": None, "cells": None, "align": None, "epochs": epochs}
    search = search_job(_staged(setup, own | {"settings": settings["search"]}), method, space)
    training = training_job(_staged(setup, {"settings": settings["train"]}))
    # Whatever would stop the training should do so now, and not hours from now.
    make_plan(resolve(search.recipe.stand_in(), {"allocation": allocation})[0], training.shape)
    setup.data.open_test()
    if out := options.get("out"):
        for stage in SETTINGS:
            check_free(Path(out, stage), resume=options.get("resume", False))

    stages = {"search": asdict(search.recipe), "train": asdict(training.recipe)}
    folder = setup.open_folder("run", method=method.lower(), allocation=allocation, **stages).path
    say(f"Running into {folder}: search, draw, train, export, benchmark.", style="bold")
    found = run_search_job(search.into(folder / "search"), method)
    genotype, _ = resolve(found.genotype, {"allocation": allocation})
    try:
        size = training.shape
        render(
            genotype,
            folder / DIAGRAM_FILE,
            strengths=True,
            channels=size.channels,
            align=size.align,
        )
    except UserError as error:  # a bare GPU node has no graphviz, and should still train
        warn(f"no diagram was drawn: {error}")
    trained = train_job(training.into(folder / "train"), genotype)
    onnx_file = export(trained.folder, folder / ONNX_FILE).path
    device = "cpu" if setup.device.type == "cpu" else "auto"
    outcome = Outcome(
        folder,
        genotype,
        trained.test_accuracy,
        evaluate(onnx_file, device=device).accuracy,
        trained.test_images,
        trained.parameters,
        trained.macs,
        bench(onnx_file, device=device).results,
    )
    figures = {k: v for k, v in asdict(outcome).items() if k not in ("folder", "genotype")}
    write_json(folder / RESULT_FILE, RESULT_HEADER | figures)
    return outcome
