"""Training a genotype that is given, from scratch or on from trained weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack, cast

from acatool import ranks
from acatool.budget.backbones import enlarged
from acatool.budget.fitting import architecture_of
from acatool.budget.planning import Training, share_out
from acatool.config.merge import merge
from acatool.config.options import (
    AUTO,
    LAYOUT_OPTIONS,
    SIZES,
    TRAIN,
    Options,
    TrainOptions,
    asked_shape,
    named_backbone,
    with_settings,
    with_shape,
)
from acatool.config.presets import MODERN, TUNE
from acatool.config.time_limit import TimePlan
from acatool.console import keeping_warnings, say, warn
from acatool.data.sources import data_options
from acatool.errors import UserError, require_whole
from acatool.genotype.model import Genotype
from acatool.genotype.sources import Source, open_source
from acatool.genotype.stored import BACKBONE, read_description
from acatool.jobs.inputs import Inputs, open_inputs, record_in
from acatool.jobs.planning import workload_of
from acatool.jobs.shaping import limit_of
from acatool.jobs.stages import most_epochs, training_job, training_stage
from acatool.nets.backbone.net import BackboneArchitecture, BackboneNet
from acatool.nets.backbone.weights import open_weights
from acatool.option import flag_of
from acatool.plan.layers import Size
from acatool.plan.network import make_plan, resolve
from acatool.plan.shape import COMPACT, Shape, ShapeOptions
from acatool.store.migration import stored_record
from acatool.store.model import find_model_file
from acatool.store.opening import ModelOptions
from acatool.store.reopen import inherited_data, seen_by_model, seen_by_search
from acatool.store.timetable import ClockSchedule, read_plan, start_timetable
from acatool.training.backbones import Backbone, FromBackbone
from acatool.training.fine_tuning import open_pretrained
from acatool.training.testing import Trained, write_result
from acatool.training.timing import seconds_per_image
from acatool.training.train import Start

AUGMENTATION = ("flip", "brightness", "jitter", "warp", "crop_padding", "resized_crop", "balance")


@dataclass(frozen=True)
class PlannedTraining:
    """All that is settled before a training starts."""

    options: Options
    inputs: Inputs
    net: Genotype | BackboneArchitecture
    start: Start | None = None
    plan: TimePlan | None = None  # under a time limit


def _inheriting(options: Options, folder: Path | None, *also: str) -> Options:
    """Take what the options leave open from the run in a folder: its data, and its groups.

    A training also hands on its augmentation, and the options named in `also`. A run that resumes
    has inherited these already, and takes them from itself.
    """
    run = stored_record(folder)
    if run is None or folder is None:
        return options
    if options["resume"] and (own := record_in(options)):
        run, folder = own, Path(options["out"])
    inherited: dict[str, Any] = dict(inherited_data(run, folder, data_options(options)))
    if run.kind == "train":
        inherited |= {name: run.options[name] for name in also if name in run.options}
        changed = run.changes["train"]
        kept = {name: changed[name] for name in AUGMENTATION if name in changed}
        options = with_settings(options, "train", kept | dict(options["changes"]["train"]))
    if new := sorted(inherited.keys() - options.keys()):
        flags = (f"{flag_of(name)} {inherited[name]}" for name in new)
        say(f"As in {folder}: {' '.join(flags)}")
    return cast(Options, inherited) | options


def _warn_of_other_images(genotype: Genotype, own: Shape, size: Size) -> None:
    """A budget that chose the net was for its own images."""
    if "input" not in genotype.shape or own.input == size:
        return
    before, after = (
        make_plan(genotype, replace(own, input=each)).cost for each in (own.input, size)
    )
    warn(
        f"this net was shaped for images of {own.input}, and these are {size}. It takes "
        f"{after.macs:,} multiply-adds for {before.macs:,}, so its budget no longer holds. "
        f"--image-size {own.input.height}x{own.input.width} keeps their size."
    )


def _from_scratch(source: Source, options: Options) -> PlannedTraining:
    if "mean" in options or "std" in options:
        raise UserError("--mean and --std are for another program's --weights.")
    opened = open_source(source)
    asked = {name: options.get(name) for name in ("allocation", "layout")}
    genotype, shape = resolve(opened, cast(ShapeOptions, asked))
    if opened.weights:
        say(
            f"This starts afresh, with only the genotype of {opened.weights}. "
            "To go on from its weights, give it as --weights."
        )
    options = _inheriting(options, genotype.origin, "image_size", "recipe")
    if genotype.shape.get("layout") == shape.layout:  # its own shape comes before the recipe's
        own = {
            name: value
            for name, value in shape.to_dict().items()
            if name in (*opened.shape, *SIZES)
        }
        options = with_shape(options, own | asked_shape(options))
    # Its search's folder may be gone, and then any val split may be the one that chose it.
    was_searched = isinstance(genotype.provenance, Mapping) and "data" in genotype.provenance
    seen_in = partial(seen_by_search, genotype)
    inputs = open_inputs(TRAIN, options, chooses_on_validation=was_searched, seen_in=seen_in)
    _warn_of_other_images(genotype, shape, inputs.data.train.size)
    return PlannedTraining(options, inputs, genotype)


def _from_weights(source: Source | None, options: Options) -> PlannedTraining:
    asked = cast(ShapeOptions, asked_shape(options) | {"allocation": options.get("allocation")})
    opening = ModelOptions(
        shape=asked, mean=options.get("mean"), std=options.get("std"), data=options.get("data")
    )
    start = open_pretrained(source, options["weights"], opening)
    options = _inheriting(options, start.model.file.parent if start.model.file else None)
    if isinstance(start.net, BackboneNet):
        options.setdefault("recipe", TUNE)
    else:
        shape = start.net.plan.shape.to_dict()
        options = with_shape(
            options, {name: shape[name] for name in LAYOUT_OPTIONS if name in shape}
        )
        options.setdefault("recipe", MODERN if shape["layout"] == COMPACT else "quick")
    options["weights"] = str(start.model.file)
    inputs = open_inputs(
        TRAIN,
        options,
        chooses_on_validation=False,
        preprocessing=replace(start.model.preprocessing(), eight_bits=False),
        seen_in=partial(seen_by_model, start.model),
        classes_for=start.classes_for,
    )
    if not isinstance(start.net, BackboneNet):
        return PlannedTraining(options, inputs, start.edited or start.net.plan.genotype, start)
    return PlannedTraining(options, inputs, _on_data(start.net.architecture, inputs), start)


def _on_data(net: BackboneArchitecture, inputs: Inputs) -> BackboneArchitecture:
    """Give a backbone the data's classes, and its image size if that is another."""
    size = inputs.data.train.size
    sides = net.sides
    if size[1:] != net.input[1:]:  # they are enlarged as before, if they were
        sides = (size.height, size.width) if net.sides == net.input[1:] else enlarged(size)
    return replace(net, input=size, sides=sides, classes=len(inputs.data.classes))


