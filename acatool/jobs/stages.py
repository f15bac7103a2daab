"""The two stages that all jobs are made of, a search and a training, each in its own folder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from acatool import ranks
from acatool.budget.fitting import architecture_of
from acatool.config.merge import warn_of_idle_settings
from acatool.config.options import (
    LAYOUT_OPTIONS,
    SEARCH,
    TRAIN,
    Options,
    RunKind,
    asked_of_training,
    with_settings,
)
from acatool.config.presets import MODERN, TRAINING_RECIPES, TUNE, for_length, tuning_recipe
from acatool.config.recipe import (
    FREE_SETTINGS,
    R,
    SupervisedRecipe,
    TrainingRecipe,
    customised,
    rescaled,
    typed_changes,
)
from acatool.config.search import SearchRecipe
from acatool.config.values import as_text
from acatool.console import say, warn
from acatool.data.images import are_skewed
from acatool.data.listings import is_imagenet
from acatool.data.seen import SeenImages
from acatool.data.splits import Data
from acatool.deploy.padding import is_padded_by_default
from acatool.errors import UserError, choose
from acatool.files import write_atomically
from acatool.genotype.formats import to_dict, to_json
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.genotype.spaces import names_nb201
from acatool.jobs.inputs import Inputs, details_of, open_folder, recipe_name, record_in, record_of
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.nets.cells.custom import behaviours_of, require_saved_whole, why_not_exportable
from acatool.nets.classifier import require_buildable
from acatool.plan.network import Plan, make_plan, plan_supernet
from acatool.plan.shape import COMPACT, LAYOUTS, layout_for, make_shape, stem_for
from acatool.search.methods import method_named
from acatool.search.methods.table import behaviours_in
from acatool.search.progressive import divided
from acatool.search.run import Found, search_in
from acatool.search.sampling import CellBudget
from acatool.search.scores import names_in
from acatool.store.folder import read_splits
from acatool.store.record import RunRecord
from acatool.store.reopen import UNKNOWN_PAST, seen_by_model
from acatool.store.timetable import ClockSchedule
from acatool.training.backbones import FromBackbone
from acatool.training.fine_tuning import Pretrained
from acatool.training.finishing import calibration_split
from acatool.training.job import Job, whole_batch
from acatool.training.testing import Trained
from acatool.training.train import Start, fresh_net, train_fully

BRIGHTNESS, SHIFTS_IN_A_SIDE = 0.3, 16


def recipe_layout(options: Options, inputs: Inputs) -> str:
    """Name the layout whose recipes apply. The compact one has none, and goes by the images."""
    layout = options.get("layout", COMPACT)
    return layout_for(inputs.data.train.size) if layout == COMPACT else layout


def _suited_to(data: Data, recipe: R) -> R:
    """Let the net see what tells the classes apart. A published data set keeps its recipe."""
    recipe = replace(recipe, flip=bool(data.preprocessing.flip))
    if data.published or is_imagenet(data.classes):
        return recipe
    if recipe.resized_crop:  # which may cut out just what decides the class
        shift = min(data.train.size[1:]) // SHIFTS_IN_A_SIDE
        recipe = replace(recipe, resized_crop=False, crop_padding=shift)
    if not data.invariance.brightness:
        recipe = replace(recipe, jitter=0)
    elif isinstance(recipe, SupervisedRecipe) and not recipe.jitter:
        recipe = replace(recipe, brightness=BRIGHTNESS)
    return replace(recipe, balance=are_skewed(data.train.labels.bincount().tolist()))


def make_job(
    options: Options,
    inputs: Inputs,
    phase: str,
    recipes: Mapping[str, R],
    images_in_an_epoch: Callable[[Job[R]], int],
) -> Job[R]:
    """Fit the named one of the recipes to the data and to the user's changes."""
    data, size, name = inputs.data, inputs.data.train.size, recipe_name(options)
    scale = min(size.height, size.width) / LAYOUTS[recipe_layout(options, inputs)].input.height
    recipe = rescaled(choose("recipe", name, recipes), "side", scale)
    recipe = _suited_to(data, recipe)
    changes = typed_changes(recipe, options["changes"][phase])
    wanted = replace(recipe, **changes)
    shape = make_shape(
        {"channels": wanted.channels, "cells": wanted.cells, "layout": layout_for(size)},
        {"input": size, "classes": len(data.classes), "stem": stem_for(size)},
        {option: value for option, value in options.items() if option in LAYOUT_OPTIONS},
    )
    is_named = "channels" in changes and "padded" not in options and shape.layout != COMPACT
    if is_named and isinstance(recipe, TrainingRecipe) and is_padded_by_default(shape):
        shape = replace(shape, padded=False)  # `fit` may have counted this width, without zeros
    job = Job(data, wanted, name, shape, inputs.device, options["seed"])
    changes["batch_size"] = whole_batch(wanted.batch_size, images_in_an_epoch(job))
    return replace(job, recipe=customised(recipe, changes))


