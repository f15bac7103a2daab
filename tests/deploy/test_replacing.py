"""Nothing of value is replaced unasked, and no untrained file passes for a model."""

import os
import runpy
from pathlib import Path

import onnx
import pytest
from PIL import Image

import acatool
from tests.helpers import SMALL_CELL

SMALL = {"channels": 2, "cells": 1, "input": "3x8x8"}


@pytest.mark.parametrize(
    ("write", "name"), [(acatool.export, "m.onnx"), (acatool.save_model, "m.safetensors")]
)
def test_only_its_own_weights_replace_a_trained_model(write, name):
    first, second = (acatool.build(SMALL_CELL, **SMALL) for _ in range(2))
    write(first, name)
    write(first, name)
    before = Path(name).read_bytes()
    with pytest.raises(acatool.UserError, match=r"trained model.*--overwrite"):
        write(second, name)
    with pytest.raises(acatool.UserError, match="trained model"):
        acatool.save(SMALL_CELL, name)
    assert Path(name).read_bytes() == before
    write(second, name, overwrite=True)
    assert Path(name).read_bytes() != before


@pytest.mark.parametrize(
    "command",
    ["convert darts_v2 -o mine.py", "sample -o mine.json", "export resnet --cells 1 mine.onnx"],
)
def test_a_file_is_replaced_if_acatool_wrote_all_of_it(command, cli):
    file = Path(command.split()[-1])
    assert [cli(command).code for _ in range(2)] == [0, 0]
    file.write_text(mine := f"BEST = {acatool.convert('darts_v1', 'darts').text}")
    assert (cli(command).code, file.read_text()) == (2, mine)
    assert cli(command, "--overwrite").code == 0


def test_random_weights_are_marked_and_replace_no_trained_ones():
    acatool.export(SMALL_CELL, **SMALL)
    Image.new("RGB", (8, 8)).save("a.png")
    for use in (
        lambda: acatool.predict("model.onnx", "a.png"),
        lambda: acatool.evaluate("model.onnx"),
    ):
        with pytest.raises(acatool.UserError, match="untrained"):
            use()
    acatool.export(acatool.build(SMALL_CELL, **SMALL))
    with pytest.raises(acatool.UserError, match="trained model"):
        acatool.export(SMALL_CELL, **SMALL)


def test_an_older_file_is_replaced_only_by_its_own_run():
    for run in ("one", "two"):
        acatool.save_model(acatool.build(SMALL_CELL, **SMALL), f"{run}/train/model.safetensors")
    older = onnx.load(acatool.export("one", "one/model.onnx").path)
    kept = {e.key: e.value for e in older.metadata_props if e.key in ("format", "version")}
    onnx.helper.set_model_props(older, kept)
    onnx.save(older, "one/model.onnx")
    with pytest.raises(acatool.UserError, match="trained model"):
        acatool.export("two", "one/model.onnx")
    acatool.export("one", "one/model.onnx")


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_chose(given, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    runpy.run_path(str(Path(acatool.__file__)))
    assert os.environ["ORT_DISABLE_TELEMETRY"] == expected
