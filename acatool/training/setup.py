"""From the options that all runs take to the data, recipe and device of one run."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic

import torch

from acatool import __version__, ranks
from acatool.config.changes import customised, rescaled, typed_changes
from acatool.config.idle import warn_of_idle_settings
from acatool.config.merge import RunKind, Shortcuts, as_arguments, by_phase, recipe_flags
from acatool.config.options import FRAME_OPTIONS, Changes, Options
from acatool.config.presets import TIMED
from acatool.config.recipe import R, TrainingRecipe
from acatool.console import say
from acatool.data.batches import Augmentation, Batches
from acatool.data.images import Images, ImageSource
from acatool.data.originals import DIGITS
from acatool.data.preprocessing import Preprocessing, parse_image_size, spelled_size
from acatool.data.seen import SeenImages
from acatool.data.splits import Data, TestSplit, limited, split, with_few_labels
from acatool.devices import choose_device, device_name
from acatool.errors import UserError, choose, require_seed
from acatool.evaluation.mistakes import DetailFiles
from acatool.files import PathLike
from acatool.plan.shape import COMPACT, LAYOUTS, Shape, layout_for, make_shape, stems_for
from acatool.plugins import PLUGIN_FILES
from acatool.store.description import Circumstances, Description
from acatool.store.folder import RunFolder, check_free
from acatool.store.migration import (
    Release,
    known_to,
    release_of,
    stored_description,
)
from acatool.store.old_data import fingerprint_for, open_as_released, stored_test
from acatool.training.balance import log_shares_of, name_skew
from acatool.training.teacher.distillation import Teacher, open_teacher
from acatool.training.teacher.features import RECOMMENDED


@dataclass(frozen=True)
class Setup:
    """What a run works on. Making one checks the options and writes nothing."""

    kind: RunKind
    options: Options
    source: ImageSource
    data: Data
    device: torch.device
    recipe_name: str
    release: Release  # that began the run
    teacher: Teacher | None = None

    @property
    def seed(self) -> int:
        return self.options.seed

    @property
    def layout(self) -> str:
        return (self.options.layout or layout_for(self.data.train.size)).lower()

    @property
    def recipe_layout(self) -> str:
        """Whose recipes apply. The compact layout takes images of any size, and has none."""
        return layout_for(self.data.train.size) if self.layout == COMPACT else self.layout

    def with_options(self, **options: Any) -> "Setup":
        return replace(self, options=replace(self.options, **options))

    def with_shape(self, shape: Mapping[str, Any]) -> "Setup":
        return replace(self, options=self.options.with_shape(shape))

    def with_settings(self, phase: str, settings: Mapping[str, object]) -> "Setup":
        """One more layer, for one phase."""
        alone = replace(self.kind, phases={phase: self.kind.phases[phase]})
        changes = by_phase(alone, settings)[phase]
        return replace(self, options=self.options.with_changes(phase, changes))

    def images_in_an_epoch(self, labelled: Images | None = None) -> int:
        """Of a training on these, by default on all. Only a teacher makes use of the others."""
        return len(labelled or self.data.train) + (
            self.data.unlabelled_count() if self.teacher else 0
        )

    def open_test(self) -> TestSplit:
        with ranks.one_first():  # it may be a download
            return self.data.open_test()

    def describe(self, kind: str, changes: Changes, shortcuts: Shortcuts) -> Description:
        """What every run's description has. A report rebuilds the command from the changes."""
        options = self.options
        frame = {name: getattr(options, name) for name in FRAME_OPTIONS if getattr(options, name)}
        versions = {"acatool": __version__, "python": platform.python_version()}
        is_taught = self.teacher is not None and kind != "search"
        circumstances = Circumstances(
            data=self.data.name,
            data_dir=_absolute(options.data_dir) if options.data_dir else None,
            hints=options.hints.given(),
            teacher=str(options.teacher) if is_taught else None,
            unlabelled=_absolute(options.unlabelled) if is_taught and options.unlabelled else None,
            plugins=list(map(_absolute, PLUGIN_FILES)),
            changes=frame | as_arguments(changes, shortcuts),
            device=device_name(self.device),
            ranks=ranks.count(),
            versions=versions | {name: version(name) for name in ("torch", "numpy")},
        )
        return Description(
            kind=kind,
            image_size=spelled_size(options.image_size),
            limit=options.limit,
            labels=options.labels,
            teacher_digest=self.teacher.backbone.digest if self.teacher else None,
            group_column=options.hints.group_column,
            group_by=options.hints.group_by,
            seed=self.seed,
            recipe=self.recipe_name,
            max_time=options.max_time.seconds if options.max_time and kind != "search" else None,
            data_rules=self.release.number,
            data_fingerprint=self.data.fingerprint,
            test_split=self.data.test_name,
            circumstances=circumstances,
        )

    def open_folder(self, description: Description, held_out: Mapping[str, Images]) -> RunFolder:
        """`held_out` names the splits that the run made itself, besides those of the data."""
        stored = ranks.on_leader(lambda: stored_description(self.options.out))
        fingerprint = self.data.fingerprint
        if stored:
            fingerprint = fingerprint_for(
                stored.data_rules, stored.data_fingerprint, self.source, self.data
            )
        comparable = replace(
            description,
            data_fingerprint=fingerprint,
            behaviours=known_to(stored, description.behaviours),
        )
        splits = {**self.data.held_out, **held_out}
        members = {name: split.members() for name, split in splits.items()}
        return RunFolder(comparable, members, self.options)


