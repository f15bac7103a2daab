import json
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from scipy.stats import entropy, mannwhitneyu

import acatool
from acatool.config.presets import NSA_VARIANTS as VARIANTS
from acatool.evaluation.diagnosis import mean_variance
from acatool.evaluation.scoring import (
    calibration_error,
    mutual_information,
    reliability_bins,
    separation,
)
from tests.helpers import TINY, blobs, history, logits_of, same, state_of
from tests.stochastic.plain import build

FLAGS = "--recipe quick --batch-size 8 --channels 4 --nodes 2 --device cpu --epochs 2"


@pytest.fixture(scope="module")
def run(small_data, tmp_path_factory):
    # The classes differ in brightness alone, which the statistics of a small batch would blur.
    sizes = {"epochs": 30, "batch_size": 48, "channels": 8}
    options = TINY | sizes | {"data": small_data, "out": tmp_path_factory.mktemp("nsa") / "n"}
    return acatool.nsa_train(**options, settings={"learning_rate": 0.05, "crop_padding": 0})


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_trains_and_exports_what_it_computes(variant, tiny):
    labels = 12 if variant in ("labels-only", "pi") else None
    folder = acatool.nsa_train(variant=variant, labels=labels, **tiny).folder
    pixels = torch.rand(3, 3, 8, 8)
    for architecture in (0, None) if "dropout" not in VARIANTS[variant] else (0,):
        out = f"{architecture}.onnx"
        acatool.export(folder, out, architecture=architecture)
        with torch.no_grad():
            expected = acatool.nsa_load(folder, architecture=architecture)(pixels)
        np.testing.assert_allclose(logits_of(out, pixels), expected, atol=1e-4)


def test_it_learns_and_eval_repeats_its_figures(run, cli):
    tested = cli("eval", run.folder, "--json --plot reliability.svg").json
    assert tested["accuracy"] == run.test_accuracy > 0.9
    assert tested["uncertainty"]["exact"]
    assert tested["uncertainty"]["calibration_error"] == pytest.approx(run.calibration_error)
    assert ElementTree.parse("reliability.svg").getroot().tag.endswith("svg")


def test_other_data_is_told_apart_by_mutual_information(run, cli, small_data):
    alike = cli("eval", run.folder, "--json --ood", small_data).json["uncertainty"]["ood_auc"]
    assert alike == pytest.approx(0.5)  # the same images on both sides
    Image.fromarray(blobs(1)[0][0]).save("one.png")
    (prediction,) = cli("predict", run.folder, "one.png --json").json["predictions"]
    assert 0 < prediction["mutual_information"] < math.log(3)


def test_strange_images_raise_the_mutual_information(run, small_data):
    """An inverted detector would give less than a half."""
    black_and_white = 255 * np.random.default_rng(0).integers(0, 2, (30, 8, 8, 3), "uint8")
    labels = np.arange(30) % 2
    np.savez(
        "odd.npz", x_train=black_and_white, y_train=labels, x_test=black_and_white, y_test=labels
    )
    net = acatool.nsa_load(run.folder)

    def information(file):
        pixels = torch.tensor(np.load(file)["x_test"] / 255).float().permute(0, 3, 1, 2)
        with torch.no_grad():
            p = net.members(pixels).softmax(2).double().numpy()
        return entropy(p.mean(1), axis=1) - entropy(p, axis=2).mean(1)

    expected = mannwhitneyu(information("odd.npz"), information(small_data)).statistic / (30 * 21)
    found = acatool.evaluate(run.folder, ood="odd.npz").uncertainty.ood_auc
    assert found == pytest.approx(expected, abs=0.01)
    assert found > 0.7


@pytest.mark.slow
def test_diagnosing_leaves_the_model_as_it_was(run, cli):
    before = (run.folder / "model.safetensors").read_bytes()
    command = "nsa diagnose", run.folder, "--architectures 6 --out here --json"
    found = cli(*command).json
    assert cli(*command).json == found
    assert (run.folder / "model.safetensors").read_bytes() == before
    assert found["ensemble_accuracy"][-1] == pytest.approx(run.test_accuracy)
    third = cli("eval", run.folder, "--architecture 2 --json").json["accuracy"]
    assert found["seen"]["running"][2] == pytest.approx(third)
    assert len(found["unseen"]["batch"]) == 6


