"""A trained network ready to classify, whether it runs in torch or in onnxruntime."""

from dataclasses import dataclass
from pathlib import Path

import torch

from acatool.deploy.runtime import Session, is_onnx
from acatool.deploy.weights import Weights, trained_model
from acatool.errors import UserError, within
from acatool.genotype.sources import Source, open_source
from acatool.genotype.stored import read_description
from acatool.plan.shape import Shape, ShapeOptions, make_shape
from acatool.stochastic.ensemble import Architecture, Ensemble, ensemble_of
from acatool.stochastic.models import (
    StochasticModel,
    member_classifier,
    read_stochastic,
    stochastic_file,
)
from acatool.training.devices import choose_device
from acatool.training.models import read_model
from acatool.training.scoring import Classify, torch_classifier


@dataclass(frozen=True)
class Classifier:
    classify: Classify
    shape: Shape
    classes: tuple[str, ...]
    crop_fraction: float
    provider: str
    file: Path | None
    ensemble: Ensemble | None = None
    members: Classify | None = None  # an ensemble's N×T×K logits

    @property
    def device(self) -> torch.device:
        """Whose generator to seed for dropout."""
        return self.ensemble.net.links.device if self.ensemble else torch.device("cpu")


@dataclass(frozen=True)
class Members:
    """Which architectures of an NSA net to use. By default its whole ensemble."""

    architecture: Architecture | None = None
    passes: int | None = None


def open_stochastic(
    source: Source, members: Members, weights: Weights, options: ShapeOptions
) -> tuple[StochasticModel, Ensemble] | None:
    """`None` for a genotype's network, which takes no choice of members."""
    if (file := stochastic_file(source)) is None:
        if members != Members():
            raise UserError("--architecture and --passes need an NSA run or its model file.")
        return None
    if any(vars(weights).values()) or any(options.values()):
        raise UserError("an NSA run brings its own weights and shape. Leave those options out.")
    model = read_stochastic(file)
    return model, ensemble_of(model.net, members.architecture, members.passes).eval()


def open_classifier(
    source: Source, device: str, weights: Weights, options: ShapeOptions, members: Members
) -> Classifier:
    if stochastic := open_stochastic(source, members, weights, options):
        (nsa, ensemble), chosen = stochastic, choose_device(device)
        about = nsa.net.shape, nsa.classes, nsa.crop_fraction, f"torch {chosen.type}"
        classify, each = torch_classifier(ensemble, chosen), member_classifier(ensemble, chosen)
        return Classifier(classify, *about, stochastic_file(source), ensemble, each)
    if is_onnx(source) and weights.file is None:
        path = Path(str(source))
        session = Session(path, device)
        with within(path):
            description = read_description(path)
        shape, classes = make_shape(description["shape"]), tuple(description["classes"])
        return Classifier(
            session, shape, classes, description["crop_fraction"], session.provider, path
        )
    chosen, opened = choose_device(device), open_source(source)
    model = trained_model(opened, weights, options) or read_model(source)  # which then refuses
    classify, shape = torch_classifier(model.net, chosen), model.net.plan.shape
    provider = f"torch {chosen.type}"
    return Classifier(classify, shape, model.classes, model.crop_fraction, provider, opened.weights)