def as_stored(job: Job[R], options: Options, phase: str) -> Job[R]:
    """Give a job the recipe, the shape and the splits of the run in --out, if that has begun."""
    stored = record_in(options)
    recipe = getattr(stored, phase, None)
    if stored is None or type(recipe) is not type(job.recipe):
        return job
    free = {name: value for name, value in vars(job.recipe).items() if name in FREE_SETTINGS}
    splits = ranks.on_leader(lambda: read_splits(options.get("out")))
    shape = stored.shape or job.shape  # a backbone has none
    return replace(job, recipe=replace(recipe, **free), shape=shape, stored_splits=splits)


def with_search_layout(options: Options) -> Options:
    """Add the layout that the search's space asks for. NAS-Bench-201's imply each other."""
    asked, layout = options["changes"]["search"].get("space"), options.get("layout")
    space = as_text(asked or method_named(options["method"]).recipe.space)
    is_nb201 = names_nb201(space) or (asked is None and layout == NB201)
    if layout and is_nb201 != (layout == NB201):
        raise UserError("the space nb201 and the layout nb201 go together. Leave --layout out.")
    return options | {"layout": NB201} if is_nb201 else options


def search_job(options: Options, inputs: Inputs) -> Job[SearchRecipe]:
    """Make and check the job of the search that the options ask for."""
    # The alignment, SE and padding belong to the net that is trained, and not to the super-net.
    options = with_search_layout(options) | {"align": 1, "se": False, "padded": True}
    method = method_named(options["method"])
    recipes = method.recipes(recipe_layout(options, inputs))
    job = make_job(options, inputs, "search", recipes, lambda job: len(divided(job)[0]))
    job.recipe.check()
    method.check(job.recipe)
    names_in(job.recipe.score)
    plan = plan_supernet(job.shape, job.recipe.search_space, job.recipe.mixed_op)
    require_buildable(plan.cost.parameters)  # planning has tried the user's operations too
    return job


def search_stage(
    options: Options,
    inputs: Inputs,
    job: Job[SearchRecipe],
    kind: RunKind = SEARCH,
    *,
    nested: bool = False,
    limit: CellBudget | None = None,
) -> Found:
    """Run a search in --out, or what is left of it."""
    job, method = as_stored(job, options, "search"), options["method"]
    record = replace(
        record_of(kind, options, replace(inputs, teacher=None)),
        search=job.recipe,
        shape=job.shape,
        behaviours=behaviours_in(job.recipe, method),
    )
    held_out = {} if inputs.data.validation or job.recipe.samples else {"alpha": divided(job)[1]}
    warn_of_idle_settings(job.recipe, options["changes"]["search"], options)
    with open_folder(record, options, inputs, held_out, nested=nested) as folder:
        return search_in(folder, job, method, limit)


def most_epochs(options: Options) -> int | None:
    """Return the epochs that the user has asked for. Under a time limit they are the most."""
    epochs: int | None = asked_of_training(options, "epochs").get("epochs")
    return epochs


