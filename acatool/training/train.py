"""Training a genotype's network, from scratch or from trained weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

from acatool import ranks
from acatool.console import say, warn
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_dict, to_json
from acatool.genotype.sources import GENOTYPE_FILE, Source, open_source
from acatool.nets.custom import (
    behaviours_of,
    require_saved_whole,
    why_not_exportable,
)
from acatool.nets.target import TargetNet
from acatool.plan.network import Plan, make_plan, resolve
from acatool.plan.shape import COMPACT, Shape
from acatool.runs.description import Description
from acatool.runs.reopen import UNKNOWN_PAST, seen_by_search
from acatool.seeds import seeded
from acatool.settings.merge import RunKind, merge, recipe_flags
from acatool.settings.options import SIZES, Options, RunOptions
from acatool.settings.presets import TRAINING_RECIPES
from acatool.settings.recipe import TrainingRecipe
from acatool.training.fine_tuning import Pretrained, freeze, open_pretrained
from acatool.training.initialisation import initialise
from acatool.training.loop import run_epochs
from acatool.training.precise_norm import recompute_statistics
from acatool.training.setup import Job, Setup, make_job, make_setup
from acatool.training.step import TargetStep
from acatool.training.testing import DETAILS, Trained, save_and_test, write_result

TRAIN = RunKind(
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


def _describe(
    job: Job[TrainingRecipe], genotype: Genotype, start: Pretrained | None
) -> Description:
    options, description = job.setup.options, job.describe("train")
    weights = str(start.model.file) if start else None
    return replace(
        description,
        genotype=to_dict(replace(genotype, provenance={})),
        weights_digest=start.digest() if start else None,
        mean=options.mean,
        std=options.std,
        behaviours=behaviours_of(genotype.operations),
        circumstances=replace(description.circumstances, weights=weights),
    )


def train_job(
    job: Job[TrainingRecipe], genotype: Genotype, pretrained: Pretrained | None = None
) -> Trained:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    plan = make_plan(genotype, job.shape)
    genotype = plan.genotype
    # A fault should show now, and not after the training.
    setup.open_test()
    require_saved_whole(genotype.operations)
    if cause := why_not_exportable(genotype.operations):
        warn(f"this net can be trained and tested, but not exported: {cause}")
    step, batches = training_step(job, plan, pretrained), job.batches(data.train, recipe.cutout)
    with job.open_folder(_describe(job, genotype, pretrained), {}) as run:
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


def _warn_of_other_images(genotype: Genotype, own: Shape, now: Shape) -> None:
    """A budget that chose the net was for its own images."""
    if "input" in genotype.shape and own.input != now.input:
        before, after = (make_plan(genotype, replace(now, input=s.input)) for s in (own, now))
        warn(
            f"this net was shaped for images of {own.input}, and these are {now.input}. It takes "
            f"{after.cost.macs:,} multiply-adds for {before.cost.macs:,}, so its budget no longer "
            f"holds. --image-size {own.input.height}x{own.input.width} keeps their size."
        )


def _from_scratch(source: Source, options: Options) -> Trained:
    if options.mean is not None or options.std is not None:
        raise UserError("--mean and --std are for another program's --weights.")
    opened = open_source(source)
    genotype, shape = resolve(opened, {"allocation": options.allocation, "layout": options.layout})
    if opened.weights:
        say(
            f"This starts afresh, with only the genotype of {opened.weights}. "
            "To go on from its weights, give it as --weights."
        )
    if genotype.shape.get("layout") == shape.layout:  # its own shape comes before the recipe's
        own = {name: getattr(shape, name) for name in (*opened.shape, *SIZES)}
        options = options.with_shape(own | options.shape())
    # Its search's folder may be gone, and then any val split may be the one that chose it.
    was_searched = isinstance(genotype.provenance, Mapping) and "data" in genotype.provenance
    kind = replace(TRAIN, chooses_on_validation=was_searched)
    job = training_job(make_setup(kind, options, seen_in=partial(seen_by_search, genotype)))
    _warn_of_other_images(genotype, shape, job.shape)
    return train_job(job, genotype)


def _fine_tune(source: Source | None, options: Options) -> Trained:
    pretrained = open_pretrained(source, options)
    shape = pretrained.net.shape
    recipe = options.recipe or ("modern" if shape.layout == COMPACT else "quick")
    frame = {name: getattr(shape, name) for name in options.frame()}
    options = replace(options, recipe=recipe).with_shape(frame)
    setup = make_setup(TRAIN, options, pretrained.reading(), pretrained.history().seen_in)
    return train_job(training_job(setup, pretrained), pretrained.net.plan.genotype, pretrained)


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
    merged = merge(TRAIN, {**options, **own, "errors": errors, "confusion": confusion})
    if merged.weights is not None:
        return _fine_tune(genotype, merged)
    if genotype is None:
        raise UserError("name a genotype to train, or --weights to go on from.")
    return _from_scratch(genotype, merged)
