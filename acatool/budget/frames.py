"""The image size, stem and depth that suit a cost, chosen without any training.

Short trainings flatter small images and hasty stems, so a race ranks frames badly. A net is instead
taken to lose accuracy for each thing that it has too little of, in inverse proportion: its width,
the side of its first cells, the side of its images, and its depth.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from statistics import geometric_mean
from typing import Any, NamedTuple

from acatool.budget.stages import DEPTHS
from acatool.config.budget import Budget, Footprint
from acatool.genotype.model import Genotype
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan
from acatool.plan.shape import COMPACT, STEM_STRIDES, Shape

SIDES = (16, 24, 32, 48, 64, 96, 128, 160, 224)
# Beside the width's 1. With half that weight on the map, 32 pixels get a stem of 4, which stalls.
OF_MAP, OF_IMAGE, OF_DEPTH = 0.7, 1.2, 0.025
FINE_CHANNELS, COARSE_STEP = 32, 4  # above the first, widths are tried in steps of the second
BYTES_A_PARAMETER = {"fp32": 4, "fp16": 2, "int8": 1}
LEAST_MAP = 6  # pixels a side in the first cells, which two reductions follow
LARGEST_STEM, LEAST_SIDE_BEYOND = 4, 160  # a stem of 8 is for large images


def _side(size: Size) -> float:
    return math.sqrt(size.height * size.width)


def shortage(shape: Shape) -> float:
    """The lower, the better."""
    width = geometric_mean(shape.width(stage) / 2**stage for stage in range(3))
    side = _side(shape.input)
    first_cells = side / (shape.stem or 1)
    return 1 / width + OF_MAP / first_cells + OF_IMAGE / side + OF_DEPTH / shape.cells


def image_sizes(native: Size) -> list[Size]:
    """In the images' own proportions, so that nothing is cropped away. None is enlarged."""
    sizes = [native] if _side(native) <= SIDES[-1] else []
    for side in SIDES:
        block = 16 if side >= 96 else 8 if side >= 32 else 4  # so that the halvings come out even
        scale = side / _side(native)
        height, width = (max(round(scale * each / block), 1) * block for each in native[1:])
        if scale <= 1 and height <= native.height and width <= native.width:
            sizes.append(Size(native.channels, height, width))
    return list(dict.fromkeys(sizes)) or [native]


def _stems(size: Size) -> list[int]:
    largest = LARGEST_STEM * (2 if _side(size) >= LEAST_SIDE_BEYOND else 1)
    stems = [each for each in STEM_STRIDES if each <= largest]
    return [each for each in stems if each == 1 or _side(size) / each >= LEAST_MAP]


def all_frames(base: Shape, sizes: Sequence[Size], fixed: Mapping[str, Any]) -> Iterator[Shape]:
    """What the user has `fixed` stays so."""
    has_free_stem = base.layout == COMPACT and "stem" not in fixed
    for size in sizes:
        for stem in _stems(size) if has_free_stem else [base.stem]:
            for cells in [base.cells] if "cells" in fixed else DEPTHS:
                yield replace(base, input=size, stem=stem, cells=cells)


class Framed(NamedTuple):
    shape: Shape
    macs: float  # about


def _widths(frame: Shape, most_channels: int) -> Iterable[Shape]:
    """Each that gives other stages than the one before."""
    tried = [
        *range(1, FINE_CHANNELS),
        *range(FINE_CHANNELS, most_channels, COARSE_STEP),
        most_channels,
    ]
    shapes = (replace(frame, channels=channels) for channels in tried if channels <= most_channels)
    return {tuple(map(shape.width, range(3))): shape for shape in shapes}.values()


def _within_counts(
    genotype: Genotype, frames: Iterable[Shape], most_channels: int, budget: Budget
) -> Iterator[Framed]:
    """A net is planned at one image size only, since its multiply-adds grow with the area."""
    planned: dict[tuple[int | None, int, int], Plan] = {}
    for frame in frames:
        for shape in _widths(frame, most_channels):
            key = shape.stem, shape.cells, shape.channels
            plan = planned[key] = planned.get(key) or make_plan(genotype, shape)
            macs = plan.cost.macs * prod(shape.input) / prod(plan.shape.input)
            file_bytes = plan.cost.parameters * BYTES_A_PARAMETER[budget.precision]
            if budget.load(Footprint(plan.cost.parameters, int(macs), None, file_bytes)) <= 1:
                yield Framed(shape, macs)


def best_at_each_cost(
    genotype: Genotype, frames: Iterable[Shape], most_channels: int, budget: Budget
) -> list[Framed]:
    """From the cheapest up. Each has less shortage than all that take fewer multiply-adds."""
    best: list[Framed] = []
    allowed = _within_counts(genotype, frames, most_channels, budget)
    for each in sorted(allowed, key=lambda each: (each.macs, shortage(each.shape))):
        if not best or shortage(each.shape) < shortage(best[-1].shape):
            best.append(each)
    return best


def largest_that_fits(nets: Sequence[Framed], fits: Callable[[Shape], bool]) -> Framed | None:
    """By bisection, since each test may time a file."""
    if nets and fits(nets[-1].shape):
        return nets[-1]
    count = bisect_left(nets[:-1], True, key=lambda net: not fits(net.shape))
    return nets[count - 1] if count else None
