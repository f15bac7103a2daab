import pytest
import torch

import acatool
from acatool.plan.shape import make_shape
from tests import plain
from tests.helpers import cell, logits_of

GENOTYPE = acatool.Genotype(cell("s3:0 mp:1"), cell("id:0 d5:1"))
NORM = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def layers(prefix, *numbers):
    """Convolutions, and then a batch norm."""
    *convolutions, norm = (f"{prefix}.{number}" for number in numbers)
    return [f"{name}.weight" for name in convolutions] + [f"{norm}.{part}" for part in NORM]


def their_names():
    names = layers("stem", 0, 1)
    for number in range(3):
        cell = f"cells.{number}"
        halving = ("conv_1", "conv_2", "bn")
        names += layers(f"{cell}.preprocess0", *(halving if number == 2 else ("op.1", "op.2")))
        names += layers(f"{cell}.preprocess1.op", 1, 2)
        if number == 0:
            names += layers(f"{cell}._ops.0.op", 1, 2, 3) + layers(f"{cell}._ops.0.op", 5, 6, 7)
        else:
            names += layers(f"{cell}._ops.0", *halving) + layers(f"{cell}._ops.1.op", 1, 2, 3)
    return [*names, "classifier.weight", "classifier.bias"]


@pytest.fixture
def net():
    net = plain.target(make_shape({"channels": 4, "cells": 3}), GENOTYPE)
    for _ in range(20):
        net(torch.randn(4, 3, 32, 32))
    return net.eval()


@pytest.mark.parametrize("prefix", ["", "module."])
def test_weights_that_darts_saved_give_its_logits(net, prefix):
    tensors = dict(zip(their_names(), net.state_dict().values(), strict=True))
    tensors["auxiliary_head.classifier.bias"] = torch.ones(10)
    torch.save({prefix + name: tensor for name, tensor in tensors.items()}, "weights.pt")
    path = acatool.export(GENOTYPE, weights="weights.pt", mean=[0.5], std=[0.25]).path
    pixels = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(logits_of(path, pixels), net((pixels - 0.5) / 0.25))

    other = acatool.Genotype(cell("s5:0 mp:1"), GENOTYPE.reduce)
    with pytest.raises(acatool.UserError, match=r"cells\.0\._ops\.0\.op\.1\.weight"):
        acatool.export(other, weights="weights.pt")
