"""The operations that an edge can hold, as layers. Costs and both networks read this table."""

from collections.abc import Callable

from acatool.errors import choose
from acatool.plan.layers import Conv, Depthwise, Filler, Layers, Norm, OffsetConvs, Pool, Relu


def projection(inputs: int, outputs: int) -> Layers:
    return (Relu(), Conv(inputs, outputs), Norm(outputs))


def factorized_reduce(inputs: int, outputs: int) -> Layers:
    return (Relu(), OffsetConvs(inputs, outputs), Norm(outputs))


def _skip(width: int, stride: int) -> Layers:
    return () if stride == 1 else factorized_reduce(width, width)


def _separable(width: int, kernel: int, stride: int, dilation: int = 1) -> Layers:
    return (Relu(), Depthwise(width, kernel, stride, dilation), Conv(width, width), Norm(width))


def _separable_twice(width: int, kernel: int, stride: int) -> Layers:
    return _separable(width, kernel, stride) + _separable(width, kernel, 1)


def _dense(width: int, stride: int) -> Layers:
    return (Relu(), Conv(width, width, (3, 3), (stride, stride)), Norm(width))


def _row_then_column(width: int, stride: int) -> Layers:
    row, column = Conv(width, width, (1, 7), (1, stride)), Conv(width, width, (7, 1), (stride, 1))
    return (Relu(), row, column, Norm(width))


LAYERS: dict[str, Callable[[int, int], Layers]] = {
    "none": lambda _, stride: (Filler("zeros", stride),),
    "max_pool_3x3": lambda _, stride: (Pool("max", stride),),
    "avg_pool_3x3": lambda _, stride: (Pool("average", stride),),
    "skip_connect": _skip,
    "sep_conv_3x3": lambda width, stride: _separable_twice(width, 3, stride),
    "sep_conv_5x5": lambda width, stride: _separable_twice(width, 5, stride),
    "sep_conv_7x7": lambda width, stride: _separable_twice(width, 7, stride),
    "dil_conv_3x3": lambda width, stride: _separable(width, 3, stride, dilation=2),
    "dil_conv_5x5": lambda width, stride: _separable(width, 5, stride, dilation=2),
    "conv_7x1_1x7": _row_then_column,
    "conv_3x3": _dense,
    "noise": lambda _, stride: (Filler("noise", stride),),
}


def operation(name: str, width: int, stride: int) -> Layers:
    return choose("operation", name, LAYERS)(width, stride)
