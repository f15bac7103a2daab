"""The macro-architecture: the skeleton that cells are stacked in, in each layout.

The target net and the super-net share it. `cifar` and `imagenet` are DARTS's layouts. `nb201` is
NAS-Bench-201's, whose fixed reductions count among its `cells`. `compact` has no layer that the
sizes do not call for: an input that already fits passes as it is, and one that no edge reads is
left out. So a residual net is just a genotype.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import log2

from acatool.genotype.model import INPUTS, NB201
from acatool.plan.layers import (
    Block,
    Branches,
    Conv,
    Halve,
    Layers,
    LinearHead,
    Norm,
    Relu,
    Size,
    Windows,
    block,
    factorized_reduce,
    projection,
)
from acatool.plan.shape import COMPACT, Shape

STEM_MULTIPLIER = 3


@dataclass(frozen=True)
class Slot:
    """A cell's place in the stack."""

    reduces: bool
    inputs: tuple[Block, Block]  # bring the two previous outputs to this cell's width and size
    output: Size
    strided: bool = False  # the edges from the inputs halve the image; else the inputs already do
    is_fixed: bool = False  # no cell stands here: its second input is its output

    @property
    def kind(self) -> str:
        """Return the kind of cell that stands here."""
        return "reduce" if self.reduces else "normal"

    @property
    def width(self) -> int:
        """Return the channels of each of the cell's states."""
        return self.inputs[1].output.channels

    def stride(self, source: int) -> int:
        """Return the stride of the edges from a state."""
        return 2 if self.strided and source < INPUTS else 1

    def size(self, state: int) -> Size:
        """Return the size of a state."""
        return self.inputs[1].output if state < INPUTS else self.output.with_channels(self.width)


@dataclass(frozen=True)
class Skeleton:
    """All of a network but its cells' edges."""

    stems: tuple[Block, Block]  # in sequence; their outputs are the first cell's two inputs
    slots: tuple[Slot, ...]
    head: Block

    @property
    def last_reduction(self) -> int:
        """Return the index of the slot that the auxiliary head reads."""
        return max(index for index, slot in enumerate(self.slots) if slot.reduces)


def _conv_norm(inputs: int, outputs: int, stride: int = 1) -> Layers:
    return (Conv(inputs, outputs, (3, 3), (stride, stride)), Norm(outputs))


def _transition(inputs: int, outputs: int) -> Layers:
    """Halve by pooling after the convolution: it costs four times a stride, and learns far more."""
    return (Relu(), Conv(inputs, outputs, (3, 3)), Halve(), Norm(outputs))


def _compact_stem(shape: Shape) -> Layers:
    """Halve last by a transition, and before that by strided convolutions."""
    halvings = int(log2(shape.stem or 1))
    width = shape.input.channels
    if not halvings:
        return _conv_norm(width, shape.width(0))
    strides = [2] * (halvings - 1) or [1]
    layers: Layers = ()
    for place, stride in enumerate(strides):
        wider = shape.width(place - len(strides))
        layers += (Relu(),) if layers else ()
        layers += _conv_norm(width, wider, stride)
        width = wider
    return layers + _transition(width, shape.width(0))


def _stems(shape: Shape, search: bool) -> tuple[Layers, Layers]:
    colours = shape.input.channels
    if shape.layout == COMPACT:
        return _compact_stem(shape), ()
    if shape.layout == NB201:
        return _conv_norm(colours, shape.channels), ()
    if shape.layout == "cifar":
        return _conv_norm(colours, STEM_MULTIPLIER * shape.channels), ()
    width = shape.channels * (STEM_MULTIPLIER if search else 1)
    half = max(width // 2, 1)
    first = (*_conv_norm(colours, half, 2), Relu(), *_conv_norm(half, width, 2))
    return first, (Relu(), *_conv_norm(width, width, 2))


def _adapter(size: Size, width: int, halvings: int = 0) -> Layers:
    if not halvings and size.channels == width:
        return ()
    return (Halve(),) * halvings + projection(size.channels, width)


def _residual_reduction(inputs: int) -> Layers:
    outputs = 2 * inputs
    residual = (Relu(), *_conv_norm(inputs, outputs, 2), Relu(), *_conv_norm(outputs, outputs))
    shortcut = (Halve("average"), Conv(inputs, outputs))
    return (Branches((residual, shortcut)),)


def make_skeleton(
    shape: Shape, outputs: Mapping[str, int], reading_older: Collection[str], *, search: bool
) -> Skeleton:
    """Lay out a shape, given each kind of cell's number of outputs, and the kinds that read k−2."""
    is_compact, is_nb201 = shape.layout == COMPACT, shape.layout == NB201
    first, second = _stems(shape, search)
    stem = block(first, shape.input)
    stems = (stem, block(second, stem.output))
    older, newer = stem.output, stems[1].output
    reductions, follows_reduction, slots = 0, shape.layout == "imagenet", []
    for index in range(shape.cells):
        reduces = index in (shape.cells // 3, 2 * shape.cells // 3)
        kind = "reduce" if reduces else "normal"
        reductions += reduces
        width = shape.width(reductions)
        of_older: Layers = ()
        if is_nb201:
            of_newer = _residual_reduction(newer.channels) if reduces else ()
        elif is_compact:
            of_newer = _transition(newer.channels, width) if reduces else _adapter(newer, width)
            if kind in reading_older:
                of_older = _adapter(older, width, halvings=reduces + follows_reduction)
        else:
            of_newer = projection(newer.channels, width)
            adapt = factorized_reduce if follows_reduction else projection
            of_older = adapt(older.channels, width)
        inputs = (block(of_older, older), block(of_newer, newer))
        is_fixed = reduces and is_nb201
        strided = reduces and not (is_nb201 or is_compact)
        size = newer.strided((2, 2)) if reduces else newer
        output = size.with_channels(width if is_fixed else width * outputs[kind])
        slots.append(Slot(reduces, inputs, output, strided, is_fixed))
        older, newer, follows_reduction = newer, output, reduces
    head = LinearHead(newer.channels, shape.classes, by_maximum=is_compact, normalised=is_nb201)
    return Skeleton(stems, tuple(slots), block((head,), newer))


def auxiliary_head(size: Size, classes: int) -> Block:
    """Plan DARTS's auxiliary head at any size. It pools into 2×2 overlapping windows."""

    def window(side: int) -> int:  # 5 on DARTS's 8 or 7 pixels
        return max(min(-(-5 * side // 8), side - 1), 1)

    kernel = (window(size.height), window(size.width))
    stride = (max(size.height - kernel[0], 1), max(size.width - kernel[1], 1))
    pooled = (min(size.height, 2), min(size.width, 2))
    squeeze = (Relu(), Windows(kernel, stride), Conv(size.channels, 128), Norm(128))
    expand = (Relu(), Conv(128, 768, pooled, padded=False), Norm(768))
    return block((*squeeze, *expand, Relu(), LinearHead(768, classes)), size)
