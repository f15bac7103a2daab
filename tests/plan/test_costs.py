import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from acatool import Genotype, UserError, build, fit, inspect
from acatool.plan.network import allocate
from tests.helpers import cell, genotypes

# Parameters and multiply-adds of the networks of quark0/darts, without the auxiliary head.
REFERENCE = {
    "darts_v1": {"cifar": (3169414, 500987520), "imagenet": (4510432, 505864704)},
    "darts_v2": {"cifar": (3349342, 528359040), "imagenet": (4718752, 529911552)},
    "nasnet": {"cifar": (3830950, 603452448), "imagenet": (5564320, 604031616)},
    "amoebanet": {"cifar": (3145078, 488931552), "imagenet": (4627360, 526746624)},
    "pdarts": {"cifar": (3433798, 532174464), "imagenet": (4944352, 542819328)},
    "pc_darts_cifar": {"cifar": (3634678, 556670592), "imagenet": (5270560, 571137408)},
    "pc_darts_image": {"cifar": (3721510, 570466944), "imagenet": (5342464, 581627328)},
}


def assert_module_costs_as_planned(genotype, **shape):
    planned, net = inspect(genotype, **shape), build(genotype, **shape).eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        net(torch.zeros(1, *planned.shape["input"]))
    weights = sum(p.numel() for name, p in net.named_parameters() if "auxiliary" not in name)
    assert (weights, counter.get_total_flops() // 2) == (planned.parameters, planned.macs)
    return planned.parameters, planned.macs


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["cifar", "imagenet"])
@pytest.mark.parametrize("name", REFERENCE)
def test_reference_counts(name, layout):
    assert assert_module_costs_as_planned(name, layout=layout) == REFERENCE[name][layout]


@pytest.mark.slow
@settings(max_examples=30)
@given(
    genotypes(most=3),
    st.sampled_from(["adaptive", "direct", "none", "fixed:1", "fixed:3"]),
    st.sampled_from(["3x33x33", "3x30x30", "3x17x40", "1x5x1"]),
    st.sampled_from(["cifar", "imagenet", "compact"]),
    st.integers(4, 9),
    st.booleans(),
)
def test_any_module_costs_as_planned(genotype, allocation, size, layout, channels, se):
    shape = {"input": size, "layout": layout, "channels": channels, "cells": 4, "se": se}
    assert min(assert_module_costs_as_planned(genotype, allocation=allocation, **shape)) > 0


@pytest.mark.parametrize(
    ("allocation", "align", "widths"),
    [
        ("adaptive", 1, [36, 27, 1]),  # floats would give 28
        ("adaptive", 8, [36, 32, 8]),
        ("none", 1, [36] * 3),
        ("fixed:8", 1, [28] * 3),
    ],
)
def test_allocation(allocation, align, widths):
    node = cell("s3:0:.36 s3:1:.27 s3:1:1e-9").nodes[0]
    assert allocate(node, allocation, 36, align) == widths


def test_reductions_round_up_and_stages_add_up():
    found = inspect("darts_v2", input="3x33x17")
    reduced = [stage.output[1:] for stage in found.stages if stage.kind == "reduce"]
    assert reduced == [(17, 9), (9, 5)]
    assert sum(stage.macs for stage in found.stages) == found.macs


def test_warnings():
    collapsed = cell("s3:0 s3:1; id:0 id:1; id:0 mp:1; id:0 id:2")
    assert "6 of the normal cell's 8" in inspect(Genotype(collapsed, collapsed)).warnings[0]
    assert inspect("darts_v2").warnings == []
    dead_end = cell("s3:0; s3:1; s3:3", [4])
    assert inspect(Genotype(dead_end, dead_end)).cells["normal"].unused_states == [2]


@pytest.mark.parametrize("align", [1, 8])
@pytest.mark.parametrize(
    ("budget", "key", "limit"),
    [({"max_macs": "20M"}, "macs", 20e6), ({"max_params": "90k"}, "parameters", 90e3)],
)
def test_fit_finds_what_trying_every_width_finds(budget, key, limit, align):
    genotype = Genotype(*[cell("s3:0:.5 d5:1:.2; s5:2:.3 d3:0:.4")] * 2)
    costs = {n: inspect(genotype, channels=n, cells=5, align=align) for n in range(1, 50)}
    widest = max(n for n, cost in costs.items() if getattr(cost, key) <= limit)
    assert fit(genotype, cells=5, align=align, **budget).channels == widest < 49


def test_refusals():
    with pytest.raises(UserError, match="more than 8 channels"):
        inspect("darts_v2", allocation="fixed:8", channels=8)
    with pytest.raises(UserError, match="mean 'sep_conv_3x3'"):
        build(Genotype(*[cell("sep_conv_3:0")] * 2))
    with pytest.raises(UserError, match="Raise the budget"):
        fit("darts_v2", max_params=10)
