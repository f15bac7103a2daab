"""Networks as PyTorch source, and as torch.export's programs."""

import runpy
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.feature_extraction import create_feature_extractor

import acatool
from acatool import Genotype, UserError
from acatool.genotype.sources import shipped
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.network import plan_source
from acatool.store.opening import random_model
from tests.helpers import cell, finish, genotypes, start
from tests.inspector.test_edges import ALLOCATED, NB201

# Noise has no two draws alike, so both sides get zeros for it.
ALONE = """
import pathlib, runpy, sys
sys.modules["acatool"] = sys.modules["safetensors"] = None
import torch
torch.randn_like = torch.zeros_like
files = list(pathlib.Path().glob("*.py"))
for file in files:
    pixels, logits = torch.load(file.with_suffix(".pt"))
    found = runpy.run_path(str(file))["Network"]().double()(pixels)
    torch.testing.assert_close(found, logits, atol=1e-9, rtol=0, msg=lambda m: f'{file} {m}')
print(len(files), "agree")
"""
SMALL = {"cells": 3, "channels": 4, "input": "3x9x12"}


def exported(name, genotype, **shape):
    """Export a net with random weights, and keep its logits in float64 beside it."""
    net = random_model(CellArchitecture(plan_source(genotype, shape)), 0).net
    acatool.export(net, f"{name}.py")
    pixels = torch.rand(2, *net.shape.input).double()
    with torch.no_grad():
        torch.save((pixels, deepcopy(net).double()(pixels)), f"{name}.pt")
    return net


@pytest.mark.slow
def test_the_source_equals_our_net_where_acatool_cannot_be_imported(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    layouts, count = ["cifar", "imagenet", "compact"], 0
    for count, name in enumerate(shipped(), 1):
        exported(name, name, layout=layouts[count % 3], **SMALL)
    exported("nb201", NB201, se=True, **SMALL | {"cells": 5})

    @settings(max_examples=9)
    @given(genotypes(most=2), st.sampled_from(["adaptive", "direct", "fixed:1"]), st.booleans())
    def export_random(genotype, allocation, se):
        nonlocal count
        count += 1
        shape = SMALL | {"layout": layouts[count % 3], "cells": 2 + count % 4, "se": se}
        exported(f"random_{count}", genotype, allocation=allocation, **shape)

    export_random()
    assert f"{count + 1} agree" in finish(start("-c", ALONE))
    rules = ["--select", "E,W,F,I,B,UP,SIM,C4,RET,PTH,RUF"]
    for command in (["check", *rules], ["format", "--diff"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--isolated", "."], check=True)


def test_darts_v2_is_short():
    from acatool.deploy.source import python_source
    from acatool.store.model import unnamed_card

    source = python_source(plan_source("darts_v2", {}), unnamed_card(10), None)
    assert len(source.splitlines()) < 199  # and a line for the checksum


@pytest.mark.parametrize("layout", ["cifar", "imagenet", "compact"])
def test_the_source_serves_as_a_backbone(layout):
    net = exported("net", ALLOCATED, layout=layout, cells=4, channels=4, input="3x64x64")
    theirs, pixels = runpy.run_path("net.py")["Network"](), torch.rand(1, 3, 64, 64)
    features = theirs.forward_features(pixels)
    torch.testing.assert_close(features, net.features(pixels))
    stages = zip(theirs.stage_channels, theirs.stage_strides, strict=True)
    assert [each.shape[1:3] for each in features] == [(width, 64 // n) for width, n in stages]
    torch.testing.assert_close(torch.fx.symbolic_trace(theirs)(pixels), net(pixels))
    nodes = {f"cells.{index}": str(index) for index in theirs.stage_ends}
    extracted = create_feature_extractor(theirs, nodes)(pixels)
    torch.testing.assert_close(list(extracted.values()), features)


@pytest.mark.slow
def test_the_source_compiles_as_one_graph():
    tiny = Genotype(*[cell("d3:0:.5 mp:1:.25")] * 2)
    net, pixels = exported("net", tiny, **SMALL), torch.rand(2, 3, 9, 12)
    compiled = torch.compile(runpy.run_path("net.py")["Network"](), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(pixels), net(pixels))


@pytest.mark.slow
def test_a_program_takes_any_batch_and_names_no_folder():
    net = exported("net", Genotype(*[cell("d3:0:.5 mp:1:.25")] * 2), **SMALL)
    acatool.export(net, "net.pt2")
    program = torch.export.load("net.pt2").module()
    for batch in (1, 5):
        pixels = torch.rand(batch, 3, 9, 12)
        torch.testing.assert_close(program(pixels), net(pixels))
    assert str(Path(acatool.__file__).parent).encode() not in Path("net.pt2").read_bytes()
    with pytest.raises(UserError, match="holds a trained model"):
        acatool.export("darts_v2", "net.pt2", **SMALL)


def test_a_users_operation_is_imported_or_refused_by_name(monkeypatch):
    text = "import torch\ndef make(c, stride):\n    return torch.nn.Conv2d(c, c, 3, stride, 1)"
    Path("my_layers.py").write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    from my_layers import make

    acatool.register_operation("mine", make)
    acatool.register_operation("hidden", lambda width, stride: make(width, stride))
    net = exported("net", Genotype(*[cell("mine:0 s3:1")] * 2), **SMALL)
    pixels = torch.rand(1, 3, 9, 12)
    torch.testing.assert_close(runpy.run_path("net.py")["Network"]()(pixels), net(pixels))
    with pytest.raises(UserError, match="operation hidden cannot be imported"):
        acatool.export(Genotype(*[cell("hidden:0")] * 2), "other.py", **SMALL)


def test_class_names_stay_text_and_no_file_of_value_is_replaced(cli):
    names = ['"""; raise SystemExit #', "a\\'\nb", "猫"]
    acatool.save_model(acatool.build(ALLOCATED, classes=3, **SMALL), "m.safetensors", names=names)
    assert cli("export m.safetensors net.py").code == 0
    assert runpy.run_path("net.py")["CLASSES"] == names
    before = Path("m.safetensors").read_bytes()
    assert cli("export m.safetensors m.py").code == 0
    assert Path("m.safetensors").read_bytes() == before
    Path("train.py").write_text("print('mine')")
    assert "no file of acatool's" in cli("export m.safetensors train.py").err
    assert not Path("train.safetensors").exists()
    with pytest.raises(UserError, match="holds a trained model"):
        acatool.export(acatool.build(ALLOCATED, **SMALL), "net.py")
