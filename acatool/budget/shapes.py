"""Choosing the image size, the stem, the depth and the width that suit a cost.

A formula ranks the shapes, because brief trainings overrate small images and early downsampling.
A net is taken to lose accuracy for each thing that it has too little of, in inverse proportion:
its width, the side of its first cells, the side of its images, and its depth.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, NamedTuple

from acatool.budget.fitting import counted
from acatool.config.budget import Budget, Footprint
from acatool.genotype.model import Genotype
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan
from acatool.plan.shape import COMPACT, STEM_STRIDES, Shape, make_shape

SIDES = (16, 24, 32, 48, 64, 96, 128, 160, 224)
DEPTHS = (2, 3, 6)
MOST_CHANNELS = 96  # unless the user allows more. A loose budget should not take days to fill.
BLOCK = 16  # the channels that onnxruntime and the CPU kernel work on at once
# The formula's weights, where the width's is 1. With half the first, images of 32 pixels would
# get a stem of stride 4, whose training stalls.
FIRST_CELLS_WEIGHT, IMAGE_WEIGHT, DEPTH_WEIGHT = 0.7, 1.2, 0.025
FINE_CHANNELS, COARSE_STEP = 32, 4  # above the first, widths are tried in steps of the second
BYTES_A_PARAMETER = {"fp32": 4, "fp16": 2, "int8": 1}
LEAST_FIRST_SIDE = 6  # in the first cells, which two reductions follow
LARGE_SIDE = 160  # from here, an image may have a stem of stride 8 and not just 4
FIRST_MACS, TIMING_ROUNDS = 5e6, 3  # the first net whose training is timed, and how many may be


class Costed(NamedTuple):
    """A shape, with about the multiply-adds that a genotype takes in it."""

    shape: Shape
    macs: float


def _side(size: Size) -> float:
    return math.sqrt(size.height * size.width)


def penalty(shape: Shape) -> float:
    """Return the formula's guess at the accuracy that a shape loses. The lowest is the best."""
    width = geometric_mean(shape.width(stage) / 2**stage for stage in range(3))
    side = _side(shape.input)
    first_side = side / (shape.stem or 1)
    of_sides = FIRST_CELLS_WEIGHT / first_side + IMAGE_WEIGHT / side
    return 1 / width + of_sides + DEPTH_WEIGHT / shape.cells


def image_sizes(native: Size) -> list[Size]:
    """Return the sizes to choose from. They keep the images' proportions, and enlarge none."""
    sizes = [native] if _side(native) <= SIDES[-1] else []
    for side in SIDES:
        block = 16 if side >= 96 else 8 if side >= 32 else 4  # so that the halvings come out even
        scale = side / _side(native)
        height, width = (max(round(scale * each / block), 1) * block for each in native[1:])
        if scale <= 1 and height <= native.height and width <= native.width:
            sizes.append(Size(native.channels, height, width))
    return list(dict.fromkeys(sizes)) or [native]


def _stems(size: Size) -> list[int]:
    largest = 8 if _side(size) >= LARGE_SIDE else 4
    stems = [each for each in STEM_STRIDES if each <= largest]
    return [each for each in stems if each == 1 or _side(size) / each >= LEAST_FIRST_SIDE]


def _alignment(base: Shape, budget: Budget) -> int:
    """Align the widths to blocks, which run fastest, unless a count has no room for two blocks."""
    if budget.needs_file or not budget.limits:
        return BLOCK
    in_blocks = replace(base, align=BLOCK, channels=2 * BLOCK, cells=DEPTHS[0])
    has_room = budget.share(counted(make_plan(load_shipped(RESIDUAL), in_blocks))) <= 1
    return BLOCK if has_room and base.layout == COMPACT else 1


