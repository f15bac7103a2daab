"""A model, which is a net with what it takes to use it on images, and the file that stores it."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from acatool.data.images import Statistics
from acatool.data.names import distinct
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import UNKNOWN, SeenImages, read_seen
from acatool.errors import UserError, within
from acatool.files import PathLike, cache_folder, write_atomically
from acatool.genotype.sources import MODEL_FILE
from acatool.genotype.stored import (
    FINGERPRINT,
    TRAINED,
    is_our_model,
    pack,
    read_description,
    stored_kind,
)
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.nets.cells.target import CellArchitecture
from acatool.nets.classifier import Architecture, Classifier
from acatool.nets.nsa.ensemble import StochasticArchitecture

ORIGINS = "origins"  # the cache's folder of notes on where exported models came from
TRAINING_RULES = ("flip", "group_column", "group_by")  # of a model's preprocessing
# A file's kind is the one of these names that it has an entry for.
ARCHITECTURES: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {
    CellArchitecture.kind: CellArchitecture.from_dict,
    StochasticArchitecture.kind: StochasticArchitecture.from_dict,
    BackboneArchitecture.kind: BackboneArchitecture.from_dict,
}


class Answered(NamedTuple):
    """The held-out images whose top probability is at least the threshold."""

    threshold: float
    images: int
    right: int
    probability: float  # their mean


@dataclass(frozen=True)
class Calibration:
    """A model's temperature, and how often its answers were right on held-out images."""

    temperature: float  # by which the weights have already been divided
    answered: Sequence[Answered]  # from all images down to the surest few
    tested: Sequence[tuple[int, int]] = ()  # at each threshold, the test's answers and right ones


@dataclass(frozen=True)
class ModelCard:
    """What a model's files say of it, besides its net."""

    preprocessing: Preprocessing  # the files have its size in the net's shape
    calibration: Calibration | None = None
    seen: SeenImages | None = UNKNOWN  # None if its file has no record; it may be worked out

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the logits."""
        return self.preprocessing.classes

    def for_deployment(self) -> "ModelCard":
        """Drop what tells of the training images and their groups, for a file that is shipped."""
        return replace(self, preprocessing=self.preprocessing.ungrouped(), seen=UNKNOWN)

    def to_dict(self) -> dict[str, Any]:
        """Return the entries that a model's files hold."""
        reads = self.preprocessing
        entries: dict[str, Any] = {
            "classes": reads.classes,
            "resize": "stretch" if reads.stretches else "crop",
            "crop_fraction": reads.crop_fraction or 1,
        }
        rules = {name: getattr(reads, name) for name in TRAINING_RULES}
        entries |= {name: rule for name, rule in rules.items() if rule is not None}
        if not reads.eight_bits:
            entries["pixel_range"] = reads.pixel_range
        if self.seen is not None:
            entries["seen"] = self.seen.to_dict()
        if self.calibration:
            entries["calibration"] = asdict(self.calibration)
        return entries


def read_card(description: Mapping[str, Any]) -> ModelCard:
    """Read the card among the entries of a model's file."""
    try:
        pixel_range, seen = description.get("pixel_range"), description.get("seen")
        preprocessing = Preprocessing(
            classes=distinct(description["classes"]),
            stretches=description.get("resize") == "stretch",
            crop_fraction=description["crop_fraction"],
            pixel_range=(pixel_range[0], pixel_range[1]) if pixel_range else None,
            eight_bits="pixel_range" not in description,  # later ones record that they have none
            **{name: description.get(name) for name in TRAINING_RULES},
        )
        calibration = description.get("calibration")
        if calibration is not None:
            temperature, stored = calibration["temperature"], calibration["answered"]
            rows = [Answered(float(t), int(n), int(r), float(p)) for t, n, r, p in stored]
            tested = [(int(images), int(right)) for images, right in calibration.get("tested", ())]
            if tested and len(tested) != len(rows):
                raise ValueError("its calibration and its test have different thresholds")
            calibration = Calibration(float(temperature), rows, tested)
        return ModelCard(preprocessing, calibration, None if seen is None else read_seen(seen))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"its description of the model is damaged ({error}).") from error


