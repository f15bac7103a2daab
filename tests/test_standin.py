"""The CUDA branches of whole runs, on the stand-in device."""

import pytest
import torch

import acatool
from tests import standin
from tests.helpers import SMALL_CELL, history

JOBS = {
    "search": lambda **o: acatool.run_search("aca", **o, settings={"nodes": 1}),
    "nb201": lambda **o: acatool.run_search("lambda-darts", space="nb201", **o),
    "train": lambda **o: acatool.train(SMALL_CELL, **o, settings={"drop_path": 0.3, "cutout": 2}),
    "nsa": lambda **o: acatool.nsa_train(variant="nsa-id", **o | {"cells": 2}),
    "timed": lambda **o: acatool.train(
        SMALL_CELL,
        **o | {"recipe": None, "data": "digits", "limit": 200, "batch_size": 32},
        max_time="1h",
    ),
    "budgeted": lambda **o: acatool.run(
        **o | {"recipe": "modern", "cells": 2},
        stem=1,
        max_macs="100k",
        settings={"candidates": 1, "search.channels": 4, "search.epochs": 1},
    ),
}


@pytest.fixture
def gpu(monkeypatch):
    with standin.install(monkeypatch) as stand_in:
        yield stand_in


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_run_keeps_to_one_device_and_replays_its_graph(job, gpu, tiny, capsys):
    folder = JOBS[job](**tiny | {"device": "cuda"}).folder
    said = " ".join(capsys.readouterr().err.split())
    assert "cuda:0 (stand-in)" in said
    assert "without a CUDA graph" not in said
    assert gpu.tapes
    assert all(tape.replays for tape in gpu.tapes)
    first, last = history(folder / "train" if job == "budgeted" else folder)
    assert last["train_loss"] < first["train_loss"] + 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (lambda alpha, _: (alpha + torch.zeros(alpha.shape)).softmax(-1), "mixes devices"),
        (lambda alpha, at: (alpha / (1 + at.epoch.item())).softmax(-1), "reads back under capture"),
        (lambda alpha, _: (alpha + torch.rand(())).softmax(-1), "on the host under capture"),
    ],
)
def test_planted_faults_are_caught(mix, cause, gpu, tiny):
    acatool.register_method("faulty", "aca", settings={"nodes": 1}, mix=mix)
    with pytest.raises(standin.CudaFault, match=cause):
        acatool.run_search("faulty", **tiny | {"device": "cuda"})
