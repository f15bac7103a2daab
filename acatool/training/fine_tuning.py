"""Going on from trained weights, with classes that may differ."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from acatool.config.options import SIZES, Options
from acatool.config.recipe import TrainingRecipe
from acatool.config.values import as_text, typed
from acatool.console import say, warn
from acatool.data.names import matched
from acatool.data.preprocessing import Preprocessing
from acatool.errors import UserError, brief
from acatool.genotype.sources import Source
from acatool.nets.cells.target import TargetNet
from acatool.store.model import Model
from acatool.store.opening import ModelOptions, open_model

RATE_SHARE = 0.3  # of the recipe's, which is meant for random weights
CLASSIFIER = "head.0.linear."


@dataclass(frozen=True)
class Pretrained:
    """The trained model that a training goes on from."""

    model: Model
    net: TargetNet

    def preprocessing(self) -> Preprocessing:
        return replace(self.model.preprocessing(), crop_fraction=None, eight_bits=False)

    def fitted(self, recipe: TrainingRecipe) -> TrainingRecipe:
        return replace(
            recipe,
            channels=self.net.shape.channels,
            cells=self.net.shape.cells,
            learning_rate=RATE_SHARE * recipe.learning_rate,
        )

    def digest(self) -> str:
        content = hashlib.sha256()
        for tensor in self.net.state_dict().values():
            content.update(tensor.contiguous().numpy().tobytes())
        return content.hexdigest()[:16]

    def load_into(self, net: TargetNet, classes: tuple[str, ...]) -> None:
        """A class keeps its name's row. A new one stays fresh, as does an auxiliary head."""
        known = self.model.card.classes
        rows = matched(classes, known)
        state, trained = net.state_dict(), self.net.state_dict()
        for name, tensor in trained.items():
            if not name.startswith(CLASSIFIER):
                state[name].copy_(tensor)
                continue
            for place, row in enumerate(rows):
                if row is not None:
                    state[name][place] = tensor[row]
        new = [name for name, row in zip(classes, rows, strict=True) if row is None]
        say(f"Going on from trained weights. Classes kept: {len(classes) - len(new):,}.")
        if new:
            say(f"New classes, each with a fresh row: {brief(new, 200)}.")
        if lost := [name for row, name in enumerate(known) if row not in set(rows)]:
            warn(f"the data lacks these classes, so the new model will too: {brief(lost, 200)}.")


def open_pretrained(genotype: Source | None, options: Options) -> Pretrained:
    """Shape options that differ from the weights' are refused."""
    shape: Any = options.shape() | {"allocation": options.allocation}
    shape |= {name: typed(name, int, as_text(shape[name])) for name in SIZES if name in shape}
    weights = options.weights
    assert weights is not None
    asked = ModelOptions(
        shape=shape,
        weights=None if genotype is None else weights,
        mean=options.mean,
        std=options.std,
    )
    model = open_model(weights if genotype is None else genotype, asked)
    if not isinstance(model.net, TargetNet):
        raise UserError("--weights takes a genotype's network, and this is an NSA run.")
    return Pretrained(model, model.net)


def freeze(net: TargetNet, part: str) -> None:
    """`stem`; a number N for the stem and the first N cells; or `cells` for all but the head."""
    if part == "off":
        return
    count = len(net.cells)
    cells = {"stem": 0, "cells": count}.get(part, int(part) if part.isdecimal() else None)
    if cells is None or cells > count:
        raise UserError(f"--freeze takes stem, cells or up to {count} cells, not {brief(part)}.")
    frozen: list[nn.Module] = [net.stems, *net.cells[:cells]]
    for module in frozen:
        module.requires_grad_(False)
        module.eval()  # so that its batch norms keep their statistics too
