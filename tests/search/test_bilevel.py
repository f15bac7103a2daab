import numpy as np
import pytest
import torch
import torch.nn.functional as F

import acatool
from acatool.config.search import SearchRecipe
from acatool.nets.cells.supernet import MixWeights, SuperNet
from acatool.plan.network import plan_supernet
from acatool.plan.shape import make_shape
from acatool.search.bilevel import BilevelStep
from acatool.search.methods import METHODS
from acatool.search.methods.table import Method
from acatool.search.unrolled import unrolled_gradient
from tests.helpers import history


def test_the_second_order_matches_double_backward():
    weights, alpha, drift = (torch.randn(5, dtype=torch.float64) for _ in range(3))
    weights.requires_grad_(), alpha.requires_grad_()
    seen, unseen = torch.randn(2, 9, 5, dtype=torch.float64)

    def loss(data, w):
        return ((data * alpha.softmax(0) @ w).tanh() - 0.3).square().mean()

    def gradient(data):
        return lambda wanted: (torch.autograd.grad(loss(data, weights), wanted), {})

    (slope,) = torch.autograd.grad(loss(seen, weights), weights, create_graph=True)
    stepped = weights - 0.5 * (slope + drift)
    (exact,) = torch.autograd.grad(loss(unseen, stepped), alpha)
    (direct,) = torch.autograd.grad(loss(unseen, stepped.detach()), alpha)
    start = weights.clone()
    (found,), _ = unrolled_gradient(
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
    net = SuperNet(
        plan_supernet(make_shape({"channels": 2, "cells": 3}), recipe.search_space, recipe.mixed_op)
    )
    step = BilevelStep(net, METHODS["darts"], recipe, torch.device("cpu"))
    batch = torch.rand(4, 3, 8, 8), torch.arange(4)
    step(batch, batch)
    weights, drift = step.optimiser.weights, step.optimiser.drift()
    slopes = torch.autograd.grad(step.measure(batch)[0], weights)
    expected = [w - 0.025 * (g + d) for w, g, d in zip(weights, slopes, drift, strict=True)]
    step.optimiser.minimise(step.measure, batch)
    torch.testing.assert_close(weights, expected)


@pytest.fixture
def passes(tiny, monkeypatch):
    """Of one epoch: each pass's images, and whether the weights wanted gradients."""
    seen, measure = [], BilevelStep.measure

    def spy(self, batch, precision=None, **options):
        seen.append((batch[0].flatten(1).sum(1), self.optimiser.weights[0].requires_grad))
        return measure(self, batch, precision, **options)

    monkeypatch.setattr(BilevelStep, "measure", spy)
    acatool.run_search(**tiny | {"epochs": 1}, settings={"crop_padding": 0, "flip": False})
    return seen


def test_alpha_and_weights_each_see_new_images_of_their_own(passes, small_data):
    every = np.load(small_data)["x_train"].reshape(48, -1).sum(1)
    seen = (torch.cat([sums for sums, _ in passes]) * 255).round().tolist()
    assert sorted(seen) == sorted(every.tolist())


def test_the_alpha_step_takes_no_weight_gradients(passes):
    assert [wanted for _, wanted in passes] == [False, True] * 3


def small_step(method=METHODS["darts"], **settings):
    recipe = SearchRecipe(space="s6", nodes=1, **settings)
    shape = make_shape({"channels": 2, "cells": 3, "classes": 4})
    net = SuperNet(plan_supernet(shape, recipe.search_space, recipe.mixed_op))
    return BilevelStep(net, method, recipe, torch.device("cpu"))


def batches(count):
    return [(torch.rand(4, 3, 8, 8), torch.arange(4)) for _ in range(count)]


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_the_real_steps_second_order_gradient_is_autograds(float64, monkeypatch):
    """Through one unrolled step of SGD, with its momentum and weight decay."""
    monkeypatch.setitem(unrolled_gradient.__kwdefaults__, "radius", 1e-7)  # past no ReLU's kink
    step = small_step(order=2, learning_rate=0.5, weight_decay=0.01)
    earlier, training, validation = batches(3)
    step.optimiser.minimise(step.measure, earlier)  # so that there is momentum
    alpha, weights = step.architecture.alpha, dict(step.net.named_parameters())

    def loss(values, batch):
        mix = MixWeights(alpha.softmax(-1), None, step.auxiliary_skip)
        return F.cross_entropy(
            torch.func.functional_call(step.net, values, (batch[0], mix)), batch[1]
        )

    slopes = torch.autograd.grad(loss(weights, training), list(weights.values()), create_graph=True)
    stepped = {}
    for (name, weight), slope in zip(weights.items(), slopes, strict=True):
        momentum = step.optimiser.sgd.state[weight]["momentum_buffer"]
        stepped[name] = weight - 0.5 * (slope + 0.9 * momentum + 0.01 * weight)
    (exact,) = torch.autograd.grad(loss(stepped, validation), alpha)
    fixed = {name: weight.detach() for name, weight in stepped.items()}
    (direct,) = torch.autograd.grad(loss(fixed, validation), alpha)
    (found,), _ = step.alpha_gradient(training, validation)
    assert (exact - direct).norm() > 0.1 * exact.norm()
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["aca", "darts", "darts-v2", "pc-darts"])
def test_a_search_prefers_a_convolution_to_noise(method):
    size = {"limit": 640, "epochs": 3, "batch_size": 32, "channels": 8, "cells": 3}
    settings = {"nodes": 1, "crop_padding": 0, "learning_rate": 0.1, "partial": 1}
    settings |= {"auxiliary_skip": "off"}
    found = acatool.run_search(method, space="s4", **size, settings=settings, device="cpu")
    strengths = history(found.folder)[-1]["strengths"]
    noise, convolution = torch.tensor([*strengths["normal"], *strengths["reduce"]]).sum(0)
    assert convolution > 1.3 * noise


@pytest.mark.parametrize("order", [1, 2])
def test_a_penalty_adds_its_gradient_to_alphas(order):
    def penalty(alpha, progress):
        return progress.epoch * alpha.square().sum()

    training, validation = batches(2)
    found = []
    for method in (METHODS["darts"], Method("", SearchRecipe(), penalty=penalty)):
        torch.manual_seed(1)
        step = small_step(method, order=order)
        step.schedule(0, 3.5)
        found += step.alpha_gradient(training, validation)[0]
    torch.testing.assert_close(found[1] - found[0], 6 * step.architecture.alpha.detach())


def test_a_method_mixes_in_both_steps_and_perturbs_only_the_weights_step():
    def mix(alpha, _):
        return alpha.sigmoid()

    step = small_step(Method("", SearchRecipe(), mix=mix, perturb=lambda weights, _: weights + 1))
    seen = []
    step.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].strengths))
    before = step.architecture.alpha.detach().clone()
    step(*batches(2))
    torch.testing.assert_close(seen, [before.sigmoid(), step.architecture.alpha.sigmoid() + 1])


def test_a_method_selects_the_final_genotype(tiny, monkeypatch):
    chosen = acatool.load("darts_v1")
    monkeypatch.setitem(METHODS, "mine", Method("", SearchRecipe(nodes=1), select=lambda _: chosen))
    assert acatool.load(acatool.run_search("mine", **tiny).folder) == chosen
