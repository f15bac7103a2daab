import pytest
import torch

import acatool
from acatool.nets.cells.target import drop_path_scales
from tests.helpers import cell
from tests.twins import target_gap

HALF = torch.tensor(0.5)


def small_net():
    return acatool.build(acatool.Genotype(*[cell("s3:0:.5 d3:1:.25")] * 2), channels=4, cells=3)


def test_each_sample_is_dropped_or_doubled():
    scales = drop_path_scales(HALF, torch.ones(64, 2, 3, 3))
    assert (scales.shape, set(scales.flatten().tolist())) == ((64, 1, 1, 1), {0, 2})


def test_identity_channels_and_the_input_are_left_alone():
    edge, x = small_net().cells[0].edges_by_node()[0][1], torch.randn(32, 4, 5, 5)
    before = x.clone()
    given, refill = edge(x, HALF).split(2, 1)
    assert torch.equal(x, before)
    assert torch.equal(refill, x[:, 2:])
    assert 0 < given.flatten(1).any(1).sum() < 32


def test_evaluation_drops_nothing():
    net, images = small_net().eval(), torch.rand(8, 3, 8, 8)
    assert torch.equal(net.heads(images, HALF)[0], net(images))


@pytest.mark.parametrize("genotype", ["aca_cifar10_quick", "darts_v2"])
def test_dropped_paths_equal_the_plain_twins(genotype, either_path):
    net = acatool.build(genotype, channels=8, cells=3, input="3x8x8")
    assert target_gap(net.plan, drop_path=0.5) < 1e-8


def test_hooks_see_an_edge_and_its_operation_before_the_sum_and_the_drop():
    net, seen = small_net(), {}
    edge = net.cells[0].edges_by_node()[0][0]
    for name, module in {"norm": edge.op[-1], "op": edge.op, "edge": edge}.items():
        module.register_forward_hook(lambda _, x, y, name=name: seen.update({name: y}))
    net.heads(torch.rand(16, 3, 8, 8), HALF)
    assert torch.equal(seen["op"], seen["norm"])
    assert set((seen["edge"] / seen["op"]).flatten().tolist()) == {0, 2}
