"""From the options that all runs take to the data, recipe and device of one run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypedDict

import torch

from acatool.data.batches import Augmentation, Batches
from acatool.data.sources import DIGITS, open_data
from acatool.data.splits import Data, Split, limited
from acatool.errors import UserError, choose, require_seed, unknown
from acatool.files import PathLike
from acatool.plan.shape import Shape, make_shape
from acatool.training.devices import choose_device, device_name
from acatool.training.recipes import R, customised, read_changes, rescaled
from acatool.training.runs import RunFolder, check_free

RECIPE_SIDE = 32  # recipes state their crops and cutouts for images of this size


class RunOptions(TypedDict, total=False):
    """The keyword arguments of every run; `None` leaves the default. See docs/commands.md."""

    data: PathLike | None
    data_dir: PathLike | None
    recipe: str | None
    epochs: int | None
    batch_size: int | None
    channels: int | None
    cells: int | None
    align: int | None
    settings: Mapping[str, object] | None
    limit: int | None
    seed: int | None
    device: str | None
    out: PathLike | None
    resume: bool


@dataclass(frozen=True)
class Setup:
    """What a run works on. Making one checks the options and writes nothing."""

    options: RunOptions
    data: Data
    device: torch.device
    seed: int
    recipe_name: str

    def open_folder(self, kind: str, **details: Any) -> RunFolder:
        folder = self.options.get("data_dir")
        settings = {
            "kind": kind,
            "data": self.data.name,
            "data_dir": str(Path(folder).expanduser().resolve()) if folder else None,
            "limit": self.options.get("limit"),
            "seed": self.seed,
            "recipe": self.recipe_name,
            **details,
            "device": device_name(self.device),
        }
        resume = self.options.get("resume", False)
        return RunFolder(self.options.get("out"), settings, resume=resume)


def prepare(options: RunOptions) -> Setup:
    for key in options:
        if key not in RunOptions.__annotations__:
            raise unknown("option", key, RunOptions.__annotations__)
    device = choose_device(options.get("device") or "auto")
    seed, limit = options.get("seed") or 0, options.get("limit")
    require_seed(seed)
    check_free(options.get("out"), resume=options.get("resume", False))
    data = open_data(options.get("data") or DIGITS, options.get("data_dir"))
    if limit is not None:
        data = limited(data, limit, seed)
    recipe = options.get("recipe") or ("quick" if data.name == DIGITS else "paper")
    return Setup(options, data, device, seed, recipe.lower())


@dataclass(frozen=True)
class Job(Generic[R]):
    """A setup with its recipe fitted to it."""

    setup: Setup
    recipe: R
    shape: Shape

    def batches(self, split: Split, cutout: int = 0) -> Batches:
        fill, _ = self.setup.data.statistics
        augmentation = Augmentation(self.recipe.crop_padding, self.recipe.flip, cutout, fill)
        return Batches(split.to(self.setup.device), self.recipe.batch_size, augmentation)

    def open_folder(self, kind: str, **details: Any) -> RunFolder:
        shape = self.shape.to_dict()
        return self.setup.open_folder(kind, **details, **asdict(self.recipe), shape=shape)

    def into(self, folder: Path) -> "Job[R]":
        options = self.setup.options | {"out": folder}
        return replace(self, setup=replace(self.setup, options=options))

    def __str__(self) -> str:
        recipe = self.recipe
        return (
            f"{self.setup.recipe_name} recipe: {recipe.epochs} epochs, batch {recipe.batch_size}, "
            f"learning rate {recipe.learning_rate:.3g}, flips {'on' if recipe.flip else 'off'}, "
            f"on {device_name(self.setup.device)}"
        )


def make_job(setup: Setup, recipes: Mapping[str, R], images: int) -> Job[R]:
    """Fit the named recipe to the data and the user's changes. A batch is at most `images`."""
    data, options = setup.data, setup.options
    recipe = choose("recipe", setup.recipe_name, recipes)
    side = min(data.train.size.height, data.train.size.width)
    recipe = replace(rescaled(recipe, "side", side / RECIPE_SIDE), flip=data.flip)
    flags = {key: options.get(key) for key in ("epochs", "batch_size", "channels", "cells")}
    changes = read_changes(recipe, flags) | read_changes(recipe, options.get("settings") or {})
    if images < 2:
        raise UserError(f"{data} is too small: batch norm needs two images in a batch.")
    changes["batch_size"] = min(changes.get("batch_size", recipe.batch_size), images)
    recipe = customised(recipe, changes)
    size = {"channels": recipe.channels, "cells": recipe.cells, "align": options.get("align")}
    shape = make_shape(size, {"input": data.train.size, "classes": len(data.classes)})
    return Job(setup, recipe, shape)
