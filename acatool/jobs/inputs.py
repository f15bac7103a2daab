"""From a run's options to what it works on: its device, its data, its teacher and its folder."""

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import torch

from acatool import ranks
from acatool.config.options import (
    NSA,
    SEARCH,
    Options,
    RunKind,
    absolute,
    asked_of_training,
    named_backbone,
)
from acatool.config.presets import MODERN, TUNE
from acatool.config.recipe import TrainingRecipe
from acatool.config.time_limit import start_clock
from acatool.config.values import as_text
from acatool.console import say
from acatool.data.images import Images, ImageSource
from acatool.data.invariance import Invariance
from acatool.data.listings import Reading
from acatool.data.names import distinct, matched
from acatool.data.originals import DIGITS
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import SeenImages
from acatool.data.splits import Data, limited, split, with_few_labels
from acatool.devices import choose_device, device_name
from acatool.errors import UserError, choose, within
from acatool.evaluation.results import DetailFiles
from acatool.plan.shape import COMPACT, LAYOUTS, layout_for, parse_image_size
from acatool.plugins import PLUGIN_FILES
from acatool.reports.board import EventFile
from acatool.store.folder import RunFolder, check_free
from acatool.store.migration import comparable, stored_record
from acatool.store.old_data import fingerprint_for, open_as_released, stored_test
from acatool.store.record import (
    DATA_RULES,
    RunRecord,
    options_to_store,
    require_same_inputs,
    require_same_request,
)
from acatool.training.distillation import Teacher, open_teacher
from acatool.training.teacher_features import RECOMMENDED
from acatool.version import __version__

READING_SHARE = 0.5  # of a time limit, that each split's files may take


@dataclass(frozen=True)
class Inputs:
    """What a run works on. Opening them checks the options, and writes nothing."""

    source: ImageSource
    data: Data
    device: torch.device
    teacher: Teacher | None
    data_rules: int  # by which the source was read
    is_reordered: bool  # whether its classes are in a model's order, and not in its own

    @property
    def images_in_an_epoch(self) -> int:
        """The images that a training passes over. Only a teacher makes use of unlabelled ones."""
        return len(self.data.train) + (self.data.unlabelled_count() if self.teacher else 0)

    def open_test(self) -> Images:
        """Read the test images, so that a fault in them shows before any training."""
        with ranks.one_first():  # it may be a download
            return self.data.open_test().images


def record_in(options: Options) -> RunRecord | None:
    """Return, on every rank, the record of the run that is already in --out."""
    return ranks.on_leader(lambda: stored_record(options.get("out")))


def details_of(options: Options) -> DetailFiles:
    """Return the files about the test that the user has asked for."""
    return DetailFiles(options.get("errors"), options.get("confusion"))


def start_on_device(options: Options) -> torch.device:
    """Choose the device, join the other ranks, and refuse a folder that cannot take the run."""
    details_of(options)
    device = choose_device(options["device"])
    ranks.join(device)
    ranks.on_leader(lambda: check_free(options.get("out"), resume=options["resume"]))
    return device


def recipe_name(options: Options) -> str:
    """Return the name of the recipe that the user has asked for, or of the default one."""
    if "recipe" in options:
        return options["recipe"]
    if named_backbone(options):
        return TUNE
    if "max_time" in options or options.get("layout") == COMPACT:
        return MODERN
    return "quick" if str(options.get("data", DIGITS)).lower() == DIGITS else "paper"


def open_source(
    kind: RunKind,
    options: Options,
    preprocessing: Preprocessing | None = None,
    opened: ImageSource | None = None,
) -> ImageSource:
    """Open a run's images. Those that are already `opened` need not be checked again."""
    asked, stored = preprocessing or Preprocessing(), record_in(options)
    if "image_size" in options:
        asked = replace(asked, sides=parse_image_size(options["image_size"]))
    crops = asked_of_training(options, "resized_crop").get("resized_crop")
    if stored and stored.train:
        crops = stored.train.resized_crop
    if (
        kind.name not in (SEARCH.name, NSA.name)
        and recipe_name(options) in (MODERN, TUNE)
        and not crops
    ):
        asked = replace(asked, crop_fraction=1)  # it trains on whole images, at any size
    reading = Reading()
    if "max_time" in options and not stored and ranks.count() == 1:  # ranks might disagree
        reading = Reading(most_seconds=READING_SHARE * start_clock(options["max_time"]).seconds)
    with ranks.one_first():
        rules = stored.data_rules if stored else DATA_RULES
        return open_as_released(rules, options, asked, reading, opened)


def images_to_train(options: Options, source: ImageSource) -> int:
    """Count about how many images an epoch will have, before they are split."""
    labels = None if "teacher" in options else options.get("labels")
    return min(filter(None, (source.outline().images, options.get("limit"), labels)))


def _in_class_order(source: ImageSource, classes: tuple[str, ...]) -> ImageSource:
    """Number a source's labels by their names' places among `classes`."""
    places = matched(distinct(source.classes), classes)
    if None in places:
        raise UserError("the data has a class that this run began without. Choose another --out.")

    def renumbered(name: str) -> Images:
        images = source.open(name)
        return replace(images, labels=torch.tensor(places)[images.labels])

    splits = {name: cache(partial(renumbered, name)) for name in source.splits}
    return replace(
        source, splits=splits, preprocessing=replace(source.preprocessing, classes=classes)
    )


