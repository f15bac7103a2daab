"""The compact layout, against a residual net written the usual way, and against onnxruntime."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import acatool
from tests.helpers import cell, genotypes, logits_of


def layer(inputs, outputs, *between):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(nn.ReLU(), conv, *between, nn.BatchNorm2d(outputs))


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(layer(width, width), layer(width, width))

    def forward(self, x):
        return x + super().forward(x)


def outputs_and_gradients(net, images):
    logits = net(images)
    return logits, *torch.autograd.grad(logits.sin().sum(), list(net.parameters()))


def test_the_shipped_baseline_is_a_plain_residual_net():
    plain = nn.Sequential(layer(3, 4)[1:])
    for width in (8, 16, 32):
        plain.extend([layer(width // 2, width, nn.MaxPool2d(2)), Residual(width)])
    plain.extend([nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, 10)]).double()
    plain[-1].register_forward_pre_hook(lambda _, given: 0.3 * given[0])
    net = acatool.build("resnet", channels=8).double()
    with torch.no_grad():
        for ours, theirs in zip(net.parameters(), plain.parameters(), strict=True):
            ours.copy_(theirs)
    images = torch.rand(3, 3, 32, 32, dtype=torch.float64)
    found, expected = (outputs_and_gradients(each, images) for each in (net, plain))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    genotypes(most=2).filter(lambda each: "noise" not in repr(each)),
    st.sampled_from(["3x17x12", "1x2x1", "3x32x32"]),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([(5, 1), (27, 16)]),
    st.sampled_from(["none", "direct"]),
    st.integers(1, 4),
)
def test_any_net_exports_even_with_negative_scales(genotype, size, stem, widths, allocation, cells):
    shape = {"input": size, "stem": stem, "channels": widths[0], "align": widths[1], "cells": cells}
    net = acatool.build(genotype, layout="compact", allocation=allocation, **shape)
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.normal_(norm.weight)
            nn.init.normal_(norm.bias)
    pixels = torch.rand(2, *net.shape.input)
    found = logits_of(acatool.export(net.eval(), overwrite=True).path, pixels)
    torch.testing.assert_close(found, net(pixels), atol=1e-4, rtol=1e-3)


def test_widths_are_whole_blocks_and_a_share_in_blocks_shrinks_the_file():
    half = cell("conv_3x3:1:.5")
    genotype = acatool.Genotype(half, half, "direct", shape={"layout": "compact", "align": 16})
    stages = acatool.inspect(genotype, channels=36).stages
    assert [stage.channels for stage in stages if stage.cells] == [32, 80, 144]
    exported = acatool.export(genotype, channels=32)
    assert exported.file_bytes < 4.1 * exported.parameters


def test_a_genotype_keeps_its_shape_through_files_and_trainings(tiny):
    shape = {"layout": "compact", "channels": 6, "cells": 2, "stem": 4}
    resnet = acatool.load("resnet")
    acatool.save(acatool.Genotype(resnet.normal, resnet.reduce, shape=shape), "mine.json")
    options = {"data": tiny["data"], "epochs": 1, "device": "cpu"}
    first = acatool.train("mine.json", **options).folder
    tuned = acatool.train(weights=first, **options).folder
    for source in ("mine.json", first, first / "genotype.json", tuned, acatool.load(tuned)):
        assert acatool.inspect(source).shape.items() >= shape.items()
    assert acatool.inspect(acatool.train(first, **options, cells=1).folder).shape["cells"] == 1
    assert "stem" not in acatool.inspect("mine.json", layout="cifar").shape
    assert any("shape" in loss for loss in acatool.convert("mine.json", "darts").losses)
    state = acatool.load_model(first).state_dict()
    assert acatool.export(first / "genotype.json", weights=state).trained


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("inspect darts_v2 --stem 2", "--layout compact"),
        ("inspect resnet --stem 3", "1, 2, 4"),
        ("inspect resnet --allocation direct", "strength on every edge"),
        ("nsa train --layout compact", "is for cells"),
    ],
)
def test_refusals(cli, command, cause):
    answer = cli(command)
    assert answer.code == 2
    assert cause in answer.err
