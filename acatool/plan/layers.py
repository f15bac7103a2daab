"""Layers as plain descriptions with their sizes and costs, and the operations made of them.

Costs, diagrams and both networks read the one table of operations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Literal, NamedTuple, Protocol, assert_never

from acatool.genotype.spaces import unknown_operation

EXPANSION = 4  # of an inverted bottleneck
Pair = tuple[int, int]


class Size(NamedTuple):
    """The size of one image or feature map."""

    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def strided(self, stride: Pair) -> "Size":
        """Return the size after a stride. Every reduction gives ⌈n / stride⌉."""
        return Size(self.channels, -(-self.height // stride[0]), -(-self.width // stride[1]))

    def with_channels(self, channels: int) -> "Size":
        """Return the same height and width with other channels."""
        return self._replace(channels=channels)


@dataclass(frozen=True)
class Cost:
    """The cost for one image. Multiply-adds count the convolutions and linear layers."""

    parameters: int = 0
    macs: int = 0
    activations: int = 0  # the values that the layers put out

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.parameters + other.parameters,
            self.macs + other.macs,
            self.activations + other.activations,
        )


@dataclass(frozen=True)
class Relu:
    """A rectifier."""


@dataclass(frozen=True)
class Norm:
    """A batch norm."""

    channels: int
    affine: bool = True  # it learns a scale and a shift


@dataclass(frozen=True)
class Conv:
    """A dense convolution without bias. Padding keeps the size, apart from the stride."""

    inputs: int
    outputs: int
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padded: bool = True

    @property
    def padding(self) -> Pair:
        """Return the zeros that are added on each side."""
        return (self.kernel[0] // 2, self.kernel[1] // 2) if self.padded else (0, 0)


@dataclass(frozen=True)
class Depthwise:
    """A padded convolution of each channel alone."""

    channels: int
    kernel: int
    stride: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class OffsetConvs:
    """Two pointwise stride-2 convolutions, on the even and on the odd pixels, concatenated."""

    inputs: int
    outputs: int

    @property
    def widths(self) -> tuple[int, ...]:
        """Split the outputs. The first takes any odd channel, and at a width of 1 stands alone."""
        return tuple(n for n in (self.outputs - self.outputs // 2, self.outputs // 2) if n)


@dataclass(frozen=True)
class Pool:
    """A padded 3×3 pool."""

    kind: Literal["max", "average"]
    stride: int


@dataclass(frozen=True)
class Halve:
    """A 2×2 pool."""

    kind: Literal["max", "average"] = "max"


@dataclass(frozen=True)
class Windows:
    """An unpadded average pool."""

    kernel: Pair
    stride: Pair


@dataclass(frozen=True)
class Filler:
    """A tensor of the right size that ignores the input's values."""

    kind: Literal["zeros", "noise"]
    stride: int


