"""The model that a user means by a source and the options beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import nn

from acatool.errors import UserError
from acatool.files import PathLike
from acatool.genotype.sources import Opened, Source, open_source
from acatool.genotype.stored import stored_kind
from acatool.models.foreign import foreign_model
from acatool.models.model import Model, numbered_classes
from acatool.models.storage import no_weights, read_model, read_stochastic, stochastic_file
from acatool.nets.ensemble import ArchitectureName, ensemble_of
from acatool.nets.target import TargetNet
from acatool.plan.network import Plan, plan_source, resolve
from acatool.plan.shape import ShapeOptions
from acatool.seeds import seeded

CALIBRATION_IMAGES = 8


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    shape: ShapeOptions = field(default_factory=ShapeOptions)
    weights: PathLike | None = None
    mean: Sequence[float] | None = None  # this and `std` are for another program's weights
    std: Sequence[float] | None = None
    architecture: ArchitectureName | None = None  # this and `passes` are for an NSA run
    passes: int | None = None

    def refuse_members(self) -> None:
        if self.architecture is not None or self.passes is not None:
            raise UserError("--architecture and --passes need an NSA run or its model file.")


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
    return Model(net.eval(), numbered_classes(plan.shape.classes))


def _require_match(model: Model, opened: Opened, options: ShapeOptions) -> None:
    stored_shape = model.net.shape.to_dict()
    genotype, shape = resolve(replace(opened, shape=stored_shape), options)
    if not isinstance(model.net, TargetNet) or genotype.cells != model.net.plan.genotype.cells:
        raise UserError("the weights were trained for another genotype. Name their run alone.")
    asked = {"allocation": genotype.allocation, **shape.to_dict()}
    trained_with = {"allocation": model.net.plan.genotype.allocation, **stored_shape}
    for name, value in trained_with.items():
        if asked[name] != value:
            raise UserError(
                f"the weights were trained with {name} {value}, not {asked[name]}. "
                "Leave the option out, or name the genotype's file to get random weights."
            )


def _is_foreign(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return stored_kind(file.read(9)) is None


def _stochastic_model(file: Path, options: ModelOptions) -> Model:
    if options.weights or options.mean or options.std or any(options.shape.values()):
        raise UserError("an NSA run brings its own weights and shape. Leave those options out.")
    model, net = read_stochastic(file)
    return replace(model, net=ensemble_of(net, options.architecture, options.passes).eval())


def _trained_cell_model(opened: Opened, options: ModelOptions) -> Model | None:
    weights = options.weights
    if weights is not None and _is_foreign(Path(weights)):
        return foreign_model(opened, Path(weights), options.shape, options.mean, options.std)
    if options.mean or options.std:
        raise UserError("--mean and --std are for another program's --weights. Ours carry theirs.")
    if weights is None and opened.weights is None:
        return None
    model = read_model(weights or opened)
    _require_match(model, opened, options.shape)
    return model


def open_model(source: Source, options: ModelOptions, random_seed: int | None = None) -> Model:
    """With the given weights, else with the source's own. Else with random ones, given a seed."""
    if file := stochastic_file(source):
        return _stochastic_model(file, options)
    options.refuse_members()
    opened = open_source(source)
    if model := _trained_cell_model(opened, options):
        return model
    if random_seed is None:
        raise no_weights(source)
    return random_model(plan_source(opened, options.shape), random_seed)
