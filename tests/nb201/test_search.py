"""Searches and studies in NAS-Bench-201's space."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import acatool
from acatool.genotype import benchmark
from acatool.genotype.spaces import make_space
from acatool.jobs.summary import _standing
from acatool.nets.cells.supernet import MixWeights, SuperNet
from acatool.plan.network import MixedOpSettings, plan_supernet
from acatool.plan.shape import make_shape
from acatool.search.methods import METHODS
from tests.helpers import same, state_of
from tests.nb201 import plain

REFUSED = {"p-darts": "stages deepen", "p-aca": "stages deepen", "chain": "no chain"}


def test_the_super_net_equals_the_plain_one_with_a_mix_for_each_cell(either_path):
    shape = make_shape({"layout": "nb201", "channels": 4, "cells": 5})
    ours = SuperNet(plan_supernet(shape, make_space("nb201"), MixedOpSettings())).double()
    theirs = plain.Net([plain.NAMES] * 6, 4, 1).double()
    fixed = [ours.stems, *ours.cells[1::2], ours.head]
    twins = [theirs.stem, *theirs.cells[1::2], torch.nn.Sequential(theirs.norm, theirs.linear)]
    for own, twin in zip(fixed, twins, strict=True):
        for weight, other in zip(own.parameters(), twin.parameters(), strict=True):
            other.data.copy_(weight)
    for cell, twin in zip(ours.mixing, theirs.cells[::2], strict=True):
        for mixed_op in (each for of_state in cell.mixed_ops for each in of_state.values()):
            for column, op in ((2, "conv_1x1"), (3, "conv_3x3")):
                stacked = mixed_op.ops[op].body[1].weight.chunk(len(mixed_op.rows))
                for row, weight in zip(mixed_op.rows, stacked, strict=True):
                    twin.edges[row][column][1].weight.data.copy_(weight)
    pixels = torch.rand(4, 3, 8, 8, dtype=torch.float64)
    mixes = torch.rand(3, 6, 5, dtype=torch.float64, requires_grad=True)
    found = ours(pixels, MixWeights(mixes, None, torch.zeros(()), by_cell=True))
    expected = theirs(pixels, mixes)
    torch.testing.assert_close(found, expected)
    pairs = ((found, ours.stems[0][0].weight), (expected, theirs.stem[0].weight))
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [mixes, w]) for y, w in pairs)
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_or_says_why_not(method, tiny):
    options = tiny | {"limit": 16, "space": "nb201", "settings": {"scoring_batches": 1}}
    if METHODS[method].recipe.samples:
        options["settings"] = {"candidates": 3}
    if method in REFUSED:
        with pytest.raises(acatool.UserError, match=REFUSED[method]):
            acatool.run_search(method, **options)
        return
    found = acatool.run_search(method, **options)
    assert found.benchmark == acatool.inspect(found.folder).benchmark
    assert (found.benchmark.note is None) == (found.genotype.allocation == "none")
    if not METHODS[method].recipe.samples:
        assert acatool.load_search(found.folder).alpha.shape[:2] == (1, 6)
    if method in ("aca", "pc-aca", "darts-s"):
        assert "skip" not in found.benchmark.cell


def test_the_published_recipe_is_the_benchmarks():
    recipes = {name: METHODS[name].recipes("nb201")["paper"] for name in ("darts", "gdas", "drnas")}
    assert [each.epochs for each in recipes.values()] == [50, 250, 100]
    for each in recipes.values():
        assert (each.channels, each.cells, each.batch_size, each.partial) == (16, 17, 64, 1)
        assert (each.learning_rate, each.final_learning_rate, each.nesterov) == (0.025, 0.001, True)
        assert (each.weight_decay, each.alpha_learning_rate) == (5e-4, 3e-4)


def test_each_edge_keeps_its_strongest_operation_even_none(tiny):
    searched = acatool.load_search(acatool.run_search("darts", layout="nb201", **tiny).folder)
    table = torch.eye(5)[[0, 3, 0, 1, 4, 2]][None] / 2 + 0.1
    expected = plain.string([plain.NAMES[column] for column in (0, 3, 0, 1, 4, 2)])
    assert acatool.convert(searched.derive(table), "nb201").text == f"{expected}\n"


def test_the_table_steers_nothing_and_the_page_plots_it(tiny, monkeypatch, cli):
    first = acatool.run_search("beta-darts", space="nb201", **tiny)
    page = acatool.report(first.folder).read_text()
    assert "The true accuracy" in page
    assert f"{first.benchmark.cifar10:.2f}%" in page
    assert cli("strengths", first.folder, "-o s.csv").code == 0
    rows = list(csv.DictReader(Path("s.csv").read_text().splitlines()))
    assert len(rows) == 2 * 6 * 5
    edges = {(edge.source, state) for state, edge in first.genotype.normal.edges()}
    assert {(int(row["from"]), int(row["to"])) for row in rows} == edges
    upside_down = 100 - benchmark.accuracies("cifar10")
    monkeypatch.setattr(benchmark, "accuracies", lambda _: upside_down)
    second = acatool.run_search("beta-darts", space="nb201", **tiny)
    assert second.benchmark.cifar10 == 100 - first.benchmark.cifar10
    assert same(state_of(first.folder), state_of(second.folder))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--layout cifar", "go together"),
        ("--nodes 4", "has 3 nodes"),
        ("--max-macs 1M", "is fixed"),
        ("--set left_out=skip", "unknown operation"),
    ],
)
def test_refusals(flags, cause, cli):
    assert cause in " ".join(cli("search --space nb201 --method darts", flags).err.split())


@pytest.mark.slow
def test_a_whole_run_trains_in_the_benchmarks_layout(tiny):
    outcome = acatool.run("darts", space="nb201", **tiny, settings={"search.channels": 4})
    assert acatool.inspect(outcome.folder / "model.onnx").shape["layout"] == "nb201"
    assert outcome.onnx_accuracy == outcome.test_accuracy


@pytest.mark.slow
def test_a_study_trains_nothing_and_has_its_references(small_data, cli):
    Path("best.txt").write_text(plain.BEST)
    Path("s.toml").write_text(
        'recipe = "quick"\nlimit = 16\nspaces = ["nb201"]\nmethods = ["darts", "aca"]\n'
        'genotypes = ["best.txt"]\nsearch = {epochs = 2, channels = 4, cells = 3}'
    )
    result = cli("study s.toml --out out --json --data", small_data).json
    assert not list(Path("out").rglob("train*"))
    darts, _, fixed = result["rows"]
    scores = [acatool.inspect(cell).benchmark for cell in darts["cells"]]
    for name, standing in darts["benchmark"].items():
        percents = [getattr(score, name) for score in scores]
        assert standing["mean"] == pytest.approx(np.mean(percents))
        assert standing["deviation"] == pytest.approx(np.std(percents, ddof=1))
        assert standing["rank"] == np.median([score.ranks[name] for score in scores])
    gap = darts["against_random"]["difference"]
    assert gap == pytest.approx(darts["accuracy"] - 0.8706, abs=1e-4)
    assert fixed["benchmark"]["cifar10"]["mean"] == 94.37
    latex = Path("out/result.tex").read_text()
    assert latex.isascii()
    for text in ("aca{*} & ", "the residual block & 6.09", r"2022)$^\dagger$ & 5.72"):
        assert text in latex
    assert Path("out/result.pdf").read_bytes().startswith(b"%PDF")
    assert len(list(csv.DictReader(Path("out/seeds.csv").read_text().splitlines()))) == 9
    page = Path("out/report.html").read_text("utf-8")
    assert f"Against random cells, in points: darts {100 * gap:+.1f} (" in page
    again = cli("study s.toml --out out --resume --json --data", small_data)
    assert "0 to run" in again.err
    assert again.json["rows"] == result["rows"]


def test_the_rank_of_two_seeds_lies_between_theirs():
    table = benchmark.accuracies("cifar10")
    worse = 1 + (table > 90).sum()
    assert _standing("cifar10", [table.max(), 90]).rank == (1 + worse) / 2
    assert repr(_standing("cifar10", [90, 90]).rank) == str(worse)
