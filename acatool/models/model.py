"""The one kind of model: a net of any sort, with what it takes to use it on images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acatool.nets.classifier import Classifier


@dataclass(frozen=True)
class Model:
    net: Classifier
    classes: tuple[str, ...]
    crop_fraction: float = 1  # of an image file, the centre that the net is shown
    file: Path | None = None  # where it was read from

    def description(self) -> dict[str, Any]:
        """What its files carry besides the weights."""
        return {
            **self.net.description(),
            "shape": self.net.shape.to_dict(),
            "classes": self.classes,
            "crop_fraction": self.crop_fraction,
        }


def numbered_classes(count: int) -> tuple[str, ...]:
    """For a net whose classes have no names."""
    return tuple(map(str, range(count)))
