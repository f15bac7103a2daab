"""The GPU back end: on a GPU, or else under Triton's interpreter and through its compiler."""

import random

import pytest
import torch

import acatool
from acatool.kernels import autotune, gpu
from acatool.kernels.geometry import Geometry
from tests.helpers import BRIEF, SMALL_CELL, finish, history, start
from tests.nets.blocks import EPS, assert_equals_layers, random_case

needs_triton = pytest.mark.skipif(not gpu.is_installed(), reason="needs triton")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", gpu.DTYPES)
def test_random_blocks_on_a_gpu(dtype):
    rng = random.Random(0)
    for _ in range(6):
        assert_equals_layers(*random_case(rng, dtype, "cuda"), rng)


@pytest.mark.cuda
def test_a_training_with_the_kernel_is_captured(tiny, monkeypatch, capsys):
    monkeypatch.setattr(autotune, "milliseconds", lambda _: 0)
    options = tiny | {"device": "cuda", "epochs": 1}
    for switch in ("on", "off"):
        acatool.train(SMALL_CELL, **options, out=switch, settings={"triton": switch})
    said = capsys.readouterr().err
    assert "without a CUDA graph" not in said
    assert "the Triton kernel leaves" not in said
    (ours,), (theirs,) = history("on"), history("off")
    assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=0.05)


@needs_triton
def test_under_the_interpreter_it_equals_the_plain_twins(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "all equal" in finish(start("-m", "tests.nets.interpreted"))


@needs_triton
def test_it_compiles_for_ampere_and_hopper_without_spills():
    assert "no spills" in finish(start("-m", "tests.nets.compiled"))


@pytest.fixture
def trial(monkeypatch):
    """The CPU's back end stands in. Timings are taken from the list: ours, then torch's."""
    monkeypatch.setattr(autotune, "_verdicts", {})
    monkeypatch.setattr(autotune, "milliseconds", lambda _: times.pop(0))
    autotune._note_slowness.cache_clear()
    times = [1, 2]
    shapes = [(4, 3, 5, 5), (3, 1, 3, 3), (6, 3, 1, 1), (6,)]
    tensors = [*map(torch.randn, shapes), None, None, None]
    return times, lambda: autotune.passes(tensors, Geometry(), EPS)


def test_a_right_and_fast_kernel_is_tried_once_and_draws_nothing(trial, capsys):
    (times, passes), before = trial, torch.get_rng_state()
    assert [passes(), passes(), times] == [True, True, []]
    assert torch.equal(torch.get_rng_state(), before)
    assert not capsys.readouterr().err


def test_a_slow_kernel_steps_aside(trial, capsys):
    times, passes = trial
    times.reverse()
    assert not passes()
    assert "slower" in capsys.readouterr().err


def with_a_wrong_gradient(operator, x, *others):
    return operator(x + 0.1 * (x - x.detach()), *others)


def that_does_not_compile(*_):
    raise ValueError("out of registers")


@pytest.mark.parametrize(
    ("fault", "cause"), [(with_a_wrong_gradient, "differs"), (that_does_not_compile, "registers")]
)
def test_a_faulty_kernel_steps_aside(fault, cause, trial, monkeypatch, capsys):
    operator = autotune._operator
    monkeypatch.setattr(autotune, "_operator", lambda *given: fault(operator, *given))
    assert not trial[1]()
    assert cause in capsys.readouterr().err


def test_what_registers_or_offsets_cannot_hold_is_left_to_torch():
    def holds(images, outputs):
        x = torch.empty(images, 16, 32, 32, device="meta", memory_format=torch.channels_last)
        return gpu.can_hold(x, None, torch.empty(outputs, 16, 1, 1), Geometry())

    assert [holds(512, 256), holds(512, 257), holds(2**13, 256)] == [True, False, False]


def test_a_compiled_training_learns_alike_and_reports_its_start(small_data, monkeypatch, capsys):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend="aot_eager"))
    for switch in ("on", "off"):
        acatool.train("resnet", **BRIEF, data=small_data, out=switch, settings={"compile": switch})
    (compiled,), (eager,) = history("on"), history("off")
    assert compiled["train_loss"] == pytest.approx(eager["train_loss"], rel=1e-3)
    assert compiled["compile_seconds"] > 0
    assert "compile_seconds" not in eager
    assert capsys.readouterr().err.count("with torch.compile") == 1
