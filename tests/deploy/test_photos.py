"""classifier.onnx against Pillow and `predict`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import acatool
from acatool.data.pictures import to_pixels
from acatool.deploy.export import to_onnx
from acatool.deploy.photos import for_photos, write_classifier
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.network import plan_source
from acatool.store.opening import random_model
from tests.helpers import SMALL_CELL


def model_of(size, **reading):
    plan = plan_source(SMALL_CELL, {"channels": 2, "cells": 1, "input": size})
    model = random_model(CellArchitecture(plan), 0)
    card = replace(model.card, preprocessing=replace(model.card.preprocessing, **reading))
    return replace(model, card=card)


def session_of(file):
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(("size", "fraction"), [("3x8x12", 1), ("1x9x9", 0.875)])
def test_the_net_sees_the_pixels_that_pillow_gives(size, fraction):
    model = model_of(size, crop_fraction=fraction)
    proto = onnx.load_from_string(for_photos(to_onnx(model)))
    onnx.checker.check_model(proto)
    (name,) = (node.output[0] for node in proto.graph.node if node.output[0].endswith("images"))
    proto.graph.output.add().name = name
    session = session_of(proto.SerializeToString())
    for photo in (noise(61, 40, 3), noise(30, 97, 1), noise(5, 4, 3), noise(8, 12, 3)):
        _, [found] = session.run(None, {"image": photo})
        image = Image.fromarray(photo.squeeze())
        expected = to_pixels(image, model.net.architecture.input, model.preprocessing())
        assert np.abs(255 * found - expected.permute(2, 0, 1).numpy()).max() < 1.01


def test_it_gives_what_predict_gives_and_names_no_images():
    net = acatool.build(SMALL_CELL, channels=2, cells=1, classes=3, input="3x8x8")
    torch.nn.init.normal_(net.head[0].linear.weight, std=10)
    model = acatool.save_model(net, "m.safetensors", names="abc")
    Image.fromarray(noise(20, 30, 3)).save("a.png")
    (expected,) = acatool.predict(model, "a.png")
    exported = acatool.export(model, with_preprocessing=True).path.read_bytes()
    assert write_classifier(acatool.export(model).path) == Path("classifier.onnx")
    for session in map(session_of, (exported, "classifier.onnx")):
        about = session.get_modelmeta().custom_metadata_map
        (found,) = session.run(["probabilities"], {"image": noise(20, 30, 3)})
        named = dict(zip(json.loads(about["classes"]), found, strict=True))
        assert named == pytest.approx(expected.probabilities, abs=0.01)
        assert "seen" not in about
    assert (
        "antialiased"
        in session_of("model.onnx").get_modelmeta().custom_metadata_map["resize_filter"]
    )
    with pytest.raises(acatool.UserError, match="--with-preprocessing"):
        acatool.predict("classifier.onnx", "a.png")


@pytest.mark.parametrize(("size", "values"), [("3x8x8", (0, 4095)), ("5x8x8", None)])
def test_a_model_of_other_values_gets_none(size, values, capsys):
    onnx.save(to_onnx(model_of(size, pixel_range=values)), "model.onnx")
    assert write_classifier(Path("model.onnx")) is None
    assert "8-bit" in capsys.readouterr().err