def _absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().resolve())


def asked_of_training(options: Options, name: str) -> dict[str, Any]:
    """That one setting, if the user has changed it."""
    asked = {key: value for key, value in options.changes["train"].items() if key == name}
    return typed_changes(TrainingRecipe(), asked)


def start_on_device(options: Options) -> torch.device:
    """The checks that need no data, and joining the other ranks."""
    device = choose_device(options.device or "auto")
    require_seed(options.seed)
    ranks.join(device)
    ranks.on_leader(lambda: check_free(options.out, resume=options.resume))
    return device


def _is_timed(options: Options) -> bool:
    return options.recipe.lower() == TIMED if options.recipe else options.max_time is not None


def reading_of(options: Options, reading: Preprocessing | None = None) -> Preprocessing:
    reading = reading or Preprocessing()
    if options.image_size is not None:
        reading = replace(reading, sides=parse_image_size(options.image_size))
    if _is_timed(options):  # that recipe trains on whole images, at any size
        reading = replace(reading, crop_fraction=reading.crop_fraction or 1)
    return reading


def data_options_of(options: Options) -> dict[str, Any]:
    return {"data": options.data, "data_dir": options.data_dir, **options.hints.given()}


def _default_recipe(options: Options, data: Data, layout: str) -> str:
    if _is_timed(options):
        return TIMED
    if layout == COMPACT:
        return "modern"
    return "quick" if data.name == DIGITS else "paper"


def _with_teacher(setup: Setup) -> Setup:
    options, data = setup.options, setup.data
    if options.teacher is None:
        if options.unlabelled is not None:
            raise UserError(
                f"only a teacher can make use of --unlabelled. Give --teacher {RECOMMENDED}."
            )
        return setup
    side = TrainingRecipe(**asked_of_training(options, "teacher_size")).teacher_size
    teacher = open_teacher(
        options.teacher, side, setup.source, data, options.unlabelled, setup.device
    )
    return replace(setup, data=teacher.data, teacher=teacher)


def make_setup(
    kind: RunKind,
    options: Options,
    reading: Preprocessing | None = None,
    seen_in: Callable[[ImageSource], SeenImages] = lambda _: SeenImages(),
    opened: ImageSource | None = None,
) -> Setup:
    """Trained weights bring a `reading` of their own. They and a searched genotype have a past.
    Data that is already `opened` need not be checked again."""
    details = DetailFiles(options.errors, options.confusion)
    device = start_on_device(options)
    release = release_of(ranks.on_leader(lambda: stored_description(options.out)))
    reading = reading_of(options, reading)
    with ranks.one_first():
        source = open_as_released(release.number, data_options_of(options), reading, opened=opened)
        chooses = kind.chooses_on_validation
        members = stored_test(release.number, options.out, source)
        data = split(source, seen_in(source), chooses_on_validation=chooses, test_members=members)
    details.check(data.classes)
    if options.limit is not None:
        data = limited(data, options.limit, options.seed)
    if options.labels is not None and "teacher" in kind.options:  # NSA has a rule of its own
        data = with_few_labels(data, options.labels, options.seed)
    layout = choose("layout", options.layout or layout_for(data.train.size), LAYOUTS).layout
    recipe = options.recipe or _default_recipe(options, data, layout)
    if layout != "cifar" and not options.layout:
        say(f"The images are {data.train.size}, so the ImageNet layout is chosen (see --layout).")
    return _with_teacher(Setup(kind, options, source, data, device, recipe.lower(), release))


