import numpy as np
import pytest
import torch

import acatool
from acatool.nets.supernet import SuperNet
from acatool.plan.shape import make_shape
from acatool.search.bilevel import BilevelStep
from acatool.search.recipe import SearchRecipe
from acatool.search.unrolled import unrolled_gradient


def test_the_second_order_matches_double_backward():
    weights, alpha, drift = (torch.randn(5, dtype=torch.float64) for _ in range(3))
    weights.requires_grad_(), alpha.requires_grad_()
    seen, unseen = torch.randn(2, 9, 5, dtype=torch.float64)

    def loss(data, w):
        return ((data * alpha.softmax(0) @ w).tanh() - 0.3).square().mean()

    def gradient(data):
        return lambda wanted: torch.autograd.grad(loss(data, weights), wanted)

    (slope,) = torch.autograd.grad(loss(seen, weights), weights, create_graph=True)
    stepped = weights - 0.5 * (slope + drift)
    (exact,) = torch.autograd.grad(loss(unseen, stepped), alpha)
    (direct,) = torch.autograd.grad(loss(unseen, stepped.detach()), alpha)
    start = weights.clone()
    (found,) = unrolled_gradient(
        [weights],
        [alpha],
        training=gradient(seen),
        validation=gradient(unseen),
        precise_training=gradient(seen),
        drift=[drift],
        rate=0.5,
        radius=1e-5,
    )
    torch.testing.assert_close(found, exact, rtol=1e-8, atol=0)
    torch.testing.assert_close(found - direct, exact - direct, rtol=1e-6, atol=0)
    assert torch.equal(weights, start)


def test_the_trial_step_is_the_step_that_sgd_takes():
    recipe = SearchRecipe(space="s2", nodes=1, gradient_clip=0, weight_decay=0.1)
    net = SuperNet(make_shape({"channels": 2, "cells": 3}), recipe.search_space, recipe.wiring)
    step = BilevelStep(net, recipe, torch.device("cpu"))
    batch = torch.rand(4, 3, 8, 8), torch.arange(4)
    step(batch, batch)
    weights, drift = step.descent.weights, step.descent.drift()
    slopes = torch.autograd.grad(step.measure(batch)[0], weights)
    expected = [w - 0.025 * (g + d) for w, g, d in zip(weights, slopes, drift, strict=True)]
    step.descent.minimise(step.measure, batch)
    torch.testing.assert_close(weights, expected)


@pytest.fixture
def passes(tiny, monkeypatch):
    """Of one epoch: each pass's images, and whether the weights wanted gradients."""
    seen, measure = [], BilevelStep.measure

    def spy(self, batch, precision=None):
        seen.append((batch[0].flatten(1).sum(1), self.descent.weights[0].requires_grad))
        return measure(self, batch, precision)

    monkeypatch.setattr(BilevelStep, "measure", spy)
    acatool.run_search(**tiny | {"epochs": 1}, settings={"crop_padding": 0, "flip": False})
    return seen


def test_alpha_and_weights_each_see_new_images_of_their_own(passes, small_data):
    every = np.load(small_data)["x_train"].reshape(48, -1).sum(1)
    seen = (torch.cat([sums for sums, _ in passes]) * 255).round().tolist()
    assert sorted(seen) == sorted(every.tolist())


def test_the_alpha_step_takes_no_weight_gradients(passes):
    assert [wanted for _, wanted in passes] == [False, True] * 3
