"""Every fast net equals its plain twin, in outputs and in gradients."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import acatool
from acatool import Genotype
from acatool.genotype.spaces import OPERATIONS, SPACES, make_space
from acatool.nets.cells.layers import DepthwiseConv
from acatool.nets.cells.supernet import MixWeights, SuperNet, shuffled
from acatool.plan.network import MixedOpSettings, plan_source, plan_supernet
from acatool.plan.shape import make_shape
from acatool.search.methods import METHODS
from tests.helpers import DEVICES, cell
from tests.twins import supernet_gap, target_gap

EXACT = 1e-8
SMALL = make_shape({"channels": 4, "cells": 3, "input": "3x9x8"})
pytestmark = pytest.mark.usefixtures("either_path")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_each_methods_supernet(method, device):
    recipe = METHODS[method].recipe
    parts = recipe.search_space, recipe.mixed_op, recipe.edge_normalisation
    assert supernet_gap(replace(SMALL, channels=max(4, recipe.partial)), *parts, device) < EXACT


@pytest.mark.slow
@pytest.mark.parametrize("space", [*SPACES, "s1", ",".join(OPERATIONS)])
def test_each_spaces_supernet(space):
    nodes = 4 if space == "s1" else 2
    assert (
        supernet_gap(
            SMALL,
            make_space(space, nodes),
            MixedOpSettings(2, shuffle=True, auxiliary_skip=True),
            True,
        )
        < EXACT
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        {"channels": 6, "input": "1x17x12"},
        {"channels": 20, "cells": 4},
        {"layout": "imagenet", "input": "3x64x50"},
    ],
)
def test_supernets_of_other_shapes(shape):
    settings = MixedOpSettings(2, shuffle=True, auxiliary_skip=True)
    assert (
        supernet_gap(make_shape(SMALL.to_dict(), shape), make_space("s", 2), settings, False)
        < EXACT
    )


@pytest.mark.parametrize("name", ["darts_v2", "nasnet", "amoebanet"])
@pytest.mark.parametrize("allocation", ["none", "fixed:3"])
def test_published_target_nets(name, allocation):
    options = {**SMALL.to_dict(), "channels": 5, "allocation": allocation}
    assert target_gap(plan_source(name, options)) < EXACT


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", ["3x33x33", "3x30x30", "3x17x40", "1x8x8"])
def test_allocated_nets_at_odd_sizes(size, device):
    reduce = cell("s3:0:.8 d5:1:.7; id:0:.5 d3:1:.8")  # stride-2 refills of 1 and 3 channels
    genotype = Genotype(cell("s5:0:.4 mp:1:.3; d3:2:.5 noise:0:.2"), reduce)
    assert target_gap(plan_source(genotype, {**SMALL.to_dict(), "input": size}), device) < EXACT


def test_an_imagenet_target_net():
    shape = replace(SMALL, layout="imagenet", channels=18, input=(3, 64, 64))
    assert target_gap(plan_source(acatool.sample(seed=1), shape.to_dict())) < EXACT


@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("size", [(2, 3), (8, 8), (13, 10)])
def test_depthwise_against_autograd(kernel, stride, dilation, size):
    conv = DepthwiseConv(3, kernel, stride, dilation).double()
    x = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)
    ours = conv(x.contiguous(memory_format=torch.channels_last))
    theirs = F.conv2d(x, conv.weight, None, stride, conv.padding, dilation, 3)
    pull = torch.randn_like(theirs)
    found, expected = ((y, *torch.autograd.grad(y, (x, conv.weight), pull)) for y in (ours, theirs))
    torch.testing.assert_close(found, expected)


def test_a_hooked_relu_in_a_supernet_is_not_shared():
    plan = plan_supernet(SMALL, make_space("sep_conv_3x3,dil_conv_3x3", 2), MixedOpSettings())
    net, called = SuperNet(plan), []
    relus = [module for module in net.modules() if isinstance(module, torch.nn.ReLU)]
    for relu in relus:
        relu.register_forward_hook(lambda module, *_: called.append(module))
    net(torch.rand(2, *SMALL.input), MixWeights(torch.ones(2, 5, 2), None, torch.ones(())))
    assert len(called) == len(set(called)) == len(relus)


def test_second_derivatives_of_the_shuffle():
    x = torch.randn(2, 6, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x: shuffled(x.sin().chunk(2, 1)).square(), x, check_batched_grad=True
    )
