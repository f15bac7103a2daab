"""The operator and its compiled back end, against torch's own layers."""

import platform
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from acatool.kernels import compiler
from acatool.kernels.fused import Block, Geometry, chains_in_torch, sum_of_chains
from acatool.kernels.weightless import mix_weightless
from tests import twins
from tests.nets.blocks import (
    EPS,
    assert_equals_layers,
    assert_mixes_as_edges_do,
    assert_sums_as_chains_do,
    chain_by_chain,
    layers,
    random_case,
    random_chains,
    relu_conv_bn,
)

CAPABILITIES = ["DEFAULT", "AVX2", "AVX512"]
needs_kernel = pytest.mark.usefixtures("kernel")


@pytest.fixture
def kernel():
    twins.require_kernel()


def pointwise_only(x, weight):
    return relu_conv_bn(x, None, weight, None, None, None, None, Geometry())


@pytest.mark.slow
@needs_kernel
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_random_blocks_on_each_instruction_set(capability, monkeypatch):
    own = torch.backends.cpu.get_cpu_capability()
    if capability not in CAPABILITIES[: CAPABILITIES.index(own) + 1 if own in CAPABILITIES else 1]:
        pytest.skip("this processor lacks it")
    library, rng = compiler.build(torch.float32, capability), random.Random(0)
    monkeypatch.setattr(compiler, "kernels_for", lambda _: library)
    for _ in range(150):
        monkeypatch.setattr(torch, "get_num_threads", lambda: rng.randint(1, 3))
        assert_equals_layers(*random_case(rng), rng)
    for _ in range(60):
        assert_equals_layers(*random_case(rng, dense=True), rng)
        assert_mixes_as_edges_do(rng, torch.float32)


@needs_kernel
def test_the_source_compiles_for_avx512_even_where_it_cannot_run():
    if platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("needs a compiler for x86")
    command = compiler.compile_command(torch.float32, "AVX512")
    subprocess.run([*command, "-fsyntax-only", compiler.SOURCES[0]], check=True)


@needs_kernel
def test_winograds_tiles_and_the_weightless_operations_are_exact_in_float64():
    rng = random.Random(3)
    for _ in range(40):
        assert_equals_layers(*random_case(rng, torch.float64, dense=True), rng)
        assert_mixes_as_edges_do(rng, torch.float64)


@needs_kernel
def test_a_sum_of_chains_is_exact_in_float64():
    rng = random.Random(4)
    for _ in range(80):
        assert_sums_as_chains_do(rng, torch.float64)


def test_chains_that_do_not_belong_together_never_reach_the_kernel():
    def block(outputs, inputs, side=1, follows=False, **geometry):
        weight = torch.ones(outputs, inputs, side, side)
        return Block(None, weight, None, None, Geometry(**geometry), EPS, follows)

    for blocks in (
        [block(2, 3, follows=True)],
        [block(2, 3), block(4, 3)],
        [block(2, 3), block(2, 3, stride=2)],
        [block(2, 3), block(2, 3, follows=True)],
        [block(2, 3), block(2, 2, side=3, follows=True)],
        [block(2, 3), block(2, 4, follows=True, copies=2)],
        [block(2, 3), block(2, 3, side=3, rectifies=False)],
    ):
        assert sum_of_chains(torch.ones(2, 3, 4, 4), blocks) is None


@needs_kernel
@pytest.mark.parametrize("eps", [None, EPS])
def test_second_derivatives_of_the_weightless_operations(eps):
    def mixed(x, *strengths):
        return mix_weightless(x, strengths, 1, eps)

    shapes = [(2, 2, 3, 3), (4,), (4,), (4,)]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    once, graphed = (
        torch.autograd.grad(mixed(*tensors).sin().sum(), tensors, create_graph=twice)
        for twice in (False, True)
    )
    torch.testing.assert_close(once, graphed)
    assert torch.autograd.gradgradcheck(mixed, tensors)


@pytest.mark.parametrize("dense", [False, True])
def test_the_torch_form_is_the_layers(dense):
    rng = random.Random(1)
    for _ in range(20):
        (x, *learnt, _, keep), geometry = random_case(rng, torch.float64, dense)
        found = chains_in_torch(x, [Block(*learnt, geometry, EPS)], keep)
        torch.testing.assert_close(found, layers(x, *learnt, None, keep, geometry))
        x, blocks = random_chains(rng, torch.float64)
        torch.testing.assert_close(chains_in_torch(x, blocks, None), chain_by_chain(x, blocks))


