"""How images become a net's input: their size, their colours and the scale of their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from acatool.console import warn
from acatool.plan.layers import Size

PixelRange = tuple[float, float]  # the values that become 0 and 1
USUAL_RANGES = ((0, 1), (0, 255))
BULK = (1, 99)  # the percentiles that a few wild pixels cannot move
MOST_CROPPED = 0.35  # of an image, without a warning. A square of a 3:2 photo loses a third.
CRUSHED = 50  # times the bulk's span
OVERSHOOT = 0.05  # resampling and noise push values a little past black and white


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a model reads images. What is left open is worked out from the training images."""

    sides: tuple[int, int] | None = None  # height and width
    channels: int | None = None
    crop_fraction: float | None = None  # of an image file, the centre that evaluation sees
    pixel_range: PixelRange | None = None  # of values that are not bytes
    eight_bits: bool = False  # deeper images are cut to bytes, as the oldest models need
    classes: tuple[str, ...] = ()  # in the order of the logits
    flip: bool | None = None  # whether a mirror image shows the same class
    group_column: str | None = None  # of a table
    group_by: str | None = None  # a regular expression, searched in each path

    def at(self, size: Size) -> "Preprocessing":
        """Return the same for images of this size and these channels."""
        return replace(self, sides=(size.height, size.width), channels=size.channels)

    def size_for(self, native: Size) -> Size:
        """Return the size that images of the `native` size are brought to."""
        sides = self.sides or (native.height, native.width)
        return Size(self.channels or native.channels, *sides)


class DeepValues(NamedTuple):
    """The spread of values that are not bytes, in one image or in one array of images."""

    extremes: PixelRange
    bulk: PixelRange
    whole: bool  # whether they are integers
    wildest: str  # the image to blame for the extremes


def _spanning(ranges: Sequence[PixelRange]) -> PixelRange:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _fitting_range(least: float, most: float, whole: bool) -> PixelRange:
    for _, white in USUAL_RANGES:
        inside = -OVERSHOOT * white <= least and most <= (1 + OVERSHOOT) * white
        if inside and (whole or most >= white / 16):
            return 0, white
    if whole and least >= 0:  # as from a sensor of 10, 12 or 16 bits
        return 0, 2 ** math.ceil(math.log2(most + 1)) - 1
    return least, most if most > least else least + 1


def range_for(
    deep: Sequence[DeepValues], given: PixelRange | None, for_testing: bool
) -> PixelRange | None:
    """Choose one scale for all deep values. A `given` one wins, with a warning if it suits ill."""
    if not deep:
        if for_testing and given and given not in USUAL_RANGES:
            warn(
                f"these images have 8 bits, and the model trained on values from "
                f"{_in_words(given)}. Black and white are taken for those two."
            )
        return given
    least, most = _spanning([each.extremes for each in deep])
    whole = all(each.whole for each in deep)
    own = _fitting_range(least, most, whole)
    if given is None:
        low, high = _spanning([each.bulk for each in deep])
        if most - least > CRUSHED * (high - low) > 0:
            culprit = max(deep, key=lambda each: each.extremes[1] - each.extremes[0]).wildest
            warn(
                f"nearly all values lie from {_in_words((low, high))}, but with {culprit} they run "
                f"from {_in_words((least, most))}, which flattens every image. Replace marks for "
                "missing data."
            )
        if for_testing and own not in USUAL_RANGES:
            warn(f"the model trained on 8-bit images. These are scaled from {_in_words(own)}.")
        return own
    is_one_bit = whole and own == (0, 1)  # or just very dark
    if given in USUAL_RANGES and own in USUAL_RANGES and not is_one_bit:
        return own  # plain pixels, stored one way or the other
    black, white = given
    span = white - black
    if least < black - span / 2 or most > white + span / 2 or most - least < span / 100:
        warn(
            f"these images run from {_in_words((least, most))}, and the model's scale from "
            f"{_in_words(given)}. Store them as its training images were stored."
        )
    return given


def warn_if_cropped(native: Size, size: Size) -> None:
    """Warn if resizing, which keeps an image's centre, loses much of it."""
    stretch = (native.width / native.height) / (size.width / size.height)
    lost = 1 - min(stretch, 1 / stretch)
    if lost > MOST_CROPPED:
        height, width = round(size.height / stretch**0.5), round(size.width * stretch**0.5)
        warn(
            f"at {size.height}×{size.width}, {lost:.0%} of a typical image is cropped away. "
            f"--image-size {max(height, 1)}x{max(width, 1)} keeps the whole of it."
        )


def _in_words(limits: PixelRange) -> str:
    return f"{limits[0]:g} to {limits[1]:g}"
