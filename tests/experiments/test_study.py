import csv
import json
import time
from pathlib import Path
from statistics import fmean, stdev

import pytest
from scipy.stats import ttest_ind

import acatool
from acatool.experiments import trials
from acatool.experiments.design import read_design
from acatool.experiments.summary import Row, compare
from acatool.files import shipped_files
from acatool.training.setup import prepare
from tests.helpers import start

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
    assert "random, none" in Path("out/report.html").read_text()

    before, again = results(), cli("study out/design.toml --out out --resume")
    assert "aca, adaptive" in again.out
    assert results() == before


def test_a_killed_study_resumes_without_redoing_a_trial(design):
    process = start("-m", "acatool", "study", design(), "--out", "out", "--device", "cpu")
    while not results() and process.poll() is None:
        time.sleep(0.02)
    process.kill()
    process.communicate()
    before = results()
    assert 0 < len(before) < 4
    resumed = acatool.study("study.toml", out="out", resume=True, device="cpu")
    assert before.items() < results().items()
    whole = acatool.study("study.toml", out="whole", device="cpu")
    assert [row.accuracies for row in resumed.rows] == [row.accuracies for row in whole.rows]


def test_a_failed_trial_is_reported_and_tried_again(cli, design, monkeypatch):
    search = trials.run_search_job

    def fail_once(job):
        if job.setup.seed == 0:
            raise RuntimeError("<b>out of memory")
        return search(job)

    with monkeypatch.context() as patch:
        patch.setattr(trials, "run_search_job", fail_once)
        answer = cli("study", design(), "--out out")
    assert answer.code == 1
    assert "seed-0: RuntimeError('<b>out of memory')" in answer.out
    assert "too few seeds" in answer.out
    assert "&lt;b&gt;out of memory" in Path("out/report.html").read_text()
    resumed = acatool.study("study.toml", out="out", resume=True)
    assert (resumed.failures, [row.seeds for row in resumed.rows]) == ({}, [[0, 1], [0, 1]])


def test_several_devices_share_the_trials(design):
    found = acatool.study(design(), out="out", device="cpu,cpu")
    assert (found.failures, [row.seeds for row in found.rows]) == ({}, [[0, 1], [0, 1]])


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


@pytest.mark.parametrize("name", shipped_files("studies", ".toml"))
def test_a_shipped_study_has_searches_and_their_baselines(name, small_data):
    design = read_design(shipped_files("studies", ".toml")[name])
    setup = prepare(
        trials.STUDY, trials.run_options(design, 0, "cpu") | {"data": small_data, "limit": None}
    )
    arms = trials.arms_of(design, setup)
    searched = {(arm.space, arm.nodes) for arm in arms if arm.method}
    assert searched == {(arm.space, arm.nodes) for arm in arms if not arm.method} != set()


def row_of(accuracies):
    figures = [*range(len(accuracies))], accuracies, fmean(accuracies), stdev(accuracies)
    return Row("aca", "s6", 4, 5, 1, "none", *figures, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([0.90, 0.91, 0.92], [0.80, 0.83, 0.81, 0.80], "better"),
        ([0.70, 0.71, 0.72], [0.80, 0.83, 0.81], "worse"),
        ([0.80, 0.85, 0.82], [0.80, 0.83, 0.81], "within noise"),
    ],
)
def test_verdicts_follow_welchs_test(ours, theirs, verdict):
    found = compare(row_of(ours), row_of(theirs))
    assert found.verdict == verdict
    assert found.p_value == pytest.approx(ttest_ind(ours, theirs, equal_var=False).pvalue)
