"""NAS-Bench-201's frame. Its cells read only the cell before them, and its reductions are fixed."""

from acatool.plan.frame import Frame, Slot, reduces_at
from acatool.plan.layers import Branches, Conv, Halve, Layers, LinearHead, Norm, Relu, block
from acatool.plan.shape import Shape


def _residual_reduction(inputs: int) -> Layers:
    outputs = 2 * inputs
    halving = (Relu(), Conv(inputs, outputs, (3, 3), (2, 2)), Norm(outputs))
    residual = (*halving, Relu(), Conv(outputs, outputs, (3, 3)), Norm(outputs))
    shortcut = (Halve("average"), Conv(inputs, outputs))
    return (Branches((residual, shortcut)),)


def nb201_frame(shape: Shape) -> Frame:
    """The reductions count among its `cells`, so 17 are the benchmark's three stages of five."""
    layers = (Conv(shape.input.channels, shape.channels, (3, 3)), Norm(shape.channels))
    stem = block(layers, shape.input)
    older = newer = stem.output
    slots = []
    for index in range(shape.cells):
        reduces = reduces_at(index, shape.cells)
        of_newer = block(_residual_reduction(newer.channels) if reduces else (), newer)
        slots.append(Slot(reduces, (block((), older), of_newer), of_newer.output, is_fixed=reduces))
        older, newer = newer, of_newer.output
    head = block((LinearHead(newer.channels, shape.classes, normalised=True),), newer)
    return Frame((stem, block((), stem.output)), tuple(slots), head)
