"""What an edge holds: its operation as layers, and the channels that this is allocated.

Costs, diagrams and both networks read the one table.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from math import ceil

from acatool.errors import UserError
from acatool.genotype.model import BY_STRENGTH, Node
from acatool.genotype.spaces import unknown_operation
from acatool.plan.layers import Conv, Depthwise, Filler, Layers, Norm, OffsetConvs, Pool, Relu

EXPANSION = 4  # of an inverted bottleneck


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


def shares(node: Node, allocation: str) -> list[Fraction]:
    """Return the part of each edge that goes to its operation.

    It is exact on the decimals as written: in floats, 36 · 0.27 / 0.36 is a little over 27.
    """
    if allocation not in BY_STRENGTH:
        return [Fraction(1)] * len(node)
    strengths = [Fraction(repr(edge.strength)) for edge in node]
    whole = max(strengths) if allocation == "adaptive" else 1
    return [strength / whole for strength in strengths]


def fixed_refill(allocation: str) -> int:
    """Return the N of `fixed:N`, and 0 for the other allocations."""
    return int(allocation.partition(":")[2] or 0)


def allocate(node: Node, allocation: str, width: int, align: int = 1) -> list[int]:
    """Return the channels that each edge's operation gets, out of `width` (ACA eq. 5)."""
    refill = fixed_refill(allocation)
    if refill >= width:
        raise UserError(
            f"{allocation} leaves the operations nothing in a cell of {width} channels. "
            f"Use more than {refill} channels, or fewer skip channels."
        )
    parts = shares(node, allocation)
    return [min(ceil(part * (width - refill) / align) * align, width) for part in parts]
