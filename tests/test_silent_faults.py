"""Results that would be wrong without a word are refused, or named."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

import acatool
from acatool.devices import find_device
from acatool.files import as_json
from acatool.nets.cells.layers import DepthwiseConv
from tests.data.helpers import open_data
from tests.helpers import BRIEF, SMALL_CELL, TINY_FLAGS, blobs, fill, finish, start, state_of


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


def test_a_net_that_is_not_finite_in_evaluation_is_a_failure(tiny, monkeypatch):
    def overflow(step, *_):
        step.net.stems[0][1].running_var.fill_(-1)

    model = acatool.load_model(acatool.train(SMALL_CELL, **tiny, out="good").folder)
    monkeypatch.setattr("acatool.training.train.recompute_statistics", overflow)
    with pytest.raises(acatool.UserError, match="NaN or infinity"):
        acatool.train(SMALL_CELL, **tiny, out="bad")
    assert not {"result.json", "model.safetensors"} & {path.name for path in Path("bad").iterdir()}
    state = model.state_dict() | {"stems.0.1.running_var": torch.full((12,), -1.0)}
    acatool.save_model("good", "bad.safetensors", weights=state)
    fill("photos", 2)
    with pytest.raises(acatool.UserError, match="NaN or infinity"):
        acatool.predict("bad.safetensors", "photos")
    assert json.loads(as_json([float("nan"), {"a": -float("inf")}])) == [None, {"a": None}]


def test_numbers_that_are_names_are_not_paired_in_order():
    fill("first", 30, classes=("0", "90", "180"))
    fill("second", 9, classes=("90", "180", "270"), seed=1)
    fill("third", 9, classes=("0", "1", "2"), seed=1)
    folder = acatool.train(SMALL_CELL, **BRIEF, data="first").folder
    for data, stranger in (("second", "270"), ("third", "1")):
        with pytest.raises(acatool.UserError, match=f"no class '{stranger}'"):
            acatool.evaluate(folder, data=data)


def test_labels_that_may_count_from_either_number_are_refused():
    images, labels = blobs(20, classes=2)
    np.savez("a.npz", x=images, y=labels + 1, classes=["a", "b", "c"])
    with pytest.raises(acatool.UserError, match="from 0 or from 1"):
        open_data("a.npz")


def test_weight_decay_reaches_muons_weights(tiny):
    def weights(**settings):
        options = tiny | {"recipe": "modern", "settings": settings}
        return state_of(acatool.train("resnet", **options).folder)["net"][
            "cells.1.inputs.1.1.weight"
        ]

    off = weights(weight_decay=0)
    assert torch.equal(off, weights(weight_decay=0, muon_weight_decay=0))
    assert off.norm() > weights(weight_decay=0, muon_weight_decay=0.5).norm()


def test_a_setting_without_effect_is_named(tiny, capsys):
    idle = {"candidates": 3, "milestones": 0.5, "muon_rate": 0.1, "train.epochs": 3}
    acatool.run_search(**tiny, settings={"nodes": 1, "momentum": 0.5, **idle})
    warnings = said(capsys)
    assert warnings.count("has no effect") == len(idle)
    assert all(f"setting {name} has no effect" in warnings for name in idle)


def test_a_lack_of_memory_does_not_blame_an_image(cli, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    fill("photos")
    monkeypatch.setattr(Image.Image, "resize", no_memory)
    assert "memory ran out" in cli("train darts_v2 --data photos").err


def test_control_characters_and_stray_bytes_stay_text(cli):
    fill("photos", 40, classes=("a\x1b[31m", "b\x07"))
    for file in list(Path("photos").rglob("*.png")):
        file.rename(file.with_name(os.fsdecode(b"\xff") + file.name))
    flags = f"{TINY_FLAGS} --epochs 1 --set learning_rate=0 --data photos --confusion c.svg"
    answer = cli("train darts_v2 --out run", flags)
    tested = cli("eval run")
    assert "a\\x1b[31m" in tested.out
    assert "\x1b" not in answer.out + answer.err + tested.out + tested.err
    ElementTree.parse("c.svg")
    assert "\\udcff" in acatool.report("run", thumbnails=True).read_text()


def test_too_many_classes_for_a_confusion_matrix_are_refused_before_the_training():
    np.savez("many.npz", x=blobs(2002, (2, 2, 1))[0], y=np.arange(2002) // 2)
    with pytest.raises(acatool.UserError, match="at most 1,000 classes"):
        acatool.train(SMALL_CELL, **BRIEF, data="many.npz", confusion="c.svg")
    assert not Path("runs").exists()


def test_a_dilated_depthwise_gradient_is_right_under_bfloat16():
    conv = DepthwiseConv(16, 5, 1, 2)
    x = torch.randn(4, 16, 8, 8).contiguous(memory_format=torch.channels_last)
    pull = torch.randn(4, 16, 8, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = conv(x)
    (found,) = torch.autograd.grad(y, conv.weight, pull)
    (expected,) = torch.autograd.grad(conv.eval()(x), conv.weight, pull.float())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_torch_without_cuda_beside_a_gpu_is_named(monkeypatch, capsys):
    monkeypatch.setattr("torch.version.cuda", None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert find_device("auto").type == "cpu"
    assert "built without CUDA" in said(capsys)
    with pytest.raises(acatool.UserError, match="built without CUDA"):
        find_device("cuda")


UNGUARDED = """
import multiprocessing, acatool
from acatool.data import stores
multiprocessing.set_start_method("spawn")
stores.FORKS, stores.LEAST_FOR_WORKERS = False, 1
print("ran")
assert not acatool.study("study.toml", device="cpu,cpu").failures
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_where_processes_are_spawned():
    fill("photos", 20)
    Path("script.py").write_text(UNGUARDED)
    Path("study.toml").write_text(
        'data = "photos"\nrecipe = "quick"\nmethods = []\ngenotypes = ["resnet"]\nseeds = [0]\n'
        "train = {epochs = 1, channels = 2}"
    )
    assert finish(start("script.py")).count("ran\n") == 1
