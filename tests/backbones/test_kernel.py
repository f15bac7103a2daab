"""A folded layer in the CPU kernel, against torch's own convolution and activation."""

import random

import pytest
import torch
import torch.nn.functional as F

from acatool.kernels.folded import ACTIVATIONS, folded_layer
from tests.twins import require_kernel


def outcomes(y, inputs, *, twice=False):
    gradients = torch.autograd.grad(y.sin().sum(), inputs, create_graph=twice)
    if twice:
        gradients = torch.autograd.grad(sum(each.square().sum() for each in gradients), inputs)
    return [y, *gradients]


@pytest.mark.parametrize(("dtype", "most"), [(torch.float64, 1e-10), (torch.float32, 1e-3)])
def test_random_layers_equal_torchs(dtype, most, monkeypatch):
    require_kernel()
    rng = random.Random(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: rng.randint(1, 3))
    for case in range(150):
        side, inputs = rng.choice([1, 1, 3, 5, 7]), rng.randint(1, 70)
        stride, groups = (1, 1) if side == 1 else (rng.randint(1, 3), inputs)
        outputs, activation = rng.randint(1, 70) if side == 1 else inputs, rng.choice(ACTIVATIONS)
        wide = torch.randn(rng.randint(1, 4), rng.randint(1, 12), rng.randint(1, 20), inputs + 3)
        x = wide.to(dtype).permute(0, 3, 1, 2)[:, :inputs].requires_grad_(case % 5 > 0)
        weight = torch.randn(outputs, inputs // groups, side, side, dtype=dtype).requires_grad_()
        bias = torch.randn(outputs, dtype=dtype, requires_grad=True)
        plain = activation()(F.conv2d(x, weight, bias, stride, side // 2, groups=groups))
        fast = folded_layer(x, weight, bias, stride, activation)
        learning = [each for each in (x, weight, bias) if each.requires_grad]
        ours, theirs = (outcomes(y, learning, twice=case % 15 == 0) for y in (fast, plain))
        assert all((a - b).norm() <= most * b.norm() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    ("size", "stride"), [((4, 5, 1, 1), 1), ((4, 6, 1, 1), 2), ((4, 1, 3, 3), 1), ((6, 1, 2, 2), 1)]
)
def test_weights_that_do_not_fit_never_reach_the_kernel(size, stride):
    x, weight = torch.rand(2, 6, 4, 4), torch.rand(size)
    assert folded_layer(x, weight, torch.rand(len(weight)), stride, torch.nn.ReLU) is None
