"""Probabilities, knowing when not to answer, and foreign images."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

import acatool
from acatool.data.seen import SeenImages
from acatool.deploy import novelty
from acatool.evaluation.calibration import coverage, fit_temperature, threshold_for
from acatool.store.opening import read_model
from acatool.training.finishing import calibration_split
from tests.helpers import blobs, fill, job_of, state_of

DIGITS = {"layout": "compact", "channels": 8, "cells": 2, "epochs": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trained = acatool.train("resnet", **DIGITS, out=tmp_path_factory.mktemp("digits"))
    acatool.export(trained.folder, trained.folder / "model.onnx")
    return trained


def drawn(count, seed):
    """Logits whose softmax is the true chance of each label."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(count, 5, generator=generator)
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_a_known_temperature_is_found(temperature):
    logits, labels = drawn(20_000, 0)
    assert fit_temperature(temperature * logits, labels) == pytest.approx(temperature, rel=0.05)


def test_a_few_right_answers_do_not_make_it_certain():
    logits = torch.eye(2).repeat(10, 1)
    top = (logits / fit_temperature(logits, logits.argmax(1))).softmax(1).max()
    assert top == pytest.approx(20.5 / 21, abs=1e-3)


def test_coverage_by_hand():
    rows = coverage(torch.tensor([0.5, 0.75, 0.75, 1.0]), torch.tensor([False, True, False, True]))
    expected = [(0.5, 1, 0.5), (0.75, 0.75, pytest.approx(2 / 3)), (1, 0.25, 1)]
    assert [(each.threshold, each.share, each.accuracy) for each in rows] == expected


@pytest.mark.slow
def test_the_temperature_is_in_the_model_and_its_file(run):
    model = read_model(run.folder)
    key = next(name for name in model.net.state_dict() if name.endswith("linear.weight"))
    folded = model.net.state_dict()[key] * model.card.calibration.temperature
    state = state_of(run.folder)  # the model has the average of the last weights
    last, averages = state["net"][key], state["average"]["weights"].values()
    (average,) = (each for each in averages if each.shape == last.shape)
    forgotten = -math.expm1((state["average"]["done"] - 1) / 0.05)
    torch.testing.assert_close(folded, average.lerp(last, forgotten))
    in_file = acatool.evaluate(run.folder / "model.onnx", plot="plot.svg")
    assert in_file.calibration_error == pytest.approx(run.calibration_error, abs=1e-4)
    assert in_file.coverage[0].accuracy == in_file.accuracy
    plain = acatool.train("resnet", **DIGITS, settings={"calibrate": "off"})
    assert run.calibration_error < 0.06 < 0.2 < plain.calibration_error
    again = acatool.train("resnet", **DIGITS, out=run.folder, resume=True)
    assert again.test_loss == run.test_loss


def test_it_is_fitted_on_images_that_neither_train_nor_test():
    (images, labels), (test, test_labels) = blobs(300), blobs(30, seed=1)
    np.savez("plain.npz", x_train=images, y_train=labels, x_test=test, y_test=test_labels)
    job = job_of({"data": "plain.npz", "recipe": "quick"})
    train, own = calibration_split(job, SeenImages())
    assert sorted(train.members() + own.members()) == list(range(300))
    assert len(own) == 25
    assert calibration_split(job, job.data.seen) == (job.data.train, None)  # all were known
    val = {"x_val": np.concatenate([blobs(21, seed=2)[0], test]), "y_val": blobs(51)[1]}
    np.savez("val.npz", **np.load("plain.npz"), **val)
    train, own = calibration_split(job_of({"data": "val.npz", "recipe": "quick"}), SeenImages())
    assert (len(train), own.members()) == (300, list(range(21)))


def test_a_published_recipe_trains_on_all_images():
    trained = acatool.train(
        "resnet",
        **DIGITS | {"epochs": 1},
        recipe="paper",
        limit=300,
        settings={"auxiliary_weight": 0},
    )
    assert read_model(trained.folder).card.calibration is None


def test_predictions_for_a_folder_go_into_a_spreadsheet(run, cli):
    fill("new", 4)
    Path("new/cat/0.png").rename("=cmd.png")
    Path("new/cut.jpg").write_bytes(b"\xff\xd8\xff")
    answer = cli(
        "predict",
        run.folder / "model.onnx",
        "new =cmd.png --min-precision 0.95 --csv out.csv --json",
    )
    assert "cut.jpg" in answer.err
    least = threshold_for(read_model(run.folder).card.calibration, 0.95)
    found = answer.json["predictions"]
    expected = [each["foreign"] or each["probability"] < least for each in found]
    assert [each["unsure"] for each in found] == expected
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["unsure"] for row in rows] == [json.dumps(each["unsure"]) for each in found]
    assert (len(rows), rows[-1]["image"]) == (4, "'=cmd.png")
    Path("labels.csv").write_text("file,label")
    assert "Choose another name" in cli("predict", run.folder, "new --csv labels.csv").err
    assert "between 0 and 1" in cli("predict", run.folder, "new --min-precision 95").err


@pytest.mark.parametrize("model", ["", "model.onnx"])
def test_foreign_images_are_told_by_their_features(run, model):
    Path("noise").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(0, 256, (30, 8, 8), "uint8")):
        Image.fromarray(image).save(f"noise/{number}.png")
    assert acatool.evaluate(run.folder / model, ood="noise").ood_auc > 0.99
    assert acatool.evaluate(run.folder / model, ood="digits").ood_auc < 0.6


def test_the_distance_is_scikit_learns():
    known, asked = (3 * torch.randn(count, 4, dtype=torch.float64) + 5 for count in (200, 9))
    scaler = StandardScaler().fit(known)
    nearest = NearestNeighbors(n_neighbors=1).fit(scaler.transform(known))
    expected, _ = nearest.kneighbors(scaler.transform(asked))
    np.testing.assert_allclose(novelty.novelty_against(known)(asked), expected[:, 0], rtol=0.02)
