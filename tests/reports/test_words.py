"""What a page and the terminal say is held to the facts of the run."""

import html
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import acatool
from acatool.cli.output import show_result
from acatool.reports.summary import Summary
from tests.helpers import BRIEF, ROOT

IMAGES = 100


def plain(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())


def words(folder):
    """The page's opening, and all its text."""
    page = acatool.report(folder, "page.html").read_text()
    return plain(re.search('class="lead">(.*?)</p>', page, re.DOTALL)[1]), plain(page)


def read(file):
    return json.loads(file.read_text())


def edit(file, **changes):
    file.write_text(json.dumps(read(file) | changes))


def released(name):
    return shutil.copytree(ROOT / "tests/release" / name, Path("run"))


def candidates(folder):
    """The rows of the page's table of candidates."""
    page = acatool.report(folder, "page.html").read_text()
    table = page.partition("<h2>The candidates")[2].partition("</table>")[0]
    rows = (re.findall('data-header="(.*?)".*?>(.*?)</td>', row) for row in table.split("<tr>"))
    return [dict(row) for row in rows if row]


@pytest.fixture
def printed(capsys):
    def lines(folder):
        capsys.readouterr()
        show_result(folder)
        return capsys.readouterr().out

    return lines


def compared(searched, residual, chosen):
    """A finished run within a budget, whose two nets get so many images right."""
    folder = released("v2/budgeted")
    result = read(folder / "result.json")
    finalists = result["searched"], result["baselines"][0]
    for each, right in zip(finalists, (searched, residual), strict=True):
        each["test_accuracy"] = right / IMAGES
        edit(folder / each["folder"] / "answers.json", right=("1" * right).ljust(IMAGES, "0"))
    edit(folder / "result.json", **result | {"chosen": chosen, "test_images": IMAGES})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("searched", "residual", "chosen", "net", "verdict", "gap"),
    [
        (90, 70, "searched", "searched", "paid", "+20.0"),
        (70, 90, "resnet", "residual", "did not pay", "-20.0"),
        (81, 80, "searched", "searched", "no clear gain", "+1.0"),
        (80, 80, "resnet", "residual", "no clear gain", "+0.0"),
    ],
)
def test_page_and_terminal_name_the_net_and_judge_the_search(
    printed, searched, residual, chosen, net, verdict, gap
):
    folder = compared(searched, residual, chosen)
    sentences = Summary(folder).answer()
    assert net in sentences[0]
    assert verdict in sentences[-1]
    assert gap in sentences[-1]
    assert words(folder)[0].startswith(" ".join(sentences))
    assert "\n".join(sentences) in printed(folder)


@pytest.mark.slow
def test_the_interval_is_that_of_paired_images():
    # 20 of 100 differ: a deviation of 0.4, a standard error of 0.04, and t = 1.984.
    assert "+12.1 to +27.9" in words(compared(90, 70, "searched"))[0]


@pytest.mark.slow
@pytest.mark.parametrize("fits", [True, False])
def test_a_run_ends_with_its_figures_and_its_files(printed, fits):
    folder = released("v3/raced")
    changes = {"torch_accuracy": 0.5, "onnx_accuracy": 0.25, "latency_ms": 1.23}
    edit(folder / "result.json", within_budget=fits, **changes)
    (folder / "cells.svg").touch()
    acatool.report(folder)
    ending = printed(folder)
    assert len(ending.splitlines()) <= 10
    size = f"{read(folder / 'result.json')['parameters']:,} parameters"
    for fact in (size, "50.00%", "25.00%", "1.23 ms", "900 parameters"):
        assert fact in ending
    for name in ("report.html", "cells.svg", "model.onnx"):
        assert str(folder / name) in ending
    assert ("NOT within" in ending) != fits
    assert ("NOT within" in words(folder)[0]) != fits


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("v1/run", ["9.75%", "model.onnx"]),
        ("v1/run/search", ["dil_conv_5x5 from 1", "genotype.json"]),
        ("v1/nsa", ["5 passes", "model.safetensors"]),
        ("v3/raced/search", ["2 cells of 2 channels", "chosen.json"]),
        ("v3/taught", ["16.67%", "3.0% to 56.4%", "100.0%", "model.safetensors"]),
        ("v3/ladder", ["ladder/40ms/model.onnx", "searched net"]),
        ("v3/timed", ["residual", "0.0234 ms"]),
    ],
)
def test_the_terminal_tells_of_any_folder_without_drawing(printed, monkeypatch, name, facts):
    for package in ("graphviz", "pygraphviz", "matplotlib"):
        monkeypatch.setitem(sys.modules, package, None)
    text = printed(released(name))
    assert [fact for fact in facts if fact not in text] == []


