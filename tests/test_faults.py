"""When the machine or a file lets a run down, the cause is named and nothing is lost."""

import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import acatool
from tests.helpers import SMALL_CELL, TINY_FLAGS


def refused(answer, cause):
    return answer.code == 2 and cause in " ".join(answer.err.split())


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("bench darts_v1 --cells 3", "acatool.deploy.latency.random_pixels"),
        ("export darts_v1 --cells 3", "acatool.deploy.runtime._load"),
        ("train darts_v1 --image-size 16", "acatool.data.stores.resized"),
    ],
)
@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)]
)
def test_running_out_of_memory_anywhere(command, place, allocate, cli, monkeypatch):
    monkeypatch.setattr(place, lambda *_: allocate())
    assert refused(cli(command), "memory ran out")


def test_reading_a_genotype_takes_memory_in_proportion():
    tracemalloc.start()
    acatool.load("darts_v2")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**22


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("search --channels 2048 --cells 8", "the limit is 500,000,000"),
        ("nsa train --channels 4096", "the limit is 500,000,000"),
        ("nsa train --nodes 33", "nodes must be a whole number from 1 to 32"),
        ("inspect long.txt", "1 MiB"),
        ("study seeds.toml", "20,000 trials"),
    ],
)
def test_limits_are_as_stated(command, cause, cli):
    Path("long.txt").write_text(f"Genotype(normal=[{'0, ' * 350_000}])")
    Path("seeds.toml").write_text(f"seeds = {list(range(10_000))}")
    assert refused(cli(command), cause)
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", ["search", "train darts_v1", "run"])
def test_a_second_process_is_refused(command, cli):
    Path("busy").mkdir()
    with FileLock("busy/.lock"):
        assert refused(cli(command, TINY_FLAGS, "--out busy --resume"), "another process")
    assert not Path("busy/settings.json").exists()


def test_a_run_holds_its_folder_while_it_runs(tiny, monkeypatch):
    def intrude(*_):
        acatool.train(SMALL_CELL, **tiny, out="run", resume=True)

    with monkeypatch.context() as patch:
        patch.setattr("acatool.store.folder.RunFolder.log", intrude)
        with pytest.raises(acatool.UserError, match="another process"):
            acatool.train(SMALL_CELL, **tiny, out="run")
    assert acatool.train(SMALL_CELL, **tiny, out="run", resume=True).test_images == 21


@pytest.mark.parametrize(
    "command",
    [
        "convert run --to darts -o run/train/model.safetensors",
        "convert darts_v2 -o run/model.onnx",
        "sample -o run/search/checkpoint.pt",
        "sample -o run/search/genotype.json",
        "nsa render 0 -o run/result.json",
    ],
)
def test_no_output_replaces_what_a_run_made(command, whole_run, cli):
    shutil.copytree(whole_run.folder, "run")
    before = Path(command.split()[-1]).read_bytes()
    assert refused(cli(command), "would be lost")
    assert Path(command.split()[-1]).read_bytes() == before


@pytest.mark.slow
def test_a_cut_history_is_rebuilt_and_a_cut_result_named(whole_run, cli):
    shutil.copytree(whole_run.folder, "run")
    page = acatool.report("run/train").read_text()
    for name in ("history.jsonl", "result.json"):
        file = Path("run/train", name)
        file.write_bytes(file.read_bytes()[:-30])
        if name == "history.jsonl":
            assert acatool.report("run/train").read_text() == page
    assert refused(cli("report run/train"), "run/train/result.json: it is damaged")


def test_a_time_limit_that_is_over_before_the_planning_is_refused(cli):
    assert refused(cli("run --data digits --max-time 1s --backbone none"), "--max-time")
