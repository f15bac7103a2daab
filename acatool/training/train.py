"""Training a genotype's network, from scratch or from trained weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Unpack

from acatool import ranks
from acatool.config.merge import RunKind, merge, recipe_flags
from acatool.config.options import SIZES, TEACHING, Options, TrainingOptions
from acatool.config.presets import TIMED, TRAINING_RECIPES, for_length
from acatool.config.recipe import TrainingRecipe
from acatool.config.time_limit import TimeLimit
from acatool.console import say, warn
from acatool.data.images import Images
from acatool.data.seen import SeenImages
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_dict, to_json
from acatool.genotype.sources import GENOTYPE_FILE, Source, open_source
from acatool.nets.cells.custom import (
    behaviours_of,
    require_saved_whole,
    why_not_exportable,
)
from acatool.nets.cells.target import TargetNet
from acatool.plan.network import Plan, make_plan, resolve
from acatool.plan.shape import COMPACT, Shape
from acatool.seeds import seeded
from acatool.store.description import Description
from acatool.store.reopen import UNKNOWN_PAST, seen_by_model, seen_by_search
from acatool.store.timetable import ClockSchedule, Timetable, read_plan
from acatool.training.fine_tuning import Pretrained, freeze, open_pretrained
from acatool.training.initialisation import initialise
from acatool.training.loop import run_epochs
from acatool.training.precise_norm import IMAGES, recompute_statistics
from acatool.training.setup import Job, Setup, asked_of_training, make_job, make_setup
from acatool.training.step import TargetStep
from acatool.training.taught import TaughtStep
from acatool.training.teacher.distillation import DistillationTargets
from acatool.training.temperature import fold_temperature, set_aside
from acatool.training.testing import DETAILS, Trained, beside_teacher, save_and_test, write_result
from acatool.training.timing import (
    TIMED_NORM_IMAGES,
    amounts_of,
    plan_training,
    seconds_an_image,
)

TRAIN = RunKind(
    {"train": TrainingRecipe},
    recipe_flags("train") | {"freeze": ("train.freeze",)},
    options=("allocation", "weights", "mean", "std", "max_time", *TEACHING, *DETAILS),
)


def most_epochs(options: Options) -> int | None:
    """Those that the user has asked for. Under a time limit they are the most."""
    asked = asked_of_training(options, "epochs")
    return TrainingRecipe(**asked).epochs if asked else None  # a recipe checks their range


def training_job(setup: Setup, pretrained: Pretrained | None = None) -> Job[TrainingRecipe]:
    recipes = TRAINING_RECIPES[setup.recipe_layout]
    if setup.recipe_name == TIMED:
        epochs = most_epochs(setup.options) or recipes[TIMED].epochs
        recipes = {TIMED: for_length(recipes[TIMED], epochs, setup.images_in_an_epoch())}
    if pretrained:
        recipes = {name: pretrained.fitted(recipe) for name, recipe in recipes.items()}
    job = make_job(setup, "train", recipes, lambda _: setup.images_in_an_epoch())
    if job.recipe.freeze != "off" and not pretrained:
        raise UserError("--freeze keeps trained weights as they are, so it needs --weights.")
    return job


def planned_job(
    setup: Setup, epochs: int, pretrained: Pretrained | None = None
) -> Job[TrainingRecipe]:
    """Its recipe suits so many epochs, though they are not the user's own setting."""
    job = training_job(setup.with_settings("train", {"epochs": epochs}), pretrained)
    return replace(job, setup=setup)


def training_step(
    job: Job[TrainingRecipe],
    plan: Plan,
    pretrained: Pretrained | None = None,
    lesson: DistillationTargets | None = None,
) -> TargetStep:
    with seeded(job.setup.device, job.setup.seed):
        net = TargetNet(plan, auxiliary=job.recipe.auxiliary_weight > 0)
    initialise(net, job.recipe, job.setup.data)
    if pretrained:
        freeze(net, job.recipe.freeze)
        pretrained.load_into(net, job.setup.data.classes)
    else:
        net.set_normalisation(*job.setup.data.statistics)
    arguments = net, job.recipe, job.setup.device
    with seeded(job.setup.device, job.setup.seed):
        step = TaughtStep(*arguments, lesson) if lesson else TargetStep(*arguments)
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
        most_epochs=most_epochs(options) if options.max_time else None,
        weights_digest=start.digest() if start else None,
        mean=options.mean,
        std=options.std,
        behaviours=behaviours_of(genotype.operations),
        circumstances=replace(description.circumstances, weights=weights),
    )


def _split(job: Job[TrainingRecipe], pretrained: Pretrained | None) -> tuple[Images, Images | None]:
    """The images that train, and those that calibrate."""
    setup = job.setup
    if not job.recipe.calibrate:
        return setup.data.train, None
    past = seen_by_model(pretrained.model, setup.source) if pretrained else SeenImages()
    return set_aside(setup.data, setup.seed, past)


