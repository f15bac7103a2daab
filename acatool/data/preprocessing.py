"""How images become a net's input: their size, their colours and the scale of their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from acatool.errors import UserError
from acatool.plan.layers import Size

PixelRange = tuple[float, float]  # the values that become 0 and 1
USUAL_RANGES = ((0, 1), (0, 255))
SIXTEEN_BITS = (0, 65535)
LEVELS = 101  # the quantiles that stand for the distinct values of an image or an array
WILD = 4  # a value is wild if it lies so many times the others' span away from them
LEEWAY = 0.5  # scaled values are clipped so far below 0 and above 1
OVERSHOOT = 0.05  # resampling and noise push values a little past black and white


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How a model reads images. What is left open is worked out from the training images."""

    sides: tuple[int, int] | None = None  # height and width
    channels: int | None = None
    stretches: bool = True  # the whole image to that size; else its centre keeps its proportions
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

    def ungrouped(self) -> "Preprocessing":
        """Return the same without its rule for groups."""
        return replace(self, group_column=None, group_by=None)

    def size_for(self, native: Size) -> Size:
        """Return the size that images of the `native` size are brought to."""
        sides = self.sides or (native.height, native.width)
        return Size(self.channels or native.channels, *sides)


class DeepValues(NamedTuple):
    """The spread of values that are not bytes, in one image or in one array of images."""

    levels: tuple[float, ...]  # quantiles of its distinct values, from the least to the greatest
    whole: bool  # whether they are integers


def deep_values(values: NDArray[Any]) -> DeepValues:
    """Describe some values. A mark for missing data counts once, however often it occurs."""
    levels = np.quantile(np.unique(values), np.linspace(0, 1, LEVELS), method="nearest")
    return DeepValues(tuple(np.unique(levels).astype(float).tolist()), values.dtype.kind != "f")


def _tame_extremes(deep: Sequence[DeepValues]) -> PixelRange:
    """Return the least and the greatest value, apart from hot pixels and marks for missing data."""
    levels = np.unique(np.concatenate([each.levels for each in deep]))
    outer = max(len(levels) // 50, 1)
    if len(levels) > 3:
        low, high = levels[outer], levels[-1 - outer]
        levels = levels[abs(levels - levels.clip(low, high)) <= WILD * (high - low)]
    return float(levels[0]), float(levels[-1])


def _fitting_range(least: float, most: float, whole: bool) -> PixelRange:
    for _, white in USUAL_RANGES:
        inside = -OVERSHOOT * white <= least and most <= (1 + OVERSHOOT) * white
        if inside and (whole or most >= white / 16):
            return 0, white
    if whole and least >= 0:  # as from a sensor of 10, 12 or 16 bits
        return 0, 2 ** math.ceil(math.log2(most + 1)) - 1
    return least, most if most > least else least + 1


def _other_scale(these: str, trained: str) -> UserError:
    return UserError(
        f"these images have {these}, and the model was trained on {trained}. "
        "Store them as its training images were stored."
    )


def range_for(
    deep: Sequence[DeepValues], given: PixelRange | None, for_testing: bool
) -> PixelRange | None:
    """Choose one scale for all deep values. Images that do not suit a `given` one are refused."""
    if not deep:
        if for_testing and given and given not in (*USUAL_RANGES, SIXTEEN_BITS):
            raise _other_scale("8 bits", _in_words(given))
        return given
    least, most = _tame_extremes(deep)
    whole = all(each.whole for each in deep)
    own = _fitting_range(least, most, whole)
    if given is None:
        if for_testing and own not in (*USUAL_RANGES, SIXTEEN_BITS):
            raise _other_scale(_in_words((least, most)), "8-bit images")
        return own
    is_one_bit = whole and own == (0, 1)  # or just very dark
    if given in USUAL_RANGES and own in USUAL_RANGES and not is_one_bit:
        return own  # plain pixels, stored one way or the other
    black, white = given
    span = white - black
    is_beyond = least < black - LEEWAY * span or most > white + LEEWAY * span
    if is_beyond or (not whole and 0 < most - least < span / 100 and own in USUAL_RANGES):
        raise _other_scale(_in_words((least, most)), _in_words(given))
    return given


def _in_words(limits: PixelRange) -> str:
    return f"values from {limits[0]:g} to {limits[1]:g}"
