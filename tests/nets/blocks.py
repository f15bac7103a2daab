"""Random arguments for the fused operator, and what torch's own layers make of them."""

import torch
import torch.nn.functional as F

from acatool.kernels.fused import relu_conv_bn
from acatool.kernels.geometry import Geometry

EPS = 1e-3
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def layers(x, depthwise, pointwise, scale, shift, onto, keep, geometry):
    x = x.repeat(1, geometry.copies, 1, 1).relu()
    if depthwise is None:
        depthwise = x.new_ones(x.shape[1], 1, 1, 1)
    side = depthwise.shape[-1]
    before, after = geometry.dilation * ((side - 1) // 2), geometry.dilation * (side // 2)
    x = F.pad(x, (before, after, before, after))
    x = F.conv2d(x, depthwise, None, geometry.stride, 0, geometry.dilation, len(depthwise))
    x = F.conv2d(x, pointwise, groups=geometry.groups)
    y = F.batch_norm(x, None, None, scale, shift, training=True, eps=EPS)
    return (0 if onto is None else onto) + y * (1 if keep is None else keep)


def random_case(rng, dtype=torch.float32, device="cpu", most_side=19):
    """With odd sizes, images that are slices of wider ones, and some arguments left out."""
    inputs, outputs, copies = rng.randint(2, 35), rng.randint(1, 20), rng.randint(1, 3)
    if rng.random() < 0.3:  # as narrow stacked edges are
        inputs = outputs = rng.choice([2, 4, 8, 16])
    geometry = Geometry(copies, rng.choice([1, copies]), rng.randint(1, 2), rng.randint(1, 2))
    height, width = rng.randint(1, most_side), rng.randint(3, most_side)
    side, channels, outputs = (
        rng.choice([0, 1, 2, 3, 3, 5, 5, 7]),
        copies * inputs,
        copies * outputs,
    )

    def image(depth, stride):
        size = 5, depth + 3, -(-height // stride), -(-width // stride)
        whole = torch.randn(size).to(device, dtype, memory_format=torch.channels_last)
        return whole[:, 1:-2]

    def weight(*size):
        return torch.randn(size).to(device, torch.promote_types(dtype, torch.float32))

    keep = (torch.rand(5, 1, 1, 1) + torch.rand(5, 1, 1, 1).round()).round().to(device, dtype)
    optional = [weight(outputs), weight(outputs), image(outputs, geometry.stride), keep]
    return [
        image(inputs, 1),
        weight(channels, 1, side, side) if side else None,
        weight(outputs, channels // geometry.groups, 1, 1),
        *(each if rng.random() < 0.7 else None for each in optional),
    ], geometry


def assert_equals_layers(tensors, geometry, rng):
    """The output, and the gradients of some of the arguments."""
    given = [each for each in tensors[:-1] if each is not None]
    wanted = [each.requires_grad_() for each in rng.sample(given, rng.randint(1, len(given)))]
    ours = relu_conv_bn(*tensors, geometry, EPS)[0]
    theirs = layers(*(None if each is None else each.double() for each in tensors), geometry)
    pull = torch.randn_like(ours)
    found = ours, *torch.autograd.grad(ours, wanted, pull)
    expected = theirs, *torch.autograd.grad(theirs, wanted, pull.double())
    tolerance = TOLERANCES[ours.dtype]
    for each, right in zip(found, expected, strict=True):
        scale = 1 if ours.dtype == torch.float32 else right.abs().max().item() + 1
        torch.testing.assert_close(
            each.double(), right.double(), atol=tolerance * scale, rtol=tolerance
        )