def training_job(
    options: Options, inputs: Inputs, start: Start | None = None, epochs: int | None = None
) -> Job[TrainingRecipe]:
    """Make the job of a training, from scratch or from a `start`. A plan may set its `epochs`."""
    if epochs:
        options = with_settings(options, "train", {"epochs": epochs})
    layout, net = recipe_layout(options, inputs), start.architecture if start else None
    recipes, adaptive = dict(TRAINING_RECIPES[layout]), MODERN
    length, images = most_epochs(options) or recipes[MODERN].epochs, inputs.images_in_an_epoch
    if isinstance(net, BackboneArchitecture):
        recipes, adaptive = {TUNE: tuning_recipe(layout, net.blocks, length, images)}, TUNE
    recipes[adaptive] = for_length(recipes[adaptive], length, images)
    if isinstance(start, Pretrained):
        recipes = {name: start.fitted(recipe) for name, recipe in recipes.items()}
    job = make_job(options, inputs, "train", recipes, lambda _: inputs.images_in_an_epoch)
    if job.recipe.freeze != "off" and not start:
        raise UserError("--freeze keeps trained weights as they are, so it needs --weights.")
    return job


def _with_cells(record: RunRecord, plan: Plan) -> RunRecord:
    """Record a genotype's network, once it is sure that its operations can be stored."""
    operations = plan.genotype.operations
    require_saved_whole(operations)
    if cause := why_not_exportable(operations):
        warn(f"this net can be trained and tested, but not exported: {cause}")
    cells = to_dict(plan.genotype)
    cells = {key: cells[key] for key in cells if key not in ("shape", "provenance")}
    inputs, behaviours = {**record.inputs, "genotype": cells}, behaviours_of(operations)
    return replace(record, inputs=inputs, shape=plan.shape, behaviours=behaviours)


def training_stage(
    options: Options,
    inputs: Inputs,
    job: Job[TrainingRecipe],
    source: Genotype | BackboneArchitecture,
    schedule: Callable[[Path], ClockSchedule | None] = lambda _: None,
    *,
    start: Start | None = None,
    nested: bool = False,
) -> Trained:
    """Train a genotype's network or a backbone in --out, or what is left of that.

    Under a time limit, `schedule` is given the folder and returns the clock to train by.
    """
    job = as_stored(job, options, "train")
    inputs.open_test()  # a fault should show now, and not after the training
    past = (
        seen_by_model(start.model, inputs.source) if isinstance(start, Pretrained) else SeenImages()
    )
    images, calibrating = calibration_split(job, past)
    digest = start.digest() if start else None
    record = replace(record_of(TRAIN, options, inputs, weights_digest=digest), train=job.recipe)
    plan = make_plan(source, job.shape) if isinstance(source, Genotype) else source
    net = fresh_net(job, architecture_of(plan), start, images)
    if isinstance(plan, Plan):
        record = _with_cells(record, plan)
    else:
        record = replace(record, inputs={**record.inputs, "architecture": plan.to_dict()})
    held_out = {"calibration": calibrating} if calibrating else {}
    if "labels" in options:
        held_out["labelled"] = job.data.train
    warn_of_idle_settings(job.recipe, options["changes"]["train"], options)
    if not job.data.seen.complete:
        warn(UNKNOWN_PAST)
    with open_folder(record, options, inputs, held_out, nested=nested) as folder:
        if isinstance(plan, Plan) and ranks.leads():
            write_atomically(folder.path / GENOTYPE_FILE, to_json(plan.genotype))
        by_clock = schedule(folder.path)
        say(f"Training on {job.data} into {folder.path}", style="bold")
        say(f"  {plan}\n  {job}")
        if isinstance(start, FromBackbone):
            say(f"  the pretrained weights' licence: {start.architecture.licence}")
        if calibrating:
            say(f"  {len(calibrating):,} images do not train, and calibrate the probabilities")
        elif job.recipe.calibrate:
            say("  too few new images can be held out to calibrate the probabilities")
        teacher, details = inputs.teacher, details_of(options)
        return train_fully(
            job,
            net,
            images,
            calibrating,
            folder,
            teacher=teacher,
            by_clock=by_clock,
            details=details,
        )
