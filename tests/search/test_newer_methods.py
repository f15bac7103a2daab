"""GDAS, DrNAS, SDARTS and the two that choose by perturbation."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import acatool
from acatool.nets.cells.mixed_op import StackedOp
from acatool.search.methods import METHODS, darts_pt, drnas, gdas, sdarts
from acatool.search.model import Progress
from tests import plain
from tests.helpers import LAUNCH, TINY, cell, finish, history, same, start, state_of

NAMES = ["gdas", "drnas", "sdarts", "darts-pt", "zero-cost-pt"]
SMALL = {
    "nodes": 2,
    "scoring_batches": 1,
    "space": "none,skip_connect,max_pool_3x3,sep_conv_3x3,conv_1x1",
}


@pytest.mark.slow
@pytest.mark.parametrize("method", NAMES)
def test_it_prefers_a_convolution_to_noise(method):
    size = {"limit": 640, "epochs": 3, "batch_size": 32, "channels": 8, "cells": 3}
    settings = {"nodes": 1, "crop_padding": 0, "learning_rate": 0.1, "partial": 1}
    settings |= {"epochs": 8} if method == "gdas" else {}
    found = acatool.run_search(method, space="s4", **size, settings=settings, device="cpu")
    ops = [edge.op for each in found.genotype.cells.values() for _, edge in each.edges()]
    assert ops == ["sep_conv_3x3"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("method", NAMES)
def test_it_resumes_bit_for_bit_and_its_strengths_allocate(method, tiny, monkeypatch):
    options = tiny | {"limit": 16, "settings": SMALL | {"allocation": "adaptive"}}
    whole = acatool.run_search(method, **options)
    with monkeypatch.context() as patch:  # it is cut after every epoch, and in the selection
        patch.setattr("acatool.store.folder.RunFolder.log", lambda *_: 1 / 0)
        patch.setattr("acatool.search.run._store", lambda *_: 1 / 0)
        for _ in range(len(history(whole.folder)) + 1):
            with pytest.raises(ZeroDivisionError):
                acatool.run_search(method, **options, out="cut", resume=True)
    assert acatool.run_search(method, **options, out="cut", resume=True).genotype == whole.genotype
    assert same(state_of("cut"), state_of(whole.folder))
    edges = acatool.inspect(whole.folder).cells["normal"].edges
    assert len(edges) == 4
    assert whole.genotype.allocation == "adaptive"
    assert "that the search found" in acatool.report(whole.folder).read_text()


WORKER = """
import os, torch, acatool
from acatool.search.progressive import ProgressiveSearch
select = ProgressiveSearch.genotype
def spy(self, history):
    genotype, state = select(self, history), self.step.state_dict()
    found = {name: state[name] for name in ("net", "architecture")}
    torch.save(found | {"genotype": repr(genotype)}, f"{method}-{os.environ['RANK']}.pt")
    return genotype
ProgressiveSearch.genotype = spy
for method in NAMES:
    acatool.run_search(method, **OPTIONS)
