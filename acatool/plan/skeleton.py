"""The macro-architecture: the skeleton that cells are stacked in, in each layout.

The target net and the super-net share it.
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
)
from acatool.plan.operations import factorized_reduce, projection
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


def _reductions(shape: Shape) -> list[bool]:
    """Tell for each cell whether it reduces."""
    return [index in (shape.cells // 3, 2 * shape.cells // 3) for index in range(shape.cells)]


def _conv_norm(inputs: int, outputs: int, stride: int = 1) -> Layers:
    return (Conv(inputs, outputs, (3, 3), (stride, stride)), Norm(outputs))


def _darts_stems(shape: Shape, imagenet_multiplier: int) -> tuple[Block, Block]:
    colours = shape.input.channels
    if shape.layout == "cifar":
        first = block(_conv_norm(colours, STEM_MULTIPLIER * shape.channels), shape.input)
        return first, block((), first.output)
    width = imagenet_multiplier * shape.channels
    half = max(width // 2, 1)
    first = block((*_conv_norm(colours, half, 2), Relu(), *_conv_norm(half, width, 2)), shape.input)
    return first, block((Relu(), *_conv_norm(width, width, 2)), first.output)


def _darts(shape: Shape, outputs: Mapping[str, int], imagenet_multiplier: int) -> Skeleton:
    stems = _darts_stems(shape, imagenet_multiplier)
    older, newer = (stem.output for stem in stems)
    width = shape.channels
    follows_reduction = shape.layout == "imagenet"
    slots = []
    for reduces in _reductions(shape):
        width *= 2 if reduces else 1
        adapt = factorized_reduce if follows_reduction else projection
        of_older = block(adapt(older.channels, width), older)
        of_newer = block(projection(newer.channels, width), newer)
        output = newer.strided((2, 2)) if reduces else newer
        output = output.with_channels(width * outputs["reduce" if reduces else "normal"])
        slots.append(Slot(reduces, (of_older, of_newer), output, strided=reduces))
        older, newer, follows_reduction = newer, output, reduces
    return Skeleton(stems, tuple(slots), block((LinearHead(newer.channels, shape.classes),), newer))


def _transition(inputs: int, outputs: int) -> Layers:
    """Halve by pooling after the convolution: it costs four times a stride, and learns far more."""
    return (Relu(), Conv(inputs, outputs, (3, 3)), Halve(), Norm(outputs))


def _compact_stem(shape: Shape) -> Block:
    """The last halving is a transition, and any before it are strided convolutions."""
    halvings = int(log2(shape.stem or 1))
    width = shape.input.channels
    if not halvings:
        return block(_conv_norm(width, shape.width(0)), shape.input)
    strides = [2] * (halvings - 1) or [1]
    layers: Layers = ()
    for place, stride in enumerate(strides):
        wider = shape.width(place - len(strides))
        layers += (Relu(),) if layers else ()
        layers += _conv_norm(width, wider, stride)
        width = wider
    return block(layers + _transition(width, shape.width(0)), shape.input)


def _adapter(size: Size, width: int, halvings: int = 0) -> Block:
    if not halvings and size.channels == width:
        return block((), size)
    return block((Halve(),) * halvings + projection(size.channels, width), size)


def _compact(shape: Shape, outputs: Mapping[str, int], reading_older: Collection[str]) -> Skeleton:
    """Lay out what runs fast in a real runtime, and learns in a few epochs.

    Unlike DARTS's, it has no layer that the sizes do not call for. An input that already fits
    passes as it is, and one that no edge reads is left out. So a residual net is just a genotype.
    """
    stem = _compact_stem(shape)
    older = newer = stem.output
    reductions, follows_reduction, slots = 0, False, []
    for reduces in _reductions(shape):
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
    return Skeleton((stem, block((), stem.output)), tuple(slots), block((head,), newer))


def _residual_reduction(inputs: int) -> Layers:
    outputs = 2 * inputs
    residual = (Relu(), *_conv_norm(inputs, outputs, 2), Relu(), *_conv_norm(outputs, outputs))
    shortcut = (Halve("average"), Conv(inputs, outputs))
    return (Branches((residual, shortcut)),)


def _nb201(shape: Shape) -> Skeleton:
    """Lay out NAS-Bench-201's net. Its fixed reductions count among its 17 `cells`."""
    stem = block(_conv_norm(shape.input.channels, shape.channels), shape.input)
    older = newer = stem.output
    slots = []
    for reduces in _reductions(shape):
        of_newer = block(_residual_reduction(newer.channels) if reduces else (), newer)
        slots.append(Slot(reduces, (block((), older), of_newer), of_newer.output, is_fixed=reduces))
        older, newer = newer, of_newer.output
    head = block((LinearHead(newer.channels, shape.classes, normalised=True),), newer)
    return Skeleton((stem, block((), stem.output)), tuple(slots), head)


def make_skeleton(
    shape: Shape, outputs: Mapping[str, int], reading_older: Collection[str], *, search: bool
) -> Skeleton:
    """Lay out a shape, given each kind of cell's number of outputs, and the kinds that read k−2."""
    if shape.layout == NB201:
        return _nb201(shape)
    if shape.layout == COMPACT:
        return _compact(shape, outputs, reading_older)
    return _darts(shape, outputs, imagenet_multiplier=STEM_MULTIPLIER if search else 1)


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
