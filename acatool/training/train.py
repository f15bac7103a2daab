"""Training a genotype's network, from scratch or from trained weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from acatool import ranks
from acatool.console import say, warn
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_dict, to_json
from acatool.genotype.sources import GENOTYPE_FILE, Source, open_source
from acatool.nets.custom import OWN_OPERATIONS
from acatool.nets.target import TargetNet
from acatool.plan.network import Plan, make_plan, resolve
from acatool.plan.shape import COMPACT, ShapeOptions
from acatool.seeds import seeded
from acatool.training.ending import DETAILS, Trained, save_and_test, write_result
from acatool.training.fine_tuning import Pretrained, freeze, open_pretrained
from acatool.training.initialisation import initialise
from acatool.training.loop import run_epochs
from acatool.training.precise_norm import recompute_statistics
from acatool.training.presets import TRAINING_RECIPES
from acatool.training.recipe import TrainingRecipe
from acatool.training.reopen import UNKNOWN_PAST
from acatool.training.settings import FRAME_OPTIONS, Command, RunOptions, merge, recipe_flags
from acatool.training.setup import Job, Setup, make_job, set_up
from acatool.training.step import TargetStep

TRAIN = Command(
    {"train": TrainingRecipe},
    recipe_flags("train") | {"freeze": ("train.freeze",)},
    options=("allocation", "weights", "mean", "std", *DETAILS),
)


def training_job(setup: Setup, pretrained: Pretrained | None = None) -> Job[TrainingRecipe]:
    recipes = TRAINING_RECIPES[setup.recipe_layout]
    if pretrained:
        recipes = {name: pretrained.fitted(recipe) for name, recipe in recipes.items()}
    job = make_job(setup, "train", recipes, lambda _: len(setup.data.train))
    if job.recipe.freeze != "off" and not pretrained:
        raise UserError("--freeze keeps trained weights as they are, so it needs --weights.")
    return job


def training_step(
    job: Job[TrainingRecipe], plan: Plan, pretrained: Pretrained | None = None
) -> TargetStep:
    with seeded(job.setup.device, job.setup.seed):
        net = TargetNet(plan, auxiliary=job.recipe.auxiliary_weight > 0)
    initialise(net, job.recipe, job.setup.data)
    if pretrained:
        freeze(net, job.recipe.freeze)
        pretrained.load_into(net, job.setup.data.classes)
    else:
        net.set_normalisation(*job.setup.data.statistics)
    step = TargetStep(net, job.recipe, job.setup.device)
    step.log_shares = job.log_shares(job.setup.data.train)
    return step


def train_job(
    job: Job[TrainingRecipe], genotype: Genotype, pretrained: Pretrained | None = None
) -> Trained:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    plan = make_plan(genotype, job.shape)
    genotype = plan.genotype
    setup.open_test()  # a fault in it should show now, and not after the training
    step, batches = training_step(job, plan, pretrained), job.batches(data.train, recipe.cutout)
    details: dict[str, Any] = {
        "genotype": to_dict(replace(genotype, provenance={})),
        "weights": str(pretrained.model.file) if pretrained else None,
        "weights_digest": pretrained.digest() if pretrained else None,
    }
    used = {edge.op for cell in genotype.cells.values() for _, edge in cell.edges()}
    details["registered"] = [op for op in OWN_OPERATIONS if op in used]
    details |= {name: setup.options[name] for name in ("mean", "std") if name in setup.options}
    with job.open_folder("train", {}, **details) as run:
        ranks.on_leader(lambda: write_atomically(run.path / GENOTYPE_FILE, to_json(genotype)))
        say(f"Training on {data} into {run.path}", style="bold")
        say(f"  {plan}\n  {job}")

        run_epochs("train", step, [batches], recipe.epochs, setup.seed, run)

        if recipe.precise_norm:
            recompute_statistics(step, batches, setup.seed)
        trained, _ = save_and_test(setup, step.net, run.path)
        ranks.on_leader(lambda: write_result(trained))
    if not data.seen.complete:
        warn(UNKNOWN_PAST)
    return trained


def train(
    genotype: Source | None = None,
    *,
    allocation: str | None = None,
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    freeze: str | int | None = None,
    errors: PathLike | None = None,
    confusion: PathLike | None = None,
    **options: Unpack[RunOptions],
) -> Trained:
    """Train a genotype's network, and test its last epoch.

    With `weights` it goes on from those. They bring their genotype, unless another program's.
    """
    own = {"allocation": allocation, "weights": weights, "mean": mean, "std": std, "freeze": freeze}
    merged, changes = merge(TRAIN, {**options, **own, "errors": errors, "confusion": confusion})
    if "weights" in merged:
        pretrained = open_pretrained(genotype, merged, changes)
        recipe = "modern" if pretrained.net.shape.layout == COMPACT else "quick"
        merged = {"recipe": recipe, **merged, **pretrained.shape_options()}
        setup = set_up(TRAIN, merged, changes, pretrained.reading(), pretrained.history().seen_in)
        return train_job(training_job(setup, pretrained), pretrained.net.plan.genotype, pretrained)
    if genotype is None:
        raise UserError("name a genotype to train, or --weights to go on from.")
    if "mean" in merged or "std" in merged:
        raise UserError("--mean and --std are for another program's --weights.")
    opened = open_source(genotype)
    asked: ShapeOptions = {"allocation": merged.get("allocation"), "layout": merged.get("layout")}
    resolved, shape = resolve(opened, asked)
    if opened.weights:
        say(
            f"This starts afresh, with only the genotype of {opened.weights}. "
            "To go on from its weights, give it as --weights."
        )
    if resolved.shape.get("layout") == shape.layout:  # its own shape comes before the recipe's
        own = {name: getattr(shape, name) for name in opened.shape}
        merged = {name: own[name] for name in FRAME_OPTIONS if name in own} | merged
        changes["train"] = {"channels": shape.channels, "cells": shape.cells} | changes["train"]
    return train_job(training_job(set_up(TRAIN, merged, changes)), resolved)