def test_an_architecture_for_each_example_steadies_the_batch_mean():
    images, variances = torch.rand(64, 3, 7, 10), {}
    for variant in ("nsa", "nsa-i"):
        torch.manual_seed(1)
        net = build(variant, architectures=200).eval()
        before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
        with torch.no_grad():
            variances[variant] = mean_variance(net, images, 20)
        assert same(before, dict(net.state_dict()))
    assert variances["nsa-i"] < variances["nsa"] / 10


def test_few_labels_keep_the_best_epoch_and_stop_early(tiny):
    settings = {"patience": 2, "learning_rate": 1e-9}
    found = acatool.nsa_train(labels=12, **tiny | {"epochs": 60}, settings=settings)
    epochs = history(found.folder)
    best = max(epochs, key=lambda e: (e["validation_accuracy"], -e["validation_loss"]))
    assert found.epoch == best["epoch"] == len(epochs) - 2
    assert all(epoch["consistency_loss"] > 0 for epoch in epochs)
    kept = state_of(found.folder)["best"]["net"]["classifier.weight"]
    assert torch.equal(acatool.nsa_load(found.folder).net.classifier.weight, kept)


@pytest.mark.slow
def test_the_labels_that_choose_the_epoch_are_counted(cli, small_data):
    answer = cli(f"nsa train {FLAGS} --labels 12 --out few --data", small_data)
    splits, result = (json.loads(Path(f"few/{n}.json").read_text()) for n in ("splits", "result"))
    in_all = len(splits["labelled"]) + len(splits["validation"])
    assert result.pop("labels_used") == in_all > 12
    Path("few/result.json").write_text(json.dumps(result))  # as older releases stored it
    for text in (answer.err, answer.out, acatool.report("few").read_text()):
        assert f"{in_all} labels" in " ".join(text.split())


def test_the_measures_of_uncertainty():
    logits = torch.randn(4, 6, 3, dtype=torch.float64) * 3
    logits[0, :, 0] = -1e4  # a probability of exactly 0
    p = logits.softmax(2).numpy()
    expected = entropy(p.mean(1), axis=1) - entropy(p, axis=2).mean(1)
    np.testing.assert_allclose(mutual_information(logits), expected, atol=1e-12)
    high, low = [3, 2, 2, 5], [2, 1, 4]
    assert separation(high, low) == pytest.approx(mannwhitneyu(high, low).statistic / 12)
    right, confidence = torch.tensor([1.0, 0, 1, 1]), torch.tensor([1, 0.96, 0.5, 0.52])
    error = calibration_error(reliability_bins(confidence, right))
    assert error == pytest.approx((0.98 - 0.5 + 1 - 0.51) / 2)


@pytest.mark.slow
def test_wirings_are_drawn_and_saved(run, cli):
    assert cli("nsa render", run.folder, "-o all.svg").code == 0
    assert "architecture 4, stage 3" in Path("all.svg").read_text()
    assert cli("nsa render 7 seed:7 -o two.svg").code == 0
    for text in ("architecture 7, stage 1", "seed 7, stage 1", "always there"):
        assert text in Path("two.svg").read_text()
    assert cli("nsa render seed:2 --nodes 3 -o second.json").code == 0
    by_file = cli("eval", run.folder, "--architecture second.json --json").json
    assert by_file == cli("eval", run.folder, "--architecture 1 --json").json


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--labels 49", "more than the 48 training images"),
        ("--labels 48", "no batch of unlabelled"),
        ("--variant pi", "Add --labels"),
        ("--variant nsa-j", "nsa-i"),
        ("--architectures 50001", "50,000"),
        ("--variant residual --architectures 5", "one architecture"),
    ],
)
def test_bad_requests_leave_nothing_behind(flags, reason, cli, small_data):
    answer = cli(f"nsa train {FLAGS} {flags} --data", small_data)
    assert answer.code == 2
    assert reason in " ".join(answer.err.split())
    assert not list(Path().iterdir())


def test_an_ensembles_file_has_the_form_that_opencv_needs(tiny):
    """It takes the first axis for the batch, wants a kernel's shape, and keeps reduced axes."""
    acatool.export(acatool.nsa_train(**tiny | {"epochs": 1}).folder, "model.onnx")
    nodes = onnx.load("model.onnx").graph.node
    given = [(node.op_type, {each.name: each for each in node.attribute}) for node in nodes]
    assert all("kernel_shape" in own for op, own in given if op == "Conv")
    assert [own["axis"].i for op, own in given if op == "Concat"] == [1]
    assert not any("keepdims" in own for _, own in given)
