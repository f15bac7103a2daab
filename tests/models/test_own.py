"""From the user's own loop back to files."""

import pytest
import safetensors.torch
import torch
from torch import nn

import acatool
from tests.helpers import cell, logits_of

GENOTYPE = acatool.Genotype(*[cell("s3:0:.5 d3:1:.2")] * 2)
PIXELS = torch.rand(3, 1, 12, 12, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=[{}, {"se": True, "layout": "imagenet"}], ids=["cifar", "imagenet"])
def net(request):
    net = acatool.build(GENOTYPE, channels=4, cells=4, classes=3, input="1x12x12", **request.param)
    sgd = torch.optim.SGD(net.parameters(), 0.1)
    nn.functional.cross_entropy(net(PIXELS), torch.arange(3)).backward()
    sgd.step()
    return net


def test_a_net_is_saved_and_exported_and_left_as_it_was(net):
    path = acatool.save_model(net, "mine.safetensors", names=["a", "b", "c"])
    exported = acatool.export(nn.DataParallel(net), "mine.onnx")
    assert exported.trained
    assert all(module.training for module in net.modules())
    expected = net.eval()(PIXELS)
    torch.testing.assert_close(acatool.load_model(path)(PIXELS), expected)
    torch.testing.assert_close(logits_of("mine.onnx", PIXELS), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", ["dict", "torch", "safetensors", "checkpoint"])
def test_a_state_dict_is_exported(form, net):
    state = weights = net.state_dict()
    if form == "safetensors":
        safetensors.torch.save_file(state, weights := "w.safetensors")
    elif form != "dict":
        wrapped = {"model_state_dict": {f"_orig_mod.{name}": each for name, each in state.items()}}
        torch.save(state if form == "torch" else wrapped, weights := "w.pt")
    acatool.export(GENOTYPE, weights=weights, input="1x12x12")
    torch.testing.assert_close(
        logits_of("model.onnx", PIXELS), net.eval()(PIXELS), atol=1e-4, rtol=1e-4
    )
    with pytest.raises(acatool.UserError, match=r"cells\.0\..*the genotype"):
        acatool.export("darts_v2", weights=weights)


def test_a_new_classifier_is_kept_and_any_other_change_refused(net):
    net.head[0].linear = nn.Linear(net.head[0].linear.in_features, 7)
    assert acatool.inspect(acatool.export(net).path).shape["classes"] == 7
    net.cells[3].inputs[1][0] = nn.Sigmoid()
    with pytest.raises(acatool.UserError, match="no longer computes"):
        acatool.export(net)


def test_a_loaded_net_keeps_its_classes_and_admits_that_its_past_is_not_whole(
    whole_run, small_data, capsys
):
    path = acatool.save_model(acatool.load_model(whole_run.folder), "again.safetensors")
    assert acatool.evaluate(path, data=small_data).confusion == whole_run.confusion
    assert "cannot be known" in capsys.readouterr().err
    with pytest.raises(acatool.UserError, match="belongs to a run"):
        acatool.save_model(path, whole_run.folder / "train/model.safetensors")


def test_the_last_features_are_what_the_classifier_reads(net):
    features = net.eval().features(PIXELS)
    sides = [12, 6, 3] if net.shape.layout == "cifar" else [2, 1, 1]
    assert [each.shape[1:] for each in features] == [
        (c, s, s) for c, s in zip((4, 8, 16), sides, strict=True)
    ]
    torch.testing.assert_close(net.head(features[-1]), net(PIXELS))
