"""From the options that all runs take to the data, recipe and device of one run."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Generic

import torch

from acatool import ranks
from acatool.console import say
from acatool.data.augmentation import Augmentation
from acatool.data.batches import Batches
from acatool.data.collection import Collection
from acatool.data.identity import SeenImages
from acatool.data.images import Images
from acatool.data.pictures import parse_image_size
from acatool.data.reading import Reading
from acatool.data.sources import DIGITS, open_collection
from acatool.data.splits import Data, TestSplit, divide, limited
from acatool.errors import UserError, choose, require_seed
from acatool.models.mistakes import DetailFiles
from acatool.plan.shape import COMPACT, LAYOUTS, Shape, layout_for, make_shape, stems_for
from acatool.training.balance import log_shares_of, name_skew
from acatool.training.changes import customised, rescaled, typed_changes
from acatool.training.devices import choose_device, device_name
from acatool.training.recipe import LATER_SETTINGS, R
from acatool.training.runs import DATA_RULES, RunFolder, check_free, data_rules_of
from acatool.training.settings import (
    FRAME_OPTIONS,
    Changes,
    Command,
    Flags,
    as_arguments,
    by_phase,
    merge,
    recipe_flags,
)


@dataclass(frozen=True)
class Setup:
    """What a run works on. Making one checks the options and writes nothing."""

    command: Command
    options: Mapping[str, Any]  # those that are no recipe's
    changes: Changes
    data: Data
    device: torch.device
    seed: int
    recipe_name: str
    layout: str
    details: DetailFiles
    data_rules: int  # those of the run, if it is resumed

    @property
    def recipe_layout(self) -> str:
        """Whose recipes apply. The compact layout takes images of any size, and has none."""
        return layout_for(self.data.train.size) if self.layout == COMPACT else self.layout

    def with_options(self, **options: Any) -> "Setup":
        return replace(self, options={**self.options, **options})

    def with_settings(self, phase: str, settings: Mapping[str, object]) -> "Setup":
        """One more layer, for one phase."""
        alone = replace(self.command, phases={phase: self.command.phases[phase]})
        own = self.changes[phase] | by_phase(alone, settings)[phase]
        return replace(self, changes=self.changes | {phase: own})

    def open_test(self) -> TestSplit:
        with ranks.one_first():  # it may be a download
            return self.data.open_test()

    def arguments(self, changes: Changes, flags: Flags) -> dict[str, Any]:
        """What the user changed, from which a report rebuilds the command."""
        shape = {name: self.options.get(name) for name in FRAME_OPTIONS}
        return {name: value for name, value in shape.items() if value} | as_arguments(
            changes, flags
        )

    def open_folder(self, kind: str, held_out: Mapping[str, Images], **details: Any) -> RunFolder:
        """`held_out` names the splits that the run made itself, besides those of the data."""
        options, folder = self.options, self.options.get("data_dir")
        settings = {
            "kind": kind,
            "data": self.data.name,
            "data_dir": str(Path(folder).expanduser().resolve()) if folder else None,
            "image_size": options.get("image_size"),
            "limit": options.get("limit"),
            "seed": self.seed,
            "recipe": self.recipe_name,
            **details,
            "data_rules": self.data_rules,
            "data_fingerprint": self.data.fingerprint,
            "test_split": self.data.test_name,
            "device": device_name(self.device),
            "ranks": ranks.count(),
        }
        members = {
            name: split.members() for name, split in {**self.data.held_out, **held_out}.items()
        }
        resume, board = bool(options.get("resume")), bool(options.get("tensorboard"))
        return RunFolder(options.get("out"), settings, members, resume=resume, tensorboard=board)


def prepare(command: Command, call: Mapping[str, Any]) -> Setup:
    return set_up(command, *merge(command, call))


def set_up(
    command: Command,
    options: Mapping[str, Any],
    changes: Changes,
    reading: Reading | None = None,
    seen_in: Callable[[Collection], SeenImages] = lambda _: SeenImages(),
) -> Setup:
    """Trained weights bring a `reading` of their own, and a past."""
    details = DetailFiles(options.get("errors"), options.get("confusion"))
    device = choose_device(options.get("device") or "auto")
    seed, limit, source = options.get("seed") or 0, options.get("limit"), options.get("data")
    require_seed(seed)
    ranks.join(device)
    out, resume = options.get("out"), bool(options.get("resume"))
    ranks.on_leader(lambda: check_free(out, resume=resume))
    rules = ranks.on_leader(lambda: data_rules_of(out))
    reading = replace(reading or Reading(), as_version_1=rules < DATA_RULES)
    if "image_size" in options:
        reading = replace(reading, sides=parse_image_size(options["image_size"]))
    with ranks.one_first():
        found = open_collection(
            DIGITS if source is None else source, options.get("data_dir"), reading
        )
        data = divide(found, reading, seen_in(found))
    if limit is not None:
        data = limited(data, limit, seed)
    layout = choose("layout", options.get("layout") or layout_for(data.train.size), LAYOUTS).layout
    usual_recipe = "quick" if data.name == DIGITS else "paper"
    recipe = options.get("recipe") or ("modern" if layout == COMPACT else usual_recipe)
    if layout != "cifar" and not options.get("layout"):
        say(f"The images are {data.train.size}, so the ImageNet layout is chosen (see --layout).")
    return Setup(
        command, options, changes, data, device, seed, recipe.lower(), layout, details, rules
    )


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


def _as_version_1(recipe: R, changes: Mapping[str, Any]) -> R:
    """A run goes on as it began, without the settings that have come since."""
    defaults: dict[str, Any] = {
        each.name: each.default for each in fields(recipe) if each.name in LATER_SETTINGS
    }
    for name, default in defaults.items():
        if changes.get(name, default) != default:
            raise UserError(
                f"this run began without {name}. Leave it out, or choose another --out."
            )
    return replace(recipe, **defaults)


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

    def open_folder(self, kind: str, held_out: Mapping[str, Images], **details: Any) -> RunFolder:
        if not self.recipe.balance:
            name_skew(self.setup.data)
        own = {self.phase: self.setup.changes[self.phase]}
        return self.setup.open_folder(
            kind,
            held_out,
            **details,
            **asdict(self.recipe),
            shape=self.shape.to_dict(),
            changes=self.setup.arguments(own, recipe_flags(self.phase)),
        )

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
    recipe = replace(rescaled(recipe, "side", scale), flip=data.flip)
    changes = typed_changes(recipe, setup.changes[phase])
    if setup.data_rules < DATA_RULES:
        recipe = _as_version_1(recipe, changes)
    wanted = replace(recipe, **changes)
    changes["batch_size"] = _whole_batch(wanted.batch_size, images(wanted))
    recipe = customised(recipe, changes)
    shape = make_shape(
        {"channels": recipe.channels, "cells": recipe.cells},
        {"input": size, "classes": len(data.classes), "stem": stems_for(size)[0]},
        {name: options.get(name) for name in FRAME_OPTIONS} | {"layout": setup.layout},
    )
    return Job(setup, phase, recipe, shape)
