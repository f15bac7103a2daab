"""Opening the model that a user names: a run, a file, a net, or a genotype with weights."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack, cast

import safetensors.torch
import torch
from torch import nn

from acatool.config.options import DataOptions
from acatool.data.sources import data_options
from acatool.errors import UserError, within
from acatool.files import PathLike, load_tensors
from acatool.genotype.sources import Opened, Source, open_source, require_replaceable
from acatool.genotype.stored import (
    SEARCH_WEIGHTS,
    is_of_a_search,
    is_our_model,
    read_description,
    stored_kind,
)
from acatool.nets.cells.target import CellArchitecture
from acatool.nets.classifier import Architecture, Classifier
from acatool.nets.nsa.ensemble import ArchitectureName, Ensemble, ensemble_of
from acatool.nets.nsa.network import StochasticNet
from acatool.option import declared
from acatool.plan.network import plan_source, resolve
from acatool.plan.shape import ShapeOptions
from acatool.seeds import seeded
from acatool.store.model import (
    Model,
    ModelCard,
    find_model_file,
    fingerprint,
    read_card,
    read_model_file,
    unnamed_card,
    write_model,
)
from acatool.store.state_dicts import OUR_STEM, darts_net, normalise, our_net, unwrapped

CALIBRATION_IMAGES = 8
TOLERANCE = 1e-3  # of the largest logit, between a user's net and our copy

Weights = PathLike | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options that say, beside a source, which model is meant."""

    shape: ShapeOptions = field(default_factory=ShapeOptions)
    weights: Weights | None = None
    mean: Sequence[float] | None = None  # this and `std` are for another program's weights
    std: Sequence[float] | None = None
    data: object = None  # that they are to be used on
    architecture: ArchitectureName | None = None  # this and `passes` are for an NSA run
    passes: int | None = None

    def refuse_members(self) -> None:
        """Refuse the options that choose an ensemble's members."""
        if self.architecture is not None or self.passes is not None:
            raise UserError("--architecture and --passes need an NSA run or its model file.")

    def refuse_normalisation(self) -> None:
        """Refuse the options that only another program's weights need."""
        if self.mean or self.std:
            raise UserError(
                "--mean and --std are for another program's --weights. Ours carry theirs."
            )


class ModelAndDataOptions(ShapeOptions, DataOptions, total=False):
    """The keyword arguments that say which model is meant, and on which data to use it."""

    weights: Weights | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    architecture: ArchitectureName | None
    passes: int | None


def model_and_data(options: Mapping[str, Any]) -> tuple[ModelOptions, DataOptions]:
    """Split `ModelAndDataOptions`. Unknown ones count as a shape's, which refuses them."""
    shape = {name: value for name, value in options.items() if name not in declared(DataOptions)}
    names = ("weights", "mean", "std", "architecture", "passes")
    own = {name: shape.pop(name, None) for name in names}
    opening = ModelOptions(shape=cast(ShapeOptions, shape), data=options.get("data"), **own)
    return opening, data_options(options)


def random_model(architecture: Architecture, seed: int) -> Model:
    """Build a model with random weights, and with batch norms fitted to random pixels.

    Without that the signal would fade over the layers, and any two graphs would seem to agree.
    """
    with seeded(torch.device("cpu"), seed), torch.no_grad():
        net = architecture.build()
        for module in net.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = None  # a plain average, here of one batch
                if module.affine:
                    # Centred on 0, a deep random net is chaotic and blows rounding errors up.
                    nn.init.uniform_(module.bias, 1, 2)
        net(torch.rand(CALIBRATION_IMAGES, *architecture.input))
    return Model(net.eval(), unnamed_card(architecture.classes), trained=False)


def read_model(source: Source) -> Model:
    """Read the trained model of a run folder or a model file."""
    path = find_model_file(source) or open_source(source).weights
    if path is None:
        name = source if isinstance(source, str | Path) else "this genotype"
        raise UserError(
            f"{name} holds no trained weights. Name a training run or its model.safetensors; "
            "`acatool train` makes one."
        )
    return read_model_file(path)