def open_inputs(
    kind: RunKind,
    options: Options,
    *,
    chooses_on_validation: bool,
    preprocessing: Preprocessing | None = None,
    seen_in: Callable[[ImageSource], SeenImages] | None = None,
    classes_for: Callable[[Sequence[str]], tuple[str, ...]] | None = None,
    opened: ImageSource | None = None,
    invariance: Invariance | None = None,
) -> Inputs:
    """Open and split a run's data. A resumed run gets the test images that it stored.

    Trained weights bring their `preprocessing`. They and a searched genotype have `seen_in` the
    source some images that can no longer be tested on. `classes_for` orders the classes.
    """
    device, stored = start_on_device(options), record_in(options)
    source = open_source(kind, options, preprocessing, opened)
    classes = stored.inputs.get("classes") if stored else None
    if classes_for and not stored:
        classes = classes_for(distinct(source.classes))
    is_reordered = classes is not None and tuple(classes) != distinct(source.classes)
    if classes and is_reordered:
        source = _in_class_order(source, tuple(classes))
    rules = stored.data_rules if stored else DATA_RULES
    members = ranks.on_leader(lambda: stored_test(rules, options.get("out"), source))
    if (
        "labels" in options and kind is not NSA
    ):  # then the few labels that are kept decide, further down
        invariance = Invariance(flip=True, brightness=False)
    with ranks.one_first():
        seen = seen_in(source) if seen_in else None
        data = split(
            source,
            seen,
            chooses_on_validation=chooses_on_validation,
            test_members=members,
            invariance=invariance,
        )
    details_of(options).check(data.classes)
    if "limit" in options:
        data = limited(data, options["limit"], options["seed"])
    if "labels" in options and kind is not NSA:  # NSA draws its labels as its paper does
        data = with_few_labels(data, options["labels"], options["seed"])
    if "layout" in options:
        choose("layout", options["layout"], LAYOUTS)
    elif layout_for(data.train.size) != "cifar":
        say(f"The images are {data.train.size}, so the ImageNet layout is chosen (see --layout).")

    teacher = None
    if "teacher" in options:
        side = TrainingRecipe(**asked_of_training(options, "teacher_size")).teacher_size
        unlabelled = options.get("unlabelled")
        teacher = open_teacher(options["teacher"], side, source, data, unlabelled, device)
        data = teacher.data
    elif "unlabelled" in options:
        raise UserError(
            f"only a teacher can make use of --unlabelled. Give --teacher {RECOMMENDED}."
        )
    return Inputs(source, data, device, teacher, rules, is_reordered)


def record_of(kind: RunKind, options: Options, inputs: Inputs, **more_inputs: Any) -> RunRecord:
    """Return what every kind of run records. The caller adds its recipes and its shape."""
    data, teacher = inputs.data, inputs.teacher
    resolved = {**options, "data": data.name, "recipe": recipe_name(options)}
    changes = {phase: options["changes"][phase] for phase in kind.phases}
    versions = {"acatool": __version__, "python": platform.python_version()}
    return RunRecord(
        kind=kind.name,
        options=options_to_store(kind, resolved),
        changes={phase: {n: as_text(own[n]) for n in own} for phase, own in changes.items()},
        inputs={
            "data_fingerprint": data.fingerprint,
            "test_split": data.test_name,
            "classes": data.classes if inputs.is_reordered else None,
            "teacher_digest": teacher.extractor.digest if teacher else None,
            **more_inputs,
        },
        environment={
            "device": device_name(inputs.device),
            "ranks": ranks.count(),
            "versions": versions | {name: version(name) for name in ("torch", "numpy")},
            "plugins": list(map(absolute, PLUGIN_FILES)),
        },
        data_rules=inputs.data_rules,
    )


def open_folder(
    record: RunRecord,
    options: Options,
    inputs: Inputs,
    held_out: Mapping[str, Images] | None = None,
    *,
    nested: bool = False,
) -> RunFolder:
    """Start a run in --out, or resume the one that is there if nothing that matters has changed.

    `held_out` are the splits that the run has made, besides its test. A `nested` run is a stage of
    another, whose options have been compared already.
    """
    out, stored = options.get("out"), record_in(options)
    if stored and options["resume"]:
        old_form = stored.inputs["data_fingerprint"]
        fingerprint = fingerprint_for(stored.data_rules, old_form, inputs.source, inputs.data)
        now = replace(record, inputs={**record.inputs, "data_fingerprint": fingerprint})
        with within(f"cannot resume {out}"):
            if not nested:
                require_same_request(stored, now)
            require_same_inputs(stored, comparable(stored, now))
    splits = {**inputs.data.held_out, **(held_out or {})}
    members = {name: images.members() for name, images in splits.items()}
    open_board = EventFile if options["tensorboard"] else None
    return RunFolder(record, members, out, resume=options["resume"], open_board=open_board)