def _whole_batch(wanted: int, images: int) -> int:
    """The batch size over all ranks: at most the images, and the same on every rank."""
    size, processes = min(wanted, images), ranks.count()
    if size < 2 * processes:
        cause = f"a split of {images} images is" if images < wanted else f"a batch of {size} is"
        raise UserError(
            f"{cause} too small: batch norm needs 2 images on each of {processes} ranks."
        )
    if size == wanted < images and size % processes:
        raise UserError(f"--batch-size {size} does not divide among {processes} ranks.")
    return size - size % processes


@dataclass(frozen=True)
class Job(Generic[R]):
    """A setup with its recipe fitted to it."""

    setup: Setup
    phase: str
    recipe: R
    shape: Shape

    def batches(self, split: Images, cutout: int = 0, *, shared: bool = True) -> Batches:
        recipe, (fill, _) = self.recipe, self.setup.data.statistics
        augmentation = Augmentation(
            crop_padding=recipe.crop_padding,
            flip=recipe.flip,
            cutout=cutout,
            fill=fill,
            resized_crop=recipe.resized_crop,
            jitter=recipe.jitter,
            warp=recipe.warp,
            mirrors=recipe.crop_fill == "mirror",
            alternates=recipe.alternating_flip,
        )
        size = _whole_batch(recipe.batch_size, len(split))
        return Batches(split, size, augmentation, self.setup.device, shared=shared)

    def log_shares(self, split: Images) -> torch.Tensor | None:
        """What a balanced loss adds to the logits of this split's images."""
        if not self.recipe.balance:
            return None
        return log_shares_of(split, self.shape.classes).to(self.setup.device)

    def describe(self, kind: str) -> Description:
        own = {self.phase: self.setup.options.changes[self.phase]}
        description = self.setup.describe(kind, own, recipe_flags(self.phase))
        recipe: dict[str, Any] = {self.phase: self.recipe}
        return replace(description, shape=self.shape, **recipe)

    def open_folder(self, description: Description, held_out: Mapping[str, Images]) -> RunFolder:
        options = self.setup.options
        warn_of_idle_settings(self.recipe, options.changes[self.phase], options)
        if not self.recipe.balance:
            name_skew(self.setup.data)
        return self.setup.open_folder(description, held_out)

    def into(self, folder: Path) -> "Job[R]":
        return replace(self, setup=self.setup.with_options(out=folder))

    def __str__(self) -> str:
        recipe = self.recipe
        shared = f", {ranks.count()} ranks" if ranks.count() > 1 else ""
        return (
            f"{self.setup.recipe_name} recipe: {recipe.epochs} epochs, batch {recipe.batch_size}, "
            f"learning rate {recipe.learning_rate:.3g}, flips {'on' if recipe.flip else 'off'}, "
            f"on {device_name(self.setup.device)}{shared}"
        )


def make_job(
    setup: Setup, phase: str, recipes: Mapping[str, R], images: Callable[[R], int]
) -> Job[R]:
    """Fit the named recipe to the data and the user's changes. An epoch has `images` images."""
    data, options, size = setup.data, setup.options, setup.data.train.size
    recipe = choose("recipe", setup.recipe_name, recipes)
    scale = min(size.height, size.width) / LAYOUTS[setup.recipe_layout].input.height
    recipe = replace(rescaled(recipe, "side", scale), flip=bool(data.preprocessing.flip))
    changes = typed_changes(recipe, options.changes[phase])
    recipe = setup.release.pinned(recipe, changes)
    wanted = replace(recipe, **changes)
    changes["batch_size"] = _whole_batch(wanted.batch_size, images(wanted))
    recipe = setup.release.pinned(customised(recipe, changes), changes)
    shape = make_shape(
        {"channels": recipe.channels, "cells": recipe.cells},
        {"input": size, "classes": len(data.classes), "stem": stems_for(size)[0]},
        options.frame() | {"layout": setup.layout},
    )
    return Job(setup, phase, recipe, shape)
