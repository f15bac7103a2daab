"""The frame that cells are stacked in. The target net and the super-net share it."""

from dataclasses import dataclass

from acatool.genotype.model import INPUTS
from acatool.plan.layers import Block, Conv, LinearHead, Norm, Relu, Size, Windows, block
from acatool.plan.operations import factorized_reduce, projection
from acatool.plan.shape import Shape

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
        return "reduce" if self.reduces else "normal"

    @property
    def width(self) -> int:
        return self.inputs[1].output.channels

    def stride(self, source: int) -> int:
        return 2 if self.strided and source < INPUTS else 1

    def size(self, state: int) -> Size:
        return self.inputs[1].output if state < INPUTS else self.output.with_channels(self.width)


@dataclass(frozen=True)
class Frame:
    stems: tuple[Block, Block]  # in sequence; their outputs are the first cell's two inputs
    slots: tuple[Slot, ...]
    head: Block

    @property
    def last_reduction(self) -> int:
        return max(index for index, slot in enumerate(self.slots) if slot.reduces)


def _stems(shape: Shape, imagenet_multiplier: int) -> tuple[Block, Block]:
    def conv(inputs: int, outputs: int, stride: int) -> tuple[Conv, Norm]:
        return Conv(inputs, outputs, (3, 3), (stride, stride)), Norm(outputs)

    if shape.layout == "cifar":
        first = block(conv(shape.input.channels, STEM_MULTIPLIER * shape.channels, 1), shape.input)
        return first, block((), first.output)
    width = imagenet_multiplier * shape.channels
    half = max(width // 2, 1)
    first = block(
        (*conv(shape.input.channels, half, 2), Relu(), *conv(half, width, 2)), shape.input
    )
    return first, block((Relu(), *conv(width, width, 2)), first.output)


def reduces_at(index: int, cells: int) -> bool:
    return index in (cells // 3, 2 * cells // 3)


def make_frame(
    shape: Shape, normal_outputs: int, reduce_outputs: int, imagenet_multiplier: int = 1
) -> Frame:
    """DARTS's frame, for cells whose outputs join the given numbers of states."""
    stems = _stems(shape, imagenet_multiplier)
    older, newer = (stem.output for stem in stems)
    width, follows_reduction, slots = shape.channels, shape.layout == "imagenet", []
    for index in range(shape.cells):
        reduces = reduces_at(index, shape.cells)
        width *= 2 if reduces else 1
        adapt = factorized_reduce if follows_reduction else projection
        inputs = (
            block(adapt(older.channels, width), older),
            block(projection(newer.channels, width), newer),
        )
        output = newer.strided((2, 2)) if reduces else newer
        output = output.with_channels(width * (reduce_outputs if reduces else normal_outputs))
        slots.append(Slot(reduces, inputs, output, strided=reduces))
        older, newer, follows_reduction = newer, output, reduces
    return Frame(stems, tuple(slots), block((LinearHead(newer.channels, shape.classes),), newer))


def auxiliary_head(size: Size, classes: int) -> Block:
    """DARTS's head, at any size: it pools into 2×2 overlapping windows, 5 wide on 8 or 7 pixels."""

    def window(side: int) -> int:
        return max(min(-(-5 * side // 8), side - 1), 1)

    kernel = (window(size.height), window(size.width))
    stride = (max(size.height - kernel[0], 1), max(size.width - kernel[1], 1))
    pooled = (min(size.height, 2), min(size.width, 2))
    squeeze = (Relu(), Windows(kernel, stride), Conv(size.channels, 128), Norm(128))
    expand = (Relu(), Conv(128, 768, pooled, padded=False), Norm(768))
    return block((*squeeze, *expand, Relu(), LinearHead(768, classes)), size)