def train_job(
    job: Job[TrainingRecipe],
    genotype: Genotype,
    pretrained: Pretrained | None = None,
    by_clock: ClockSchedule | None = None,
) -> Trained:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    plan = make_plan(genotype, job.shape)
    genotype = plan.genotype
    # A fault should show now, and not after the training.
    setup.open_test()
    require_saved_whole(genotype.operations)
    if cause := why_not_exportable(genotype.operations):
        warn(f"this net can be trained and tested, but not exported: {cause}")
    images, calibrating = _split(job, pretrained)
    step = training_step(job, plan, pretrained)
    held_out = {"calibration": calibrating} if calibrating else {}
    held_out |= {"labelled": data.train} if setup.options.labels else {}
    with job.open_folder(_describe(job, genotype, pretrained), held_out) as run:
        ranks.on_leader(lambda: write_atomically(run.path / GENOTYPE_FILE, to_json(genotype)))
        if by_clock and by_clock.timetable.folder is None:  # else it is a whole run's
            by_clock.timetable.start_in(run.path)
        say(f"Training on {data} into {run.path}", style="bold")
        say(f"  {plan}\n  {job}")
        if calibrating:
            say(f"  {len(calibrating):,} images do not train, and calibrate the probabilities")
        elif recipe.calibrate:
            say("  too few new images can be held out to calibrate the probabilities")

        lesson = setup.teacher.targets(images) if setup.teacher else None
        if lesson:
            say(
                f"  a teacher on {len(lesson.images):,} images, of which {len(images):,} have "
                "labels"
            )
            step = training_step(job, plan, pretrained, lesson)
        batches = job.batches(lesson.images if lesson else images, recipe.cutout)
        run_epochs("train", step, [batches], recipe.epochs, setup.seed, run, by_clock=by_clock)
        step.finish()
        if recipe.precise_norm or recipe.average_over:
            recompute_statistics(
                step, batches, setup.seed, TIMED_NORM_IMAGES if by_clock else IMAGES
            )
        for statistic in step.net.buffers():  # all ranks calibrate the net that is saved
            ranks.follow_leader(statistic)
        with seeded(setup.device, setup.seed):
            calibration = (
                fold_temperature(step.net, calibrating, setup.device) if calibrating else None
            )
        trained, _ = save_and_test(setup, step.net, run.path, calibration)
        if setup.teacher and lesson:
            trained = beside_teacher(trained, setup.teacher.accuracy(lesson), data.train.size)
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


class Training(NamedTuple):
    job: Job[TrainingRecipe]
    genotype: Genotype
    pretrained: Pretrained | None = None


def _from_scratch(source: Source, options: Options) -> Training:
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
    return Training(job, genotype)


def _fine_tune(source: Source | None, options: Options) -> Training:
    pretrained = open_pretrained(source, options)
    shape = pretrained.net.shape
    recipe = options.recipe or ("modern" if shape.layout == COMPACT else "quick")
    frame = {name: getattr(shape, name) for name in options.frame()}
    options = replace(options, recipe=recipe).with_shape(frame)
    setup = make_setup(
        TRAIN, options, pretrained.preprocessing(), partial(seen_by_model, pretrained.model)
    )
    return Training(training_job(setup, pretrained), pretrained.net.plan.genotype, pretrained)


def prepare_training(genotype: Source | None, call: Mapping[str, Any]) -> Training:
    options = merge(TRAIN, call)
    if options.weights is not None:
        return _fine_tune(genotype, options)
    if genotype is None:
        raise UserError("name a genotype to train, or --weights to go on from.")
    return _from_scratch(genotype, options)


def timetable_of(training: Training, limit: TimeLimit) -> Timetable:
    """A resumed run's own, or else a new one."""
    setup, recipe = training.job.setup, training.job.recipe
    plan, spent = ranks.on_leader(lambda: read_plan(setup.options.out))
    if plan is None:
        net = make_plan(training.genotype, training.job.shape)
        amounts = amounts_of(training.job)
        pace, most = seconds_an_image(net, recipe, setup.device), most_epochs(setup.options)
        plan = ranks.on_leader(lambda: plan_training(limit, net, pace, amounts, most))
    return Timetable(plan, limit, spent)


def train_on_time(
    setup: Setup,
    genotype: Genotype,
    timetable: Timetable,
    number: int,
    start: Pretrained | None = None,
) -> Trained:
    """The net that has this `number` in the plan."""
    by_clock = ClockSchedule(timetable, number, most_epochs(setup.options))
    return train_job(planned_job(setup, by_clock.epochs, start), genotype, start, by_clock)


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
    **options: Unpack[TrainingOptions],
) -> Trained:
    """Train a genotype's network, and test its last epoch.

    With `weights` it goes on from those. They bring their genotype, unless another program's.
    With `max_time` it trains for as long as that allows.
    """
    own = {"allocation": allocation, "weights": weights, "mean": mean, "std": std, "freeze": freeze}
    call = {**options, **own, "errors": errors, "confusion": confusion}
    job, net, pretrained = training = prepare_training(genotype, call)
    if limit := job.setup.options.max_time:
        return train_on_time(job.setup, net, timetable_of(training, limit), 0, pretrained)
    return train_job(job, net, pretrained)