def test_an_older_runs_candidates_are_all_listed():
    folder = released("v2/budgeted")
    stored, rows = read(folder / "search/candidates.json"), candidates(folder)
    assert len(rows) == len(stored["candidates"]) + len(stored["too_dear"])
    tested = {row["network"]: row["test"] for row in rows if row["test"]}
    assert tested == {
        "resnet, 3 cells, stem 1": "12.3%",
        "proposal 2, allocated (delivered)": "33.4%",
    }


@pytest.mark.slow
@pytest.mark.parametrize("has_search", [True, False])
def test_only_the_chosen_candidate_need_be_tested(printed, has_search):
    folder = released("v3/raced")
    result, file = read(folder / "result.json"), folder / "search/candidates.json"
    families = {each["family"]: each for each in read(file)["candidates"]}
    untested = {"test_accuracy": None, "folder": None}
    residual, random = result["baselines"]
    searched = result["searched"] | untested
    if not has_search:
        searched = None
        del families["searched"]
        (folder / "search/settings.json").unlink()
    entries = [each | {"name": family} for family, each in families.items()]
    edit(file, candidates=entries, too_dear=[], outcomes={})
    baselines = [residual | {"folder": "train"}, random | untested]
    edit(folder / "result.json", chosen="resnet", searched=searched, baselines=baselines)
    rows = candidates(folder)
    assert len(rows) == len(families)
    assert [row["network"] for row in rows if row["test"]] == ["resnet (delivered)"]
    assert "random-1" in [row["network"] for row in rows]
    for text in (words(folder)[1], printed(folder)):
        assert ("--compare" in text) == has_search


def test_captions_follow_the_net(small_data):
    shape = {"layout": "compact", "cells": 2, "channels": 10, "align": 16}
    trained = acatool.train("resnet", **BRIEF | shape, data=small_data)
    lead, text = words(trained.folder)
    assert f"{trained.test_accuracy:.2%} of 21 test images" in lead
    assert "of 16" in text
    assert "of 48" in text
    assert "Reduction cell" in text
    assert "Normal cell" not in text


@pytest.mark.parametrize(("accuracy", "leaning"), [(0.5, "too sure"), (0.9, "too modest")])
def test_calibration_says_which_way_the_model_errs(accuracy, leaning):
    folder = released("v3/raced/train")
    only = {"low": 0.6, "high": 0.8, "images": 21, "confidence": 0.7, "accuracy": accuracy}
    edit(folder / "result.json", reliability=[only], test_accuracy=accuracy, test_images=21)
    assert re.search("70.0%.*?(too sure|too modest)", words(folder)[1])[1] == leaning


@pytest.mark.slow
def test_each_plot_of_a_diagnosis_says_what_it_found():
    folder = released("v1/nsa")
    found = {
        "format": "acatool.result",
        "version": 1,
        "seen": {"running": [0.5, 0.7], "batch": [0.8, 0.8]},
        "unseen": {"running": [0.1, 0.3], "batch": [0.7, 0.7]},
        "seen_auc": {"running": 1, "batch": 0.75},
        "ensemble_accuracy": [0.5, 0.75],
        "batch_norm_gap": 0.2,
        "mean_variance": 0.01,
        "test_images": 10,
    }
    (folder / "diagnosis.json").write_text(json.dumps(found))
    page = acatool.report(folder).read_text()
    captions = re.findall("<figcaption>(.*?)</figcaption>", page, re.DOTALL)
    assert [re.findall(r"\d+\.\d+", caption) for caption in captions] == [
        ["20.0"],
        ["60.0", "75.0"],
        ["60.0", "20.0", "1.00", "0.5"],
        ["80.0", "70.0", "0.75", "0.5"],
    ]


@pytest.mark.parametrize(("images", "verdict"), [(10, "no more than noise"), (5000, "beats")])
def test_an_ensembles_gain_is_noise_on_few_images(images, verdict):
    folder = released("v1/nsa")
    found = {"format": "acatool.result", "version": 1, "unseen": None, "seen_auc": None}
    found |= {"seen": {"running": [0.7, 0.7], "batch": [0.7, 0.7]}, "test_images": images}
    found |= {"ensemble_accuracy": [0.7, 0.75], "batch_norm_gap": 0, "mean_variance": 0}
    (folder / "diagnosis.json").write_text(json.dumps(found))
    assert re.search(f"The ensemble (gains )?{verdict}", words(folder)[1])
