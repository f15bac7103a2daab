"""Machines unlike this one: a read-only home folder, Windows, and GPUs of other generations."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import acatool
from acatool import files
from acatool.deploy import latency
from acatool.genotype.spaces import make_space
from acatool.kernels import compiler
from acatool.kernels.backends import computing_type
from acatool.nets.cells.mixed_op import MixedOp
from acatool.nets.cells.supernet import SuperNet
from acatool.plan.network import MixedOpSettings, plan_supernet
from acatool.plan.shape import make_shape
from acatool.store.folder import RunFolder
from acatool.training import loop, teacher_features
from acatool.training.optimiser import gradients
from acatool.training.scaling import FIRST_SCALE, LossScale
from tests import standin
from tests.helpers import SMALL_CELL, history, state_of
from tests.twins import require_kernel


def test_a_cache_that_cannot_be_written_stops_neither_the_kernel_nor_a_teacher(monkeypatch):
    require_kernel()
    Path("small.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(compiler, "SOURCES", [Path("small.cpp")])
    monkeypatch.setenv("XDG_CACHE_HOME", "small.cpp")
    assert compiler.build(torch.float32, "").answer() == 42
    with teacher_features._database() as database:
        assert database.execute("SELECT * FROM features").fetchall() == []


def test_a_windows_path_in_a_measuring_command_keeps_its_backslashes(monkeypatch):
    Path("ms.py").write_text("import sys; print(sys.argv[1].count(chr(92)))")
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.delattr("os.killpg")
    assert latency.time_by_command(rf'"{sys.executable}" ms.py C:\my\board', b"") == 2


def test_on_windows_a_file_that_a_viewer_holds_is_replaced_once_it_lets_go(monkeypatch):
    refusals, replace = [PermissionError(13, "in use")] * 3, Path.replace

    def held(draft, target):
        if refusals:
            raise refusals.pop()
        replace(draft, target)

    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(Path, "replace", held)
    monkeypatch.setattr(files, "REPLACE_PAUSE", 0)
    assert files.write_atomically("history.jsonl", "new").read_text() == "new"


def test_no_strength_is_picked_twice_so_no_gradient_is_added_in_any_order():
    shape = make_shape({"channels": 4, "cells": 3})
    net = SuperNet(plan_supernet(shape, make_space("s", 4), MixedOpSettings(auxiliary_skip=True)))
    picks = [each.positions.flatten().tolist() for each in net.modules() if type(each) is MixedOp]
    assert {count for own in picks for count in Counter(own).values()} == {1}


@pytest.mark.parametrize(
    ("generation", "dtype"), [(6, torch.float32), (7, torch.float16), (8, torch.bfloat16)]
)
def test_a_gpu_computes_in_what_its_tensor_cores_take(generation, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 5))
    assert computing_type(torch.device("cuda", 0), "auto") == dtype
    assert computing_type(torch.device("cpu"), "auto") == torch.float32


def test_the_loss_scale_follows_torchs_and_drops_a_step_that_overflows(monkeypatch):
    monkeypatch.setattr("acatool.training.scaling.GROWTH_INTERVAL", 2)
    ours = LossScale(torch.device("cpu"))
    theirs = torch.amp.GradScaler("cpu", FIRST_SCALE, growth_interval=2)
    weight = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.SGD([weight], 1)
    for slope in (3, torch.inf, 1, torch.nan, 2, 2, 2):
        weight.grad, before = None, weight.detach().clone()
        theirs.scale((weight * torch.tensor([1, slope])).sum()).backward()
        ours.unscale([gradient := weight.grad.clone()])
        theirs.step(optimiser)
        theirs.update()
        assert gradient.equal(before - weight)
        assert ours.scale == theirs.get_scale()


@pytest.mark.slow
@pytest.mark.parametrize("searches", [False, True])
def test_a_t4_learns_in_float16_as_in_float32(searches, tiny, monkeypatch, capsys):
    def run(**settings):
        options = tiny | {"device": "cuda", "epochs": 1}
        if searches:
            return acatool.run_search("aca", **options, settings={"nodes": 1, **settings}).folder
        return acatool.train(SMALL_CELL, **options, settings=settings).folder

    with standin.install(monkeypatch):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
        half, full = run(), run(precision="float32")
    assert "without a CUDA graph" not in capsys.readouterr().err
    assert "scaling" in str(state_of(half))
    losses = [history(folder)[-1]["train_loss"] for folder in (half, full)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.03)


@pytest.mark.slow
def test_a_gpu_does_not_spend_short_epochs_on_checkpoints(tiny, monkeypatch):
    saved, save = [], RunFolder.save
    monkeypatch.setattr(loop, "SAVING_SHARE", 1e-9)
    monkeypatch.setattr(
        RunFolder, "save", lambda *given: (saved.append(len(given[2])), save(*given))
    )
    with standin.install(monkeypatch):
        trained = acatool.train(SMALL_CELL, **tiny | {"device": "cuda", "epochs": 4, "limit": 16})
    assert saved == [0, 1, 4]
    assert len(history(trained.folder)) == 4


def test_gradients_that_share_memory_are_unscaled_once():
    wanted = [torch.ones(3, requires_grad=True) for _ in range(2)]
    batch, scaling = (torch.ones(3), torch.ones(3)), LossScale(torch.device("cpu"))
    found, _ = gradients(lambda _: (sum(wanted).square().sum(), {}), batch, wanted, 1, scaling)
    assert [each.tolist() for each in found] == [[4, 4, 4]] * 2
