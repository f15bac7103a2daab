import json
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import acatool
from acatool.config.presets import TRAINING_RECIPES, nsa_recipes
from acatool.config.recipe import Recipe
from acatool.evaluation.scoring import in_torch
from acatool.training.optimiser import WeightOptimiser
from tests.helpers import DEVICES, SMALL_CELL, history, state_of


@pytest.mark.parametrize("device", DEVICES)
def test_a_net_learns_and_its_folder_is_whole(tiny, device):
    options = tiny | {"epochs": 8, "device": device, "tensorboard": True}
    trained = acatool.train(acatool.sample(nodes=2), **options)
    epochs = history(trained.folder)
    assert trained.test_accuracy > 0.9
    assert {"epoch", "seconds", "images", "train_loss", "train_accuracy"} <= epochs[0].keys()
    for name, version in {"settings.json": 3, "genotype.json": 1, "result.json": 1}.items():
        assert json.loads((trained.folder / name).read_text())["version"] == version
    logged = EventAccumulator(str(trained.folder / "tensorboard")).Reload().Scalars("train_loss")
    assert [each.value for each in logged] == pytest.approx([e["train_loss"] for e in epochs])


def test_accumulating_takes_the_same_step():
    batch = torch.randn(11, 4), torch.randn(11, 1)

    def stepped(pieces):
        torch.manual_seed(1)
        net = torch.nn.Linear(4, 1)
        optimiser = WeightOptimiser(net, Recipe(accumulate=pieces))
        optimiser.minimise(lambda piece: ((net(piece[0]) - piece[1]).square().mean(), {}), batch)
        return net.state_dict()

    torch.testing.assert_close(stepped(3), stepped(1))


@pytest.mark.slow
def test_a_short_run_tests_as_it_trained():
    options = {"limit": 256, "epochs": 3, "channels": 8, "cells": 3, "device": "cpu"}
    lagging, precise = (
        acatool.train("aca_cifar10_quick", **options, settings=settings)
        for settings in ({"precise_norm": False}, {})
    )
    learnt = history(precise.folder)[-1]["train_accuracy"]
    assert lagging.test_accuracy < 0.6 * learnt < learnt - 0.05 < precise.test_accuracy


def test_precise_statistics_are_the_means_over_the_batches(tiny, small_data):
    settings = {"crop_padding": 0, "flip": False, "drop_path": 0.5}
    net = acatool.load_model(
        acatool.train(SMALL_CELL, **tiny | {"batch_size": 48}, settings=settings).folder
    )
    pixels = torch.tensor(np.load(small_data)["x_train"] / 255).float().permute(0, 3, 1, 2)
    stored = {name: buffer.clone() for name, buffer in net.named_buffers() if "running" in name}
    torch.optim.swa_utils.update_bn([pixels], net)
    torch.testing.assert_close(
        stored, {name: net.get_buffer(name) for name in stored}, atol=1e-4, rtol=1e-3
    )


def test_only_our_own_recipes_recompute_them():
    for recipes in (*TRAINING_RECIPES.values(), nsa_recipes("nsa", "cifar", few_labels=True)):
        for name, recipe in recipes.items():
            assert recipe.precise_norm == (name in ("quick", "modern"))


@pytest.mark.parametrize(("seconds", "warns"), [(1, False), (3600, True)])
def test_a_run_of_many_hours_says_so_early(seconds, warns, tiny, monkeypatch, capsys):
    clock = SimpleNamespace(perf_counter=count(0, seconds).__next__)
    monkeypatch.setattr("acatool.training.timing.time", clock)
    acatool.train(SMALL_CELL, **tiny | {"recipe": "paper"})
    before_first_epoch = " ".join(capsys.readouterr().err.partition("epoch 1/")[0].split())
    assert (
        ("about 12 hours" in before_first_epoch)
        == ("--recipe quick" in before_first_epoch)
        == warns
    )


def test_a_whole_run_speaks_of_its_training_before_it_searches(tiny, monkeypatch, capsys):
    monkeypatch.setattr("acatool.training.timing.MANY_HOURS", 0)
    monkeypatch.setattr("acatool.jobs.run.search_stage", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        acatool.run(**tiny | {"recipe": "paper"})
    assert "the train epochs will take" in capsys.readouterr().err


def test_nan_stops_the_run_and_keeps_the_last_good_state(tiny):
    with pytest.raises(acatool.UserError, match="NaN"):
        acatool.train("darts_v1", **tiny, settings={"learning_rate": 1e30}, out="run")
    assert all(tensor.isfinite().all() for tensor in state_of("run")["net"].values())


def test_running_out_of_memory_names_the_cure(tiny, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(WeightOptimiser, "minimise", exhausted)
    with pytest.raises(acatool.UserError, match=r"batch size 8.*--batch-size"):
        acatool.run_search(**tiny)


def test_evaluation_takes_no_gradients():
    logits = in_torch(acatool.build("darts_v1", cells=3), torch.device("cpu"))(
        torch.ones(1, 3, 8, 8)
    )
    assert not logits.requires_grad


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("search --channels 6", "does not divide"),
        ("search --method dart", "darts"),
        ("search --set learning_rat=1", "learning_rate"),
        ("search --resume", "--out"),
        ("search --device cuda:99", "--device cpu"),
        ("run --method darts-s --channels 8", "fixed:8"),
        ("train darts_v2 --epochs 0", "epochs"),
    ],
)
def test_a_refusal_comes_before_any_work(cli, small_data, command, cause):
    answer = cli(command, "--data", small_data)
    assert answer.code == 2
    assert cause in " ".join(answer.err.split())
    assert not any(Path().iterdir())
