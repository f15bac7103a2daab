"""Searches that score whole cells, and their scores."""

import csv
import math
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import kendalltau, spearmanr

import acatool
from acatool import UserError
from acatool.config.search import SearchRecipe
from acatool.genotype.benchmark import score_of
from acatool.genotype.spaces import make_space
from acatool.plan.benchmark import OPTIMUM, RANDOM_CELL, RULE, cells_within, landmarks
from acatool.search import scores
from acatool.search.evolution import Sampler, fitnesses, ranked
from tests.helpers import BRIEF, history

CELL = "|nor_conv_3x3~0|+|nor_conv_1x1~0|avg_pool_3x3~1|+|skip_connect~0|nor_conv_3x3~1|none~2|"
SMALL = {"channels": 4, "cells": 3, "batch_size": 8, "device": "cpu"}


def plain_pass(net, x, normalises):
    """NAS-Bench-201's net from our weights alone. Returns the logits, and every ReLU's input."""
    relu_inputs, conv2d = [], torch.nn.functional.conv2d

    def run(layers, x):
        for layer in layers:
            if isinstance(layer, torch.nn.ReLU):
                relu_inputs.append(x.flatten(1))
                x = x.clamp(min=0)
            elif isinstance(layer, torch.nn.Conv2d):
                x = conv2d(x, layer.weight, None, layer.stride, layer.padding)
            elif isinstance(layer, torch.nn.BatchNorm2d):
                x = normalised(x)
            elif hasattr(layer, "branches"):
                x = sum(run(branch, x) for branch in layer.branches)
            else:
                x = layer(x)
        return x

    def normalised(x):
        return torch.nn.functional.batch_norm(x, None, None, training=True) if normalises else x

    x = run(net.stems[0], x)
    for cell in net.cells:
        states = [None, run(cell.inputs[1], x)]
        for node in cell.nodes:
            states.append(sum(run(edge.op, states[edge.source]) for edge in node))
        x = states[-1]
    return net.head[0].linear(normalised(x).clamp(min=0).mean((2, 3))), relu_inputs


def test_naswot_equals_its_definition():
    net, images = acatool.build(CELL, cells=5, channels=4).double(), torch.rand(6, 3, 8, 8).double()
    codes = (torch.cat(plain_pass(net, images, True)[1], 1) > 0).numpy()
    kernel = [[(first == second).sum() for second in codes] for first in codes]
    assert scores.naswot(net, images, None) == pytest.approx(np.linalg.slogdet(kernel)[1], rel=1e-9)


def test_log_synflow_equals_its_definition():
    net, twin = (acatool.build(CELL, cells=5, channels=4) for _ in range(2))
    twin.load_state_dict({name: value.abs() for name, value in net.state_dict().items()})
    plain_pass(twin.double(), torch.ones(1, 3, 8, 8).double(), False)[0].sum().backward()
    weights = [each for each in twin.parameters() if each.ndim > 1 and each.grad is not None]
    expected = sum((each * torch.log(1 + each.grad)).sum().item() for each in weights)
    assert scores.log_synflow(net, torch.rand(2, 3, 8, 8), None) == pytest.approx(
        expected, rel=1e-9
    )


def scored(folder):
    with Path(folder, "scores.csv").open() as file:
        return list(csv.DictReader(file))


