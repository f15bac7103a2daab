"""How images become a net's input: their size, their colours and the scale of their values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from acatool.console import warn
from acatool.data.hints import Hints
from acatool.plan.layers import Size

PixelRange = tuple[float, float]  # the values that become 0 and 1
USUAL_RANGES = ((0, 1), (0, 255))
BULK = (1, 99)  # the percentiles that a few wild pixels cannot move
MOST_CROPPED = 0.35  # of an image, without a warning. A square of a 3:2 photo loses a third.
CRUSHED = 50  # times the bulk's span
OVERSHOOT = 0.05  # resampling and noise push values a little past black and white


@dataclass(frozen=True, kw_only=True)
class DataRules:
    """How data is read and split. A stored run keeps those that it began with."""

    held_out_by: Literal["pixels", "storage", "place"] = "pixels"
    usual_names_only: bool = False  # for splits
    eight_bits: bool = False  # deeper images are cut to bytes
    infers_tables: bool = True  # finds them in folders, splits by values, and NA as no label
    labels_from_zero: bool = False  # where they might as well count from 1


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What is left open follows from the training images."""

    sides: tuple[int, int] | None = None
    channels: int | None = None
    crop_fraction: float | None = None
    pixel_range: PixelRange | None = None  # for values that are not bytes
    for_testing: bool = False  # then every image is prepared as for a prediction
    rules: DataRules = field(default_factory=DataRules)
    on_unreadable: Callable[[str, str], None] | None = None  # else such a file is refused
    hints: Hints = field(default_factory=Hints)


def _fitting_range(least: float, most: float, whole: bool) -> PixelRange:
    for _, white in USUAL_RANGES:
        inside = -OVERSHOOT * white <= least and most <= (1 + OVERSHOOT) * white
        if inside and (whole or most >= white / 16):
            return 0, white
    if whole and least >= 0:  # as from a sensor of 10, 12 or 16 bits
        return 0, 2 ** math.ceil(math.log2(most + 1)) - 1
    return least, most if most > least else least + 1


def range_for(least: float, most: float, whole: bool, reading: Reading) -> PixelRange:
    """One scale for a whole set of values. A model's own wins, with a warning if it suits ill."""
    own, given = _fitting_range(least, most, whole), reading.pixel_range
    if given is None:
        if reading.for_testing and own not in USUAL_RANGES:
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


def warn_if_crushed(extremes: PixelRange, bulk: PixelRange, culprit: object) -> None:
    """One scale serves all images, so one wild value can flatten them all."""
    if extremes[1] - extremes[0] > CRUSHED * (bulk[1] - bulk[0]) > 0:
        warn(
            f"nearly all values lie from {_in_words(bulk)}, but with {culprit} they run from "
            f"{_in_words(extremes)}, which flattens every image. Replace marks for missing data."
        )


def warn_if_cropped(native: Size, size: Size) -> None:
    """Resizing keeps an image's centre, in the proportions of the new size."""
    stretch = (native.width / native.height) / (size.width / size.height)
    lost = 1 - min(stretch, 1 / stretch)
    if lost > MOST_CROPPED:
        height, width = round(size.height / stretch**0.5), round(size.width * stretch**0.5)
        warn(
            f"at {size.height}×{size.width}, {lost:.0%} of a typical image is cropped away. "
            f"--image-size {max(height, 1)}x{max(width, 1)} keeps the whole of it."
        )


def check_bytes_suit(reading: Reading) -> None:
    if reading.for_testing and reading.pixel_range and reading.pixel_range not in USUAL_RANGES:
        warn(
            f"these images have 8 bits, and the model trained on values from "
            f"{_in_words(reading.pixel_range)}. Black and white are taken for those two."
        )


def _in_words(limits: PixelRange) -> str:
    return f"{limits[0]:g} to {limits[1]:g}"
