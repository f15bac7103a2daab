"""The operations that an edge can hold, as layers. Costs and both networks read this table."""

from collections.abc import Callable

from acatool.genotype.spaces import unknown_operation
from acatool.plan.layers import Conv, Depthwise, Filler, Layers, Norm, OffsetConvs, Pool, Relu

EXPANSION = 4  # of an inverted bottleneck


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


def _dense(width: int, kernel: int, stride: int) -> Layers:
    return (Relu(), Conv(width, width, (kernel, kernel), (stride, stride)), Norm(width))


def _row_then_column(width: int, kernel: int, stride: int) -> Layers:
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
    "sep_conv_3x3": lambda width, stride: _separable_twice(width, 3, stride),
    "sep_conv_5x5": lambda width, stride: _separable_twice(width, 5, stride),
    "sep_conv_7x7": lambda width, stride: _separable_twice(width, 7, stride),
    "dil_conv_3x3": lambda width, stride: _separable(width, 3, stride, dilation=2),
    "dil_conv_5x5": lambda width, stride: _separable(width, 5, stride, dilation=2),
    "conv_7x1_1x7": lambda width, stride: _row_then_column(width, 7, stride),
    "conv_3x1_1x3": lambda width, stride: _row_then_column(width, 3, stride),
    "conv_3x3": lambda width, stride: _dense(width, 3, stride),
    "conv_1x1": lambda width, stride: _dense(width, 1, stride),
    "inverted_bottleneck": _inverted_bottleneck,
    "noise": lambda _, stride: (Filler("noise", stride),),
}


def operation(name: str, width: int, stride: int) -> Layers:
    if name.lower() not in LAYERS:
        raise unknown_operation(name)
    return LAYERS[name.lower()](width, stride)
