import re

import numpy as np
import pytest
import torch

import acatool
from acatool.data.originals import STATISTICS
from acatool.plan.shape import make_shape
from acatool.store.opening import model_and_data, open_model
from tests import plain
from tests.helpers import cell, fill, logits_of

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


@pytest.fixture
def tensors(net):
    return dict(zip(their_names(), net.state_dict().values(), strict=True))


@pytest.mark.parametrize(
    ("classes", "data", "expected"),
    [
        (100, "CIFAR-100", "cifar100"),
        (100, None, "cifar100"),
        (10, "svhn", "svhn"),
        (10, "photos", "cifar10"),
    ],
)
def test_they_get_their_data_sets_normalisation(classes, data, expected, tensors):
    tensors["classifier.weight"] = tensors["classifier.weight"][:1].repeat(classes, 1)
    tensors["classifier.bias"] = torch.zeros(classes)
    options, _ = model_and_data({"weights": tensors, "data": data})
    assert np.allclose(open_model(GENOTYPE, options).statistics(), STATISTICS[expected])


def test_fairdarts_names_its_edges_by_node_and_source(tensors, net):
    renamed = {re.sub(r"_ops\.(\d)", r"_ops.2.\1.0", name): each for name, each in tensors.items()}
    path = acatool.save_model(GENOTYPE, "m.safetensors", weights=renamed, mean=[0], std=[1])
    pixels = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(acatool.load_model(path)(pixels), net(pixels))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {k.replace("_ops.0.", "_ops.0._ops.4."): v for k, v in t.items()}, "a search's"),
        (
            lambda t: t | {"cells.0._ops.1.1.running_mean": torch.ones(4)},
            r"_ops\.1\.1\.running_mean.*fork",
        ),
        (
            lambda t: {
                k: v
                for k, v in t.items()
                if not re.search(r"op\.2\.(weight|bias)", k) or v.ndim > 1
            },
            r"op\.2\.weight.*fork",
        ),
    ],
)
def test_another_programs_difference_is_named(change, cause, tensors):
    torch.save(change(tensors), "weights.pt")
    with pytest.raises(acatool.UserError, match=cause):
        acatool.export(GENOTYPE, weights="weights.pt")
    with pytest.raises(acatool.UserError) as refusal:
        acatool.inspect("weights.pt")
    assert ("--weights" in str(refusal.value)) == (cause != "a search's")


def test_our_own_searchs_weights_are_named_too(whole_run):
    with pytest.raises(acatool.UserError, match="a search's"):
        acatool.export(whole_run.genotype, weights=whole_run.folder / "search/checkpoint.pt")


def test_training_goes_on_from_another_programs_weights(tensors, capsys):
    torch.save(tensors, "weights.pt")
    fill("data", 30)
    options = {"data": "data", "epochs": 1, "freeze": "cells", "device": "cpu"}
    tuned = acatool.load_model(acatool.train(GENOTYPE, weights="weights.pt", **options).folder)
    assert (tuned.shape.classes, tuned.shape.channels, tuned.shape.input) == (2, 4, (3, 32, 32))
    assert torch.equal(tuned.stems[0][0].weight, tensors["stem.0.weight"])
    assert "cannot be known" in capsys.readouterr().err
