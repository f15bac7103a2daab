"""Going on from trained weights."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import acatool
from tests.helpers import SMALL_CELL, TINY, TINY_FLAGS, fill, history, same

ON = {"epochs": 1, "batch_size": 8, "device": "cpu"}


@pytest.fixture
def base():
    fill("old/train", 24, classes=("cat", "dog", "emu"))
    fill("old/test", 12, classes=("cat", "dog", "emu"), seed=1)
    fill("new", 48, (10, 10, 3), classes=("ant", "dOG", "emu"), seed=2)
    return acatool.train(SMALL_CELL, **TINY, se=True, data="old", out="base").folder


def test_classes_keep_their_rows_by_name_and_the_net_its_shape(base, capsys):
    still = {"learning_rate": 0, "precise_norm": False}
    tuned = acatool.train(weights=base, data="new", **ON, settings=still)
    before, after = acatool.load_model(base), acatool.load_model(tuned.folder)
    assert after.shape == replace(before.shape, classes=4)
    assert [each.name for each in tuned.classes] == ["cat", "dog", "emu", "ant"]
    assert torch.equal(after.head[0].linear.weight[:3], before.head[0].linear.weight)
    assert torch.equal(after.mean, before.mean)
    assert same(dict(after.cells.named_parameters()), dict(before.cells.named_parameters()))
    message = " ".join(capsys.readouterr().err.split())
    assert "['ant']" in message
    assert "['cat']" in message


@pytest.mark.slow
@pytest.mark.parametrize(("freeze", "cells"), [("stem", 0), (2, 2), ("cells", 3)])
def test_frozen_parts_keep_their_weights_and_statistics(freeze, cells, base):
    tuned = acatool.train(weights=base, data="new", freeze=freeze, **ON)
    before, after = acatool.load_model(base), acatool.load_model(tuned.folder)
    pairs = zip([before.stems, *before.cells], [after.stems, *after.cells], strict=True)
    unchanged = [same(old.state_dict(), new.state_dict()) for old, new in pairs]
    assert unchanged == [True] * (1 + cells) + [False] * (3 - cells)


def test_every_image_keeps_its_side_through_two_generations(base):
    """All of the old images are thrown into one folder with new ones."""
    fill("all", 30, classes=("cat", "dog", "emu"), seed=3)
    for file in Path("old").rglob("*.png"):
        shutil.copy(file, Path("all", file.parent.name, f"{file.parts[1]}-{file.name}"))
    first = acatool.train(weights=base, data="all", **ON).folder
    second = acatool.train(weights=first / "model.safetensors", data="all", **ON).folder
    for folder in (first, second):
        held = json.loads((folder / "splits.json").read_text())["test"]
        assert sum("/test-" in name for name in held) == 12
        assert not any("/train-" in name for name in held)
    assert acatool.evaluate(second, data="old/test").images == 12
    assert acatool.evaluate(second, data="old/train").split == "training"


@pytest.mark.slow
def test_the_rate_is_lower_and_the_page_repeats_the_run(base, cli):
    afresh = cli("train base --data new --epochs 1 --image-size 8 --out afresh", TINY_FLAGS)
    assert "starts afresh" in afresh.err
    command = "train --weights base --data new --epochs 1 --batch-size 8 --freeze stem --out on"
    assert "starts afresh" not in cli(command).err
    assert history("on")[0]["learning_rate"] < history("afresh")[0]["learning_rate"]
    assert "--weights base/model.safetensors" in acatool.report("on").read_text()
    assert cli(command, "--resume").code == 0
    assert "other weights" in cli(command.replace("base", "afresh"), "--resume").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--weights base --channels 8", "trained with channels 4"),
        ("darts_v2 --weights base", "another genotype"),
        ("--weights base --freeze 4", "up to 3 cells"),
        ("darts_v2 --freeze stem", "needs --weights"),
        ("", "name a genotype"),
    ],
)
def test_refusals(flags, cause, base, cli):
    answer = cli("train --data new", flags)
    assert (answer.code, cause in " ".join(answer.err.split())) == (2, True)
    assert not Path("runs").exists()
