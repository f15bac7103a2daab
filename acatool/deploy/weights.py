"""The model that a user means by a genotype, shape options and perhaps a file of weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from acatool.deploy.foreign import foreign_model
from acatool.errors import UserError
from acatool.files import PathLike
from acatool.genotype.sources import Opened, Source, open_source
from acatool.genotype.stored import stored_kind
from acatool.nets.target import TargetNet
from acatool.plan.network import Plan, plan_source, resolve
from acatool.plan.shape import ShapeOptions
from acatool.training.devices import seeded
from acatool.training.models import Model, read_model

CALIBRATION_IMAGES = 8


def random_model(plan: Plan, seed: int) -> Model:
    """Its batch norms are fitted to random pixels. Else the signal would fade out over the
    layers, and any two graphs would seem to agree."""
    with seeded(torch.device("cpu"), seed), torch.no_grad():
        net = TargetNet(plan)
        for module in net.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = None  # a plain average, here of one batch
                # Centred on 0, a deep random net is chaotic and blows rounding errors up.
                nn.init.uniform_(module.bias, 1, 2)
        net(torch.rand(CALIBRATION_IMAGES, *plan.shape.input))
    return Model(net.eval(), tuple(map(str, range(plan.shape.classes))))


def _require_match(model: Model, opened: Opened, options: ShapeOptions) -> None:
    stored = model.net.plan
    genotype, shape = resolve(replace(opened, shape=stored.shape.to_dict()), options)
    if genotype.cells != stored.genotype.cells:
        raise UserError("the weights were trained for another genotype. Name their run alone.")
    asked = {"allocation": genotype.allocation, **shape.to_dict()}
    for name, value in {"allocation": stored.genotype.allocation, **stored.shape.to_dict()}.items():
        if asked[name] != value:
            raise UserError(
                f"the weights were trained with {name} {value}, not {asked[name]}. "
                "Leave the option out, or name the genotype's file to get random weights."
            )


@dataclass(frozen=True)
class Weights:
    """Where weights come from, and the normalisation that another program's file lacks."""

    file: PathLike | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


def _is_foreign(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return stored_kind(file.read(9)) is None


def trained_model(source: Source, weights: Weights, options: ShapeOptions) -> Model | None:
    """The model with the given weights, else with the source's own, else nothing."""
    opened = open_source(source)
    if weights.file is not None and _is_foreign(Path(weights.file)):
        return foreign_model(opened, Path(weights.file), options, weights.mean, weights.std)
    if weights.mean or weights.std:
        raise UserError("--mean and --std are for another program's --weights. Ours carry theirs.")
    if weights.file is None and opened.weights is None:
        return None
    model = read_model(weights.file or opened)
    _require_match(model, opened, options)
    return model


def any_model(
    source: Source, weights: Weights, options: ShapeOptions, seed: int
) -> tuple[Model, bool]:
    """A model, and whether it is trained."""
    opened = open_source(source)
    model = trained_model(opened, weights, options)
    return model or random_model(plan_source(opened, options), seed), model is not None