def read_stochastic(run: PathLike) -> tuple[Model, StochasticNet]:
    """Return an NSA run's model, and the net behind its ensemble."""
    path = find_model_file(run)
    model = read_model_file(path) if path else None
    if model is None or not isinstance(model.net, Ensemble):
        raise UserError(f"{run} is no finished NSA run. `acatool nsa train` makes one.")
    return model, model.net.net


def _card_after_changes(stored: Mapping[str, Any], classes: int) -> ModelCard:
    """Return a stored card without what a user's own training may have made untrue."""
    unnamed = unnamed_card(classes)
    if not stored:
        return unnamed
    entries = read_card(stored).to_dict()
    entries.pop("calibration", None)
    if len(entries["classes"]) != classes:
        entries["classes"] = unnamed.classes
    if "seen" in entries:
        entries["seen"] |= {"complete": False}
    return read_card(entries)


@torch.no_grad()
def _require_same_function(theirs: nn.Module, ours: Classifier) -> None:
    """Refuse a net with a replaced layer or a hook, which our copy would lose in silence."""
    device = next(theirs.parameters()).device
    modes = {module: module.training for module in theirs.modules()}
    pixels = torch.rand(2, *ours.architecture.input, generator=torch.Generator().manual_seed(0))
    try:
        with seeded(device, 0):
            expected = theirs.eval()(pixels.to(next(theirs.parameters())))
    finally:
        for module, training in modes.items():
            module.training = training
    with seeded(device, 0):
        found = deepcopy(ours).to(expected)(pixels.to(expected))
    tolerance = max(TOLERANCE, 10 * torch.finfo(expected.dtype).eps)
    if not (found - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1):
        raise UserError(
            "this net no longer computes what its genotype describes, or its weights are not "
            "finite. Undo changes to its layers and hooks, or export it with torch.onnx."
        )


def _from_module(module: nn.Module, options: ModelOptions) -> Model:
    """Copy a user's net onto the CPU. It may be wrapped, as by DDP, and is left as it was."""
    if options.weights is not None:
        raise UserError("a net brings its own weights. Load others into it first.")
    options.refuse_normalisation()
    theirs = next((each for each in module.modules() if isinstance(each, Classifier)), None)
    if theirs is None:
        raise UserError("this module did not come from acatool.build or acatool.load_model.")
    built_as = theirs.architecture
    if isinstance(built_as, CellArchitecture):  # built anew, since its classifier may be replaced
        opened = Opened(built_as.plan.genotype, built_as.plan.shape.to_dict())
        ours: Classifier = our_net(opened, theirs.state_dict(), options.shape)
    else:
        ours = deepcopy(theirs).cpu().float().eval()
    is_thinly_wrapped = unwrapped(module.state_dict()).keys() == theirs.state_dict().keys()
    _require_same_function(theirs if is_thinly_wrapped else module, ours)
    return Model(ours, _card_after_changes(theirs.stored_card, ours.architecture.classes))


def _from_state_dict(opened: Opened, state: Mapping[str, Any], options: ModelOptions) -> Model:
    tensors = unwrapped(state)
    if is_of_a_search(tensors):
        raise UserError(SEARCH_WEIGHTS)
    if OUR_STEM not in tensors:
        net = darts_net(opened, tensors, options.shape)
        normalise(net, options.mean, options.std, options.data)
        return Model(net, unnamed_card(net.shape.classes))
    options.refuse_normalisation()
    net = our_net(opened, tensors, options.shape)
    stored_card = read_description(opened.weights) if opened.weights else {}
    return Model(net, _card_after_changes(stored_card, net.shape.classes))


def _read_state_dict(path: Path) -> Mapping[str, Any] | None:
    """Read a file of weights that describes no net. Return None for a run or a model file."""
    if path.is_dir():
        return None
    with path.open("rb") as file:
        kind = stored_kind(file.read(9))
    if kind is None:
        return load_tensors(path)
    if kind == "safetensors" and not is_our_model(path):
        return safetensors.torch.load_file(path)
    return None


