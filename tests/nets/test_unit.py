"""The compiled kernel against torch's own layers."""

import random

import pytest
import torch
import torch.nn.functional as F

from acatool.nets import compiler
from acatool.nets.unit import Geometry, unit

needs_kernel = pytest.mark.skipif(not compiler.kernel(torch.float32), reason="needs a C++ compiler")
CAPABILITIES = ["DEFAULT", "AVX2", "AVX512"]


def layers(x, depthwise, pointwise, scale, shift, geometry, onto):
    x = x.repeat(1, geometry.tiles, 1, 1).relu()
    pad = geometry.dilation * (depthwise.shape[-1] // 2)
    x = F.conv2d(x, depthwise, None, geometry.stride, pad, geometry.dilation, len(depthwise))
    x = F.conv2d(x, pointwise, groups=geometry.groups)
    return onto + F.batch_norm(x, None, None, scale, shift, training=True)


@needs_kernel
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_random_units_on_each_instruction_set(capability, monkeypatch):
    own = torch.backends.cpu.get_cpu_capability()
    if capability not in CAPABILITIES[: CAPABILITIES.index(own) + 1 if own in CAPABILITIES else 1]:
        pytest.skip("this processor lacks it")
    library, rng = compiler.build(torch.float32, capability), random.Random(0)
    monkeypatch.setattr("acatool.nets.unit.kernel", lambda _: library)
    for _ in range(60):
        monkeypatch.setattr(torch, "get_num_threads", lambda: rng.randint(1, 3))
        inputs, outputs, tiles = rng.randint(2, 35), rng.randint(1, 20), rng.randint(1, 3)
        geometry = Geometry(tiles, tiles, rng.randint(1, 2), rng.randint(1, 2))
        size, sides = rng.choice([1, 3, 5, 7]), (rng.randint(1, 9), rng.randint(3, 9))
        whole = torch.randn(5, inputs + 3, *sides).contiguous(memory_format=torch.channels_last)
        shapes = [(tiles * inputs, 1, size, size), (tiles * outputs, inputs, 1, 1)]
        weights = [torch.randn(shape) for shape in (*shapes, tiles * outputs, tiles * outputs)]
        onto = torch.randn(5, tiles * outputs, *(-(-n // geometry.stride) for n in sides))
        tensors = [whole[:, 1:-2], *weights, onto]
        wanted = [each.requires_grad_() for each in rng.sample(tensors, rng.randint(1, 6))]
        ours = unit(*tensors[:-1], geometry, onto)[0]
        theirs = layers(*(t.double() for t in tensors[:-1]), geometry, onto.double()).float()
        pull = torch.randn_like(theirs)
        found, expected = ((y, *torch.autograd.grad(y, wanted, pull)) for y in (ours, theirs))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@needs_kernel
def test_a_large_mean_costs_the_variance_no_digits():
    x = 1000 + torch.rand(4, 1, 16, 16)
    _, (mean, variance) = unit(x, None, torch.ones(1, 1, 1, 1), None, None, Geometry())
    assert mean.item() == pytest.approx(x.double().mean().item(), rel=1e-6)
    assert variance.item() == pytest.approx(x.double().var(correction=0).item(), rel=1e-3)


@needs_kernel
def test_nan_is_passed_on_as_torch_does():
    x = torch.full((2, 3, 4, 4), torch.nan)
    assert unit(x, None, torch.ones(2, 3, 1, 1), None, None, Geometry())[0].isnan().all()


@pytest.mark.parametrize("pointwise", [torch.ones(2, 4, 1, 1), torch.ones(2, 3, 1, 1).double()])
def test_weights_that_do_not_fit_never_reach_the_kernel(pointwise):
    with pytest.raises(RuntimeError, match="does not fit"):
        unit(torch.ones(2, 3, 4, 4), None, pointwise, None, None, Geometry())


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_without_a_compiler_there_is_a_notice_and_no_kernel(command, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("CXX", command)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(compiler.SWITCH, raising=False)
    assert compiler.kernel.__wrapped__(torch.float32) is None
    assert "needs a C++ compiler" in capsys.readouterr().err
