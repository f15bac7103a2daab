"""A page's words are held to the facts of its run."""

import html
import json
import re
import shutil

import pytest

import acatool
from acatool.reports.diagnosis import diagnosis_section
from tests.helpers import BRIEF, ROOT

IMAGES = 100


def words(folder):
    """The opening, and all the text."""
    page = acatool.report(folder, "page.html").read_text()
    lead = re.search('class="lead">(.*?)</p>', page)[1]
    return html.unescape(lead), html.unescape(re.sub("<[^>]*>", "", page))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def raced(tmp_path):
    """A finished budgeted run, whose finalists then get so many images right."""
    folder = shutil.copytree(ROOT / "tests/release/v2/budgeted", tmp_path / "run")

    def with_scores(searched, residual, chosen):
        result = json.loads((folder / "result.json").read_text())
        finalists = result["searched"], result["baselines"][0]
        for each, right in zip(finalists, (searched, residual), strict=True):
            each["test_accuracy"] = right / IMAGES
            edit(folder / each["folder"] / "answers.json", right=("1" * right).ljust(IMAGES, "0"))
        edit(folder / "result.json", **result | {"chosen": chosen, "test_images": IMAGES})
        return words(folder)

    return with_scores


@pytest.mark.parametrize(
    ("searched", "residual", "chosen", "net", "verdict"),
    [
        (90, 70, "searched", "a searched", "paid: its net is 20.0 points above"),
        (70, 90, "resnet", "a plain residual", "did not pay: its net is 20.0 points below"),
        (81, 80, "searched", "a searched", "made no clear gain: its net is 1.0 points above"),
        (80, 80, "resnet", "a plain residual", "made no clear gain: its net ties with"),
    ],
)
def test_the_opening_names_the_net_and_judges_the_search(
    raced, searched, residual, chosen, net, verdict
):
    lead, text = raced(searched, residual, chosen)
    assert lead.startswith(f"You got {net} net")
    assert f"the search {verdict}" in lead
    assert "within the budget of" in lead
    assert len(re.split(r"(?<=\.) ", lead)) == 3
    assert "only one proposal" in text


def test_the_interval_is_that_of_paired_images(raced):
    # 20 of 100 differ: a deviation of 0.4, a standard error of 0.04, and t = 1.984.
    assert "(+12.1 to +27.9)" in raced(90, 70, "searched")[0]


@pytest.mark.parametrize("flips", [True, False])
def test_captions_follow_the_net_and_its_recipe(small_data, flips):
    shape = {"layout": "compact", "cells": 2, "channels": 10, "align": 16}
    settings = {"flip": flips, "crop_padding": 0}
    trained = acatool.train("resnet", **BRIEF | shape, data=small_data, settings=settings)
    lead, text = words(trained.folder)
    assert f"right on {trained.test_accuracy:.1%} of 21 test images" in lead
    assert ("are augmented" in text) == flips
    assert "have 16, then 48 channels: the setting of 10" in text
    assert "Reduction cell" in text
    assert "Normal cell" not in text


@pytest.mark.parametrize(("accuracy", "leaning"), [(0.5, "too sure"), (0.9, "too modest")])
def test_calibration_says_which_way_the_model_errs(whole_run, tmp_path, accuracy, leaning):
    folder = shutil.copytree(whole_run.folder / "train", tmp_path / "run")
    only = {"low": 0.6, "high": 0.8, "images": 21, "confidence": 0.7, "accuracy": accuracy}
    edit(folder / "result.json", reliability=[only], test_accuracy=accuracy)
    assert f"so it is {leaning}." in words(folder)[1]


def test_each_plot_of_a_diagnosis_says_what_it_found():
    found = {
        "seen": {"running": [0.5, 0.7], "batch": [0.8, 0.8]},
        "unseen": {"running": [0.1, 0.3], "batch": [0.7, 0.7]},
        "seen_auc": {"running": 1, "batch": 0.75},
        "ensemble_accuracy": [0.5, 0.75],
        "batch_norm_gap": 0.2,
        "mean_variance": 0.01,
        "test_images": 10,
    }
    gap, ensemble, running, batch = (each.caption for each in diagnosis_section(found).pictures)
    assert "20.0 points" in gap
    assert "the mean of 2 scores 75.0%" in ensemble
    assert "average 60.0%, and unseen ones 20.0%" in running
    assert "The AUC, 0.75" in batch
