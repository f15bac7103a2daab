import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import acatool
from acatool.config.search import SearchRecipe
from acatool.genotype.spaces import make_space
from acatool.nets.cells.supernet import SuperNet
from acatool.plan.network import MixedOpSettings, plan_supernet
from acatool.plan.shape import make_shape
from acatool.search.methods import METHODS
from tests import plain
from tests.helpers import DEVICES, history

ALLOCATIONS = {"aca": "adaptive", "p-aca": "adaptive", "pc-aca": "adaptive", "darts-s": "fixed:8"}
# The methods that only change settings. The others have tests of their own.
FAMILY = "aca darts darts-v2 darts-s darts-minus pc-darts p-darts p-aca pc-aca chain"
SPACES = ["s", "s1", "s2", "s3", "s4", "s5", "s7", "sep_conv_7x7,conv_7x1_1x7"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "space"), [(m, None) for m in FAMILY.split()] + [("aca", space) for space in SPACES]
)
def test_every_method_and_space_finds_a_genotype_that_trains(method, space, tiny):
    brief = tiny | {"limit": 12, "epochs": 1}
    smaller = {"nodes": 2, "added_cells": 1}
    found = acatool.run_search(method, space=space, **brief, settings=smaller)
    genotype, epochs = acatool.load(found.folder), history(found.folder)
    assert genotype == found.genotype == acatool.load(found.folder, pick=len(epochs))
    assert genotype.allocation == ALLOCATIONS.get(method, "none")
    offered = make_space(space or METHODS[method].recipe.space, 2)
    for kind, cell in genotype.cells.items():
        assert {e.op for _, e in cell.edges()} <= set().union(*offered.cells[kind]) - {"none"}
        if method != "chain":
            assert all(len({edge.source for edge in node}) == 2 for node in cell.nodes)
    columns = [len(epoch["strengths"]["normal"][0]) for epoch in epochs]
    assert columns == {"p-darts": [8, 5, 3], "p-aca": [4, 3, 2]}.get(
        method, [len(offered.normal[0])]
    )
    assert math.isfinite(acatool.train(genotype, **brief | {"channels": 10}).test_loss)


@pytest.mark.parametrize(("method", "weights"), [("darts", 1_930_618), ("pc-darts", 299_578)])
def test_super_nets_have_as_many_weights_as_the_public_programs(method, weights):
    recipe = METHODS[method].recipe
    shape = make_shape({"channels": recipe.channels, "cells": recipe.cells})
    net = SuperNet(plan_supernet(shape, recipe.search_space, recipe.mixed_op))
    assert sum(weight.numel() for weight in net.parameters()) == weights == net.plan.cost.parameters


def test_a_super_net_costs_what_its_plan_says():
    shape = make_shape({"channels": 8, "cells": 4, "input": "3x9x12"})
    space, settings = make_space("s", 2), MixedOpSettings(2, auxiliary_skip=True)
    twin = plain.supernet(shape, space, settings)
    with FlopCounterMode(display=False) as counter:
        twin(torch.rand(2, *shape.input), torch.zeros(2, 5, 8), None, 1.0)
    cost = plan_supernet(shape, space, settings).cost
    assert cost.macs == counter.get_total_flops() // 4
    assert cost.parameters == sum(weight.numel() for weight in twin.parameters())


def test_alpha_rests_in_the_weights_only_epochs(tiny):
    settings = {"nodes": 1, "weights_only_epochs": 2}
    found = acatool.run_search("pc-darts", **tiny | {"epochs": 3}, settings=settings)
    first, second, third = (epoch["strengths"] for epoch in history(found.folder))
    assert first == second != third


def test_a_collapsed_search_warns(tiny, capsys):
    found = acatool.run_search("darts", space="none,skip_connect", **tiny | {"epochs": 1})
    assert history(found.folder)[0]["skip_share"] == 1
    assert "collapsed" in capsys.readouterr().err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["aca", "darts-v2"])
def test_alpha_stays_float32_under_bfloat16(tiny, method, device):
    settings = {"precision": "bfloat16", "nodes": 1}
    found = acatool.run_search(method, **tiny | {"device": device, "epochs": 1}, settings=settings)
    checkpoint = torch.load(found.folder / "checkpoint.pt", weights_only=True)
    alpha = checkpoint["state"]["architecture"]["alpha"]
    assert alpha.dtype == torch.float32
    assert alpha.abs().max() > 0.02


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"partial": 3}, "does not divide"),
        ({"space": "none"}, "besides none"),
        ({"weights_only_epochs": 50}, "no epoch"),
        ({"prune_to": (3, 5)}, "must not rise"),
        ({"cells": 2}, "3 to"),
    ],
)
def test_senseless_combinations_are_refused(changes, cause):
    with pytest.raises(acatool.UserError, match=cause):
        SearchRecipe(**changes).check()