@needs_kernel
def test_second_derivatives_where_one_tensor_is_both_scale_and_part_of_x():
    def twice_used(x, depthwise, pointwise, scale):
        x = x * scale.view(-1, 1, 1)
        return relu_conv_bn(x, depthwise, pointwise, scale, None, x, None, Geometry())[0]

    shapes = [(2, 2, 3, 3), (2, 1, 3, 3), (2, 2, 1, 1), (2,)]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    once, graphed = (
        torch.autograd.grad(twice_used(*tensors).sin().sum(), tensors, create_graph=twice)
        for twice in (False, True)
    )
    torch.testing.assert_close(once, graphed)
    assert torch.autograd.gradgradcheck(twice_used, tensors)


@needs_kernel
def test_a_large_mean_costs_the_variance_no_digits():
    x = 1000 + torch.rand(4, 1, 16, 16)
    _, [(mean, variance)] = pointwise_only(x, torch.ones(1, 1, 1, 1))
    assert mean.item() == pytest.approx(x.double().mean().item(), rel=1e-6)
    assert variance.item() == pytest.approx(x.double().var(correction=0).item(), rel=1e-3)


@needs_kernel
def test_nan_is_passed_on_as_torch_does():
    x = torch.full((2, 3, 4, 4), torch.nan)
    assert pointwise_only(x, torch.ones(2, 3, 1, 1))[0].isnan().all()


@pytest.mark.parametrize("pointwise", [torch.ones(2, 4, 1, 1), torch.ones(2, 3, 1, 1).double()])
def test_weights_that_do_not_fit_never_reach_the_kernel(pointwise):
    assert pointwise_only(torch.ones(2, 3, 4, 4), pointwise) is None


@needs_kernel
def test_a_kernel_without_memory_raises_and_does_not_abort():
    x, depthwise, pointwise = torch.ones(2, 1, 2, 2), torch.ones(1, 1, 3, 3), torch.ones(1, 1, 1, 1)
    with pytest.raises(MemoryError):  # a canvas with a border of ten million pixels
        relu_conv_bn(x, depthwise, pointwise, None, None, None, None, Geometry(dilation=10**7))


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(compiler.SWITCH, raising=False)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("no-such-compiler", "no-such-compiler"),
        ("sh -c 'echo no OpenMP here >&2; exit 1'", "no OpenMP here"),
    ],
)
def test_a_failed_build_gives_the_compilers_words(command, cause, own_cache, monkeypatch, capsys):
    monkeypatch.setenv("CXX", command)
    assert compiler.kernels_for.__wrapped__(torch.float32) is None
    assert cause in capsys.readouterr().err


@needs_kernel
def test_a_compile_error_fails_the_tests_and_only_a_missing_compiler_skips(own_cache, monkeypatch):
    Path("broken.cpp").write_text("int answer() { return undeclared_name; }")
    monkeypatch.setattr(compiler, "SOURCES", [Path("broken.cpp")])
    monkeypatch.setattr(twins, "_build_error", twins._build_error.__wrapped__)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as outcome:
        twins.require_kernel()
    assert outcome.type is pytest.fail.Exception
    assert "undeclared_name" in outcome.value.msg
    monkeypatch.setattr("shutil.which", lambda _: None)
    with pytest.raises(pytest.skip.Exception):
        twins.require_kernel()


@needs_kernel
def test_a_damaged_library_is_built_again(own_cache, monkeypatch):
    Path("small.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(compiler, "SOURCES", [Path("small.cpp")])
    with monkeypatch.context() as patch:
        patch.setattr("ctypes.CDLL", str)  # one that is loaded must not be overwritten
        library = Path(compiler.build(torch.float32, ""))
    whole = library.read_bytes()
    library.write_bytes(whole[: len(whole) // 2])
    assert compiler.build(torch.float32, "").answer() == 42


def test_other_systems_get_commands_that_their_compilers_take(monkeypatch):
    monkeypatch.setenv("CXX", r'"C:\Program Files\g++.exe" -IC:\include')
    monkeypatch.setattr("shutil.which", lambda _: None)
    monkeypatch.setattr(sys, "platform", "win32")
    command = compiler.compile_command(torch.float32, "AVX512")
    assert command[:2] == [r"C:\Program Files\g++.exe", r"-IC:\include"]
    assert not any(flag.startswith("-march") for flag in command)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "-Xpreprocessor -fopenmp" in " ".join(compiler.compile_command(torch.float32, "DEFAULT"))