def _require_match(trained: Architecture, opened: Opened, options: ShapeOptions) -> None:
    """Refuse a genotype or a shape option that differs from what the weights were trained as."""
    other_genotype = "the weights were trained for another genotype. Name their run alone."
    if not isinstance(trained, CellArchitecture):
        raise UserError(other_genotype)
    stored_shape = trained.plan.shape.to_dict()
    genotype, shape = resolve(replace(opened, shape=stored_shape), options)
    if genotype.cells != trained.plan.genotype.cells:
        raise UserError(other_genotype)
    asked = {"allocation": genotype.allocation, **shape.to_dict()}
    trained_with = {"allocation": trained.plan.genotype.allocation, **stored_shape}
    for name, value in trained_with.items():
        if asked[name] != value:
            raise UserError(
                f"the weights were trained with {name} {value}, not {asked[name]}. "
                "Leave the option out, or name the genotype's file to get random weights."
            )


def _from_genotype(source: Source, options: ModelOptions, random_seed: int | None) -> Model:
    opened, weights = open_source(source), options.weights
    if isinstance(weights, Mapping):
        return _from_state_dict(opened, weights, options)
    if weights is not None:
        with within(weights):
            state = _read_state_dict(Path(weights))
            if state is not None:
                return replace(_from_state_dict(opened, state, options), file=Path(weights))
    options.refuse_normalisation()
    if weights is None and opened.weights is None and random_seed is not None:
        return random_model(CellArchitecture(plan_source(opened, options.shape)), random_seed)
    model = read_model(weights or opened)
    _require_match(model.net.architecture, opened, options.shape)
    return model


def _holds_genotype(path: Path) -> bool:
    with within(path):
        return CellArchitecture.kind in read_description(path)


def open_model(
    source: Source | nn.Module, options: ModelOptions, random_seed: int | None = None
) -> Model:
    """Open a model with the given weights, else the source's, else random ones if given a seed."""
    path = find_model_file(source)
    if path and not _holds_genotype(path):
        if options.weights or options.mean or options.std or any(options.shape.values()):
            raise UserError(f"{path} brings its own weights and shape. Leave those options out.")
        model = read_model_file(path)
        if isinstance(model.net, Ensemble):
            ensemble = ensemble_of(model.net.net, options.architecture, options.passes)
            return replace(model, net=ensemble.eval())
        options.refuse_members()
        return model
    options.refuse_members()
    if isinstance(source, Mapping):
        raise UserError("a state dict holds no genotype. Name that, and give this as `weights`.")
    if isinstance(source, nn.Module):
        return _from_module(source, options)
    return _from_genotype(source, options, random_seed)


def load_model(source: Source) -> Classifier:
    """Return the trained net of a run folder or a model file, on the CPU, in evaluation mode."""
    return read_model(source).net


def nsa_load(
    run: PathLike, *, architecture: ArchitectureName | None = None, passes: int | None = None
) -> Ensemble:
    """Return an NSA run's ensemble, or one architecture, as a torch module in evaluation mode."""
    model, net = read_stochastic(run)
    ensemble = ensemble_of(net, architecture, passes)
    ensemble.stored_card = model.net.stored_card
    return ensemble.eval()


def save_model(
    net: Source | nn.Module,
    path: PathLike,
    *,
    weights: Weights | None = None,
    names: Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    overwrite: bool = False,
    **shape: Unpack[ShapeOptions],
) -> Path:
    """Write a model file, which every command takes: from a net that `build` or `load_model` gave,
    or from a genotype and `weights`, such as a state dict. `names` are the classes'."""
    if Path(path).suffix.lower() != ".safetensors":
        raise UserError(f"cannot save a model into {path}. End its name in .safetensors.")
    model = open_model(net, ModelOptions(shape=shape, weights=weights, mean=mean, std=std))
    if names is not None:
        classes, count = tuple(map(str, names)), model.net.architecture.classes
        if not len(classes) == len(set(classes)) == count:
            raise UserError(f"the net has {count} classes. Name each one once.")
        model = replace(model, card=read_card(model.card.to_dict() | {"classes": classes}))
    require_replaceable(path, overwrite, fingerprint(model.net))
    return write_model(model, path)
