"""The manual's commands, code, messages and links, against the product."""

import json
import re
import runpy
import shlex
import shutil
import sys
from functools import wraps
from pathlib import Path

import pytest
import typer
from PIL import Image

import acatool
from acatool.cli import app
from tests.helpers import ROOT, blobs, fill

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*/*.md"))]
NEEDS = "# needs "  # a command or a block with this comment is parsed, and not run
SMALL = {"epochs": 1, "limit": 64, "channels": 4, "cells": 3, "device": "cpu"}


def blocks(page, languages):
    return re.findall(f"```({languages})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands_in(block):
    return re.findall("^acatool .*", block, re.MULTILINE)


def smaller(function):
    """The same job on a few images, with a tiny net and for one epoch."""

    @wraps(function)
    def call(*arguments, **options):
        small = dict(SMALL)
        if "weights" in options or "max_latency" in options:
            del small["channels"], small["cells"]
        elif options.get("method") in ("freerea", "evolution"):
            small = {"settings": options.get("settings", {}) | {"candidates": 4}}
        elif function.__name__ in ("run_search", "nsa_train"):
            is_free = function.__name__ == "run_search" and options.get("space") != "nb201"
            small |= {"settings": {"nodes": 2}} if is_free else {}
        return function(*arguments, **options | small)

    return call


@pytest.fixture
def follow(cli, monkeypatch):
    """Returns a function that runs a page's commands and code in their order."""
    monkeypatch.setattr("acatool.budget.shapes.MOST_CHANNELS", 16)  # fewer widths to time
    for name in ("run", "run_search", "train", "nsa_train"):
        monkeypatch.setitem(vars(acatool), name, smaller(getattr(acatool, name)))
    score, bench, diagnose = acatool.score, acatool.bench, acatool.nsa_diagnose
    briefer = {
        "score": lambda name, **options: score(name, **options | {"candidates": 3}),
        "bench": lambda *models, **options: bench(*models, **options | {"seconds": 0}),
        "nsa_diagnose": lambda run, **options: diagnose(run, **options | {"limit": 20}),
    }
    for name, function in briefer.items():
        monkeypatch.setitem(vars(acatool), name, function)

    def run(page):
        names = {}
        for language, block in blocks(page, "sh|python|toml"):
            if language == "toml":
                Path("mine.toml").write_text(block)
            elif language == "python" and NEEDS not in block:
                exec(block, names)
            for line in commands_in(block) if language == "sh" else ():
                if NEEDS not in line:
                    answer = cli(*map(Path, shlex.split(line, comments=True)[1:]))
                    assert answer.code == 0, (page, line, answer.err)

    return run


@pytest.mark.slow
def test_the_photo_tutorial_and_the_guides(follow):
    fill("photos", 20)
    follow("docs/start/photos.md")
    for page in sorted(ROOT.glob("docs/guides/*.md")):
        shutil.rmtree("runs/next", ignore_errors=True)
        follow(page)

    classify = runpy.run_path(ROOT / "examples/classify.py")["classify"]
    Image.fromarray(blobs(1, (37, 53, 4))[0][0] * 4).save("photo.png")
    for model, same in [("mine.onnx",) * 2, ("model.onnx",) * 2, ("classifier.onnx", "model.onnx")]:
        (predicted,) = acatool.predict(same, "photo.png", top=100)
        most = 1e-6 if model == same else 0.01
        assert classify(model, "photo.png") == pytest.approx(predicted.probabilities, abs=most)


@pytest.mark.slow
def test_the_first_search_and_the_research_pages(follow):
    follow("docs/start/first-search.md")
    for page in sorted(ROOT.glob("docs/research/*.md")):
        follow(page)
    assert Path("net.py").exists()


@pytest.mark.slow
def test_the_readme(follow):
    fill("photos", 20)
    follow("README.md")
    assert Path("model.onnx").exists()


@pytest.mark.slow
def test_the_notebook(follow, capsys):
    cells = json.loads((ROOT / "examples/colab.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(code.replace('"cifar10"', '"digits"'), {})
    printed = capsys.readouterr().out
    assert re.search("ok +CPU kernel.*test images are right.*ms an image", printed, re.DOTALL)


def test_the_example_writes_class_folders(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "photos"])
    runpy.run_path(ROOT / "examples/digit_folders.py")
    assert len(list(Path("photos").glob("[0-9]/*.png"))) == 1797


def test_the_commands_that_need_something_are_at_least_well_formed():
    scripts = [block for page in PAGES for _, block in blocks(page, "sh")]
    lines = [line for script in scripts for line in commands_in(script) if NEEDS in line]
    assert lines
    for line in lines:
        _, name, *rest = shlex.split(line, comments=True)
        typer.main.get_command(app).commands[name].make_context(name, rest)


def test_the_example_files_open(cli):
    for command, (_, text) in zip(
        ("inspect", "nsa render"), blocks("docs/reference/formats.md", "json"), strict=True
    ):
        Path("example.json").write_text(text)
        assert cli(command, "example.json").code == 0, command


def test_each_message_that_troubleshooting_names_is_in_the_source():
    source = "".join(file.read_text() for file in ROOT.glob("acatool/**/*.py"))
    page = (ROOT / "docs/guides/troubleshooting.md").read_text()
    messages = re.findall(r"^\| `(.*?)`", page, re.MULTILINE)
    assert messages
    assert [each for each in messages if each not in source] == []


def test_the_readme_lists_every_page():
    pages = (page.relative_to(ROOT).as_posix() for page in PAGES if page.name != "README.md")
    assert [page for page in pages if f"({page})" not in (ROOT / "README.md").read_text()] == []