def _from_backbone(
    options: Options, name: str, like: BackboneArchitecture | None = None
) -> PlannedTraining:
    """Fine-tune pretrained weights: whole, as far as --cells says, or cut `like` a net."""
    shape = asked_shape(options)
    blocks = shape.pop("cells", like.blocks if like else None)
    if shape or "allocation" in options:
        raise UserError("a backbone has its own shape. Only --cells and --image-size change it.")
    with ranks.one_first():
        backbone = Backbone(open_weights(name))
    options = options | {"backbone": name}
    inputs = open_inputs(TRAIN, options, chooses_on_validation=False)
    size, classes = inputs.data.train.size, len(inputs.data.classes)
    sides = (size.height, size.width) if "image_size" in options else enlarged(size)
    whole = backbone.whole(size, _on_data(like, inputs).sides if like else sides, classes)
    require_whole("--cells, which counts a backbone's blocks,", blocks or 1, 1, whole.blocks)
    net = replace(whole, blocks=blocks or whole.blocks)
    return PlannedTraining(options, inputs, net, FromBackbone(backbone, net))


def _like_a_backbone(file: Path, options: Options) -> PlannedTraining:
    """Start afresh from the pretrained weights that a model began with."""
    like, run = BackboneArchitecture.from_dict(read_description(file)), stored_record(file.parent)
    options = _inheriting(options, file.parent, "image_size")
    return _from_backbone(options, (run and named_backbone(run.options)) or like.name, like)


def plan_training(genotype: Source | None, call: Mapping[str, Any]) -> PlannedTraining:
    """Open a training's inputs, and under a time limit find its epochs. Nothing is written."""
    options = merge(TRAIN, call)
    backbone, file = named_backbone(options), find_model_file(genotype)
    if options.get("backbone") == AUTO:
        raise UserError("`run` chooses a backbone. Give `train` a timm model's name, or a folder.")
    if backbone and (genotype is not None or "weights" in options):
        raise UserError("--backbone brings its own net. Leave the genotype and --weights out.")
    if backbone:
        planned = _from_backbone(options, backbone)
    elif "weights" in options:
        planned = _from_weights(genotype, options)
    elif file and BACKBONE in read_description(file):
        planned = _like_a_backbone(file, options)
    elif genotype is not None:
        planned = _from_scratch(genotype, options)
    else:
        raise UserError("name a genotype to train, a --backbone, or --weights to go on from.")
    limit = limit_of(options)
    if limit is None:
        return planned
    plan, _ = ranks.on_leader(lambda: read_plan(options.get("out")))
    if plan is None:
        job = training_job(planned.options, planned.inputs, planned.start)
        work = workload_of(options, planned.inputs, job)
        net = (
            make_plan(planned.net, job.shape) if isinstance(planned.net, Genotype) else planned.net
        )
        speed = seconds_per_image(architecture_of(net), job.recipe, job.device)
        training = Training("the net", net, speed, exported=False)
        plan = ranks.on_leader(lambda: share_out(limit, [training], work))
    return replace(planned, plan=plan)


@keeping_warnings()
def train(genotype: Source | None = None, **options: Unpack[TrainOptions]) -> Trained:
    """Train a genotype's network or fine-tune a `backbone`, and test its last epoch.

    With `weights` it goes on from those. They bring their genotype, unless another program's.
    With `max_time` it trains for as long as that allows.
    """
    planned = plan_training(genotype, options)
    asked, inputs, start, plan = planned.options, planned.inputs, planned.start, planned.plan
    limit, timetable = limit_of(asked), None

    def schedule(folder: Path) -> ClockSchedule | None:
        nonlocal timetable
        if plan is None or limit is None:
            return None
        say(str(plan))
        timetable = start_timetable(folder, plan, limit)
        return ClockSchedule(timetable, 0, most_epochs(asked))

    job = training_job(asked, inputs, start, epochs=plan.nets[0].epochs if plan else None)
    trained = training_stage(asked, inputs, job, planned.net, schedule, start=start)
    if timetable is None:
        return trained
    late = replace(trained, missed_limits=timetable.missed_limits())
    return ranks.on_leader(lambda: write_result(late))
