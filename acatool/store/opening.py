"""The model that a user means by a source and the options beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import safetensors.torch
import torch
from torch import nn

from acatool.errors import UserError, within
from acatool.files import PathLike, load_tensors
from acatool.genotype.sources import MODEL_FILE, Opened, Source, open_source
from acatool.genotype.stored import (
    SEARCH_WEIGHTS,
    SETTINGS_FILE,
    is_of_a_search,
    is_our_model,
    read_description,
    stored_kind,
)
from acatool.nets.cells.target import TargetNet
from acatool.nets.nsa.ensemble import ArchitectureName, ensemble_of
from acatool.plan.network import Plan, plan_source, resolve
from acatool.plan.shape import ShapeOptions
from acatool.seeds import seeded
from acatool.store.foreign import foreign_net
from acatool.store.model import Model, unnamed_card
from acatool.store.own import FIRST_WEIGHT, card_after_changes, model_of, net_with, unwrapped
from acatool.store.storage import (
    no_weights,
    read_model,
    read_stochastic,
    stochastic_file,
    write_model,
)

CALIBRATION_IMAGES = 8
HOLDERS = ("state", "net", "state_dict", "model_state_dict", "model")  # of weights, in checkpoints

Weights = PathLike | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    shape: ShapeOptions = field(default_factory=ShapeOptions)
    weights: Weights | None = None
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
    return Model(net.eval(), unnamed_card(plan.shape.classes), trained=False)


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


def _bare_weights(path: Path) -> Mapping[str, Any] | None:
    """Those of a file that describes no net. None for a run or a model file."""
    if path.is_dir():
        return None
    with within(path), path.open("rb") as file:
        kind = stored_kind(file.read(9))
        if kind is None:
            return load_tensors(path)
        if kind == "safetensors" and not is_our_model(path):
            return safetensors.torch.load_file(path)
    return None


def _model_with(opened: Opened, stored: Mapping[str, Any], options: ModelOptions) -> Model:
    for holder in HOLDERS:
        if isinstance(stored.get(holder), Mapping):
            stored = stored[holder]
    tensors = unwrapped(stored)
    if is_of_a_search(tensors):
        raise UserError(SEARCH_WEIGHTS)
    if FIRST_WEIGHT not in tensors:
        net = foreign_net(opened, tensors, options.shape, options.mean, options.std)
        return Model(net, unnamed_card(net.shape.classes))
    _refuse_normalisation(options)
    net = net_with(opened, tensors, options.shape)
    stored_card = read_description(opened.weights) if opened.weights else {}
    return Model(net, card_after_changes(stored_card, net.shape.classes))


def _refuse_normalisation(options: ModelOptions) -> None:
    if options.mean or options.std:
        raise UserError("--mean and --std are for another program's --weights. Ours carry theirs.")


def _stochastic_model(file: Path, options: ModelOptions) -> Model:
    if options.weights or options.mean or options.std or any(options.shape.values()):
        raise UserError("an NSA run brings its own weights and shape. Leave those options out.")
    model, net = read_stochastic(file)
    return replace(model, net=ensemble_of(net, options.architecture, options.passes).eval())


def _trained_cell_model(opened: Opened, options: ModelOptions) -> Model | None:
    weights = options.weights
    if isinstance(weights, Mapping):
        return _model_with(opened, weights, options)
    if weights is not None and (stored := _bare_weights(Path(weights))) is not None:
        with within(weights):
            return replace(_model_with(opened, stored, options), file=Path(weights))
    _refuse_normalisation(options)
    if weights is None and opened.weights is None:
        return None
    model = read_model(weights or opened)
    _require_match(model, opened, options.shape)
    return model


def open_model(
    source: Source | nn.Module, options: ModelOptions, random_seed: int | None = None
) -> Model:
    """With the given weights, else with the source's own. Else with random ones, given a seed."""
    if file := stochastic_file(source):
        return _stochastic_model(file, options)
    options.refuse_members()
    if isinstance(source, Mapping):
        raise UserError("a state dict holds no genotype. Name that, and give this as `weights`.")
    if isinstance(source, nn.Module):
        if options.weights is not None:
            raise UserError("a net brings its own weights. Load others into it first.")
        _refuse_normalisation(options)
        return model_of(source, options.shape)
    opened = open_source(source)
    if model := _trained_cell_model(opened, options):
        return model
    if random_seed is None:
        raise no_weights(source)
    return random_model(plan_source(opened, options.shape), random_seed)


def save_model(
    net: Source | nn.Module,
    path: PathLike,
    *,
    weights: Weights | None = None,
    names: Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **shape: Unpack[ShapeOptions],
) -> Path:
    """Write a model file, which every command takes: from a net that `build` or `load_model` gave,
    or from a genotype and `weights`, such as a state dict. `names` are the classes'."""
    if Path(path).suffix.lower() != ".safetensors":
        raise UserError(f"cannot save a model into {path}. End its name in .safetensors.")
    if Path(path).name == MODEL_FILE and Path(path).with_name(SETTINGS_FILE).exists():
        raise UserError(f"{path} belongs to a run, and would be lost. Give another name.")
    model = open_model(net, ModelOptions(shape=shape, weights=weights, mean=mean, std=std))
    if names is not None:
        classes = tuple(map(str, names))
        if not len(classes) == len(set(classes)) == model.net.shape.classes:
            raise UserError(f"the net has {model.net.shape.classes} classes. Name each one once.")
        model = replace(model, card=replace(model.card, classes=classes))
    return write_model(model, path)
