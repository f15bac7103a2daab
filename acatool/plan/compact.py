"""The compact frame: what runs fast in a real runtime, and learns in a few epochs.

Beside DARTS's, it has no layer that the sizes do not call for. An input that already fits passes
as it is, and one that no edge reads is left out. So a residual net is just a genotype in it.
"""

from collections.abc import Collection, Mapping
from math import log2

from acatool.plan.frame import Frame, Slot, reduces_at
from acatool.plan.layers import Block, Conv, Halve, Layers, LinearHead, Norm, Relu, Size, block
from acatool.plan.operations import projection
from acatool.plan.shape import Shape


def _transition(inputs: int, outputs: int) -> Layers:
    """Pooling after the convolution costs four times a stride, and learns far more."""
    return (Relu(), Conv(inputs, outputs, (3, 3)), Halve(), Norm(outputs))


def _stem(shape: Shape) -> Block:
    """The last halving is a transition, and any before it are strided convolutions."""
    halvings, width = int(log2(shape.stem or 1)), shape.input.channels
    if not halvings:
        return block((Conv(width, shape.width(0), (3, 3)), Norm(shape.width(0))), shape.input)
    strides = [2] * (halvings - 1) or [1]
    layers: Layers = ()
    for place, stride in enumerate(strides):
        wider = shape.width(place - len(strides))
        layers += (Relu(),) if layers else ()
        layers += (Conv(width, wider, (3, 3), (stride, stride)), Norm(wider))
        width = wider
    return block(layers + _transition(width, shape.width(0)), shape.input)


def _adapter(size: Size, width: int, halvings: int = 0) -> Block:
    if not halvings and size.channels == width:
        return block((), size)
    return block((Halve(),) * halvings + projection(size.channels, width), size)


def compact_frame(
    shape: Shape, outputs: Mapping[str, int], reading_older: Collection[str]
) -> Frame:
    """Each kind of cell joins some `outputs`, and some kinds read the cell before the last."""
    stem = _stem(shape)
    older = newer = stem.output
    reductions, follows_reduction, slots = 0, False, []
    for index in range(shape.cells):
        reduces = reduces_at(index, shape.cells)
        kind = "reduce" if reduces else "normal"
        reductions += reduces
        width = shape.width(reductions)
        of_newer = _adapter(newer, width)
        if reduces:
            of_newer = block(_transition(newer.channels, width), newer)
        of_older = block((), older)
        if kind in reading_older:
            of_older = _adapter(older, width, halvings=reduces + follows_reduction)
        output = of_newer.output.with_channels(width * outputs[kind])
        slots.append(Slot(reduces, (of_older, of_newer), output))
        older, newer, follows_reduction = newer, output, reduces
    head = LinearHead(newer.channels, shape.classes, by_maximum=True)
    return Frame((stem, block((), stem.output)), tuple(slots), block((head,), newer))
