"""What is pinned of the second release, which added budgets, plug-ins and int8."""

from pathlib import Path

from torch import nn

import acatool
from tests.release.jobs import DIGITS, ONE_EDGE, SMALL

RACE = {"candidates": 4, "search.channels": 4, "search.epochs": 1}
BUDGETED = {"data": "digits", "limit": 40, "epochs": 2, "batch_size": 8, "device": "cpu"}
STUDY = """\
methods = ["drnas"]
genotypes = ["resnet"]
seeds = [0]
limit = 20
recipe = "modern"
max_params = "1500"
[search]
epochs = 2
channels = 4
cells = 3
nodes = 1
[train]
epochs = 1
cells = 3
weight_decay = 0
"""


def register():
    def leaky(width, stride):
        return nn.Sequential(nn.LeakyReLU(0.1), nn.Conv2d(width, width, 1, stride))

    acatool.register_operation("leaky", leaky)
    acatool.register_method(
        "beta-darts",
        settings={"space": "leaky,skip_connect", "nodes": 1},
        penalty=lambda alpha, progress: 0.5 * progress.epoch * alpha.logsumexp(-1).mean(),
    )


def _budgeted(**budget):
    return lambda **folder: acatool.run(**BUDGETED, **budget, settings=RACE, **folder)


def _budgeted_search(**folder):
    return acatool.run_search(**BUDGETED, max_params="400", settings=RACE, **folder)


def _with_plugin(**folder):
    register()
    settings = {"search.channels": 4, "search.cells": 3}
    return acatool.run("beta-darts", **DIGITS, settings=settings, **folder)


def _study(**folder):
    Path("study.toml").write_text(STUDY)
    return acatool.study("study.toml", device="cpu", **folder)


def _own_data(data):
    options = SMALL | {"data": data, "epochs": 2, "channels": 2, "recipe": "modern"}
    settings = {"weight_decay": 0.01}
    return lambda **folder: acatool.train(ONE_EDGE, **options, settings=settings, **folder)


def _search(method):
    return lambda **folder: acatool.run_search(method, **DIGITS, settings={"nodes": 2}, **folder)


def _nsa(**folder):
    options = DIGITS | {"channels": 2, "cells": 2}
    return acatool.nsa_train(variant="nsa-id", **options, **folder)


# Each takes `out` and `resume`.
FINISHED = {
    "budgeted": _budgeted(max_params="900"),
    "budgeted-search": _budgeted_search,
    "plugin": _with_plugin,
    "study": _study,
    "on-jpegs": _own_data("jpegs"),
    "on-floats": _own_data("floats.npz"),
}
CUT_IN_THE_RACE = {"cut-race": _budgeted(max_macs="40k")}
CUT_AFTER_AN_EPOCH = {
    "cut-on-jpegs": _own_data("jpegs"),
    "cut-on-floats": _own_data("floats.npz"),
    "cut-drnas": _search("drnas"),
}
SEEDED = {
    **{name: _search(name) for name in ("gdas", "sdarts", "darts-pt", "chain")},
    "nsa-id": _nsa,
}
# Run in a folder that holds the finished runs.
JSON_COMMANDS = (
    "methods",
    "inspect budgeted",
    "fit resnet --max-size 200kB --align 16",
    "eval budgeted",
    "eval int8.onnx --data digits",
    "export budgeted again.onnx --precision int8",
    "strengths budgeted",
    "study study/design.toml --out study --resume",
    "run --max-params 900 --epochs 1 --limit 20 --set candidates=1 --set search.channels=4",
)
