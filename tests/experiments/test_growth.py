"""Studies that grow, sweep, and spread over processes."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import acatool
from acatool import UserError
from tests.helpers import ROOT, SMALL_CELL, compiled, finish

SAMPLING = """
spaces = ["nb201"]
methods = ["freerea"]
seeds = [0]
[search]
channels = 4
cells = 3
candidates = 3
population = 2
"""
TRAINING = """
recipe = "quick"
methods = []
genotypes = ["a.json"]
seeds = [0]
train = {channels = 4, cells = 3, epochs = 1, batch_size = 8, weight_decay = 0.001}
"""


@pytest.fixture
def run(small_data):
    def study(text, **options):
        Path("study.toml").write_text(f"data = '{small_data}'\n{text}")
        return acatool.study(
            "study.toml", **{"out": "out", "resume": True, "device": "cpu"} | options
        )

    return study


def results():
    return {path: path.stat().st_mtime_ns for path in Path("out").glob("trials/*/*/*/result.json")}


@pytest.mark.slow
def test_added_seeds_methods_and_values_run_only_what_is_new(run):
    text = SAMPLING
    run(text)
    for old, new, trials in (
        ("[0]", "[1, 0]", 2),
        ('["freerea"]', '["random", "freerea"]', 4),
        ("candidates = 3", "candidates = [2, 3]", 8),
        ("[2, 3]", "[2, 3, 4]", 12),
    ):
        before, text = results(), text.replace(old, new)
        grown = run(text)
        assert before.items() < results().items()
        assert len(results()) == grown.finished == grown.trials == trials
    assert [(row.method, *row.sweep.values()) for row in grown.rows][2:4] == [
        ("random-search", "4"),
        ("freerea", "2"),
    ]
    assert "freerea, candidates=4" in Path("out/report.html").read_text()
    for old, new, cause in (
        ("channels = 4", "channels = 8", "with channels=4, not 8"),
        ("channels = 4", "channels = [2, 8]", "with channels=4"),
        ("population = 2", "population = 2\ntournament = [2, 3]", "without tournament"),
        ("[1, 0]", "[1, 2]", "with seeds"),
        ("[2, 3, 4]", "[2, 3]", "with candidates"),
        ("cells = 3", "cells = []", "no values"),
        ("seeds =", "depths = [5]\nseeds =", "no longer asks"),
    ):
        with pytest.raises(UserError, match=cause):
            run(text.replace(old, new))
    assert run(text).finished == 12


@pytest.mark.slow
def test_a_sweep_of_the_training_and_a_further_genotype(run):
    for name in "ab":
        acatool.save(SMALL_CELL, f"{name}.json")
    run(TRAINING)
    before = results()
    grown = run(TRAINING.replace("0.001", "[0.001, 0.1]").replace('["a.', '["b.json", "a.'))
    assert (before.items() < results().items(), len(results())) == (True, 4)
    stored = (path.with_name("settings.json").read_text() for path in results())
    assert sum('"weight_decay": 0.1,' in text for text in stored) == 2
    with Path("out/result.csv").open() as file:
        rows = [(row["method"], row["train.weight_decay"]) for row in csv.DictReader(file)]
    assert rows == [("b", "0.001"), ("b", "0.1"), ("a", "0.001"), ("a", "0.1")]
    best = min(100 - 100 * row.accuracy for row in grown.rows)
    assert rf"\textbf{{{best:.2f}}}" in Path("out/result.tex").read_text()


def table_of(folder):
    with Path(folder, "result.csv").open() as file:
        return [row | {"search_seconds": None} for row in csv.DictReader(file)]


@pytest.mark.slow
def test_two_shards_of_a_slurm_array_give_the_table_of_one_process(run, monkeypatch):
    text = 'max_macs = "50M"\n' + SAMPLING.replace("[0]", "[0, 1, 2]")
    whole = run(text, out="whole")
    assert all(acatool.inspect(cell).macs <= 50e6 for cell in whole.rows[0].cells)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    command = ["bash", ROOT / "examples/study_array.sh", "study.toml", "--out", "out"]
    shards = []
    for number in "12":
        slurm = {"SLURM_ARRAY_TASK_ID": number, "SLURM_ARRAY_TASK_MAX": "2", "OMP_NUM_THREADS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        shards.append(subprocess.Popen(command, env=os.environ | slurm, **pipes))
    assert [finish(shard).count("Searching") for shard in shards] == [2, 1]
    assert table_of("out") == table_of("whole")
    text = compiled("out/result.tex")
    row = whole.rows[0].benchmark["cifar100"]
    assert f"{100 - row.mean:.2f} ± {row.deviation:.2f}" in text
    assert all(part in text for part in ("the rule without data", "10.70", "50,000,000"))


def test_a_shard_leaves_a_trial_that_another_process_holds(run):
    text = SAMPLING.replace("[0]", "[0, 1]")
    assert run(text, shard="2/2", resume=False).finished == 1
    (trial,) = Path("out").glob("trials/*/seed-1")
    with FileLock(trial.with_name("seed-0") / ".lock"):
        held = run(text, shard="1/2")
    assert (held.finished, held.failures) == (1, {})
    assert run(text, shard="1/2").finished == 2
    assert "Ye et al., 2022" in Path("out/result.tex").read_text()
    for shard in ("0/2", "3/2", "2"):
        with pytest.raises(UserError, match="as in 2/8"):
            run(text, shard=shard)


def test_published_rows_stand_apart_in_a_study_of_cifar10(small_data):
    Path("cifar10-part.npz").write_bytes(small_data.read_bytes())
    acatool.save(SMALL_CELL, "a.json")
    Path("study.toml").write_text(TRAINING)
    acatool.study("study.toml", data="cifar10-part.npz", out="out", device="cpu")
    *_, published = Path("out/result.tex").read_text().split(r"\midrule")
    assert published.startswith("\nDARTS, first order (Liu et al., 2019)")
    assert "3.00 ± 0.14" in compiled("out/result.tex")


def test_a_budget_that_no_cell_of_the_benchmark_fits_is_refused(run):
    with pytest.raises(acatool.UserError, match="smallest net has 7,783,040 multiply-adds"):
        run('max_macs = "1M"\n' + SAMPLING)
