"""What is pinned of the third release, which added time limits, ladders and teachers."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import acatool
from tests.release.jobs import DIGITS, ONE_EDGE, SMALL

ON_DIGITS = {"data": "digits", "limit": 60, "epochs": 2, "batch_size": 8, "device": "cpu"}
NARROW = {"channels": 4, "cells": 2, "align": 1}
SMALL_SEARCH = {"candidates": 2, "search.channels": 2, "search.cells": 3, "search.epochs": 1}
SMALL_SEARCH |= {"search.space": "none,skip_connect,dil_conv_3x3", "search.nodes": 2}
STUDY = """\
methods = ["aca"]
seeds = [0]
limit = 20
max_params = "1500"
[search]
epochs = 1
channels = 4
cells = 3
nodes = 1
[train]
epochs = 1
cells = 3
"""


def write_teacher():
    """A tiny timm model. Its weights are too large to store, and come from a frozen generator."""
    import timm

    model, generator = timm.create_model("test_vit"), np.random.RandomState(0)
    weights = {
        name: torch.tensor(generator.normal(0, 0.2, tensor.shape), dtype=torch.float32)
        for name, tensor in sorted(model.state_dict().items())
    }
    Path("teacher").mkdir(exist_ok=True)
    safetensors.torch.save_file(weights, "teacher/model.safetensors")
    config = {"architecture": "test_vit", "pretrained_cfg": model.pretrained_cfg}
    Path("teacher/config.json").write_text(json.dumps(config))


def _run(**options):
    return lambda **folder: acatool.run(**ON_DIGITS | NARROW | options, **folder)


def _taught(**folder):
    write_teacher()
    options = SMALL | {"data": "photos", "epochs": 2, "channels": 2, "labels": 8}
    settings = {"teacher_size": 32}
    return acatool.train(ONE_EDGE, **options, teacher="teacher", settings=settings, **folder)


def _grouped(**folder):
    options = SMALL | {"data": "photos", "epochs": 2, "channels": 2, "recipe": "modern"}
    return acatool.train(ONE_EDGE, **options, group_by=r"(\d+)_", **folder)


def _calibrated(**folder):
    return acatool.train(ONE_EDGE, **DIGITS | {"limit": 240, "channels": 2}, **folder)


def _timed_training(**folder):
    return acatool.train("resnet", **ON_DIGITS | NARROW, max_time="10min", **folder)


def _study(**folder):
    Path("study.toml").write_text(STUDY)
    return acatool.study("study.toml", device="cpu", **folder)


def _search(method, **options):
    return lambda **folder: acatool.run_search(method, **DIGITS | options, **folder)


_timed = _run(max_time="40s", max_latency="50ms")
_raced = _run(max_params="900", settings=SMALL_SEARCH | {"random_baselines": 1})
_ladder = _run(max_time="10min", max_latency="40ms,50ms", compare=True, settings=SMALL_SEARCH)

# Each takes `out` and `resume`.
FINISHED = {
    "timed": _timed,
    "raced": _raced,
    "ladder": _ladder,
    "taught": _taught,
    "grouped": _grouped,
    "study": _study,
}
# Each with the file after whose so-manieth writing it was killed.
UNFINISHED = {
    "cut-timed": (_timed, "history.jsonl", 2),
    "cut-in-race": (_raced, "candidates.json", 3),
    "cut-after-race": (_raced, "history.jsonl", 4),
    "cut-ladder": (_ladder, "history.jsonl", 10),
    "cut-timed-training": (_timed_training, "history.jsonl", 2),
    "cut-taught": (_taught, "history.jsonl", 2),
    "cut-calibrated": (_calibrated, "history.jsonl", 2),
    "cut-study": (_study, "history.jsonl", 3),
}
# By the folder of each training whose losses do not depend on a clock.
UNBROKEN = ("cut-after-race/train", "cut-taught", "cut-calibrated")
SEEDED = {
    "beta-darts": _search("beta-darts", space="nb201", cells=5),
    "fair-darts": _search("fair-darts", settings={"nodes": 2, "alpha_scale": 1e-3}),
    "modern-search": _search("aca", recipe="modern", settings={"nodes": 2}),
    "grouped": _grouped,
    "calibrated": _calibrated,
    "taught": _taught,
}
# Run in a folder that holds the finished runs.
_TINY = "--epochs 1 --limit 20 --channels 4 --cells 2 --align 1"
_SEARCH = "--set search.channels=4 --set search.cells=3"
JSON_COMMANDS = (
    f"run --max-time 10min --max-latency 40ms,50ms --compare {_TINY} {_SEARCH}",
    f"run --max-time 10min {_TINY} --estimate",
    "search --max-params 900 --epochs 1 --limit 20 --channels 4 --cells 3",
    "predict grouped photos/cat/0_0.png --min-precision 0.9",
    "eval timed",
)
