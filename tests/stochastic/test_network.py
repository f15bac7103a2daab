import json
from pathlib import Path

import pytest
import torch

from acatool.errors import UserError
from acatool.genotype.wiring import from_dict, named_wiring, read_wiring
from acatool.nets.nsa.ensemble import ensemble_of
from tests.helpers import DEVICES
from tests.stochastic.plain import build, plain_logits, scrambled


@pytest.mark.parametrize(("variant", "count"), [("nsa-i", 38_994_090), ("nsa-id", 39_075_945)])
def test_the_papers_nets_have_their_published_size(variant, count):
    with torch.device("meta"):
        net = build(variant, channels=160, nodes=8, size=(3, 32, 32), auxiliary=True)
    auxiliary = sum(p.numel() for p in net.auxiliary.parameters())
    assert (sum(p.numel() for p in net.parameters()) - auxiliary, auxiliary) == (count, 484_618)


def test_seeds_give_the_published_wirings():
    wirings = [named_wiring(f"seed:{seed}", 8) for seed in range(1, 6)]
    counts = [[len(stage) for stage in wiring.skips] for wiring in wirings]
    assert counts == [[9, 11, 15], [11, 8, 16], [6, 13, 5], [7, 10, 10], [12, 15, 13]]
    first = [[3, 2], [4, 1], [4, 3], [5, 1], [7, 5], [8, 1], [8, 4], [8, 6], [8, 7]]
    assert wirings[0].skips[0] == first


def test_the_space_is_counted(cli):
    assert str(2**108) in cli("diversity --space nsa --json").out


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", ["nsa", "nsa-i", "nsa-id", "residual"])
def test_the_batched_pass_equals_the_plain_one_with_its_gradients(variant, device):
    net = scrambled(build(variant)).to(device)
    images = torch.rand(6, 3, 7, 10, dtype=torch.float64, device=device, requires_grad=True)
    index = net.draw(6 if net.family.per_example else 1)
    results = []
    ours = net.heads(images, net.choose(index))[0]
    for logits in ours, plain_logits(net, images, index.expand(6)):
        gradients = torch.autograd.grad(logits.sin().sum(), [images, *net.parameters()])
        results.append([logits, *gradients])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-10)


def test_a_loaded_net_can_be_differentiated_twice_and_from_a_hook():
    net, index = scrambled(build("nsa-id")), torch.arange(4)
    images, results = torch.rand(4, 3, 7, 10, dtype=torch.float64, requires_grad=True), []
    features = []
    net.stages[1].nodes[1].norm.register_forward_hook(lambda *call: features.append(call[2]))
    for logits in net(images, net.choose(index)), plain_logits(net, images, index):
        (inner,) = torch.autograd.grad(features.pop(0).sin().sum(), images, retain_graph=True)
        (slope,) = torch.autograd.grad(logits.sin().sum(), images, create_graph=True)
        results.append([inner, *torch.autograd.grad(slope.square().sum(), [*net.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("size", [(3, 7, 10), (1, 1, 1)])
@pytest.mark.parametrize("variant", ["nsa-i", "nsa-id"])
def test_in_evaluation_a_batch_equals_a_pass_for_each_example(variant, size):
    net, images = scrambled(build(variant, size=size)).eval(), torch.rand(5, *size).double()
    together = net(images, net.choose(torch.arange(5)))
    alone = [ensemble_of(net, index).members(images[index, None])[0] for index in range(5)]
    torch.testing.assert_close(together, torch.cat(alone))
    assert not torch.allclose(together, net(images, net.choose(torch.tensor([0]))))


def test_a_small_ensemble_is_the_mean_over_every_architecture():
    net, images = scrambled(build("nsa-id")).eval(), torch.rand(2, 3, 7, 10).double()
    each = [plain_logits(net, images, torch.tensor([n, n])).softmax(1) for n in range(5)]
    assert ensemble_of(net).passes.exact
    assert not ensemble_of(net, passes=4).passes.exact
    torch.testing.assert_close(ensemble_of(net)(images).exp(), sum(each) / 5)


@pytest.mark.parametrize(
    ("variant", "architecture", "reason"),
    [
        ("nsa-id", "seed:6", "not trained with seed 6"),
        ("nsa-i", 5, "numbered from 0 to 4"),
        ("nsa-i", -1, "numbered from 0 to 4"),
        ("nsa-i", "best", "no architecture"),
    ],
)
def test_an_architecture_that_the_net_lacks_is_refused(variant, architecture, reason):
    with pytest.raises(UserError, match=reason):
        ensemble_of(build(variant), architecture)


def test_a_wiring_survives_its_file_as_editors_save_it():
    wiring = named_wiring("seed:7", 5)
    text = json.dumps(wiring.to_dict(), indent=1)
    Path("w.json").write_text(f"\n{text}\n", "utf-8-sig", newline="\r\n")
    assert (read_wiring(Path("w.json")).links == wiring.links).all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"skips": [[[2, 2]], [], []]}, "no skip"),
        ({"skips": [[[9, 1]], [], []]}, "no skip"),
        ({"skips": [[]]}, "3 lists"),
        ({"nodes": 10**6}, "nodes"),
        ({"version": 99}, "version"),
    ],
)
def test_a_bad_wiring_names_its_fault(change, reason):
    with pytest.raises(UserError, match=reason):
        from_dict(named_wiring("seed:1", 8).to_dict() | change)
