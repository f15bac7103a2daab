import csv
import json
from pathlib import Path
from statistics import fmean, stdev

import pytest

import acatool
from acatool.config.design import RANDOM, read_study_file
from acatool.config.merge import merge
from acatool.config.options import STUDY
from acatool.evaluation.comparison import read_test
from acatool.files import shipped_files
from acatool.genotype.formats import to_json
from acatool.jobs import trials
from acatool.jobs.inputs import open_inputs
from acatool.jobs.study import arms_of
from acatool.reports.study import finding
from acatool.store.files import read_history, read_result
from tests.helpers import SMALL_CELL, start

SMALL = """
recipe = "quick"
seeds = [0, 1]
[search]
channels = 4
cells = 3
epochs = 1
batch_size = 8
[train]
channels = 4
cells = 3
epochs = 1
batch_size = 8
"""


@pytest.fixture
def design(small_data):
    def write(head=""):
        Path("study.toml").write_text(f"data = '{small_data}'\n{head}\n{SMALL}")
        return "study.toml"

    return write


def results(folder="out"):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("trials/*/*/*/result.json")}


@pytest.mark.slow
def test_a_study_trains_every_combination_beside_random_cells(cli, design):
    found = cli("study", design('allocations = ["adaptive", "none"]'), "--out out --json").json
    rows = {(row["method"], row["allocation"]): row for row in found["rows"]}
    assert list(rows) == [(m, a) for m in ("aca", "random") for a in ("adaptive", "none")]
    for (method, allocation), row in rows.items():
        folders = sorted(Path("out/trials").glob(f"{method}_*/seed-*/train-{allocation}"))
        stored = [json.loads((each / "result.json").read_text()) for each in folders]
        accuracies = [each["test_accuracy"] for each in stored]
        assert (row["accuracy"], row["deviation"]) == (fmean(accuracies), stdev(accuracies))
        assert row["parameters"] == fmean(each["parameters"] for each in stored)
        assert (row["search_seconds"] > 0) == bool(row["against_random"]) == (method == "aca")
        assert {acatool.load(each).allocation for each in folders} == {allocation}
    with Path("out/result.csv").open() as file:
        table = [float(line["accuracy"]) for line in csv.DictReader(file)]
    assert table == [row["accuracy"] for row in rows.values()]
    assert b"<svg" in Path("out/result.svg").read_bytes()
    assert "random, allocation none" in Path("out/report.html").read_text()

    before, again = results(), cli("study out/design.toml --out out --resume")
    assert "aca, allocation adaptive" in again.out
    assert results() == before


@pytest.mark.slow
def test_a_study_follows_skips_and_eigenvalues_over_the_epochs(design):
    variant = '{method = "darts", space = "s2", epochs = 2, eigenvalue_every = 1}'
    file = design(f'methods = ["watched"]\nvariants.watched = {variant}')
    watched, random = acatool.study(file, out="out").rows
    histories = list(map(read_history, Path("out/trials").glob("watched*/seed-*/search")))
    for figure in ("skip_share", "eigenvalue"):
        means = [(one[figure] + other[figure]) / 2 for one, other in zip(*histories, strict=True)]
        assert watched.curves[figure] == {"epochs": [1, 2], "means": pytest.approx(means)}
    assert random.curves == {}
    assert "<h2>The searches" in Path("out/report.html").read_text()


# Says when the first training has its result, and then waits to be killed.
HALTS_AFTER_A_TRIAL = """
import threading
from acatool.jobs import study
finished = study.finished
def halting(*arguments):
    yield next(finished(*arguments))
    print("halted", flush=True)
    threading.Event().wait()
study.finished = halting
study.study("study.toml", out="out", device="cpu")
"""


@pytest.mark.slow
def test_a_killed_study_resumes_without_redoing_a_trial(design):
    design()
    process = start("-c", HALTS_AFTER_A_TRIAL)
    assert "halted\n" in process.stdout
    process.kill()
    process.communicate()
    before = results()
    assert len(before) == 2  # of one search, and of its training
    resumed = acatool.study("study.toml", out="out", resume=True, device="cpu")
    assert before.items() < results().items()
    whole = acatool.study("study.toml", out="whole", device="cpu")
    assert [row.accuracies for row in resumed.rows] == [row.accuracies for row in whole.rows]


@pytest.mark.slow
def test_a_failed_trial_is_reported_and_tried_again(cli, design, monkeypatch):
    search = trials.search_stage

    def fail_once(options, inputs, job, **named):
        if job.seed == 0:
            raise RuntimeError("<b>out of memory")
        return search(options, inputs, job, **named)

    with monkeypatch.context() as patch:
        patch.setattr(trials, "search_stage", fail_once)
        answer = cli("study", design(), "--out out")
    assert answer.code == 1
    assert "seed-0: RuntimeError('<b>out of memory')" in answer.out
    assert "too few seeds" in answer.out
    for text in (answer.out, Path("out/report.html").read_text()):
        assert "3 of 4 trials have finished" in text
        assert "highest row" not in text
    assert "&lt;b&gt;out of memory" in Path("out/report.html").read_text()
    resumed = acatool.study("study.toml", out="out", resume=True)
    assert (resumed.failures, [row.seeds for row in resumed.rows]) == ({}, [[0, 1], [0, 1]])


