"""NSA model files, and the classifiers that they become."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acatool.errors import UserError, within
from acatool.files import PathLike
from acatool.genotype.sources import MODEL_FILE
from acatool.genotype.stored import STOCHASTIC, read_description, stored_kind
from acatool.plan.shape import make_shape
from acatool.stochastic.ensemble import Architecture, Ensemble, ensemble_of
from acatool.stochastic.network import Family, StochasticNet
from acatool.training.devices import full_precision
from acatool.training.models import load_weights
from acatool.training.scoring import Classify


@dataclass(frozen=True)
class StochasticModel:
    net: StochasticNet
    classes: tuple[str, ...]
    crop_fraction: float

    def description(self) -> dict[str, Any]:
        network = {STOCHASTIC: asdict(self.net.family), "shape": self.net.shape.to_dict()}
        return {**network, "classes": self.classes, "crop_fraction": self.crop_fraction}


def stochastic_file(source: object) -> Path | None:
    """The model file of an NSA run. `None` for any other source."""
    if not isinstance(source, str | Path):
        return None
    path = Path(source).expanduser()
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        return None
    with within(path), path.open("rb") as file:
        is_model = stored_kind(file.read(9)) == "safetensors"
        return path if is_model and STOCHASTIC in read_description(path) else None


def read_stochastic(source: PathLike) -> StochasticModel:
    if (path := stochastic_file(source)) is None:
        raise UserError(f"{source} is no finished NSA run. `acatool nsa train` makes one.")
    with within(path):
        description = read_description(path)
        try:
            net = StochasticNet(make_shape(description["shape"]), Family(**description[STOCHASTIC]))
        except TypeError as error:
            raise UserError(f"its description of the network is damaged ({error}).") from error
        load_weights(net, path)
    return StochasticModel(net.eval(), tuple(description["classes"]), description["crop_fraction"])


def nsa_load(
    run: PathLike, *, architecture: Architecture | None = None, passes: int | None = None
) -> Ensemble:
    """An NSA run's ensemble, or one architecture, as a torch module in evaluation mode."""
    return ensemble_of(read_stochastic(run).net, architecture, passes).eval()


def member_classifier(ensemble: Ensemble, device: torch.device) -> Classify:
    """Gives N×T×K logits, in float32 on any device."""
    ensemble.to(device).eval()

    @torch.no_grad()
    def members(pixels: Tensor) -> Tensor:
        with full_precision():
            return ensemble.members(pixels.to(device)).cpu()

    return members
