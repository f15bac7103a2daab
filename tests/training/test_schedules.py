"""What changes over a run, against the papers' formulas and as the real steps see it."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import acatool
from acatool.config.presets import TRAINING_RECIPES, nsa_recipes
from acatool.config.recipe import Recipe, TrainingRecipe, customised
from acatool.nets.cells.mixed_op import StackedOp
from acatool.nets.cells.relu_conv_bn import Stacked
from acatool.nets.cells.supernet import SuperNet
from acatool.nets.cells.target import TargetNet
from acatool.plan.layers import Size, block
from acatool.plan.network import CandidateOp, plan_source
from acatool.search.methods import METHODS
from acatool.training.nsa_steps import ramp
from acatool.training.optimiser import learning_rate_at
from acatool.training.step import ClassifierStep
from tests.helpers import history

SCHEDULERS = torch.optim.lr_scheduler
IMAGENET = TRAINING_RECIPES["imagenet"]
NSA = nsa_recipes("nsa", "cifar", few_labels=False)["paper"]


@pytest.mark.parametrize(
    ("recipe", "scheduler"),
    [
        (METHODS["darts"].recipe, lambda sgd: SCHEDULERS.CosineAnnealingLR(sgd, 50, 0.001)),
        (IMAGENET["darts"], lambda sgd: SCHEDULERS.ExponentialLR(sgd, 0.97)),
        (NSA, lambda sgd: SCHEDULERS.MultiStepLR(sgd, [90, 180, 240], 0.2)),
    ],
    ids=["cosine", "exponential", "steps"],
)
def test_a_schedule_is_torchs(recipe, scheduler):
    sgd = torch.optim.SGD([torch.zeros(1)], recipe.learning_rate)
    schedule = scheduler(sgd)
    for epoch in range(recipe.epochs):
        assert learning_rate_at(recipe, epoch + 0.5) == pytest.approx(schedule.get_last_lr()[0])
        sgd.step()
        schedule.step()


def test_the_linear_schedule_warms_up_and_ends_gently():
    rates = [learning_rate_at(IMAGENET["paper"], epoch) for epoch in (0, 4, 5, 244, 245, 249)]
    assert rates == pytest.approx([0.1, 0.5, 0.5 * 240 / 245, 0.5 / 245, 0.5 / 245, 0.1 / 245])


def test_a_schedule_by_steps_moves_within_an_epoch():
    recipe = Recipe(epochs=4, learning_rate=2, warmup_epochs=1, schedule_every="step")
    rates = [learning_rate_at(recipe, position) for position in (0, 0.5, 2, 3)]
    assert rates == pytest.approx([0, (1 + math.cos(math.pi / 8)) / 2, 1, 1 - math.sqrt(0.5)])


def test_rates_follow_the_batch_and_warm_ups_the_epochs():
    smaller = customised(IMAGENET["paper"], {"batch_size": 256, "epochs": 50})
    assert (smaller.learning_rate, smaller.warmup_epochs) == (0.125, 1)
    assert customised(smaller, {"batch_size": 64, "learning_rate": 0.3}).learning_rate == 0.3


@pytest.mark.parametrize(
    ("curve", "weights"),
    [
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.853553, 0.5, 0.146447]),
        ("constant", [1] * 4),
    ],
)
def test_the_auxiliary_skips_curves(curve, weights):
    recipe = replace(METHODS["aca"].recipe, epochs=4, auxiliary_skip=curve)
    assert list(map(recipe.auxiliary_skip_in, range(4))) == pytest.approx(weights, abs=1e-6)


def test_p_darts_drops_skips_on_its_published_schedule():
    rates = [METHODS["p-darts"].recipe.skip_dropout_in(1, epoch) for epoch in (0, 9, 10, 15)]
    assert rates == pytest.approx([0.4 * 24 / 25, 0.4 * 15 / 25, 0.4, 0.4 / math.e])


def test_the_consistency_rises_as_published():
    assert list(map(ramp, (0, 0.5, 1, 2))) == pytest.approx([math.exp(-5), math.exp(-1.25), 1, 1])


def test_a_search_hands_its_schedules_to_the_super_net(tiny, monkeypatch):
    seen, forward = [], SuperNet.forward

    def spy(net, images, weights):
        seen.append((weights.auxiliary_skip.item(), weights.skip_dropout.item()))
        return forward(net, images, weights)

    monkeypatch.setattr(SuperNet, "forward", spy)
    acatool.run_search("darts-minus", **tiny, settings={"nodes": 1, "skip_dropout": 0.5})
    first, second = dict.fromkeys(seen)
    assert [*first, *second] == pytest.approx([1, 0.5, 0.5, 0.5 * math.exp(-2.5)])


def test_skip_dropout_drops_its_share_and_keeps_the_mean():
    skip = StackedOp(CandidateOp("skip_connect", block((), Size(4, 32, 32))), copies=2)
    y = skip(Stacked(torch.ones(8, 4, 32, 32), 2), torch.full([8], 0.3), torch.tensor(0.25), None)
    assert y.unique().tolist() == pytest.approx([0, 0.4])
    assert y.mean().item() == pytest.approx(0.3, abs=0.005)
    assert not torch.equal(*y.chunk(2, 1))  # each edge draws its own


def test_a_training_raises_drop_path_and_lowers_the_rate(tiny, monkeypatch):
    seen, heads = [], TargetNet.heads

    def spy(net, images, drop_path=None):
        if drop_path is not None:
            seen.append(drop_path.item())
        return heads(net, images, drop_path)

    monkeypatch.setattr(TargetNet, "heads", spy)
    options = tiny | {
        "recipe": "paper",
        "epochs": 4,
        "settings": {"learning_rate": 0.02, "auxiliary_weight": 0},
    }
    trained = acatool.train(acatool.sample(nodes=1), **options)
    assert list(dict.fromkeys(seen)) == pytest.approx([0, 0.05, 0.1, 0.15])
    rates = [epoch["learning_rate"] for epoch in history(trained.folder)]
    assert rates == pytest.approx([0.02, 0.0170711, 0.01, 0.0029289], abs=1e-7)


def test_the_auxiliary_head_adds_its_weighted_loss():
    net = TargetNet(plan_source("darts_v1", {"channels": 2, "cells": 3}), auxiliary=True)
    recipe = TrainingRecipe(drop_path=0, auxiliary_weight=0.4, label_smoothing=0.1)
    images, labels = torch.rand(4, 3, 32, 32), torch.arange(4)
    loss, metrics = ClassifierStep(net, recipe, torch.device("cpu")).measure((images, labels))
    main, auxiliary = (F.cross_entropy(h, labels, label_smoothing=0.1) for h in net.heads(images))
    torch.testing.assert_close([loss, metrics["train_loss"]], [main + 0.4 * auxiliary, main])
