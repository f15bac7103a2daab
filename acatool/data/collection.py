"""Labelled images as a source has them, before any split is made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from acatool.data.images import Images, Statistics
from acatool.data.reading import PixelRange, Reading
from acatool.plan.layers import Size

Opener = Callable[[], Images]  # on demand: a search never reads the test, nor `eval` the rest


class Outline(NamedTuple):
    """What is known of the training images before any is resized."""

    size: Size  # the median one
    images: int


@dataclass(frozen=True, kw_only=True)
class Collection:
    name: str  # what `--data` takes to open it again
    classes: tuple[str, ...]
    open_train: Opener  # all images, if the source has no splits
    open_validation: Opener | None = None
    open_test: Opener | None = None
    flip: bool | None = None  # whether a mirror image shows the same class, if that is known
    statistics: Statistics | None = None
    crop_fraction: float = 1  # of an image file, the centre that evaluation sees
    pixel_range: PixelRange | None = None  # if its values are not bytes
    published: bool = False  # then it never changes, and its figures are compared with others'
    changeable: bool = False  # its images differ each time, so they cannot be known again
    of_files: Outline | None = None
    reopen: "Callable[[Reading], Collection] | None" = None  # without checking its files again

    def outline(self) -> Outline:
        return self.of_files or Outline(self.open_train().size, len(self.open_train()))

    def own_test(self) -> tuple[str, Opener] | None:
        """Without a test split, val serves, as on ImageNet."""
        if self.open_test:
            return "test", self.open_test
        return ("val", self.open_validation) if self.open_validation else None
