"""Labelled images as a source has them, before any split is made."""

from collections.abc import Callable
from dataclasses import dataclass

from acatool.data.images import Images, Statistics
from acatool.data.reading import PixelRange

Opener = Callable[[], Images]  # on demand: a search never reads the test, nor `eval` the rest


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

    def own_test(self) -> tuple[str, Opener] | None:
        """Without a test split, val serves, as on ImageNet."""
        if self.open_test:
            return "test", self.open_test
        return ("val", self.open_validation) if self.open_validation else None
