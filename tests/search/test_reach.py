"""What a plug-in can reach in the super-net."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import acatool
from acatool import UserError
from acatool.genotype.benchmark import score_of
from acatool.genotype.formats import from_dict
from tests.helpers import BRIEF, ROOT, TINY, history


@pytest.mark.parametrize("space", ["nb201", "s"])
def test_the_outputs_add_up_to_a_node_and_follow_from_their_own_parameters(space, small_data):
    found = acatool.run_search("darts", space=space, **BRIEF, data=small_data)
    searched, images, states = acatool.load_search(found.folder), torch.rand(4, 3, 8, 8), {}
    cell = searched.net.cells[0]
    cell.inputs[1].register_forward_hook(lambda _, __, y: states.update(input=y))
    cell.register_forward_hook(lambda _, __, y: states.update(output=y))
    outputs = [each for each in searched.outputs(images) if each.cell == 0]
    assert len(outputs) == searched.alpha[0].numel()
    last = searched.edges[-1][1]
    into_last = [each for each in outputs if searched.edges[each.place[1]][1] == last]
    total = sum(searched.weights()[each.place] * each.value for each in into_last)
    torch.testing.assert_close(total, states["output"][:, -4:], atol=1e-4, rtol=0)

    edge, op = searched.edges.index((1, last)), "conv_3x3" if space == "nb201" else "dil_conv_3x3"
    *depthwise, weight = searched.parameters(0, edge, op).values()
    x = states["input"].relu()
    for filters in depthwise:
        x = F.conv2d(x, filters, padding=2, dilation=2, groups=4)
    expected = F.batch_norm(F.conv2d(x, weight, padding="same"), None, None, training=True)
    (own,) = (each.value for each in outputs if (each.place[1], each.op) == (edge, op))
    torch.testing.assert_close(own, expected, atol=1e-4, rtol=0)

    (wanted,) = torch.autograd.grad(expected[0].square().sum(), weight, retain_graph=True)
    own[0].square().sum().backward()
    *_, gradient = searched.parameters(0, edge, op, gradients=True).values()
    torch.testing.assert_close(gradient, wanted, atol=1e-3, rtol=1e-3)
    assert searched.parameters(0, edge, "none") == {}
    with pytest.raises(UserError, match="has no noise"):
        searched.parameters(0, edge, "noise")


def test_a_penalty_runs_the_net_and_logs(small_data):
    sizes = []

    def confidence(alpha, progress):
        images, _ = progress.searched.batch
        size = progress.searched.logits(images, alpha.softmax(-1)).square().mean()
        sizes.append(size.item())
        progress.log("logit_size", size)
        return 100 * size

    acatool.register_method("mine", penalty=confidence)
    options = BRIEF | {"data": small_data, "space": "s2", "settings": {"nodes": 1}}
    mine, plain = (acatool.run_search(name, **options).folder for name in ("mine", "darts"))
    assert history(mine)[0]["logit_size"] == pytest.approx(sum(sizes) / len(sizes))
    assert history(mine)[0]["strengths"] != history(plain)[0]["strengths"]
    assert "own figures" in acatool.report(mine).read_text()
    assert "own figures" not in acatool.report(plain).read_text()
    acatool.register_method("clash", prune=lambda searched: searched.log("seconds", 1))
    with pytest.raises(UserError, match="cannot log 'seconds'"):
        acatool.run_search("clash", **options)
    acatool.register_method("flat", penalty=lambda alpha, progress: progress.searched.kept)
    with pytest.raises(UserError, match=r"penalty must give a tensor of shape \[\]"):
        acatool.run_search("flat", **options)


@pytest.mark.slow
def test_is_darts_is_a_short_plugin_that_keeps_the_lowest_scorer(small_data):
    file = ROOT / "examples/is_darts.py"
    assert len(file.read_text().splitlines()) < 60
    left = runpy.run_path(file)["operations_left"]
    assert [left(epoch, 30, 5) for epoch in (21, 22, 23, 24, 26, 28, 30)] == [5, 4, 4, 3, 2, 1, 1]
    found = acatool.run_search("is-darts", space="nb201", **TINY | {"epochs": 3}, data=small_data)
    searched = acatool.load_search(found.folder)
    kept = [searched.operations[0][0][column] for column in searched.kept[0].argmax(1)]
    assert kept == [edge.op for _, edge in found.genotype.normal.edges()]
    assert "none" not in kept
    assert searched.weights().sum(-1).flatten().tolist() == pytest.approx([0.2] * 6)
    assert [record["operations_left"] for record in history(found.folder)] == [5, 1, 1]


def test_tensorboard_has_one_file_with_strengths_the_truth_and_the_settings(small_data):
    stops = [True]
    acatool.register_method("brief", on_epoch=lambda r: r["epoch"] == 2 and stops and 1 / 0)
    options = TINY | {"epochs": 3, "data": small_data, "space": "nb201", "tensorboard": True}
    with pytest.raises(ZeroDivisionError):
        acatool.run_search("brief", out="out", **options)
    stops.clear()
    (users_own := Path("out/tensorboard/events.out.tfevents.1.mine")).touch()
    folder = acatool.run_search("brief", out="out", resume=True, **options).folder
    users_own.unlink()  # it is still there
    (file,) = (folder / "tensorboard").iterdir()
    events, records = EventAccumulator(str(file)).Reload(), history(folder)
    for tag, expected in {
        "benchmark/cifar100": [score_of(from_dict(each["genotype"])).cifar100 for each in records],
        "strengths_normal_4_3/conv_3x3": [each["strengths"]["normal"][5][3] for each in records],
    }.items():
        assert [each.value for each in events.Scalars(tag)] == pytest.approx(expected)
    (settings,) = events.Tensors("settings/text_summary")
    assert b'"alpha_learning_rate"' in settings.tensor_proto.string_val[0]


@pytest.mark.slow
def test_a_study_can_time_a_method_that_has_no_alpha(cli, small_data):
    Path("s.toml").write_text('recipe = "quick"\nspaces = ["nb201"]\nmethods = ["is-darts"]')
    plugin = ROOT / "examples/is_darts.py"
    assert cli("study s.toml --estimate --data", small_data, "--plugin", plugin).code == 0


def test_a_step_cannot_read_the_epoch_as_a_number_that_a_graph_would_freeze(small_data):
    acatool.register_method("aged", penalty=lambda alpha, p: p.searched.epoch * alpha.sum())
    with pytest.raises(UserError, match=r"use progress\.epoch"):
        acatool.run_search("aged", **TINY, data=small_data)
