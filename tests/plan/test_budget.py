from collections import Counter
from dataclasses import replace

import pytest

import acatool
from acatool.budget.fitting import Fitter, counted
from acatool.genotype.derive import derive
from acatool.genotype.spaces import make_space
from acatool.plan.network import make_plan, resolve
from tests.helpers import budget_of, cell


@pytest.mark.parametrize(
    ("option", "texts", "amount"),
    [
        ("max_latency", ["0.6ms", " 0.6 MS ", ".6", 0.6, "600us", "600 µs", "6e-4s"], 0.6),
        ("max_size", ["500kB", "0.5 MB", "500k", "500,000", 500_000, "500000B"], 500_000),
        ("max_size", ["2MiB", "2048 KiB"], 2**21),
        ("max_params", ["1B", "1g", "1,000M"], 10**9),
    ],
)
def test_amounts_as_people_write_them(option, texts, amount):
    for text in texts:
        assert list(budget_of({option: text}).limits.values()) == [amount]


@pytest.mark.parametrize("text", ["0,6ms", "0,600ms", "-1ms", "0", "fast", "1min", "nan", "1kB"])
def test_doubtful_latencies_are_refused(text):
    with pytest.raises(acatool.UserError, match="--max-latency"):
        budget_of({"max_latency": text})


def by_arithmetic(plan):
    return replace(counted(plan), latency_ms=0.01 + plan.cost.macs / 1e8, file_bytes=1)


@pytest.mark.parametrize("latency", [0.07, 0.2, 0.5])
@pytest.mark.parametrize("parameters", ["100k", "5M"])
def test_the_widest_is_that_of_brute_force(latency, parameters):
    budget = budget_of({"max_latency": latency, "max_params": parameters})
    genotype, shape = resolve("resnet", {"align": 8})
    plans = (make_plan(genotype, replace(shape, channels=channels)) for channels in range(1, 99))
    *_, expected = (plan for plan in plans if budget.share(by_arithmetic(plan)) <= 1)
    assert Fitter(budget, by_arithmetic).widest(genotype, shape) == expected


def shares_within(normal, share):
    genotype = acatool.Genotype(cell(normal), cell("id:1:1"), "none")
    _, shape = resolve(genotype, {"layout": "compact", "channels": 64, "cells": 6, "align": 4})
    limit = int(share * make_plan(genotype, shape).cost.macs)
    plan = Fitter(budget_of({"max_macs": limit})).allocated(genotype, shape)
    assert 0.93 * limit < plan.cost.macs <= limit
    assert all(edge.op_channels % 4 == 0 for node in plan.cells[0].nodes for edge in node)
    return [edge.strength for _, edge in plan.genotype.normal.edges()]


def test_shares_follow_the_root_of_strength_over_price():
    strong, weak = shares_within("conv_3x3:1:.4; conv_3x3:2:.1", 0.6)
    assert strong == pytest.approx(2 * weak, rel=1e-3)
    dear, cheap = shares_within("conv_3x3:1:.3; d3:2:.3", 0.8)
    assert dear < cheap == 1


@pytest.mark.slow
def test_a_file_is_fitted_by_its_real_size():
    fitted = acatool.fit("resnet", max_size="150kB", align=16)
    sizes = [
        acatool.export("resnet", **fitted.shape | {"channels": fitted.channels + more}).file_bytes
        for more in (0, 1)
    ]
    assert sizes[0] == fitted.file_bytes <= 150_000 < sizes[1]


def test_a_chain_keeps_a_second_edge_only_if_it_beats_none():
    space = make_space("none,skip_connect,conv_3x3", 2, chain=True)
    table = [[0.5, 0.3, 0.2], [0.6, 0.1, 0.3], [0.1, 0.4, 0.5], [0.1, 0.8, 0.1], [0.2, 0.3, 0.5]]
    genotype = derive({"normal": table, "reduce": table}, space, "none")
    assert genotype.normal == cell("conv_3x3:1:.3; conv_3x3:2:.5 id:1:.8", concat=[3])


def test_a_margin_of_the_latency_and_of_the_size_is_left_spare():
    plan = make_plan(*resolve("resnet", {}))
    footprint = replace(counted(plan), latency_ms=0.97, file_bytes=990)
    for limit in ({"max_latency": 1}, {"max_size": 1000}):
        assert Fitter(budget_of(limit), lambda _: footprint).fits(plan)
        assert not Fitter(budget_of(limit), lambda _: footprint, 0.04, 20).fits(plan)


def test_allocation_buys_a_wider_net_within_the_same_budget():
    genotype = acatool.Genotype(*[cell("conv_3x3:1:.4; conv_3x3:2:.1")] * 2, "none")
    _, shape = resolve(genotype, {"layout": "compact"})
    fitter = Fitter(budget_of({"max_macs": "8M"}))
    plain, allocated = fitter.widest(genotype, shape), fitter.widest_allocated(genotype, shape)
    assert allocated.shape.channels >= 1.1 * plain.shape.channels
    assert allocated.cost.macs <= 8_000_000


def test_random_chains_are_drawn_evenly():
    cells = (
        acatool.sample("none,skip_connect,conv_3x3", seed=seed, nodes=1, chain=True).normal
        for seed in range(600)
    )
    counts = Counter(cells)
    assert len(counts) == 2 * 3
    assert min(counts.values()) > 75