"""


@pytest.mark.slow
def test_two_ranks_end_alike(small_data):
    settings = SMALL | {"nodes": 1, "eigenvalue_every": 2}
    options = TINY | {"data": str(small_data), "limit": 16, "settings": settings}
    Path("worker.py").write_text(f"OPTIONS, NAMES = {options}, {NAMES}\n{WORKER}")
    finish(start(*LAUNCH.split(), "worker.py"))
    for method in NAMES:
        assert same(*(torch.load(f"{method}-{rank}.pt", weights_only=True) for rank in (0, 1)))


def test_gdas_draws_by_the_softmax_and_passes_back_the_drawn_probabilitys_gradient():
    alpha = torch.tensor([0.5, 0.3, 0.2]).log()
    draws = gdas.draw(alpha.expand(20_000, 3), Progress(torch.tensor(0.0), 250, {}))
    assert draws.unique().tolist() == [0, 1]
    assert draws.mean(0).tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    torch.manual_seed(3)
    gumbel = -np.log(torch.empty(3).exponential_().numpy())
    powers = np.exp((alpha.numpy() + gumbel) / 5.05)  # halfway from 10 to 0.1
    p, drawn = powers / powers.sum(), powers.argmax()
    torch.manual_seed(3)
    gdas.draw(alpha.requires_grad_(), Progress(torch.tensor(2.0), 5, {})).sum().backward()
    assert alpha.grad.tolist() == pytest.approx(p[drawn] * (np.eye(3)[drawn] - p) / 5.05, abs=1e-6)


def test_a_sparse_net_runs_only_what_was_drawn_and_equals_the_plain_sum(tiny):
    searched = acatool.load_search(acatool.run_search("gdas", **tiny, settings=SMALL).folder)
    net, plan = searched.net.double(), searched.net.plan
    twin = plain.supernet(plan.shape, plan.space, plan.settings).double()
    pairs = list(plain.supernet_pairs(net, twin))
    for ours, (theirs,) in pairs:
        theirs.data.copy_(ours)
    drawn = torch.tensor([[0, 0, 3, 1, 4], [3, 2, 0, 4, 1]])  # one node gets nothing at all
    table = nn.functional.one_hot(drawn, 5).double().requires_grad_()
    images, calls = torch.rand(4, 3, 8, 8, dtype=torch.float64), []
    for module in net.modules():
        if isinstance(module, StackedOp):
            module.register_forward_hook(lambda *_: calls.append(1))
    found = searched.logits(images, table)
    expected = twin((images - net.mean) / net.std, table.detach().log(), None, 0)
    assert len(calls) == 3 + 2 * 4
    gradients = (
        torch.autograd.grad(logits.sin().sum(), weights, materialize_grads=True)
        for logits, weights in (
            (found, [a for a, _ in pairs]),
            (expected, [b for _, (b,) in pairs]),
        )
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients)


def test_gdas_may_keep_two_operations_of_one_edge(tiny):
    searched = acatool.load_search(
        acatool.run_search("gdas", **tiny, settings=SMALL | {"nodes": 1}).folder
    )
    searched.alpha.data[:] = torch.tensor([[0.4, 0.02, 0.03, 0.25, 0.3], [0.2] * 5]).log()
    assert gdas.two_best(searched).normal == cell("conv_1x1:0:.3 s3:0:.25")


def test_drnas_draws_have_the_dirichlet_moments():
    alpha = torch.tensor([2.0, 0, math.log(0.5)], requires_grad=True)  # concentrations 3, 1, 0.5
    draws = drnas.draw(alpha.expand(40_000, 3), None)
    means = np.array([3, 1, 0.5]) / 4.5
    assert draws.mean(0).tolist() == pytest.approx(means, abs=0.005)
    assert draws.var(0).tolist() == pytest.approx(means * (1 - means) / 5.5, abs=0.002)
    draws[:, 0].mean().backward()
    assert alpha.grad.tolist() == pytest.approx(np.array([1.5, -3, -1.5]) / 4.5**2, abs=0.005)


def test_drnas_keeps_the_four_strongest_from_halfway(tiny):
    found = acatool.run_search("drnas", **tiny, settings={"nodes": 1})
    before, after = (torch.tensor(each["strengths"]["normal"]) for each in history(found.folder))
    assert torch.equal(after > 1e-30, before >= before.topk(4).values[:, -1:])
    assert after.sum(1).tolist() == pytest.approx([1, 1], abs=1e-5)


def test_sdarts_shakes_within_its_radius_and_repairs(monkeypatch):
    draws = torch.tensor([[1, 0.5, 0], [0, 0.1, 0]])
    monkeypatch.setattr(torch, "rand_like", lambda _: draws)
    weights = torch.tensor([[0.9, 0.05, 0.05], [0.1, 0.1, 0.1]])
    found = sdarts.shake(weights, Progress(torch.tensor(25.0), 50, {}))  # a radius of 0.165
    torch.testing.assert_close(found, torch.tensor([[1 / 1.05, 0.05 / 1.05, 0], [0, 1, 0]]))


def test_a_projection_keeps_what_is_missed_most(tiny):
    settings = {
        "nodes": 2,
        "space": "skip_connect,sep_conv_3x3",
        "tuning_epochs": 0,
        "trains": False,
    }
    found = acatool.run_search("darts-pt", **tiny, settings=settings)
    searched = acatool.load_search(found.folder)
    searched.alpha.data.zero_()
    worth = torch.tensor([[1.0, 2], [8, 4], [3, 1], [1, 2], [5, 6]])
    genotype = darts_pt.projected(
        searched, lambda _: lambda weights: (weights * worth).sum().item()
    )
    assert genotype.normal == genotype.reduce == cell("id:1:1 s3:0:.25; s3:2:.75 id:0:.375")


@pytest.mark.slow
def test_darts_pt_decides_in_every_fifth_tuning_epoch(tiny, monkeypatch):
    searched = acatool.load_search(
        acatool.run_search(
            "darts-pt", **tiny, settings={"trains": False, "space": "s2", "scoring_batches": 1}
        ).folder
    )
    searched.recipe, decided = METHODS["darts-pt"].recipe, []
    monkeypatch.setattr(
        darts_pt, "accuracy", lambda each: decided.append(each.epoch) or (lambda w: w.sum().item())
    )
    for searched._epoch in range(1, 132):
        darts_pt.decide_when_due(searched)
    assert decided[::2] == list(range(50, 131, 5))


def test_naswot_against_a_kernel_counted_by_hand():
    net = nn.Sequential(nn.ReLU())
    images = torch.tensor([[1.0, 1, -1, -1], [1, -1, -1, -1], [-1, -1, 1, -1]])
    kernel = [[4, 3, 1], [3, 4, 2], [1, 2, 4]]
    found = darts_pt.naswot(net, lambda: net(images))
    assert found == pytest.approx(np.log(np.linalg.det(kernel)), abs=1e-5)
