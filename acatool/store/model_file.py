"""Model files: a trained net's weights, with its architecture and its card as metadata."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from acatool.errors import UserError, within
from acatool.files import PathLike, write_atomically
from acatool.genotype.sources import MODEL_FILE
from acatool.genotype.stored import (
    is_our_model,
    pack,
    read_description,
    stored_kind,
)
from acatool.nets.cells.target import CellArchitecture
from acatool.nets.classifier import Architecture
from acatool.nets.nsa.ensemble import StochasticArchitecture
from acatool.store.model import Model, read_card

# A file's kind is the one of these names that it has an entry for.
ARCHITECTURES: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {
    CellArchitecture.kind: CellArchitecture.from_dict,
    StochasticArchitecture.kind: StochasticArchitecture.from_dict,
}


def describe(model: Model) -> dict[str, Any]:
    """Return the entries that a model file or an ONNX file carries besides the weights."""
    return model.net.architecture.to_dict() | model.card.to_dict()


def write_model(model: Model, path: PathLike) -> Path:
    """Write a model file. The auxiliary head is left out, since it only serves training."""
    tensors = {
        name: tensor.cpu().contiguous().clone()  # safetensors refuses weights that are tied
        for name, tensor in model.net.stored_part().state_dict().items()
        if not name.startswith("auxiliary.")
    }
    return write_atomically(path, safetensors.torch.save(tensors, pack(describe(model))))


def find_model_file(source: object) -> Path | None:
    """Return the model file that a path or a run folder holds, or None for any other source."""
    if not isinstance(source, str | Path):
        return None
    given = Path(source).expanduser()
    for path in (given, given / MODEL_FILE, given / "train" / MODEL_FILE):
        if path.is_file():
            with within(path), path.open("rb") as file:
                is_model = stored_kind(file.read(9)) == "safetensors" and is_our_model(path)
            return path if is_model else None
    return None


def _damaged(cause: object) -> UserError:
    return UserError(f"its description of the network is damaged ({cause}).")


def _read_entries(path: Path) -> tuple[str, dict[str, Any]]:
    """Return a model file's kind of architecture, and its entries."""
    entries = read_description(path)
    for kind in ARCHITECTURES:
        if kind in entries:
            return kind, entries
    raise _damaged(f"it has none of the entries {', '.join(ARCHITECTURES)}")


def kind_of(path: Path) -> str:
    """Return the kind of architecture that a model file holds."""
    with within(path):
        kind, _ = _read_entries(path)
    return kind


def read_model_file(path: Path) -> Model:
    """Read a model onto the CPU, in evaluation mode."""
    with within(path):
        kind, entries = _read_entries(path)
        try:
            architecture = ARCHITECTURES[kind](entries)
        except (KeyError, TypeError) as error:
            raise _damaged(error) from error
        net = architecture.build()
        try:
            net.stored_part().load_state_dict(safetensors.torch.load_file(path))
        except RuntimeError as error:
            raise UserError("its weights do not fit the network that it describes.") from error
        card = read_card(entries)
    net.stored_card = card.to_dict()
    return Model(net.eval(), card, path)
