"""Results by class, the list of errors, and what a run says of them."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics

import acatool
from acatool.evaluation.results import by_class
from acatool.evaluation.scoring import Scores
from tests.helpers import BRIEF, SMALL_CELL, TINY_FLAGS, blobs, fill, history


def results(labels, predictions, names="abcd"):
    labels, unused = torch.tensor(labels), torch.zeros(len(labels))
    return by_class(Scores(labels, torch.tensor(predictions), unused, unused, unused), names)


def test_the_figures_are_scikit_learns():
    labels, predictions = np.random.default_rng(0).choice(4, (2, 200), p=[0.6, 0.2, 0.15, 0.05])
    found = results(labels, predictions)
    precision, recall, _, images = metrics.precision_recall_fscore_support(labels, predictions)
    ours = [(each.precision, each.recall, each.images) for each in found.classes]
    np.testing.assert_allclose(ours, np.transpose([precision, recall, images]))
    assert found.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, predictions)
    )
    assert found.confusion == metrics.confusion_matrix(labels, predictions).tolist()


def test_warnings():
    assert results([0, 0, 1, 2, 3], [0, 1, 1, 2, 3]).warnings == []
    dead, guessing, untested = results([0, 0, 0, 1, 2], [0, 0, 0, 0, 0]).warnings
    assert "never predicts 'b', 'c'" in dead
    assert "always guessing 'a', the commonest class, which gives 60.0%" in guessing
    assert "no image here is of 'd'" in untested


@pytest.mark.slow
def test_errors_are_listed_worst_first_and_names_stay_text(cli):
    classes = ("=1+1", "<b>$x$")
    fill("data/train", 16, classes=classes)
    fill("data/test", 10, classes=classes[::-1], seed=1)  # swapped, so that there are errors
    flags = "--data data --out run --errors first.csv --confusion first.svg --json"
    acatool.save(SMALL_CELL, "g.json")
    trained = cli(f"train g.json {TINY_FLAGS}", flags).json
    tested = cli("eval run --errors errors.csv --json").json
    assert tested["classes"] == trained["classes"]
    assert Path("first.csv").read_text() == Path("errors.csv").read_text()
    rows = list(csv.DictReader(Path("errors.csv").read_text().splitlines()))
    assert len(rows) == round(10 * (1 - tested["accuracy"])) > 5
    assert {row["label"] for row in rows} == {"'=1+1", classes[1]}
    losses = [float(row["loss"]) for row in rows]
    assert losses == sorted(losses, reverse=True)
    (worst,) = acatool.predict("run", Path("data", rows[0]["image"]))
    assert worst.probability == pytest.approx(float(rows[0]["probability"]), abs=1e-4)

    plain = acatool.report("run").read_text()
    assert "no better than always guessing" in plain
    assert "image/png;base64" not in plain
    assert cli("report run --thumbnails").code == 0
    page = Path("run/report.html").read_text()
    assert page.count("image/png;base64") == len(rows)
    assert "<b>" not in page


def test_a_list_of_errors_never_replaces_another_table(whole_run):
    Path("labels.csv").write_text("file,label\n")
    with pytest.raises(acatool.UserError, match="no list of errors"):
        acatool.evaluate(whole_run.folder, errors="labels.csv")


@pytest.mark.slow
@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("start", [acatool.nsa_train, lambda **o: acatool.train(SMALL_CELL, **o)])
def test_of_blank_images_a_balanced_net_calls_every_class_as_likely(start, balance):
    """With nothing to see, the best loss is that of the classes' shares."""
    blank, labels = np.zeros((100, 4, 4), "uint8"), [0] * 80 + [1] * 20
    np.savez("blank.npz", x_train=blank, y_train=labels, x_test=blank[:2], y_test=[0, 1])
    settings = {"balance": balance, "label_smoothing": 0.4, "learning_rate": 0.1, "crop_padding": 0}
    options = BRIEF | {"epochs": 25, "batch_size": 50, "cells": 1, "settings": settings}
    net = acatool.load_model(start(**options, data="blank.npz").folder)
    probability = net(torch.zeros(1, 1, 4, 4)).softmax(1)[0, 0].item()
    assert probability == pytest.approx(0.5 if balance else 0.6 * 0.8 + 0.2, abs=0.06)


def test_a_balanced_search_adjusts_each_split_by_its_own_shares():
    images = blobs(60)[0]
    splits = {"train": [0] * 36 + [1] * 4, "val": [0, 1] * 10, "test": [0, 1]}
    arrays = {f"y_{name}": labels for name, labels in splits.items()}
    arrays |= {f"x_{name}": images[: len(labels)] for name, labels in splits.items()}
    np.savez("skewed.npz", **arrays)
    still = {"nodes": 1, "learning_rate": 0, "alpha_learning_rate": 0}
    plain, balanced = (
        history(
            acatool.run_search(**BRIEF, data="skewed.npz", settings=still | {"balance": on}).folder
        )[0]
        for on in (False, True)
    )
    assert balanced["validation_loss"] == pytest.approx(plain["validation_loss"])
    assert abs(balanced["train_loss"] - plain["train_loss"]) > 0.1
