"""Random arguments for the fused operator, and what torch's own layers make of them."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from acatool.kernels.fused import Block, Geometry, learnt_of, sum_of_chains, with_learnt
from acatool.kernels.weightless import mix_weightless

EPS = 1e-3
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-9}


def layers(x, depthwise, weight, scale, shift, onto, keep, geometry):
    x = x.repeat(1, geometry.copies, 1, 1)
    x = x.relu() if geometry.rectifies else x
    if depthwise is None:
        depthwise = x.new_ones(x.shape[1], 1, 1, 1)
    side = depthwise.shape[-1]
    before, after = geometry.dilation * ((side - 1) // 2), geometry.dilation * (side // 2)
    x = F.pad(x, (before, after, before, after))
    x = F.conv2d(x, depthwise, None, geometry.stride, 0, geometry.dilation, len(depthwise))
    x = F.conv2d(x, weight, padding="same", groups=geometry.groups)
    x = F.max_pool2d(x, geometry.pool, ceil_mode=True)
    y = F.batch_norm(x, None, None, scale, shift, training=True, eps=EPS)
    return (0 if onto is None else onto) + y * (1 if keep is None else keep)


def relu_conv_bn(x, depthwise, weight, scale, shift, onto, keep, geometry):
    return sum_of_chains(x, [Block(depthwise, weight, scale, shift, geometry, EPS)], onto, keep)


def sliced_image(dtype, depth, height, width):
    whole = torch.randn(5, depth + 3, height, width, dtype=dtype)
    return whole.contiguous(memory_format=torch.channels_last)[:, 1:-2]


def is_a_near_tie(x, weight):
    """In some window of the max pool, so that rounding would pick its winner."""
    y = F.conv2d(x, weight, padding=1)
    windows = F.pad(y, (0, 1, 0, 1), value=-1e9).unfold(2, 2, 2).unfold(3, 2, 2).flatten(4)
    first, second = windows.topk(2).values.unbind(-1)
    return bool((first - second < 1e-4 * y.std()).any())


def random_case(rng, dtype=torch.float32, dense=False):
    """With odd sizes, images that are slices of wider ones, and some arguments left out."""
    inputs, outputs, copies = rng.randint(2, 35), rng.randint(1, 20), rng.randint(1, 3)
    if rng.random() < 0.3:  # as narrow stacked edges are
        inputs = outputs = rng.choice([2, 4, 8, 16])
    geometry = Geometry(copies, rng.choice([1, copies]), rng.randint(1, 2), rng.randint(1, 2))
    side, outputs = rng.choice([0, 1, 2, 3, 3, 5, 5, 7]), copies * outputs
    if dense:
        side, geometry = 0, Geometry(pool=rng.randint(1, 2), rectifies=rng.random() < 0.7)
        inputs, outputs = rng.choice([inputs, 70]), rng.choice([outputs, 64])
    x = sliced_image(dtype, inputs, rng.randint(1, 19), rng.randint(3, 19))
    if geometry.pool > 1:
        x = sliced_image(dtype, inputs, rng.randint(1, 9), rng.randint(3, 9))
    channels, window = geometry.copies * inputs, 3 if dense else 1

    def weight(*size):
        return torch.randn(size, dtype=dtype)

    last = weight(outputs, channels // geometry.groups, window, window)
    if geometry.pool > 1 and is_a_near_tie(x.relu() if geometry.rectifies else x, last):
        return random_case(rng, dtype, dense)
    onto = sliced_image(dtype, *layers(x, None, last, *[None] * 4, geometry).shape[1:])
    keep = (torch.rand(5, 1, 1, 1) + torch.rand(5, 1, 1, 1).round()).round().to(dtype)
    optional = [weight(outputs), weight(outputs), onto, keep]
    return [
        x,
        weight(channels, 1, side, side) if side else None,
        last,
        *(each if rng.random() < 0.7 else None for each in optional),
    ], geometry


def assert_equal_both_ways(fast, plain, tensors, learnt, rng):
    """The output, and the gradients of some of the `learnt` tensors."""
    given = [each for each in learnt if each is not None]
    wanted = [each.requires_grad_() for each in rng.sample(given, rng.randint(1, len(given)))]
    ours = fast(*tensors)
    theirs = plain(*(None if each is None else each.double() for each in tensors))
    pull = torch.randn_like(ours)
    found = ours, *torch.autograd.grad(ours, wanted, pull)
    expected = theirs, *torch.autograd.grad(theirs, wanted, pull.double())
    tolerance = TOLERANCES[ours.dtype]
    for each, right in zip(found, expected, strict=True):
        torch.testing.assert_close(each.double(), right.double(), atol=tolerance, rtol=tolerance)


def assert_equals_layers(tensors, geometry, rng):
    def fast(*tensors):
        return relu_conv_bn(*tensors, geometry)[0]

    assert_equal_both_ways(fast, partial(layers, geometry=geometry), tensors, tensors[:-1], rng)


def random_chains(rng, dtype):
    """An image, and the blocks of a mixed operation on it."""
    channels, copies, stride = rng.randint(2, 20), rng.randint(1, 3), rng.randint(1, 2)
    x, stacked = (
        sliced_image(dtype, channels, rng.randint(2, 11), rng.randint(2, 11)),
        copies * channels,
    )

    def block(geometry, side, follows=False):
        def weight(*size):
            return torch.randn(size, dtype=dtype)

        depthwise = weight(stacked, 1, side, side) if side > 1 else None
        last = weight(stacked, channels, *([1, 1] if side else [3, 3]))
        affine = (weight(stacked) if rng.random() < 0.6 else None for _ in range(2))
        return Block(depthwise, last, *affine, geometry, EPS, follows)

    blocks = []
    for _ in range(rng.randint(1, 4)):
        if stride == 1 and rng.random() < 0.25:
            blocks.append(block(Geometry(), 0))
        else:
            first = Geometry(copies, copies, stride, rng.randint(1, 2))
            blocks.append(block(first, rng.choice([1, 3, 5])))
        later = range(rng.choice([0, 1, 1, 2]))
        blocks += [block(Geometry(groups=copies), rng.choice([1, 3, 5]), True) for _ in later]
    return x, blocks


def chain_by_chain(x, blocks):
    ends = []
    for block in blocks:
        source = ends.pop() if block.follows else x
        ends.append(layers(source, *block[:4], None, None, block.geometry))
    return sum(ends)


def assert_sums_as_chains_do(rng, dtype):
    x, blocks = random_chains(rng, dtype)
    onto = sliced_image(dtype, *chain_by_chain(x, blocks).shape[1:]) if rng.random() < 0.5 else None
    keep, forms = torch.rand(5, 1, 1, 1, dtype=dtype), [block[4:] for block in blocks]

    def fast(x, onto, *learnt):
        return sum_of_chains(x, with_learnt(forms, learnt), onto, keep)[0]

    def plain(x, onto, *learnt):
        return (0 if onto is None else onto) + keep * chain_by_chain(x, with_learnt(forms, learnt))

    tensors = [x, onto, *learnt_of(blocks)]
    assert_equal_both_ways(fast, plain, tensors, tensors, rng)


def edge_by_edge(x, maximum, average, skip, stride, eps):
    """The weightless operations of a mixed operation, as DARTS's modules compute them."""
    ops = [
        (maximum, nn.MaxPool2d(3, stride, 1), eps),
        (average, nn.AvgPool2d(3, stride, 1, count_include_pad=False), eps),
        (skip, nn.Identity(), None),
    ]
    total = 0
    for strengths, op, own_eps in ops:
        if strengths is not None:
            y = op(x) if own_eps is None else nn.BatchNorm2d(x.shape[1], eps).double()(op(x))
            edges = [each.view(-1, 1, 1) * y for each in strengths.split(x.shape[1])]
            total = total + torch.cat(edges, 1)
    return total


def assert_mixes_as_edges_do(rng, dtype):
    channels, copies, stride = rng.randint(1, 35), rng.randint(1, 4), rng.randint(1, 2)
    x = sliced_image(dtype, channels, rng.randint(1, 11), rng.randint(1, 11))
    x = x.round() if rng.random() < 0.3 else x  # the maximum then has ties
    held = rng.sample(range(2 if stride > 1 else 3), rng.randint(1, 2 if stride > 1 else 3))
    strengths = [
        torch.rand(copies * channels, dtype=dtype) if op in held else None for op in range(3)
    ]
    eps, tensors = rng.choice([None, EPS]), [x, *strengths]

    def fast(x, *strengths):
        return mix_weightless(x, strengths, stride, eps)

    assert_equal_both_ways(
        fast, partial(edge_by_edge, stride=stride, eps=eps), tensors, tensors, rng
    )