def shapes_within(
    budget: Budget, sizes: Sequence[Size], classes: int, fixed: Mapping[str, Any]
) -> list[Shape]:
    """Return every image size, stem and depth to choose from, each at the most channels allowed.

    What the user has `fixed` stays so.
    """
    free = {"channels": MOST_CHANNELS, "padded": not budget.limits_counts}  # zeros would count
    base = make_shape({"input": sizes[0], "classes": classes, **free}, fixed)
    if "align" not in fixed:
        base = replace(base, align=_alignment(base, budget))
    has_free_stem = base.layout == COMPACT and "stem" not in fixed
    return [
        replace(base, input=size, stem=stem, cells=cells)
        for size in sizes
        for stem in (_stems(size) if has_free_stem else [base.stem])
        for cells in ([base.cells] if "cells" in fixed else DEPTHS)
    ]


def smallest(shapes: Sequence[Shape], fixed: Mapping[str, Any]) -> Shape:
    """Return the cheapest of the shapes, with one cell unless the user has fixed the depth."""
    least = min(shapes, key=lambda shape: (_side(shape.input) / (shape.stem or 1), shape.input))
    return least if "cells" in fixed else replace(least, cells=1)


def _narrower(widest: Shape) -> Iterable[Shape]:
    """Return a shape at each number of channels that gives other widths than the one before."""
    tried = [*range(1, FINE_CHANNELS), *range(FINE_CHANNELS, widest.channels, COARSE_STEP)]
    shapes = [
        replace(widest, channels=channels) for channels in tried if channels < widest.channels
    ]
    return {tuple(map(shape.width, range(3))): shape for shape in [*shapes, widest]}.values()


def _within_counts(genotype: Genotype, shapes: Iterable[Shape], budget: Budget) -> Iterator[Costed]:
    planned: dict[tuple[int | None, int, int], Plan] = {}
    for widest in shapes:
        for shape in _narrower(widest):
            # A net is planned at one image size only, since its multiply-adds grow with the area.
            key = shape.stem, shape.cells, shape.channels
            if key not in planned:
                planned[key] = make_plan(genotype, shape)
            cost, size = planned[key].cost, planned[key].shape.input
            macs = cost.macs * math.prod(shape.input) / math.prod(size)
            file_bytes = cost.parameters * BYTES_A_PARAMETER[budget.precision]
            if budget.share(Footprint(cost.parameters, int(macs), None, file_bytes)) <= 1:
                yield Costed(shape, macs)


def best_at_each_cost(genotype: Genotype, shapes: Iterable[Shape], budget: Budget) -> list[Costed]:
    """Return, from the cheapest up, each shape whose penalty is lower than all cheaper ones'."""
    best: list[Costed] = []
    allowed = _within_counts(genotype, shapes, budget)
    for each in sorted(allowed, key=lambda each: (each.macs, penalty(each.shape))):
        if not best or penalty(each.shape) < penalty(best[-1].shape):
            best.append(each)
    return best


def largest_that_fits(nets: Sequence[Costed], fits: Callable[[Shape], bool]) -> Costed | None:
    """Find the last of the nets that fits, by bisection, since each test may time a file."""
    if nets and fits(nets[-1].shape):
        return nets[-1]
    count = bisect_left(nets[:-1], True, key=lambda net: not fits(net.shape))
    return nets[count - 1] if count else None


def largest_that_trains_in_time(
    nets: Sequence[Costed],
    fits: Callable[[Shape], bool],
    seconds_per_image: Callable[[Shape], float],
    slowest: float,
) -> Costed | None:
    """Find the last of the nets that fits, and that trains in `slowest` seconds an image.

    Each round predicts the speeds from that of the round before's choice, so that no net is
    timed that is far too large.
    """

    def up_to(macs: float) -> Sequence[Costed]:
        return [each for each in nets if each.macs <= macs] or nets[:1]

    if not nets:
        return None
    best = up_to(FIRST_MACS)[-1]
    for _ in range(TIMING_ROUNDS):
        affordable = up_to(best.macs * slowest / seconds_per_image(best.shape))
        fitting = largest_that_fits(affordable, fits)
        if fitting is None:
            return None
        if fitting != affordable[-1]:  # the budget bars all larger ones
            nets = up_to(fitting.macs)
        best = fitting
    return best
