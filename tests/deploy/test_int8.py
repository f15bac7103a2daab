from pathlib import Path

import numpy as np
import onnx
import pytest

import acatool
from acatool.deploy import quantise
from tests.helpers import TINY, blobs, cell

DENSE = acatool.Genotype(cell("conv_3x3:1 id:0"), cell("conv_3x3:1 mp:0"))


@pytest.fixture(scope="module")
def run(small_data, tmp_path_factory):
    options = TINY | {"epochs": 6, "channels": 16, "out": tmp_path_factory.mktemp("dense") / "run"}
    return acatool.train(DENSE, **options, data=small_data)


def test_the_file_is_small_and_its_figures_are_those_of_eval(run, small_data, cli):
    found = cli("export", run.folder, "small.onnx --precision INT8 --json").json["quantisation"]
    full, small = found["float32"], found["int8"]
    assert (found["calibration_images"], found["test_images"]) == (48, 21)
    assert small["file_bytes"] == Path("small.onnx").stat().st_size < full["file_bytes"] / 2
    assert full["accuracy"] == run.test_accuracy
    assert acatool.evaluate("small.onnx", data=small_data).accuracy == small["accuracy"] > 0.9
    assert acatool.load("small.onnx") == DENSE
    assert onnx.TensorProto.INT8 in {
        each.data_type for each in onnx.load("small.onnx").graph.initializer
    }


def test_no_image_is_both_calibrated_and_tested_on(run):
    images, labels = blobs(30, seed=5)
    np.savez("new.npz", x=images, y=labels)
    found = acatool.export(run.folder, precision="int8", data="new.npz").quantisation
    assert (found.calibration_images, found.test_images) == (15, 15)


def test_a_slower_or_larger_file_gets_a_warning_and_a_worse_one_fails(run, monkeypatch, cli):
    results = [quantise.FileResult(9, 0.9, 1.0), quantise.FileResult(11, 0.8, 2.0)]
    monkeypatch.setattr(quantise, "_result", lambda *_: results.pop(0))
    answer = cli("export --precision int8 --all-layers", run.folder)
    message = " ".join(answer.err.split())
    assert (answer.code, Path("model.onnx").exists()) == (3, True)
    assert "2.00 ms against 1.00" in message
    assert "11 bytes against 9" in message
    assert "separable" not in message
    assert "from 90.0% to 80.0%" in message


def test_data_goes_with_int8_and_int8_with_data(run):
    with pytest.raises(acatool.UserError, match="--data"):
        acatool.export(DENSE, precision="int8", cells=3)
    with pytest.raises(acatool.UserError, match="only for --precision int8"):
        acatool.export(run.folder, data="digits")
    assert not Path("model.onnx").exists()


@pytest.mark.parametrize(
    ("dense", "every", "chosen"), [(1.2, 1.5, "none"), (0.9, 0.89, "dense"), (0.9, 0.5, "all")]
)
def test_only_the_layers_that_gain_compute_in_int8(run, monkeypatch, dense, every, chosen):
    latencies = {"float32": 1, "none": 1.01, "dense": dense, "all": every}
    monkeypatch.setattr(quantise, "_latencies", lambda *_: latencies)
    found = acatool.export(run.folder, precision="int8").quantisation
    assert (found.layers, found.int8.latency_ms) == (chosen, latencies[chosen])
    assert found.int8.file_bytes < found.float32.file_bytes / 2
    assert found.int8.accuracy == found.float32.accuracy
    nodes = onnx.load("model.onnx").graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    weights = {makers[node.input[1]] for node in nodes if node.op_type == "Conv"}
    stored, computing = {"Mul"}, {"DequantizeLinear"}
    assert weights == {"none": stored, "dense": stored | computing, "all": computing}[chosen]