def test_an_estimate_writes_nothing(cli, design):
    found = cli("study", design(), "--estimate --json").json
    assert found["trials"] == 4
    assert found["estimated_seconds"] > 0
    assert [path.name for path in Path().iterdir()] == ["study.toml"]


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ('method = ["aca"]', "methods"),
        ('methods = ["aca", "pc-dart"]', "pc-darts"),
        ('methods = "aca"', "a list in brackets"),
        ('allocations = ["adaptve"]', "adaptive"),
        ('spaces = ["s9"]', "s9"),
        ("variants.mine = { method = 'aca', epoch = 3 }\nmethods = ['mine']", "epochs"),
        ("variants.'=cmd' = { method = 'aca' }", "letters, digits"),
        ('genotypes = ["darts_v3"]', "darts_v2"),
        ('genotypes = ["darts_v2", "DARTS_V2"]', "share the name"),
        ('max_params = "9k"', "chooses each net's channels"),
        ('max_macs = "lots"', "takes a number"),
        ("version = 2", "version"),
        (f"depths = {list(range(3, 6000))}", "the limit is 10,000"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file_is_refused_before_any_trial(cli, design, head, message):
    answer = cli("study", design(head), "--out out")
    assert answer.code == 2
    assert message in answer.err
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_files("studies", ".toml"))
def test_a_shipped_study_has_searches_and_their_baselines(name, small_data):
    design, given = read_study_file(shipped_files("studies", ".toml")[name])
    options = merge(STUDY, given | {"data": small_data, "limit": None, "device": "cpu"})
    arms = arms_of(design, options, open_inputs(STUDY, options, chooses_on_validation=True))
    searched = {(arm.space, arm.nodes) for arm in arms if arm.method}
    baselines = {(arm.space, arm.nodes) for arm in arms if arm.name == RANDOM}
    assert searched == baselines != set()


@pytest.mark.slow
def test_fixed_genotypes_and_a_budget(cli, small_data):
    Path("My Cell.json").write_text(to_json(SMALL_CELL))
    head = 'genotypes = ["resnet", "My Cell.json"]\nmethods = []\nmax_params = "9k"\n'
    train = "[train]\ncells = 3\nepochs = 1\nbatch_size = 8"
    Path("study.toml").write_text(f"{head}data = '{small_data}'\nrecipe = 'quick'\n{train}")
    found = cli("study study.toml --out out --json").json
    assert [row["method"] for row in found["rows"]] == ["resnet", "my-cell"]
    shape = {"cells": 3, "input": "3x8x8", "classes": 3}
    widest = [
        acatool.fit("resnet", max_params="9k", stem=1, **shape),
        acatool.fit(SMALL_CELL, max_params="9k", **shape),
    ]
    assert [row["parameters"] for row in found["rows"]] == [each.parameters for each in widest]
    ((pair,), means) = found["pairs"], sorted(row["accuracy"] for row in found["rows"])
    assert pair["comparison"]["difference"] == pytest.approx(means[1] - means[0])
    low, high = pair["comparison"]["interval"]
    assert f"{low},{high}" in Path("out/pairs.csv").read_text()
    for folder in Path("out/trials").glob("*/*/train-*"):
        assert read_test(folder, 0, 0).right.mean() == read_result(folder)["test_accuracy"]
    Path("My Cell.json").write_text(to_json(acatool.sample(nodes=1, seed=5)))
    assert "fixed genotypes has changed" in cli("study study.toml --out out --resume").err


def result_of(*verdicts, finished=9):
    def row(name, verdict):
        against = verdict and {"difference": -0.1, "interval": [-0.2, 0], "verdict": verdict}
        place = {"space": "s", "nodes": 4, "depth": 5, "search_epochs": 1, "allocation": "none"}
        figures = {"accuracy": 0.8, "seeds": [0], "against_random": None, "against_best": against}
        return {"method": name, **place, **figures}

    rows = [row(name, verdict) for name, verdict in zip("abc", (None, *verdicts), strict=True)]
    return {"trials": 9, "finished": finished, "rows": rows, "pairs": []}


@pytest.mark.parametrize(
    ("result", "sentence"),
    [
        (result_of("worse", "worse"), "a is the best, at 80.0%"),
        (result_of("worse", "within noise"), "No row is clearly the best"),
        (result_of("worse", "within noise"), "80.0%, but is within the noise of another row."),
        (result_of("within noise", "within noise"), "within the noise of 2 other rows."),
        (result_of("too few seeds", "too few seeds"), "needs three seeds"),
        (result_of("worse", "worse", finished=2), "2 of 9 trials have finished"),
    ],
)
def test_the_finding_claims_only_what_was_shown(result, sentence):
    assert sentence in finding(result)
