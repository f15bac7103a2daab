"""Inputs that several test files share."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from PIL import Image

from acatool import Cell, Edge, Genotype, sample
from acatool.config.budget import BudgetOptions, single_budget
from acatool.config.merge import merge, parse_options
from acatool.config.options import TRAIN
from acatool.genotype.spaces import BUILT_IN_OPERATIONS, OPERATIONS
from acatool.jobs.inputs import open_inputs
from acatool.jobs.stages import training_job
from acatool.nets.cells.custom import OWN_OPERATIONS
from acatool.plan.layers import LAYERS
from acatool.search.methods import METHODS, SHIPPED, own_methods
from acatool.search.scores import OWN_SCORES, SCORES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
TINY = {"recipe": "quick", "epochs": 2, "batch_size": 8, "channels": 4, "cells": 3, "device": "cpu"}
BRIEF = TINY | {"epochs": 1}
SMALL_CELL = sample(nodes=1)
TINY_FLAGS = "--recipe quick --batch-size 8 --channels 4 --cells 3 --device cpu"
LAUNCH = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
CODES = {
    "s3": "sep_conv_3x3",
    "s5": "sep_conv_5x5",
    "d3": "dil_conv_3x3",
    "d5": "dil_conv_5x5",
    "id": "skip_connect",
    "mp": "max_pool_3x3",
}


def cell(text, concat=None):
    """From `s3:0:.4 d5:1:.3; ...`: operation, source and perhaps strength; `;` ends a node."""

    def edge(op, source, strength=None):
        return Edge(CODES.get(op, op), int(source), strength and float(strength))

    nodes = [[edge(*word.split(":")) for word in node.split()] for node in text.split(";")]
    return Cell(nodes, concat or range(2, 2 + len(nodes)))


def blobs(count, size=(8, 8, 3), classes=3, seed=0):
    """Noise whose brightness tells the class."""
    labels = np.arange(count) % classes
    noise = np.random.default_rng(seed).integers(0, 60, (count, *size))
    return (noise + (180 // classes * labels).reshape(-1, *[1] * len(size))).astype("uint8"), labels


def fill(folder, count=12, size=(8, 8, 3), classes=("cat", "dog"), seed=0):
    for number, (image, label) in enumerate(
        zip(*blobs(count, size, len(classes), seed), strict=True)
    ):
        Path(folder, classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(folder, classes[label], f"{number}.png"))


@st.composite
def cells(draw, strengths=True, pairs=False, most=5):
    strength = st.floats(1e-3, 1) if strengths else st.none()
    nodes = []
    for state in range(2, 2 + draw(st.integers(1, most))):
        edge = st.builds(
            Edge, st.sampled_from(BUILT_IN_OPERATIONS), st.integers(0, state - 1), strength
        )
        nodes.append(draw(st.lists(edge, min_size=1 + pairs, max_size=3 - pairs)))
    return Cell(nodes, draw(st.lists(st.integers(2, 1 + len(nodes)), min_size=1, unique=True)))


def genotypes(**kinds):
    return st.builds(Genotype, cells(**kinds), cells(**kinds))


def start(*arguments, **options):
    """Python in a process of its own, on one thread."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each would compile the source again
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, **pipes | options)


def finish(process):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    return output


def history(folder):
    return [json.loads(line) for line in Path(folder, "history.jsonl").read_text().splitlines()]


def state_of(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["state"]


def same(first, second):
    """Bit for bit, through dictionaries."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def logits_of(model, pixels):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"images": pixels.numpy()})
    return torch.from_numpy(logits)


def forget_registrations():
    for name in list(OWN_OPERATIONS):
        OPERATIONS.remove(name)
        del OWN_OPERATIONS[name], LAYERS[name]
    for name in own_methods():
        del METHODS[name]
    METHODS.update(SHIPPED)
    for name in list(OWN_SCORES):
        del SCORES[name], OWN_SCORES[name]


def budget_of(options):
    return single_budget(parse_options(BudgetOptions, options))


def inputs_of(call):
    return open_inputs(TRAIN, merge(TRAIN, call), chooses_on_validation=False)


def job_of(call):
    return training_job(merge(TRAIN, call), inputs_of(call))


def counted_by_onnxruntime(path):
    """A file's weights and multiply-adds, from the sizes that its nodes really put out."""
    model = onnx.load(path)
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    sizes = {each.name: list(each.dims) for each in model.graph.initializer}
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in layers[:-1])
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    pixels = np.zeros((1, *session.get_inputs()[0].shape[1:]), "float32")
    outputs = session.run([node.output[0] for node in layers], {"images": pixels})
    weights = sum(np.prod(sizes[name]) for node in layers for name in node.input[1:])
    pairs = zip(layers, outputs, strict=True)
    return weights, sum(output.size * np.prod(sizes[node.input[1]][1:]) for node, output in pairs)


def visit(browser, page, width, media="screen", scheme="light"):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    wishes = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media, "features": wishes})
    browser.get(page.resolve().as_uri())


def compiled(file):
    """The text of the PDF that pdfLaTeX makes of a file. A bare table is put into a document."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs TeX")
    if "documentclass" not in Path(file).read_text():
        body = rf"\begin{{document}}\tiny\input{{{file}}}\end{{document}}"
        Path(file := "paper.tex").write_text(r"\documentclass{article}\usepackage{booktabs}" + body)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-jobname=out", str(file)]
    run = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    assert run.returncode == 0, run.stdout.decode(errors="replace")
    text = subprocess.check_output(["pdftotext", "-layout", "out.pdf", "-"], text=True)
    assert text.count("\f") == 1  # one page
    return text
