"""Going on from trained weights, with classes that may differ."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from acatool.config.recipe import TrainingRecipe
from acatool.console import say, warn
from acatool.data.images import Images
from acatool.data.names import matched
from acatool.errors import UserError, brief
from acatool.files import PathLike
from acatool.genotype.model import Genotype
from acatool.genotype.sources import Source, load
from acatool.genotype.stored import read_description
from acatool.nets.backbone.net import BackboneNet
from acatool.nets.cells.target import CellArchitecture, TargetNet
from acatool.nets.classifier import Architecture, Classifier
from acatool.store.model import Model, find_model_file
from acatool.store.opening import ModelOptions, open_model
from acatool.training.carrying import carry_over_cells, is_edit_of
from acatool.training.job import Job

RATE_SHARE = 0.3  # of the recipe's, which is meant for random weights
CLASSIFIERS = ("head.0.linear.", "head.weight", "head.bias")  # of a net of cells, and a backbone


@dataclass(frozen=True)
class Pretrained:
    """The trained model that a training goes on from."""

    model: Model
    net: TargetNet | BackboneNet
    edited: Genotype | None = None  # to train in place of the model's own

    @property
    def architecture(self) -> Architecture:
        return self.net.architecture

    def fitted(self, recipe: TrainingRecipe) -> TrainingRecipe:
        """Return the recipe with the net's own size, and a rate that suits trained weights."""
        if isinstance(self.net, BackboneNet):  # whose recipe is for trained weights already
            return recipe
        return replace(
            recipe,
            channels=self.net.shape.channels,
            cells=self.net.shape.cells,
            learning_rate=RATE_SHARE * recipe.learning_rate,
        )

    def classes_for(self, names: Sequence[str]) -> tuple[str, ...]:
        """Return the classes of an update: the model's in their places, and then the new ones.

        Data that shares no class with the model is another task, and has only its own.
        """
        known = self.model.card.classes
        rows = matched(names, known)
        if all(row is None for row in rows):
            return tuple(names)
        if absent := [name for row, name in enumerate(known) if row not in rows]:
            warn(f"no image is of {brief(absent, 200)}. The net keeps them, but will unlearn them.")
        return (*known, *(name for name, row in zip(names, rows, strict=True) if row is None))

    def digest(self) -> str:
        """Compute a digest of the weights, which a resumed run compares."""
        content = hashlib.sha256()
        for tensor in self.net.state_dict().values():
            content.update(tensor.contiguous().numpy().tobytes())
        return content.hexdigest()[:16]

    def load_into(self, net: Classifier, job: Job[Any], images: Images) -> None:
        """Copy the weights into a net.

        A class keeps the classifier's row that its name had. A new class and an auxiliary head
        keep their fresh weights.
        """
        known, classes = self.model.card.classes, job.data.classes
        rows = matched(classes, known)
        state, trained = net.state_dict(), self.net.state_dict()
        if self.edited and isinstance(self.net, TargetNet) and isinstance(net, TargetNet):
            fresh = ", ".join(carry_over_cells(self.net, net))
            say(f"Layers that no longer fit, and start afresh: {fresh or 'none'}.")
            trained = {
                name: each for name, each in trained.items() if not name.startswith("cells.")
            }
        for name, tensor in trained.items():
            if not name.startswith(CLASSIFIERS):
                state[name].copy_(tensor)
                continue
            for place, row in enumerate(rows):
                if row is not None:
                    state[name][place] = tensor[row]
        new = [name for name, row in zip(classes, rows, strict=True) if row is None]
        say(f"Going on from trained weights. Classes kept: {len(classes) - len(new):,}.")
        if new:
            say(f"New classes, each with a fresh row: {brief(new, 200)}.")


def _as_edit(source: Source, weights: PathLike) -> Genotype | None:
    """Return the source's genotype if it is an edit of the one that our own weights were for."""
    file = find_model_file(weights)
    if file is None or CellArchitecture.kind not in read_description(file):
        return None
    genotype = load(source)
    return genotype if is_edit_of(genotype, load(file)) else None


def open_pretrained(
    genotype: Source | None, weights: PathLike, options: ModelOptions
) -> Pretrained:
    """Open the weights to go on from. Shape options that differ from theirs are refused.

    The genotype may be an edit of theirs.
    """
    edited = None if genotype is None else _as_edit(genotype, weights)
    if genotype is None or edited:
        model = open_model(weights, options)
    else:
        model = open_model(genotype, replace(options, weights=weights))
    if not isinstance(model.net, TargetNet | BackboneNet):
        raise UserError(
            "--weights takes a genotype's network or a backbone, and this is an NSA run."
        )
    return Pretrained(model, model.net, edited)


def freeze(net: Any, part: str) -> None:
    """Freeze the `stem`, it and the first N cells, or all `cells`. A backbone's are its blocks."""
    if part == "off":
        return
    stem, *stages = net.blocks if isinstance(net, BackboneNet) else (net.stems, *net.cells)
    count = len(stages)
    cells = {"stem": 0, "cells": count, "blocks": count}.get(
        part, int(part) if part.isdecimal() else None
    )
    if cells is None or cells > count:
        raise UserError(f"--freeze takes stem, cells or up to {count} cells, not {brief(part)}.")
    frozen: list[nn.Module] = [stem, *stages[:cells]]
    for module in frozen:
        module.requires_grad_(False)
        module.eval()  # so that its batch norms keep their statistics too
