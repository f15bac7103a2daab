"""A trained network ready to classify, whether it runs in torch or in onnxruntime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from acatool.config.options import DataOptions
from acatool.data.images import Statistics
from acatool.data.preprocessing import Preprocessing
from acatool.data.sources import data_options
from acatool.deploy.graph import statistics_of
from acatool.deploy.novelty import Features, features_in_file, features_in_torch
from acatool.deploy.runtime import Session, is_onnx
from acatool.devices import choose_device
from acatool.errors import within
from acatool.evaluation.scoring import Members, in_torch
from acatool.genotype.sources import Source
from acatool.genotype.stored import read_description
from acatool.nets.classifier import Passes
from acatool.option import declared
from acatool.plan.layers import Size
from acatool.plan.shape import ShapeOptions
from acatool.store.model import ModelCard, read_card
from acatool.store.opening import ModelOptions, open_model


class ModelAndDataOptions(ShapeOptions, DataOptions, total=False):
    """The keyword arguments that shape a net, and those that name data for it."""


def shape_and_data(options: Mapping[str, Any]) -> tuple[ShapeOptions, DataOptions]:
    """Part the keyword arguments that shape a net from those that name data."""
    shape = {name: value for name, value in options.items() if name not in declared(DataOptions)}
    return cast(ShapeOptions, shape), data_options(options)


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """A trained network that is ready to classify, with what is known of it."""

    members: Members
    features: Callable[[], Features]  # on demand
    passes: Passes | None  # of an ensemble whose members can be told apart
    size: Size  # of its images
    card: ModelCard
    statistics: Callable[[], Statistics]  # those that it normalises with
    file: Path | None
    provider: str
    device: torch.device  # whose random numbers it draws

    def preprocessing(self) -> Preprocessing:
        """Return how it reads images."""
        return self.card.preprocessing.at(self.size)


def _onnx_predictor(path: Path, device: str) -> Predictor:
    session = Session(path, device)
    with within(path):
        card = read_card(read_description(path))
    return Predictor(
        members=session.members,
        features=partial(features_in_file, path),
        passes=None,
        size=Size(*session.inputs[0].shape[1:]),
        card=card,
        statistics=partial(statistics_of, path),
        file=path,
        provider=session.provider,
        device=torch.device("cpu"),
    )


def open_predictor(
    source: Source | torch.nn.Module, device: str, options: ModelOptions
) -> Predictor:
    """Open an ONNX file in onnxruntime, and any other model in torch."""
    if is_onnx(source) and options.weights is None:
        options.refuse_members()
        return _onnx_predictor(Path(str(source)), device)
    chosen = choose_device(device)
    model = open_model(source, options)
    return Predictor(
        members=in_torch(model.net, chosen),
        features=partial(features_in_torch, model.net, chosen),
        passes=model.net.passes,
        size=model.net.architecture.input,
        card=model.card,
        statistics=model.statistics,
        file=model.file,
        provider=f"torch {chosen.type}",
        device=chosen,
    )
