"""Storing, exporting and timing know a network only by the `Architecture` protocol."""

from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
from torch import nn

import acatool
from acatool.config.budget import Budget
from acatool.deploy import latency
from acatool.deploy.export import EMITTERS
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.nets.cells.target import CellArchitecture
from acatool.nets.classifier import Classifier, Normalising
from acatool.nets.nsa.ensemble import StochasticArchitecture
from acatool.nets.nsa.network import Family
from acatool.plan.layers import Cost, Size
from acatool.plan.network import plan_source
from acatool.plan.shape import make_shape
from acatool.store.model import ARCHITECTURES, write_model
from acatool.store.opening import random_model
from tests.helpers import SMALL_CELL, logits_of


@dataclass(frozen=True)
class Toy:
    """One convolution and a linear layer. It has neither a genotype nor a shape."""

    width: int
    kind, input, classes = "toy", Size(3, 8, 8), 5

    @property
    def cost(self):
        filters, linear = 27 * self.width, 5 * self.width
        return Cost(filters + self.width + linear + 5, 36 * filters + linear)

    def build(self, *, auxiliary=False):
        return ToyNet(self.width)

    def to_dict(self):
        return {"toy": self.width}


class ToyNet(Normalising, Classifier):
    def __init__(self, width):
        super().__init__(3)
        self.conv, self.linear = nn.Conv2d(3, width, 3), nn.Linear(width, 5)

    @property
    def architecture(self):
        return Toy(self.conv.out_channels)

    def classifier(self):
        return self.linear

    def forward(self, images):
        return self.linear(self.conv(self.normalised(images)).mean((2, 3)))


def emit_toy(net, graph):
    x = graph.conv(graph.normalised_input(net.mean, net.std), net.conv.weight, net.conv.bias)
    return graph.classifier(x, net.linear.weight, net.linear.bias)


SHAPE = {"channels": 4, "cells": 3, "classes": 5, "input": "3x8x8"}
PIXELS = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
EXAMPLES = {
    "genotype": CellArchitecture(plan_source(SMALL_CELL, SHAPE)),
    "nsa": StochasticArchitecture(make_shape(SHAPE), Family(2, True, True, True, False, 0)),
    "backbone": BackboneArchitecture(
        name="made-up",
        licence="none",
        model="test_efficientnet",
        arguments="{}",
        blocks=3,
        input=make_shape(SHAPE).input,
        sides=(16, 16),
        classes=make_shape(SHAPE).classes,
    ),
    "toy": Toy(4),
}


@pytest.fixture(autouse=True)
def _toy_in_the_tables(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "toy", lambda entries: Toy(entries["toy"]))
    monkeypatch.setitem(EMITTERS, "toy", emit_toy)
    monkeypatch.setattr(latency, "BURSTS", 3)


@pytest.fixture(params=EXAMPLES)
def architecture(request):
    return EXAMPLES[request.param]


def test_every_kind_has_a_reader_an_emitter_and_an_example():
    kinds = {each.kind for each in EXAMPLES.values()}
    assert kinds == set(ARCHITECTURES) == set(EMITTERS)


def test_a_built_net_offers_what_training_needs(architecture):
    net = architecture.build().eval()
    assert net.architecture == architecture
    assert net.cost() == architecture.cost
    assert net.cost().parameters == sum(each.numel() for each in net.parameters())
    assert net.classifier().out_features == architecture.classes
    (logits,) = net.heads(PIXELS, None)
    net.set_normalisation([0.5] * 3, [0.25] * 3)
    torch.testing.assert_close(net(0.5 + 0.25 * PIXELS), logits)


def test_a_net_is_stored_read_back_and_exported(architecture):
    net = random_model(architecture, 0).net
    net.set_normalisation([0.5] * 3, [0.25] * 3)
    path = acatool.save_model(net, "run/train/model.safetensors", names="abcde")
    for source in (path, "run/train", "run"):
        loaded = acatool.load_model(source)
        assert loaded.architecture.to_dict() == architecture.to_dict()
        assert loaded.stored_card["classes"] == tuple("abcde")
        assert torch.equal(loaded(PIXELS), net(PIXELS))
    exported = acatool.export("run")
    assert (exported.trained, exported.macs) == (True, architecture.cost.macs)
    torch.testing.assert_close(logits_of(exported.path, PIXELS), net(PIXELS), atol=1e-4, rtol=1e-4)


def test_a_net_is_counted_and_timed(architecture):
    budget = Budget({"latency_ms": 1000}, "cpu", 1, "fp32")
    stored = write_model(random_model(architecture, 0), "net.safetensors")
    file = acatool.export(stored).path
    before = latency.Profiler(budget)(architecture)
    after, timed = latency.measure_file(file, architecture, budget, "cpu")
    assert before.file_bytes == after.file_bytes == file.stat().st_size
    assert before.macs == architecture.cost.macs <= after.macs
    assert after.macs == latency.counted_in_file(architecture).macs
    assert before.latency_ms > 0
    assert 0 < timed.least <= after.latency_ms <= timed.most
    timings = acatool.bench(stored, file, batch_sizes=[2], seconds=0, device="cpu").results
    assert [each.provider for each in timings] == ["torch cpu", "CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("options", "cause"), [({"channels": 8}, "own weights and shape"), ({"passes": 2}, "--passes")]
)
def test_another_kinds_options_are_refused(options, cause):
    path = write_model(random_model(Toy(4), 0), "toy.safetensors")
    with pytest.raises(acatool.UserError, match=cause):
        acatool.export(path, **options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nsa": None}, "genotype, nsa"),
        ({"nsa": "{"}, "damaged"),
        ({"nsa": '{"architectures": 2}'}, "per_example"),
        ({"shape": None}, "shape"),
        ({"version": "99"}, "version 99"),
    ],
)
def test_a_file_that_cannot_be_read_names_its_fault(change, cause):
    path = write_model(random_model(EXAMPLES["nsa"], 0), "net.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        metadata = {key: text for key, text in (file.metadata() | change).items() if text}
    safetensors.torch.save_file(safetensors.torch.load_file(path), "bad.safetensors", metadata)
    with pytest.raises(acatool.UserError, match=rf"bad\.safetensors: .*{cause}"):
        acatool.load_model("bad.safetensors")
