"""The batched Muon against the same rule, written for one matrix at a time."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import acatool
from acatool.config.recipe import Recipe, customised
from acatool.data.batches import Augmentation, Batches, shift_and_flip
from acatool.training.initialisation import start_as_identity, start_whitening
from acatool.training.optimiser import WeightOptimiser, learning_rate_at, orthogonalised
from tests.helpers import DEVICES, SMALL_CELL, inputs_of


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_singular_vectors_stay_and_their_values_come_near_one(shape):
    matrix = torch.randn(shape, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalised(matrix[None])[0] @ right.T
    torch.testing.assert_close(values, values.diag().diag())
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25


def plain_step(weight, momentum, groups, rate):
    for own, gradient, own_momentum in zip(
        *(t.chunk(groups) for t in (weight.data, weight.grad, momentum)), strict=True
    ):
        own_momentum.mul_(0.6).add_(gradient)
        left, values, right = torch.linalg.svd((gradient + 0.6 * own_momentum).flatten(1), False)
        values = values / (values.norm() + 1e-7)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        own.mul_(1 - 0.05 * rate).sub_(rate * (left * values @ right).view(own.shape))


@pytest.mark.parametrize("device", DEVICES)
def test_each_group_of_a_mixing_convolution_gets_muon_and_the_rest_sgd(device):
    layers = [(2, 6, 3, 1), (6, 6, 3, 6), (6, 6, 1, 2), (6, 3, 1, 1), (3, 3, 1, 1), (3, 12, 1, 1)]
    net = nn.Sequential(*(nn.Conv2d(i, o, k, padding="same", groups=g) for i, o, k, g in layers))
    net = net.double().to(device, memory_format=torch.channels_last)
    twin, images = copy.deepcopy(net), torch.randn(4, 2, 5, 5, dtype=torch.float64, device=device)
    recipe = Recipe(optimiser="muon", learning_rate=0.125, muon_rate=0.25, gradient_clip=0)
    optimiser = WeightOptimiser(net, recipe)
    momenta = {conv: torch.zeros_like(conv.weight) for conv in twin[2:]}
    others = [p for p in twin.parameters() if all(p is not conv.weight for conv in momenta)]
    sgd = torch.optim.SGD(others, 0.125, 0.9, weight_decay=3e-4)
    for _ in range(3):
        optimiser.minimise(lambda batch: (net(batch[0]).sin().mean(), {}), [images])
        twin.zero_grad()
        twin(images).sin().mean().backward()
        sgd.step()
        for conv, momentum in momenta.items():
            plain_step(conv.weight, momentum, conv.groups, 0.125 * 0.25)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


@torch.no_grad()
def test_with_the_identity_start_a_convolution_passes_its_input_on():
    conv, x = nn.Conv2d(6, 10, 3, padding=1, groups=2, bias=False), torch.randn(1, 6, 4, 4)
    start_as_identity(conv)
    torch.testing.assert_close(conv(x)[:, [0, 1, 2, 5, 6, 7]], x)
    assert conv.weight[[3, 4, 8, 9]].all()


@torch.no_grad()
def test_whitened_patches_are_uncorrelated_and_come_with_both_signs(tiny):
    data, conv = inputs_of(tiny).data, nn.Conv2d(3, 8, 3, bias=False)
    start_whitening(conv, data)
    pixels, _ = next(data.train.chunks())
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in data.statistics)
    positive, negative = conv((pixels - mean) / std).transpose(0, 1).flatten(1).chunk(2)
    torch.testing.assert_close(negative, -positive)
    torch.testing.assert_close(
        positive @ positive.T / positive.shape[1], torch.eye(4), atol=0.01, rtol=0
    )


def test_only_the_shifts_of_batch_norms_learn_faster():
    nets = [nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))]
    nets += [copy.deepcopy(nets[0]) for _ in range(2)]
    images = torch.randn(4, 1, 3, 3)
    for net, factor in zip(nets[1:], (1, 4), strict=True):
        optimiser = WeightOptimiser(net, Recipe(shift_rate=factor))
        optimiser.schedule(20)
        optimiser.minimise(lambda batch, net=net: (net(batch[0]).sin().mean(), {}), [images])
    for name, before in nets[0].named_parameters():
        plain, faster = (net.get_parameter(name) - before for net in nets[1:])
        torch.testing.assert_close(faster, plain * (4 if name == "1.bias" else 1))


def test_each_image_is_flipped_in_every_other_epoch(tiny):
    train = inputs_of(tiny).data.train
    stream = Batches(
        train, len(train), Augmentation(flip=True, alternates=True), torch.device("cpu")
    )
    epochs = []
    for stream.epoch in range(3):
        torch.manual_seed(0)
        epochs.append(next(iter(stream))[0])
    assert torch.equal(epochs[0], epochs[1].flip(3))
    assert torch.equal(epochs[0], epochs[2])


def test_its_rate_follows_the_root_of_the_batch_size():
    recipe = Recipe(optimiser="muon", learning_rate=0.1, batch_size=64)
    assert customised(recipe, {"batch_size": 256}).learning_rate == 0.2


def test_the_trapezoid_holds_and_then_falls():
    recipe = Recipe(schedule="trapezoid", schedule_every="step", learning_rate=1, epochs=10)
    assert [learning_rate_at(recipe, at) for at in (0, 4, 7, 10)] == pytest.approx([1, 1, 0.5, 0])


def test_a_crop_can_mirror_the_image():
    image = torch.arange(1, 26).view(1, 5, 5, 1)
    padded = np.pad(image[0, :, :, 0], 2, "reflect")
    crops = {padded[y : y + 5, x : x + 5].tobytes() for y in range(5) for x in range(5)}
    shifted = shift_and_flip(image.expand(400, -1, -1, -1), 2, False, mirrors=True)
    assert {each.numpy().tobytes() for each in shifted} == crops


@pytest.mark.slow
@pytest.mark.parametrize("start", [acatool.nsa_train, lambda **o: acatool.train(SMALL_CELL, **o)])
def test_it_learns_and_resumes_bit_for_bit(start, tiny, monkeypatch):
    options = tiny | {"epochs": 6, "recipe": "modern"}
    whole = start(**options)
    with monkeypatch.context() as patch:
        patch.setattr("acatool.store.folder.RunFolder.log", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            start(**options, out="cut")
    assert start(**options, out="cut", resume=True).test_loss == whole.test_loss
    assert whole.test_accuracy > 0.8


def test_the_second_order_refuses_it(tiny):
    with pytest.raises(acatool.UserError, match="unrolls a step of SGD"):
        acatool.run_search("darts-v2", **tiny, settings={"optimiser": "muon"})
