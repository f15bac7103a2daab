"""Model files: a trained net's weights with all that it takes to rebuild it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from acatool.errors import UserError, within
from acatool.files import PathLike, write_atomically
from acatool.genotype.native import from_dict
from acatool.genotype.sources import MODEL_FILE, Source, open_source
from acatool.genotype.stored import STOCHASTIC, is_our_model, pack, read_description, stored_kind
from acatool.nets.behaviour import Behaviour, require_unchanged
from acatool.nets.cells.custom import IN_EVALUATION, behaviours_of
from acatool.nets.cells.target import TargetNet
from acatool.nets.classifier import Classifier
from acatool.nets.nsa.ensemble import ArchitectureName, Ensemble, ensemble_of
from acatool.nets.nsa.network import Family, StochasticNet
from acatool.plan.network import make_plan
from acatool.plan.shape import make_shape
from acatool.store.model import Model, read_card


def write_model(model: Model, path: PathLike) -> Path:
    """The auxiliary head is left out: it only serves training."""
    tensors = {
        name: tensor.cpu().contiguous().clone()  # safetensors refuses weights that are tied
        for name, tensor in model.net.stored_part().state_dict().items()
        if not name.startswith("auxiliary.")
    }
    return write_atomically(path, safetensors.torch.save(tensors, pack(model.description())))


def stochastic_file(source: object) -> Path | None:
    """The model file of an NSA run. `None` for any other source."""
    if not isinstance(source, str | Path):
        return None
    path = Path(source).expanduser()
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        return None
    with within(path), path.open("rb") as file:
        is_model = stored_kind(file.read(9)) == "safetensors" and is_our_model(path)
        return path if is_model and STOCHASTIC in read_description(path) else None


def _require_same_operations(stored: Mapping[str, Behaviour]) -> None:
    """How an operation trains is no matter for a model that has been trained."""
    for name, now in behaviours_of(stored).items():
        before, after = ({IN_EVALUATION: each[IN_EVALUATION]} for each in (stored[name], now))
        require_unchanged(name, before, after)


def _described_net(description: Mapping[str, Any]) -> Classifier:
    shape = make_shape(description["shape"])
    if STOCHASTIC not in description:
        plan = make_plan(from_dict(description["genotype"]), shape)
        _require_same_operations(description.get("behaviours", {}))
        return TargetNet(plan)
    try:
        family = Family(**description[STOCHASTIC])
    except TypeError as error:
        raise UserError(f"its description of the network is damaged ({error}).") from error
    return ensemble_of(StochasticNet(shape, family))


def no_weights(source: Source) -> UserError:
    name = source if isinstance(source, str | Path) else "this genotype"
    return UserError(
        f"{name} holds no trained weights. Name a training run or its model.safetensors; "
        "`acatool train` makes one."
    )


def read_model(source: Source) -> Model:
    """On the CPU, in evaluation mode."""
    path = stochastic_file(source) or open_source(source).weights
    if path is None:
        raise no_weights(source)
    with within(path):
        description = read_description(path)
        net = _described_net(description)
        try:
            net.stored_part().load_state_dict(safetensors.torch.load_file(path))
        except RuntimeError as error:
            raise UserError("its weights do not fit the network that it describes.") from error
        card = read_card(description)
    net.stored_card = card.to_dict()
    return Model(net.eval(), card, path)


def read_stochastic(run: PathLike) -> tuple[Model, StochasticNet]:
    """An NSA run's model, and the net behind its ensemble."""
    model = read_model(run) if stochastic_file(run) else None
    if model is None or not isinstance(model.net, Ensemble):
        raise UserError(f"{run} is no finished NSA run. `acatool nsa train` makes one.")
    return model, model.net.net


def load_model(source: Source) -> Classifier:
    """The trained network of a run folder or a model file, on the CPU, in evaluation mode."""
    return read_model(source).net


def nsa_load(
    run: PathLike, *, architecture: ArchitectureName | None = None, passes: int | None = None
) -> Ensemble:
    """An NSA run's ensemble, or one architecture, as a torch module in evaluation mode."""
    model, net = read_stochastic(run)
    ensemble = ensemble_of(net, architecture, passes)
    ensemble.stored_card = model.net.stored_card
    return ensemble.eval()
