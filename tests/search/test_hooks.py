"""β-DARTS, FairDARTS and Λ-DARTS against their formulas, and the hooks that they stand on."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import acatool
from acatool.nets.cells.supernet import SuperNet
from acatool.plan.network import plan_supernet
from acatool.plan.shape import make_shape
from acatool.search.bilevel import BilevelStep
from acatool.search.methods import METHODS, lambda_darts, own_methods
from acatool.search.model import Searched, WeightStep
from tests.helpers import same, state_of

CPU = torch.device("cpu")
NEW = ["beta-darts", "fair-darts", "lambda-darts"]


@pytest.fixture
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def step_of(name, layout, epoch=0, **changes):
    method = METHODS[name]
    recipe = replace(method.recipes(layout)["paper"], **changes)
    shape = make_shape({"layout": layout, "channels": 2, "cells": 5, "input": "3x8x8"})
    net = SuperNet(plan_supernet(shape, recipe.search_space, recipe.mixed_op))
    step = BilevelStep(net, method, recipe, CPU)
    step.architecture.alpha.data.normal_()
    step.schedule(0, epoch)
    return step, (torch.rand(6, 3, 8, 8), torch.arange(6))


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("layout", ["nb201", "cifar"])
@pytest.mark.parametrize("name", ["beta-darts", "fair-darts"])
def test_alphas_gradient_is_that_of_the_published_loss(name, layout):
    step, (images, labels) = step_of(name, layout, epoch=7, nodes=3 if layout == "nb201" else 1)
    alpha = step.architecture.alpha
    if name == "beta-darts":
        mix, term = alpha.softmax(-1), 0.5 * 7 * alpha.exp().sum(-1).log().mean()
    else:
        mix, term = alpha.sigmoid(), -10 * ((alpha.sigmoid() - 0.5) ** 2).mean()
    expected = torch.autograd.grad(F.cross_entropy(step.logits(images, mix), labels) + term, alpha)
    found, _ = step.alpha_gradient((images, labels), (images, labels))
    torch.testing.assert_close(list(found), list(expected))


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize(
    ("layout", "changes"), [("nb201", {}), ("cifar", {"nodes": 1, "space": "s2"})]
)
def test_lambdas_differences_are_the_gradient_of_the_alignment(layout, changes, monkeypatch):
    monkeypatch.setattr(lambda_darts, "RADIUS", 1e-7)  # so that no ReLU changes its side
    step, (images, labels) = step_of("lambda-darts", layout, epoch=20, **changes)
    given = WeightStep(step, step.optimiser.weights, step.mix(), (images, labels), step.loss)
    mixes = given.mixes.clone().requires_grad_()
    loss = F.cross_entropy(step.logits(images, mixes, by_cell=True), labels)
    (g,) = torch.autograd.grad(loss, mixes, create_graph=True)
    normal = [each.flatten() for each, kind in zip(g, given.kinds, strict=True) if kind == 0]
    cosines = [F.cosine_similarity(*pair, dim=0) for pair in itertools.combinations(normal, 2)]
    alignment = sum(cosines) / len(cosines)
    weight = 0.25 * 20 / 99 if layout == "nb201" else 0.125 * 20 / 49
    expected = torch.autograd.grad(loss - weight * alignment, given.weights)
    found, plain = lambda_darts.aligned(given), given.gradients().weights
    torch.testing.assert_close(found, list(expected), rtol=1e-4, atol=1e-6)
    assert (found[0] - plain[0]).norm() > 0.01 * plain[0].norm()


@pytest.mark.parametrize("two_edges", [True, False])
def test_fair_darts_keeps_the_gates_that_are_open(two_edges):
    own = METHODS["fair-darts"].recipe.own_settings | {"two_edges": two_edges}
    step, _ = step_of("fair-darts", "cifar", nodes=2, space="s7", own_settings=own)
    alpha = step.architecture.alpha.data.fill_(-1)
    alpha[0, 0, :3] = torch.tensor([2.0, 3, 4])  # 0.88, 0.95 and 0.98
    alpha[0, 1, 0], alpha[0, 3, 3] = 1.8, 1.7  # 0.858 and 0.846
    normal = step.method.select(Searched(step, 1)).normal
    found = [[(edge.op, edge.source) for edge in node] for node in normal.nodes]
    second_on_its_edge = [] if two_edges else [("sep_conv_3x3", 0)]
    assert found == [
        [("sep_conv_5x5", 0), *second_on_its_edge, ("skip_connect", 1)],
        [("dil_conv_3x3", 1)],
    ]
    step, _ = step_of("fair-darts", "nb201")
    step.architecture.alpha.data.fill_(1)[0, 3, 0] = 2
    ops = [edge.op for _, edge in step.method.select(Searched(step, 1)).normal.edges()]
    assert ops == ["none"] * 3 + ["skip_connect"] + ["none"] * 2


@pytest.mark.slow
def test_a_weight_step_that_only_passes_the_gradient_on_changes_nothing(tiny):
    acatool.register_method("same", "pc-darts", weight_step=lambda step: step.gradients().weights)
    options = tiny | {"settings": {"nodes": 1, "accumulate": 2}}
    first, second = (acatool.run_search(name, **options).folder for name in ("pc-darts", "same"))
    torch.testing.assert_close(state_of(first)["net"], state_of(second)["net"], atol=1e-4, rtol=0)
    acatool.register_method("wrong", weight_step=lambda step: step.gradients().weights[1:])
    with pytest.raises(acatool.UserError, match="a gradient for each"):
        acatool.run_search("wrong", **options)


@pytest.mark.parametrize("method", NEW)
def test_it_resumes_bit_for_bit_in_darts_space(method, tiny, monkeypatch):
    options = tiny | {"limit": 16, "settings": {"nodes": 1, "space": "s4"}}
    whole = acatool.run_search(method, **options)
    with monkeypatch.context() as patch:
        patch.setattr("acatool.store.folder.RunFolder.log", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            acatool.run_search(method, **options, out="cut")
    assert acatool.run_search(method, **options, out="cut", resume=True).genotype == whole.genotype
    assert same(state_of("cut"), state_of(whole.folder))


@pytest.mark.slow
def test_declared_settings_are_set_stored_and_compared(tiny):
    seen = []

    def penalty(alpha, progress):
        seen.append(dict(progress.settings))
        return progress.settings["pull"] * progress.epoch * alpha.sum()

    declared = {"pull": 0.5, "gentle": False}
    acatool.register_method("mine", declares=declared, settings={"nodes": 1}, penalty=penalty)
    options = tiny | {"out": "run", "resume": True}
    acatool.run_search("mine", **options, settings={"pull": "2", "search.gentle": "on"})
    assert seen[-1] == acatool.load_search("run").settings == {"pull": 2.0, "gentle": True}
    assert "--set pull=2" in acatool.report("run").read_text()
    for method, settings, cause in [
        ("mine", {"pull": 3, "gentle": True}, "pull=2.0, not 3.0"),
        ("mine", {"pull": "much"}, "pull must be a number"),
        ("darts", {"pull": 2}, "unknown setting 'pull'"),
    ]:
        with pytest.raises(acatool.UserError, match=cause):
            acatool.run_search(method, **options, settings=settings)
    with pytest.raises(acatool.UserError, match="name the setting 'epochs' otherwise"):
        acatool.register_method("other", declares={"epochs": 1})


def test_any_name_but_random_replaces_the_built_in_method():
    acatool.register_method("darts", settings={"nodes": 1})
    assert METHODS["darts"].recipe.nodes == 1
    assert list(own_methods()) == ["darts"]
    with pytest.raises(acatool.UserError, match="random"):
        acatool.register_method("Random")


def test_a_users_own_name_wins_over_one_that_came_later(tiny):
    options = tiny | {"settings": {"nodes": 1}}
    shipped = acatool.run_search("beta-darts", **options)
    acatool.register_method("beta-darts", settings={"space": "s2"})
    own = acatool.run_search("beta-darts", **options)
    assert own.genotype.provenance["space"] == "s2" != shipped.genotype.provenance["space"]
    with pytest.raises(acatool.UserError, match="cannot resume"):
        acatool.run_search("beta-darts", **options, out=shipped.folder, resume=True)
    acatool.register_operation("nb201", lambda width, stride: torch.nn.MaxPool2d(1, stride))
    assert acatool.sample("nb201").operations == {"nb201"}
