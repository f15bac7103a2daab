"""A cut backbone computes what timm's model does, in torch and in onnxruntime."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import acatool
from acatool.data.images import folds_of
from acatool.data.probes import FOLDS, fit_probe
from acatool.data.stores import resident
from acatool.deploy.export import to_onnx
from acatool.nets.backbone.weights import open_weights
from acatool.plan.layers import Size
from acatool.store.model import Model, unnamed_card
from acatool.training.backbones import Backbone
from acatool.training.optimiser import RelativeAdam
from tests.helpers import blobs, logits_of

FAMILIES = [
    "test_efficientnet",
    "mobilenetv2_035",
    "mobilenetv3_small_050",
    "test_resnet",
    "test_convnext",
    "test_vit",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_blocks_give_timms_features_and_any_cut_exports(name, weights_of):
    backbone = Backbone(open_weights(weights_of(name)))
    whole = backbone.whole(Size(1, 16, 24), (32, 48), 3)
    assert whole.blocks > 3
    x = torch.randn(2, 3, 32, 48)
    expected = backbone.weights.model(**backbone.weights.sized((32, 48))).forward_features(x)
    assert torch.allclose(backbone.frozen(whole).blocks(x), expected, atol=1e-4, rtol=1e-3)

    net, pixels = backbone.frozen(replace(whole, blocks=3)).eval(), torch.rand(2, 1, 16, 24)
    net.centre.normal_()
    net.spread.uniform_(1, 2)
    file = to_onnx(Model(net, unnamed_card(3))).SerializeToString()
    assert torch.allclose(logits_of(file, pixels), net(pixels), atol=1e-4)


def test_the_cost_is_what_torch_counts(backbone):
    net = replace(
        Backbone(open_weights(backbone)).whole(Size(3, 32, 32), (32, 32), 5), blocks=4
    ).build()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        net(torch.rand(1, 3, 32, 32))
    assert 2 * net.cost().macs == counter.get_total_flops()
    assert net.cost().parameters == sum(each.numel() for each in net.parameters())


def test_relative_adam_is_adam_on_filters_of_size_one():
    weight = nn.Parameter(torch.randn(4, 3) * torch.tensor([[1e-3], [0.1], [1], [50]]))
    size = weight.detach().square().mean(1, keepdim=True).sqrt()
    unit, target = nn.Parameter(weight.detach() / size), torch.randn(4, 3)
    ours, theirs = RelativeAdam([weight], [], torch.tensor(0.01)), torch.optim.Adam([unit], 0.01)
    for _ in range(5):
        weight.grad = unit.grad = None
        for each in (weight, unit * size):
            (each - target).square().sum().backward()
        ours.step()
        theirs.step()
    assert torch.allclose(weight, unit * size, rtol=1e-4)


@pytest.mark.parametrize("width", [6, 90])
def test_the_probe_keeps_groups_whole_and_agrees_with_scikit_learn(width):
    images = resident(*map(torch.from_numpy, blobs(60, classes=2)), 255)
    images = replace(images, all_groups=torch.arange(60) % 20)
    features, folds = torch.randn(60, width), folds_of(images, FOLDS)
    assert folds.view(3, 20).eq(folds[:20]).all()
    probe = fit_probe(features, images, 2)
    inputs, ridge = (
        (features - probe.centre) / probe.spread / width**0.5,
        Ridge(0.5, fit_intercept=False),
    )
    guesses = (
        cross_val_predict(ridge, inputs, images.labels - 0.5, cv=PredefinedSplit(folds.numpy())) > 0
    )
    assert probe.right.tolist() == (guesses == images.labels.numpy()).tolist()


@pytest.mark.parametrize("fault", ["another", "missing", "extra", "loads"])
def test_weights_that_do_not_match_their_architecture_are_refused(fault, backbone, small_data):
    folder = Path(shutil.copytree(backbone, "copy"))
    config = json.loads((folder / "config.json").read_text())
    state = safetensors.torch.load_file(backbone / "model.safetensors")
    if fault == "another":
        config["architecture"] = "test_resnet"
    elif fault == "missing":
        del state["conv_stem.weight"]
    elif fault == "extra":
        state["blocks.9.0.conv.weight"] = torch.zeros(1)
    else:
        config["model_args"] = {"checkpoint_path": "other.pt"}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(acatool.UserError, match=r"config\.json names|other weights"):
        acatool.train(backbone=folder, data=small_data)