@dataclass(frozen=True)
class Excite:
    """Squeeze and excitation: two linear layers turn the channels' means into their gates."""

    channels: int

    @property
    def hidden(self) -> int:
        """Return the width between its two layers."""
        return max(self.channels // 16, 1)


@dataclass(frozen=True)
class LinearHead:
    """A global pool and a linear layer with bias."""

    inputs: int
    classes: int
    by_maximum: bool = False  # each channel's rectified maximum, in place of its mean
    normalised: bool = False  # a batch norm and a ReLU come first


@dataclass(frozen=True)
class Branches:
    """The sum of several sequences of layers, which all read the input."""

    branches: tuple["Layers", ...]


class Factory(Protocol):
    """What makes a user's operation. It lives with the nets, since it needs torch."""

    @property
    def name(self) -> str: ...

    def build(self, width: int, stride: int) -> Any: ...

    def cost(self, size: Size, stride: int) -> Cost: ...


@dataclass(frozen=True)
class Custom:
    """A user's whole operation. Its cost is measured on a module, and its shape checked there."""

    factory: Factory
    width: int
    stride: int


Weightless = Relu | Pool | Halve | Windows | Filler
Convolution = Conv | Depthwise | OffsetConvs
Layer = Weightless | Convolution | Norm | Excite | LinearHead | Branches | Custom
Layers = tuple[Layer, ...]


def _slide(size: Size, kernel: Pair, stride: Pair) -> Size:
    inner = Size(size.channels, size.height - kernel[0] + 1, size.width - kernel[1] + 1)
    return inner.strided(stride)


def _convolution(result: Size, fan_in: int) -> tuple[Size, Cost]:
    return result, Cost(result.channels * fan_in, prod(result) * fan_in)


def _apply(layer: Layer, size: Size) -> tuple[Size, Cost]:
    match layer:
        case Relu():
            return size, Cost()
        case Norm(channels, affine):
            return size, Cost(parameters=2 * channels if affine else 0)
        case Conv(inputs, outputs, kernel, stride, padded):
            result = size.strided(stride) if padded else _slide(size, kernel, stride)
            return _convolution(result.with_channels(outputs), inputs * prod(kernel))
        case Depthwise():
            return _convolution(size.strided((layer.stride, layer.stride)), layer.kernel**2)
        case OffsetConvs(inputs, outputs):
            return _convolution(size.strided((2, 2)).with_channels(outputs), inputs)
        case Pool() | Filler():
            return size.strided((layer.stride, layer.stride)), Cost()
        case Halve():
            return size.strided((2, 2)), Cost()
        case Windows(kernel, stride):
            return _slide(size, kernel, stride), Cost()
        case Excite(channels):
            weights = 2 * channels * layer.hidden
            return size, Cost(weights + layer.hidden + channels, weights)
        case LinearHead(inputs, classes):
            of_norm = Cost(parameters=2 * inputs if layer.normalised else 0)
            return Size(classes, 1, 1), Cost((inputs + 1) * classes, inputs * classes) + of_norm
        case Branches(branches):
            blocks = [block(branch, size) for branch in branches]
            return blocks[0].output, sum((each.cost for each in blocks), Cost())
        case Custom(factory, _, stride):
            return size.strided((stride, stride)), factory.cost(size, stride)
        case _:
            assert_never(layer)


@dataclass(frozen=True)
class Block:
    """Layers in sequence at a known input size. With no layers it is the identity."""

    layers: Layers
    input: Size
    output: Size
    cost: Cost


def block(layers: Layers, size: Size) -> Block:
    """Work out what layers make of an input of this size, and what they cost."""
    output, total = size, Cost()
    for layer in layers:
        output, cost = _apply(layer, output)
        total += cost + Cost(activations=prod(output))
    return Block(layers, size, output, total)


def projection(inputs: int, outputs: int) -> Layers:
    """Return the layers that change the width and keep the image's size."""
    return (Relu(), Conv(inputs, outputs), Norm(outputs))


def factorized_reduce(inputs: int, outputs: int) -> Layers:
    """Return the layers that change the width and halve the image."""
    return (Relu(), OffsetConvs(inputs, outputs), Norm(outputs))


def _skip(width: int, stride: int) -> Layers:
    return () if stride == 1 else factorized_reduce(width, width)


def _separable(width: int, stride: int, kernel: int, dilation: int = 1) -> Layers:
    return (Relu(), Depthwise(width, kernel, stride, dilation), Conv(width, width), Norm(width))


def _separable_twice(width: int, stride: int, kernel: int) -> Layers:
    return _separable(width, stride, kernel) + _separable(width, 1, kernel)


def _dense(width: int, stride: int, kernel: int) -> Layers:
    return (Relu(), Conv(width, width, (kernel, kernel), (stride, stride)), Norm(width))


def _row_then_column(width: int, stride: int, kernel: int) -> Layers:
    row = Conv(width, width, (1, kernel), (1, stride))
    column = Conv(width, width, (kernel, 1), (stride, 1))
    return (Relu(), row, column, Norm(width))


def _inverted_bottleneck(width: int, stride: int) -> Layers:
    wide = EXPANSION * width
    separable = (Relu(), Depthwise(wide, 3, stride), Conv(wide, width), Norm(width))
    return projection(width, wide) + separable


LAYERS: dict[str, Callable[[int, int], Layers]] = {
    "none": lambda _, stride: (Filler("zeros", stride),),
    "max_pool_3x3": lambda _, stride: (Pool("max", stride),),
    "avg_pool_3x3": lambda _, stride: (Pool("average", stride),),
    "skip_connect": _skip,
    "sep_conv_3x3": partial(_separable_twice, kernel=3),
    "sep_conv_5x5": partial(_separable_twice, kernel=5),
    "sep_conv_7x7": partial(_separable_twice, kernel=7),
    "dil_conv_3x3": partial(_separable, kernel=3, dilation=2),
    "dil_conv_5x5": partial(_separable, kernel=5, dilation=2),
    "conv_7x1_1x7": partial(_row_then_column, kernel=7),
    "conv_3x1_1x3": partial(_row_then_column, kernel=3),
    "conv_3x3": partial(_dense, kernel=3),
    "conv_1x1": partial(_dense, kernel=1),
    "inverted_bottleneck": _inverted_bottleneck,
    "noise": lambda _, stride: (Filler("noise", stride),),
}


def operation(name: str, width: int, stride: int) -> Layers:
    """Return an operation's layers at a width and a stride, and refuse an unknown name."""
    if name.lower() not in LAYERS:
        raise unknown_operation(name)
    return LAYERS[name.lower()](width, stride)
