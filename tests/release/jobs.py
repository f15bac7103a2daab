"""What is pinned of a release. It uses only the public API, so any release can run it."""

import inspect
import json
import os
import shutil
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import torch
from typer.main import get_command

import acatool
from acatool.cli import app, main

SMALL = {"recipe": "quick", "batch_size": 8, "channels": 4, "cells": 3, "device": "cpu"}
DIGITS = SMALL | {"data": "digits", "limit": 40, "epochs": 2}
SMALL_NSA = DIGITS | {"channels": 2, "cells": 2}
# NSA's `quick` recipe in the first release.
NSA_BY_SGD = {"optimiser": "sgd", "learning_rate": 0.00625, "warmup_epochs": 0.133333333333}
NSA_BY_SGD |= {"schedule": "cosine", "initialisation": "random", "whitening": False}
NSA_BY_SGD |= {"shift_rate": 1, "crop_padding": 1, "crop_fill": "black", "consistency": 20}
NSA_BY_SGD |= {"alternating_flip": False, "precise_norm": False}

CELL = acatool.Cell(
    [
        [acatool.Edge("sep_conv_3x3", 0, 0.5), acatool.Edge("dil_conv_3x3", 1, 0.2)],
        [acatool.Edge("avg_pool_3x3", 1, 0.3), acatool.Edge("conv_7x1_1x7", 2, 0.2)],
    ],
    concat=[2, 3],
)
GENOTYPE = acatool.Genotype(CELL, CELL)
ONE_EDGE = acatool.Genotype(*[acatool.Cell([[acatool.Edge("dil_conv_3x3", 1)]], concat=[2])] * 2)

STUDY = """\
methods = ["aca"]
seeds = [0]
limit = 20
[search]
epochs = 1
channels = 4
cells = 3
nodes = 1
[train]
epochs = 1
channels = 2
cells = 3
"""


def _search(method, **settings):
    return lambda **folder: acatool.run_search(method, **DIGITS, settings=settings, **folder)


def _nsa(variant, labels=None, **settings):
    options = SMALL_NSA | {"variant": variant, "labels": labels, "settings": settings}
    return lambda **folder: acatool.nsa_train(**options, **folder)


def _own_data(data):
    options = SMALL | {"data": data, "epochs": 2, "channels": 2}
    return lambda **folder: acatool.train(ONE_EDGE, **options, **folder)


def _whole_run(**folder):
    settings = {"search.channels": 4, "search.cells": 3, "nodes": 1}
    return acatool.run(**DIGITS, settings=settings, **folder)


def _training(**folder):
    settings = {"drop_path": 0.3, "cutout": 2}
    return acatool.train(GENOTYPE, **DIGITS, se=True, settings=settings, **folder)


def _published_training(**folder):
    return acatool.train(GENOTYPE, **DIGITS | {"recipe": "paper"}, **folder)


def _study(**folder):
    Path("study.toml").write_text(STUDY)
    return acatool.study("study.toml", device="cpu", **folder)


# Each takes `out` and `resume`.
FINISHED = {
    "run": _whole_run,
    "nsa": _nsa("nsa-id"),
    "study": _study,
    "on-folder": _own_data("photos"),
    "on-arrays": _own_data("arrays.npz"),
}
INTERRUPTED = {
    "cut-search": _search("pc-darts", space="s1", nodes=2, auxiliary_skip="linear"),
    "cut-stages": _search("p-aca", nodes=1, added_cells=0, prune_to=2, channels=2),
    "cut-training": _training,
    "cut-nsa": _nsa("nsa-i", labels=16),
    "cut-on-folder": _own_data("photos"),
}
METHODS = "aca darts darts-v2 darts-s darts-minus pc-darts p-darts p-aca pc-aca"
SEEDED = {
    **{method: _search(method, nodes=2, added_cells=1) for method in METHODS.split()},
    **{
        variant: _nsa(variant, **NSA_BY_SGD)
        for variant in ("nsa", "nsa-i", "residual", "mc-dropout")
    },
    "nsa-id": _nsa("nsa-id", auxiliary_weight=0.1, **NSA_BY_SGD),
    "pi": _nsa("pi", labels=16, **NSA_BY_SGD),
    "labels-only": _nsa("labels-only", labels=16, **NSA_BY_SGD | {"consistency": 0}),
    "paper": _published_training,
}

# Run in a folder that holds the finished runs.
JSON_COMMANDS = (
    "methods",
    "list",
    "inspect run",
    "fit darts_v2 --max-params 1M",
    "render run -o cells.dot",
    "convert run --to nni",
    "diff darts_v1 darts_v2",
    "diversity darts_v1 darts_v2",
    "diversity --space nsa",
    "sample",
    "eval run",
    "eval nsa",
    "predict run photos/cat/0.png",
    "export run again.onnx",
    "bench run/model.onnx --seconds 0",
    "report run",
    "nsa diagnose nsa --architectures 2 --limit 10",
    "nsa render nsa -o wirings.svg",
    "search --epochs 1 --limit 20 --nodes 1 --channels 4 --cells 3",
    "train run --epochs 1 --limit 20 --channels 2 --cells 3",
    "nsa train --epochs 1 --limit 20 --channels 2 --nodes 1",
    "run --epochs 1 --limit 20 --nodes 1 --channels 2 --cells 3 --set search.channels=4",
    "study study/design.toml --out study --resume",
)


def copy_here(stored):
    shutil.copytree(stored, Path.cwd(), dirs_exist_ok=True)
    for file in Path().rglob("*.json"):
        file.write_text(file.read_text().replace("FOLDER", Path.cwd().as_posix()))


def direct_convolutions():
    """Winograd's convolutions round otherwise, and so part a max pool's ties in other ways. Their
    own twins hold them to the direct ones."""
    return patch("acatool.nets.cells.relu_conv_bn._dense_3x3", lambda *_, **__: None)


@contextmanager
def killed_after(name, writes):
    """End the block once a file of this name has been written so many times."""
    replace, written = os.replace, []

    def counting(draft, final):
        replace(draft, final)
        written.append(Path(final).name)
        if written.count(name) == writes:
            raise KeyboardInterrupt

    with patch("os.replace", counting), suppress(KeyboardInterrupt):
        yield
    assert written.count(name) == writes


def losses(folder):
    """Those of every epoch, in order."""
    records = map(json.loads, Path(folder, "history.jsonl").read_text().splitlines())
    return [record[key] for record in records for key in sorted(record) if key.endswith("_loss")]


def logits(net, size):
    pixels = torch.linspace(0, 40, 2 * size.numel()).sin().abs().view(2, *size)
    with torch.no_grad():
        return net(pixels).flatten().tolist()


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if isinstance(value, dict):
        return {found for key in value for found in key_paths(value[key], f"{path}.{key}")}
    return {path}


def json_keys(command):
    with redirect_stdout(StringIO()) as printed, suppress(SystemExit):
        main([*command.split(), "--json"])
    return sorted(key_paths(json.loads(printed.getvalue())))


def flags(command=None, name="acatool"):
    command = command or get_command(app)
    found = {name: [flag for each in command.params for flag in each.opts + each.secondary_opts]}
    for own, child in getattr(command, "commands", {}).items():
        found |= flags(child, f"{name} {own}")
    return found


def arguments(name):
    """Of a public function, with the keys of its `**options`."""
    function, found = getattr(acatool, name), []
    if not inspect.isfunction(function):
        return list(getattr(function, "__dataclass_fields__", ()))
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD:
            found += (name for keys in get_args(each.annotation) for name in keys.__annotations__)
        else:
            found.append(each.name)
    return found
