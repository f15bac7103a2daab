"""The one kind of model: a net of any sort, with what it takes to use it on images."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from acatool.data.images import Statistics
from acatool.data.names import distinct
from acatool.data.reading import DataRules, PixelRange, Reading
from acatool.data.seen import UNKNOWN, SeenImages, read_seen
from acatool.errors import UserError
from acatool.evaluation.calibration import Calibration, read_calibration
from acatool.nets.classifier import Classifier
from acatool.plan.layers import Size


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What a model's files say of it, besides its net."""

    classes: tuple[str, ...]
    crop_fraction: float = 1  # of an image file, the centre that the net is shown
    pixel_range: PixelRange | None = None  # of images that have more than 8 bits
    eight_bits: bool = False  # it records no `pixel_range`, not even that it has none
    calibration: Calibration | None = None
    seen: SeenImages | None = UNKNOWN  # None if its file has no record; it may be worked out

    def reading(self, size: Size) -> Reading:
        """How to prepare images for it."""
        return Reading(
            sides=(size.height, size.width),
            channels=size.channels,
            crop_fraction=self.crop_fraction,
            pixel_range=self.pixel_range,
            for_testing=True,
            rules=DataRules(eight_bits=self.eight_bits),
        )

    def for_deployment(self) -> "ModelCard":
        """Only further training needs the images that were held out."""
        if self.seen is None:
            return self
        return replace(self, seen=SeenImages(self.seen.trained, complete=self.seen.complete))

    def to_dict(self) -> dict[str, Any]:
        entries: dict[str, Any] = {"classes": self.classes, "crop_fraction": self.crop_fraction}
        if not self.eight_bits:
            entries["pixel_range"] = self.pixel_range
        if self.seen is not None:
            entries["seen"] = self.seen.to_dict()
        if self.calibration:
            entries["calibration"] = asdict(self.calibration)
        return entries


def read_card(description: Mapping[str, Any]) -> ModelCard:
    try:
        seen, pixel_range = description.get("seen"), description.get("pixel_range")
        return ModelCard(
            classes=distinct(description["classes"]),
            crop_fraction=description["crop_fraction"],
            pixel_range=(pixel_range[0], pixel_range[1]) if pixel_range else None,
            eight_bits="pixel_range" not in description,
            seen=None if seen is None else read_seen(seen),
            calibration=read_calibration(description["calibration"])
            if "calibration" in description
            else None,
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"its description of the model is damaged ({error}).") from error


def unnamed_card(classes: int) -> ModelCard:
    """For a net of whose classes and past nothing is known."""
    return ModelCard(classes=tuple(map(str, range(classes))))


@dataclass(frozen=True)
class Model:
    net: Classifier
    card: ModelCard
    file: Path | None = None  # where it was read from
    trained: bool = True  # else its weights are random

    def description(self) -> dict[str, Any]:
        """What its files carry besides the weights."""
        return {**self.net.description(), "shape": self.net.shape.to_dict(), **self.card.to_dict()}

    def statistics(self) -> Statistics:
        """Those that it normalises with."""
        mean, std = (self.net.stored_part().get_buffer(name) for name in ("mean", "std"))
        return tuple(mean.flatten().tolist()), tuple(std.flatten().tolist())