def unnamed_card(classes: int) -> ModelCard:
    """Return the card of a net of whose classes and past nothing is known."""
    return ModelCard(preprocessing=Preprocessing(classes=tuple(map(str, range(classes)))))


@dataclass(frozen=True)
class Model:
    """A net with its card."""

    net: Classifier
    card: ModelCard
    file: Path | None = None  # where it was read from
    trained: bool = True  # else its weights are random

    def statistics(self) -> Statistics:
        """Return the means and deviations that it normalises with."""
        mean, std = (self.net.stored_part().get_buffer(name) for name in ("mean", "std"))
        return tuple(mean.flatten().tolist()), tuple(std.flatten().tolist())

    def preprocessing(self) -> Preprocessing:
        """Return how it reads images, at the size that its net takes."""
        return self.card.preprocessing.at(self.net.architecture.input)


def _tensors(net: Classifier) -> dict[str, Tensor]:
    """Return the weights without the auxiliary head's, since that only serves training."""
    return {
        name: tensor.cpu().contiguous().clone()  # safetensors refuses weights that are tied
        for name, tensor in net.stored_part().state_dict().items()
        if not name.startswith("auxiliary.")
    }


def fingerprint(net: Classifier) -> str:
    """Return a short name for a net's weights, which all the files made from them share."""
    return hashlib.sha256(safetensors.torch.save(_tensors(net))).hexdigest()[:16]


def describe(model: Model) -> dict[str, Any]:
    """Return the entries that a model file or an ONNX file carries besides the weights."""
    # A digit, so that a file is as large before its training as after.
    of_weights = {TRAINED: int(model.trained), FINGERPRINT: fingerprint(model.net)}
    return model.net.architecture.to_dict() | model.card.to_dict() | of_weights


def write_model(model: Model, path: PathLike) -> Path:
    """Write a model file."""
    return write_atomically(
        path, safetensors.torch.save(_tensors(model.net), pack(describe(model)))
    )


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


def note_origin(model: Model) -> None:
    """Note in the cache where a model lies, so that its ONNX files find its record of images."""
    if model.file:
        with suppress(UserError, OSError):  # a home folder may be read-only
            write_atomically(
                cache_folder() / ORIGINS / fingerprint(model.net), os.fsencode(model.file.resolve())
            )


def origin_of(file: Path, weights: str) -> Path | None:
    """Find the model file with the fingerprint `weights`: beside an ONNX file, or by the cache."""
    note = cache_folder() / ORIGINS / Path(weights).name
    places = [file.parent, os.fsdecode(note.read_bytes())] if note.is_file() else [file.parent]
    for place in places:
        with suppress(UserError, OSError):
            origin = find_model_file(place)
            if origin and fingerprint(read_model_file(origin).net) == weights:
                return origin
    return None


def read_model_file(path: Path) -> Model:
    """Read a model onto the CPU, in evaluation mode."""
    with within(path):
        entries = read_description(path)
        kind = next((kind for kind in ARCHITECTURES if kind in entries), None)
        if kind is None:
            raise UserError(
                f"its description is damaged: it has none of {', '.join(ARCHITECTURES)}."
            )
        try:
            architecture = ARCHITECTURES[kind](entries)
        except (KeyError, TypeError) as error:
            raise UserError(f"its description of the network is damaged ({error}).") from error
        net = architecture.build()
        try:
            net.stored_part().load_state_dict(safetensors.torch.load_file(path))
        except RuntimeError as error:
            raise UserError("its weights do not fit the network that it describes.") from error
        card = read_card(entries)
    net.stored_card = card.to_dict()
    return Model(net.eval(), card, path)
