import torch

import acatool
from acatool.nets.target import drop_path_scales
from tests.helpers import cell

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
