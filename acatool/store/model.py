"""The one kind of model: a net of any sort, with what it takes to use it on images."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from acatool.data.images import Statistics
from acatool.data.names import distinct
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import UNKNOWN, SeenImages, read_seen
from acatool.errors import UserError
from acatool.nets.classifier import Classifier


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


def read_calibration(stored: Mapping[str, Any]) -> Calibration:
    """Read a calibration as a model's file has it."""
    rows = [Answered(float(t), int(n), int(r), float(p)) for t, n, r, p in stored["answered"]]
    return Calibration(float(stored["temperature"]), rows)


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What a model's files say of it, besides its net."""

    preprocessing: Preprocessing  # the files have the size in the net's shape, and no flip or group
    calibration: Calibration | None = None
    seen: SeenImages | None = UNKNOWN  # None if its file has no record; it may be worked out

    @property
    def classes(self) -> tuple[str, ...]:
        return self.preprocessing.classes

    def with_classes(self, classes: tuple[str, ...]) -> "ModelCard":
        """Return the card with other names for the classes."""
        return replace(self, preprocessing=replace(self.preprocessing, classes=classes))

    def for_deployment(self) -> "ModelCard":
        """Drop the record of the images that were held out, which only further training needs."""
        if self.seen is None:
            return self
        return replace(self, seen=SeenImages(self.seen.trained, complete=self.seen.complete))

    def to_dict(self) -> dict[str, Any]:
        """Return the entries that a model's files hold."""
        reads = self.preprocessing
        entries: dict[str, Any] = {
            "classes": reads.classes,
            "crop_fraction": reads.crop_fraction or 1,
        }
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
            crop_fraction=description["crop_fraction"],
            pixel_range=(pixel_range[0], pixel_range[1]) if pixel_range else None,
            eight_bits="pixel_range" not in description,  # later ones record that they have none
        )
        is_calibrated = "calibration" in description
        return ModelCard(
            preprocessing=preprocessing,
            seen=None if seen is None else read_seen(seen),
            calibration=read_calibration(description["calibration"]) if is_calibrated else None,
        )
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
