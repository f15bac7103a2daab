"""The operator as Triton kernels, two forward and three backward. gpu.py launches them.

Tensors are channels-last, so a tile is pixels × channels. All arithmetic is in float32. Where
programs share a sum, each stores its part and the next kernel adds the parts, so there are no
atomics and nothing to clear. `s` holds the sizes; only a tile's are fixed when it is compiled.
"""

import triton
import triton.language as tl

PARTS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _tile(
    tensor: tl.tensor, pitch: tl.tensor, pixel: tl.tensor, channel: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(tensor + pixel[:, None] * pitch + channel[None, :], mask, 0).to(tl.float32)


@triton.jit
def _store_tile(
    tensor: tl.tensor,
    pitch: tl.tensor,
    pixel: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
) -> None:
    tl.store(tensor + pixel[:, None] * pitch + channel[None, :], values, mask)


@triton.jit
def _under_tap(
    x: tl.tensor, s: tl.tuple, pixel: tl.tensor, channel: tl.tensor, tap: tl.tensor
) -> tl.tensor:
    """relu(x) under one tap of each output pixel's window, for the stacked channels."""
    image = pixel // (s.out_height * s.out_width)
    row = pixel // s.out_width % s.out_height * s.stride + tap // s.side * s.dilation - s.padding
    column = pixel % s.out_width * s.stride + tap % s.side * s.dilation - s.padding
    is_inside = (row >= 0) & (row < s.height) & (column >= 0) & (column < s.width)
    mask = (is_inside & (pixel < s.pixels))[:, None] & (channel < s.channels)[None, :]
    source = (image * s.height + row) * s.width + column
    values = _tile(x, s.x_pitch, source, channel % s.inputs, mask)
    return tl.where(values < 0, 0, values)


@triton.jit
def _times_tap(
    values: tl.tensor, depthwise: tl.tensor, s: tl.tuple, channel: tl.tensor, tap: tl.tensor
) -> tl.tensor:
    if depthwise is not None:
        weight = tl.load(depthwise + channel * s.side * s.side + tap, channel < s.channels, 0)
        values *= weight[None, :]
    return values


@triton.jit
def _pointwise_places(s: tl.tuple, output: tl.tensor, channel: tl.tensor) -> tl.tuple:
    """Where the block-diagonal matrix's entries are among the weights, and which exist."""
    exists = (output // s.group_outputs == channel // s.group_inputs) & (output < s.outputs)
    return output * s.group_inputs + channel % s.group_inputs, exists


@triton.jit
def _kept(values: tl.tensor, keep: tl.tensor, s: tl.tuple, pixel: tl.tensor) -> tl.tensor:
    if keep is not None:
        factor = tl.load(keep + pixel // (s.out_height * s.out_width), pixel < s.pixels, 0)
        values *= factor.to(tl.float32)[:, None]
    return values


@triton.jit
def _parts(
    parts: tl.tensor, s: tl.tuple, first: tl.tensor, which: tl.tensor, output: tl.tensor
) -> tl.tensor:
    """Some programs' parts of one sum. `parts` is sums × programs × outputs."""
    program = first + tl.arange(0, PARTS_AT_ONCE)
    mask = (program < s.programs)[:, None] & (output < s.outputs)[None, :]
    return _tile(parts, s.outputs, which * s.programs + program, output, mask)


@triton.jit
def _store_part(
    parts: tl.tensor, s: tl.tuple, which: tl.tensor, output: tl.tensor, values: tl.tensor
) -> None:
    row = which * s.programs + tl.program_id(0)
    tl.store(parts + row * s.outputs + output, values, output < s.outputs)


@triton.jit
def _gain(
    scale: tl.tensor, inverse_deviation: tl.tensor, s: tl.tuple, output: tl.tensor
) -> tl.tensor:
    gain = inverse_deviation
    if scale is not None:
        gain *= tl.load(scale + output, output < s.outputs, 0)
    return gain


@triton.jit
def convolve(
    x: tl.tensor,
    depthwise: tl.tensor,
    pointwise: tl.tensor,
    product: tl.tensor,
    parts: tl.tensor,
    s: tl.tuple,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The product, and each program's count, mean and squares about that mean."""
    first_output = tl.program_id(1) * OUTPUTS
    output = first_output + tl.arange(0, OUTPUTS)
    last_output = tl.minimum(first_output + OUTPUTS, s.outputs) - 1
    first_channel = first_output // s.group_outputs * s.group_inputs
    end_channel = (last_output // s.group_outputs + 1) * s.group_inputs
    count = tl.zeros([OUTPUTS], tl.float32)
    mean = tl.zeros([OUTPUTS], tl.float32)
    squares = tl.zeros([OUTPUTS], tl.float32)
    for start in range(tl.program_id(0) * PIXELS, s.pixels, s.programs * PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        total = tl.zeros([PIXELS, OUTPUTS], tl.float32)
        for first in range(first_channel, end_channel, CHANNELS):
            channel = first + tl.arange(0, CHANNELS)
            filtered = tl.zeros([PIXELS, CHANNELS], tl.float32)
            for tap in range(s.side * s.side):
                under = _under_tap(x, s, pixel, channel, tap)
                filtered += _times_tap(under, depthwise, s, channel, tap)
            places, exists = _pointwise_places(s, output[None, :], channel[:, None])
            weights = tl.load(pointwise + places, exists, 0)
            total = tl.dot(filtered, weights, total, input_precision=PRECISION)
        mask = (pixel < s.pixels)[:, None] & (output < s.outputs)[None, :]
        rounded = total.to(product.dtype.element_ty)
        _store_tile(product, s.outputs, pixel, output, mask, rounded)

        # Chan's update, which a large mean costs no digits.
        values = rounded.to(tl.float32)
        own_count = tl.minimum(s.pixels - start, PIXELS).to(tl.float32)
        own_mean = tl.sum(tl.where(mask, values, 0), 0) / own_count
        centred = tl.where(mask, values - own_mean[None, :], 0)
        gap, share = own_mean - mean, own_count / (count + own_count)
        squares += tl.sum(centred * centred, 0) + gap * (share * count) * gap
        mean += gap * share
        count += own_count
    _store_part(parts, s, 0, output, count)
    _store_part(parts, s, 1, output, mean)
    _store_part(parts, s, 2, output, squares)


@triton.jit
def normalise(
    product: tl.tensor,
    parts: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    onto: tl.tensor,
    keep: tl.tensor,
    moments: tl.tensor,
    y: tl.tensor,
    s: tl.tuple,
    eps: tl.tensor,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    exists = output < s.outputs
    mean = tl.zeros([OUTPUTS], tl.float32)
    variance = tl.zeros([OUTPUTS], tl.float32)
    for first in range(0, s.programs, PARTS_AT_ONCE):
        counts = _parts(parts, s, first, 0, output)
        mean += tl.sum(counts * _parts(parts, s, first, 1, output), 0) / s.pixels
    for first in range(0, s.programs, PARTS_AT_ONCE):
        gaps = _parts(parts, s, first, 1, output) - mean[None, :]
        between = _parts(parts, s, first, 0, output) * gaps * gaps
        variance += tl.sum(_parts(parts, s, first, 2, output) + between, 0) / s.pixels
    if tl.program_id(0) == 0:
        tl.store(moments + output, mean, exists)
        tl.store(moments + s.outputs + output, variance, exists)

    gain = _gain(scale, 1 / tl.sqrt(variance + eps), s, output)
    for start in range(tl.program_id(0) * PIXELS, s.pixels, s.programs * PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        mask = (pixel < s.pixels)[:, None] & exists[None, :]
        values = (_tile(product, s.outputs, pixel, output, mask) - mean[None, :]) * gain[None, :]
        if shift is not None:
            values += tl.load(shift + output, exists, 0)[None, :]
        values = _kept(values, keep, s, pixel)
        if onto is not None:
            values += _tile(onto, s.y_pitch, pixel, output, mask)
        _store_tile(y, s.outputs, pixel, output, mask, values)


@triton.jit
def sum_gradient(
    gradient: tl.tensor,
    product: tl.tensor,
    moments: tl.tensor,
    keep: tl.tensor,
    parts: tl.tensor,
    s: tl.tuple,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Each program's sums of the gradient, and of the gradient times the centred product."""
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    mean = tl.load(moments + output, output < s.outputs, 0)
    levels = tl.zeros([PIXELS, OUTPUTS], tl.float32)
    slopes = tl.zeros([PIXELS, OUTPUTS], tl.float32)
    for start in range(tl.program_id(0) * PIXELS, s.pixels, s.programs * PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        mask = (pixel < s.pixels)[:, None] & (output < s.outputs)[None, :]
        incoming = _kept(_tile(gradient, s.y_pitch, pixel, output, mask), keep, s, pixel)
        levels += incoming
        slopes += incoming * (_tile(product, s.outputs, pixel, output, mask) - mean[None, :])
    _store_part(parts, s, 0, output, tl.sum(levels, 0))
    _store_part(parts, s, 1, output, tl.sum(slopes, 0))


@triton.jit
def convolve_backward(
    gradient: tl.tensor,
    x: tl.tensor,
    depthwise: tl.tensor,
    pointwise: tl.tensor,
    scale: tl.tensor,
    keep: tl.tensor,
    product: tl.tensor,
    moments: tl.tensor,
    parts: tl.tensor,
    of_scale: tl.tensor,
    of_shift: tl.tensor,
    of_filtered: tl.tensor,
    of_weights: tl.tensor,
    s: tl.tuple,
    eps: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_POINTWISE: tl.constexpr,
) -> None:
    """For a block of channels, and all the outputs that they reach. `of_a` is a's gradient.

    A row of `of_weights` is one program's part: of the pointwise weights, then of the depthwise
    ones. With just a pointwise convolution, `of_filtered` is x's gradient already.
    """
    first_channel = tl.program_id(1) * CHANNELS
    channel = first_channel + tl.arange(0, CHANNELS)
    output = first_channel // s.group_inputs * s.group_outputs + tl.arange(0, OUTPUTS)
    exists = output < s.outputs
    level = tl.zeros([OUTPUTS], tl.float32)
    slope = tl.zeros([OUTPUTS], tl.float32)
    for first in range(0, s.programs, PARTS_AT_ONCE):
        level += tl.sum(_parts(parts, s, first, 0, output), 0)
        slope += tl.sum(_parts(parts, s, first, 1, output), 0)
    mean = tl.load(moments + output, exists, 0)
    inverse_deviation = 1 / tl.sqrt(tl.load(moments + s.outputs + output, exists, 1) + eps)
    if tl.program_id(0) == 0:  # blocks that reach the same outputs store the same values
        tl.store(of_shift + output, level, exists)
        tl.store(of_scale + output, slope * inverse_deviation, exists)
    level = level / s.pixels
    slope = slope * inverse_deviation * inverse_deviation / s.pixels
    gain = _gain(scale, inverse_deviation, s, output)

    places, is_weight = _pointwise_places(s, output[:, None], channel[None, :])
    weights = tl.load(pointwise + places, is_weight, 0)
    taps = tl.arange(0, TAPS)
    of_pointwise = tl.zeros([OUTPUTS, CHANNELS], tl.float32)
    of_depthwise = tl.zeros([TAPS, CHANNELS], tl.float32)
    for start in range(tl.program_id(0) * PIXELS, s.pixels, tl.num_programs(0) * PIXELS):
        pixel = start + tl.arange(0, PIXELS)
        mask = (pixel < s.pixels)[:, None] & exists[None, :]
        incoming = _kept(_tile(gradient, s.y_pitch, pixel, output, mask), keep, s, pixel)
        centred = _tile(product, s.outputs, pixel, output, mask) - mean[None, :]
        of_product = gain[None, :] * (incoming - level[None, :] - slope[None, :] * centred)
        of_product = tl.where(mask, of_product, 0)
        passed_on = tl.dot(of_product, weights, input_precision=PRECISION)
        if of_weights is not None:
            filtered = tl.zeros([PIXELS, CHANNELS], tl.float32)
            for tap in range(s.side * s.side):
                under = _under_tap(x, s, pixel, channel, tap)
                filtered += _times_tap(under, depthwise, s, channel, tap)
                if depthwise is not None:
                    of_tap = tl.sum(under * passed_on, 0)
                    of_depthwise += tl.where(taps[:, None] == tap, of_tap[None, :], 0)
            of_pointwise += tl.dot(tl.trans(of_product), filtered, input_precision=PRECISION)
        if of_filtered is not None:
            is_channel = (pixel < s.pixels)[:, None] & (channel < s.channels)[None, :]
            if IS_POINTWISE:
                values = _tile(x, s.x_pitch, pixel, channel, is_channel)
                passed_on = tl.where(values <= 0, 0, passed_on)
            _store_tile(of_filtered, s.channels, pixel, channel, is_channel, passed_on)

    if of_weights is not None:
        row = of_weights + tl.program_id(0) * s.weights
        tl.store(row + places, of_pointwise, is_weight)
        if depthwise is not None:
            filters = s.outputs * s.group_inputs + channel[None, :] * s.side * s.side
            is_tap = (taps < s.side * s.side)[:, None] & (channel < s.channels)[None, :]
            tl.store(row + filters + taps[:, None], of_depthwise, is_tap)


@triton.jit
def gather_x_gradient(
    of_filtered: tl.tensor,
    x: tl.tensor,
    depthwise: tl.tensor,
    of_x: tl.tensor,
    s: tl.tuple,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each pixel of x sums over its copies, and over the windows that it lies in."""
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    own = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    mask = (pixel < s.images * s.height * s.width)[:, None] & (own < s.inputs)[None, :]
    image = pixel // (s.height * s.width)
    total = tl.zeros([PIXELS, CHANNELS], tl.float32)
    for tap in range(s.side * s.side):
        top = pixel // s.width % s.height + s.padding - tap // s.side * s.dilation
        left = pixel % s.width + s.padding - tap % s.side * s.dilation
        row, column = top // s.stride, left // s.stride
        is_window = (top >= 0) & (row * s.stride == top) & (row < s.out_height)
        is_window &= (left >= 0) & (column * s.stride == left) & (column < s.out_width)
        target = (image * s.out_height + row) * s.out_width + column
        for first in range(0, s.channels, s.inputs):
            values = _tile(of_filtered, s.channels, target, first + own, mask & is_window[:, None])
            total += _times_tap(values, depthwise, s, first + own, tap)
    total = tl.where(_tile(x, s.x_pitch, pixel, own, mask) <= 0, 0, total)
    _store_tile(of_x, s.inputs, pixel, own, mask, total)