def test_parameters_skips_and_a_training_equal_plain_ones(small_data, monkeypatch):
    trials, train_briefly = [], scores.train_briefly

    def watched(job, net, epochs, images, validation, targets):
        assert not set(images.members()) & set(validation.members())
        trials.append(train_briefly(job, net, epochs, images, validation, targets))
        return trials[-1]

    monkeypatch.setattr(scores, "train_briefly", watched)
    settings = {"score": "parameters+skips+shortcuts+training", "candidates": 4}
    found = acatool.run_search("random", space="nb201", data=small_data, settings=settings, **SMALL)
    for row, trial in zip(scored(found.folder), trials, strict=True):
        net = acatool.build(row["cell"], channels=4, cells=3, classes=3)
        on_edges = (each for name, each in net.named_parameters() if ".nodes." in name)
        assert float(row["parameters"]) == sum(each.numel() for each in on_edges)
        edges = [(n, e) for n, node in enumerate(row["cell"].split("+")) for e in node.split("|")]
        jumps = [n - int(edge[-1]) for n, edge in edges if "skip" in edge]
        assert float(row["skips"]) == pytest.approx(np.mean(jumps or [0]))
        count = len(jumps) + row["cell"].count("pool")
        assert float(row["shortcuts"]) == pytest.approx(sum(jumps) / max(count, 1))
        assert float(row["training"]) == -trial.loss


def test_a_fitness_weighs_its_terms_alike_and_puts_nan_last():
    terms = [[100, 1], [50, 2], [math.nan, 2], [-200, 0]]
    assert fitnesses(terms) == [1.5, 1.5, -math.inf, -2]


@pytest.mark.parametrize("space", ["s", "s1", "s6", "dense", "nb201"])
def test_evolution_stays_in_its_space_and_beats_random_cells(space):
    def best(sampler):
        chain, nodes = space == "dense", 3 if space == "nb201" else 4
        recipe = SearchRecipe(space=space, nodes=nodes, chain=chain, sampler=sampler, population=10)
        cells, tables = Sampler(recipe, 0, lambda _: True), make_space(space, nodes, chain=chain)
        for cell in islice(cells, 120):
            assert cell not in cells.terms
            edges = cell.named_edges()
            for name, edge in edges.items():
                assert name.twin is None
                assert (
                    edge.op
                    in tables.cells[name.kind][tables.links.index((name.source, name.state))]
                )
            assert not chain or all(n[0].source == k for k, n in enumerate(cell.normal.nodes, 1))
            cells.terms[cell] = [sum(len(edge.op) + ("3x3" in edge.op) for edge in edges.values())]
        return cells.terms[ranked(list(cells.terms), cells.terms)[0]]

    assert best("evolution") > best("random")


def test_a_small_space_is_exhausted_and_not_repeated(small_data):
    settings = {"score": "parameters", "nodes": 1}
    found = acatool.run_search("evolution", space="s2", data=small_data, settings=settings, **SMALL)
    cells = {frozenset(row["cell"].split()) for row in scored(found.folder)}
    assert len(cells) == len(scored(found.folder)) == 16
    assert found.genotype.operations == {"sep_conv_3x3"}


@pytest.mark.parametrize(
    ("most", "cells", "expected"),
    [
        (20e6, 3942, (80.68, 90.09, 91.31)),
        (50e6, 7984, (83.18, 89.30, 93.40)),
        (90e6, 13885, (86.38, 93.41, 94.09)),
        (math.inf, 15625, (87.06, 94.36, 94.37)),
    ],
)
def test_the_references_within_a_budget(most, cells, expected):
    found = landmarks("cifar10", {"macs": most})
    assert cells_within({"macs": most}).sum() == cells
    assert [found[name] for name in (RANDOM_CELL, RULE, OPTIMUM)] == pytest.approx(
        expected, abs=5e-3
    )


