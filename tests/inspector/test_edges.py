"""What each edge costs, and what it is worth."""

from collections import Counter
from copy import deepcopy
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from torch.utils.flop_counter import FlopCounterMode

import acatool
from acatool import Genotype
from acatool.genotype.sources import shipped
from tests.helpers import TINY, blobs, cell, finish, genotypes, start

ALLOCATED = Genotype(cell("s3:0:.5 d3:1:.2; s3:2:.3 mp:0:.4"), cell("d5:0:.3 s3:1:.6; s3:1:.2"))
NB201 = "|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|avg_pool_3x3~1|nor_conv_3x3~2|"


def counted_by_torch(genotype, **shape):
    """The parameters and multiply-adds of each edge, by its kind of cell and its place."""
    net, parameters, macs = acatool.build(genotype, **shape).eval(), Counter(), Counter()
    counter = FlopCounterMode(display=False)

    def count(place, sign):
        return lambda *_: macs.update({place: sign * counter.get_total_flops() // 2})

    for built, planned in zip(net.cells, net.plan.cells, strict=True):
        for n, node in enumerate(built.nodes):
            for e, edge in enumerate(node):
                place = planned.slot.kind, n, e
                parameters[place] += sum(each.numel() for each in edge.parameters())
                edge.register_forward_pre_hook(count(place, -1))
                edge.register_forward_hook(count(place, 1))
    with counter, torch.no_grad():
        net(torch.zeros(1, *net.shape.input))
    totals = sum(each.numel() for each in net.parameters()), counter.get_total_flops() // 2
    return parameters, macs, totals


def assert_edges_cost_what_torch_counts(genotype, **shape):
    found = acatool.inspect(genotype, **shape)
    parameters, macs, totals = counted_by_torch(genotype, **shape)
    for kind, inspected in found.cells.items():
        places = Counter()
        for edge in inspected.edges:
            place = kind, edge.state - 2, places[edge.state]
            places[edge.state] += 1
            assert (edge.parameters, edge.macs) == (parameters[place], macs[place])
    others = [part for name, part in found.parts.items() if name != "edges"]
    everything = [*found.edges(), *others]
    assert (sum(e.parameters for e in everything), sum(e.macs for e in everything)) == totals


@pytest.mark.slow
def test_the_edges_of_shipped_genotypes_cost_what_torch_counts():
    for name, layout in product(shipped(), ["cifar", "imagenet", "compact"]):
        assert_edges_cost_what_torch_counts(name, layout=layout, cells=3, channels=6, input="3x9x9")


@settings(max_examples=8)
@given(genotypes(most=2), st.sampled_from(["adaptive", "direct", "fixed:2"]), st.booleans())
def test_any_edge_costs_what_torch_counts(genotype, allocation, se):
    assert_edges_cost_what_torch_counts(genotype, allocation=allocation, se=se, cells=5, channels=5)


def test_a_benchmark_cells_edges_cost_what_torch_counts():
    assert_edges_cost_what_torch_counts(NB201, cells=5)


def test_every_convolution_in_the_profile_goes_to_the_edge_that_holds_it(monkeypatch):
    """Each profiled convolution is given one microsecond, so that times become counts."""
    from acatool.deploy import edge_latency

    profiled = edge_latency._profiled_runs

    def counting(*arguments):
        for events in profiled(*arguments):
            yield [each | {"dur": "Conv" in each["args"]["op_name"]} for each in events]

    monkeypatch.setattr(edge_latency, "_profiled_runs", counting)
    monkeypatch.setattr(edge_latency, "SECONDS", 0.01)
    # One edge alone reads state 0, so onnxruntime fuses its ReLU into the cell's input layer.
    both = cell("s3:0 d3:1; mp:2 conv_3x3:1; conv_1x1:3")
    found = acatool.inspect(Genotype(both, both), measure=True, cells=4, channels=16, input="3x8x8")
    convolutions = 1 + 4 * (2 + 4 + 2 + 1 + 1) + 2 * 1  # of which a factorized reduce has two
    unit = found.latency_ms / convolutions
    for inspected in found.cells.values():
        counts = [edge.latency_ms / unit for edge in inspected.edges]
        assert np.divide(counts, counts[-1]).tolist() == pytest.approx([4, 2, 0, 1, 1])
    assert sum(edge.latency_ms for edge in found.edges()) < found.latency_ms


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, splits = tmp_path_factory.mktemp("importance"), {}
    for seed, (name, count) in enumerate({"train": 48, "val": 30, "test": 21}.items()):
        splits[f"x_{name}"], splits[f"y_{name}"] = blobs(count, seed=seed)
    np.savez(folder / "data.npz", **splits)
    run = acatool.train(ALLOCATED, **TINY, data=folder / "data.npz", out=folder / "run")
    return run.folder, splits


def plainly_evaluated(net, images, labels, zeroed=lambda *_: None):
    """Zero the last batch norm, or replace the layers, of whatever `zeroed` picks."""
    net = deepcopy(net)
    for built, planned in zip(net.cells, net.plan.cells, strict=True):
        zeroed(built, planned.slot.kind)
    with torch.no_grad():
        logits = net(torch.tensor(images).permute(0, 3, 1, 2) / 255).double()
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none")
    return losses, (logits.argmax(1).numpy() == labels).mean()


class TimesZero(torch.nn.Module):
    def forward(self, x):
        return 0 * x


@pytest.mark.slow
def test_an_importance_is_a_plain_evaluation_with_the_edge_zeroed(trained):
    folder, splits = trained
    found, net = acatool.inspect(folder, importance=True), acatool.load_model(folder)
    validation = splits["x_val"], splits["y_val"]
    whole, accuracy = plainly_evaluated(net, *validation)
    assert (found.importance.split, found.importance.images, found.warnings) == (
        "validation",
        30,
        [],
    )
    for edge in found.edges():
        kind = edge.name.partition(":")[0]
        for parts, removal in (
            (("op", "refill"), edge.removal),
            (("refill",), edge.refill_removal),
        ):

            def zeroed(built, own, parts=parts, kind=kind, edge=edge):
                for module in built.nodes[edge.state - 2] if own == kind else ():
                    for part in parts if module.source == edge.source else ():
                        if getattr(module, part) is not None:
                            setattr(
                                module,
                                part,
                                torch.nn.Sequential(getattr(module, part), TimesZero()),
                            )

            if removal is None:
                assert not any(edge.skip_channels)
                continue
            losses, without = plainly_evaluated(net, *validation, zeroed)
            rises = (losses - whole).numpy()
            margin = 1.96 * rises.std() / 30**0.5
            assert removal.loss == pytest.approx(rises.mean(), abs=1e-5)
            assert removal.loss_interval[1] == pytest.approx(rises.mean() + margin, abs=1e-4)
            assert removal.accuracy == pytest.approx(accuracy - without)
    pairs = [(edge.strength, edge.importance) for edge in found.edges()]
    assert found.importance.agreement.spearman == pytest.approx(spearmanr(pairs).statistic)
    assert found.importance.agreement.pairs == 3


def test_importances_on_test_images_say_so_and_need_weights(whole_run, cli):
    answer = cli("inspect --importance --json", whole_run.folder)
    assert answer.json["importance"]["split"] == "test"
    assert "describe test images" in answer.json["warnings"][0]
    assert "has no weights" in cli("inspect darts_v2 --importance").err
    assert "Add --importance" in cli("inspect darts_v2 --data digits").err


def test_nothing_imports_torch_unless_it_measures():
    commands = [
        "inspect darts_v2",
        "edit darts_v2 normal:3:0=skip_connect -o e.json",
        "compare e.json --published -o t.tex",
        "diff darts_v2 e.json",
        "render e.json page.html --by macs",
        "render e.json cells.tex",
    ]
    script = f"""
import sys, contextlib
from acatool.cli import main
for command in {commands}:
    try:
        main(command.split())
    except SystemExit as stop:
        assert not stop.code, command
print("torch" in sys.modules)"""
    assert finish(start("-c", script)).endswith("False\n")