def test_a_budget_chooses_among_the_benchmarks_cells_and_stands_beside_the_result(small_data, cli):
    command = "search --method freerea --space nb201 --candidates 30 --channels 4 --max-macs 20M"
    answer = cli(command, "--out out --data", small_data)
    assert all(acatool.inspect(row["cell"]).macs <= 20e6 for row in scored("out"))
    assert acatool.inspect("out/genotype.json").shape["channels"] == 16
    for text in (answer.out, cli("inspect out").out, acatool.report("out").read_text()):
        assert all(part in text for part in ("93.91", "90.09", "91.31", "20,000,000", "200 epochs"))
    assert "none of the cells" in cli(command.replace("20M", "1M"), "--data", small_data).err
    assert "no super-net" in cli("strengths out").err


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"max_params": "20k"}, {"max_latency": "1ms"}])
def test_a_budget_holds_in_other_spaces(budget, small_data, monkeypatch):
    from acatool.config.budget import Footprint

    def timed(_, net):  # a millisecond for 20,000 parameters
        return Footprint(net.cost.parameters, net.cost.macs, net.cost.parameters / 20e3, 1)

    monkeypatch.setattr("acatool.deploy.latency.Profiler.__call__", timed)
    options = {"settings": {"candidates": 8, "score": "parameters"}, "recipe": "quick"}
    found = acatool.run_search("random", data=small_data, **options, **budget, **SMALL)
    assert 15_000 < acatool.inspect(found.genotype).parameters <= 20_000


def test_a_users_score_resumes_without_scoring_a_cell_twice(small_data, monkeypatch):
    calls = []

    def mine(net, images, labels):
        calls.append(net.plan.genotype)
        if len(calls) == 40:
            raise KeyboardInterrupt
        return -torch.nn.functional.cross_entropy(net(images), labels).detach()

    monkeypatch.setattr("acatool.search.sampling.ROUND", 10)
    acatool.register_score("mine", mine)
    settings = {"score": "mine", "candidates": 45}
    options = {"space": "nb201", "data": small_data, "settings": settings, **SMALL}
    with pytest.raises(KeyboardInterrupt):
        acatool.run_search("evolution", out="out", **options)
    resumed = acatool.run_search("evolution", out="out", resume=True, **options)
    assert len(calls) == 40 + 15
    assert resumed.genotype == acatool.run_search("evolution", out="whole", **options).genotype
    assert scored("out") == scored("whole")
    assert [record["candidates"] for record in history("out")] == [10, 20, 30, 40, 45]
    acatool.register_score("mine", lambda net, images, labels: 1)
    with pytest.raises(UserError, match="score mine has changed"):
        acatool.run_search("evolution", out="out", resume=True, **options)


@pytest.mark.parametrize(
    ("result", "cause"), [(math.nan, "NaN or infinite"), ("high", "must give a number")]
)
def test_a_score_that_ranks_nothing_is_refused(result, cause, small_data):
    acatool.register_score("odd", lambda *_: result)
    with pytest.raises(UserError, match=cause):
        acatool.run_search(
            "random", data=small_data, settings={"score": "odd", "candidates": 2}, **SMALL
        )


@pytest.mark.slow
def test_a_whole_run_may_sample(small_data):
    settings = {"search.candidates": 3, "search.nodes": 1}
    outcome = acatool.run("freerea", **BRIEF, data=small_data, settings=settings)
    assert "3 cells scored" in (outcome.folder / "report.html").read_text()


def test_score_correlates_with_the_table_beside_parameters(cli, small_data):
    seen = []

    def truth(net, images, labels):
        seen.append(net.plan.genotype)
        return score_of(seen[-1]).cifar100

    acatool.register_score("truth", truth)
    found = cli("score truth --space nb201 --candidates 12 --json --data", small_data).json
    assert found["data_sets"]["cifar100"] == pytest.approx({"spearman": 1, "kendall": 1})
    cifar10, cifar100 = (
        [getattr(score_of(c), name) for c in seen] for name in ("cifar10", "cifar100")
    )
    counts = [acatool.inspect(acatool.convert(c, "nb201").text).parameters for c in seen]
    for (name, test), (result, x) in product(
        {"spearman": spearmanr, "kendall": kendalltau}.items(),
        [(found, cifar100), (found["parameters"]["cifar10"], counts)],
    ):
        assert result[name] == pytest.approx(test(x, cifar10).statistic)
    assert Path(found["plot"]).is_file()
    assert "mean 'naswot'" in cli("score nasvot").err
    assert "only NAS-Bench-201" in cli("score naswot --space s6").err
