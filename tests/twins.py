"""A fast net beside its plain twin, with the same weights: how far do they differ?"""

import os
import shutil
from functools import cache
from unittest.mock import patch

import pytest
import torch

from acatool.kernels import compiler
from acatool.nets.cells.supernet import MixWeights, SuperNet
from acatool.nets.cells.target import TargetNet
from acatool.plan.network import plan_supernet
from acatool.search.model import ArchitectureParameters
from tests import plain


@cache
def _build_error():
    """Cached, or each test would wait for the compiler to fail again."""
    try:
        for dtype in compiler.C_TYPES:
            compiler.build(dtype, torch.backends.cpu.get_cpu_capability())
    except (OSError, RuntimeError) as error:
        return str(error)
    return None


def require_kernel():
    """Skip the test if there is no C++ compiler at all, and otherwise fail it without a kernel."""
    if not any(map(shutil.which, [compiler.compiler_program()[0], "c++", "g++", "clang++"])):
        pytest.skip("needs a C++ compiler")
    if os.environ.get(compiler.SWITCH) == "0":
        pytest.fail(f"{compiler.SWITCH}=0 switches off the kernel under test.", pytrace=False)
    if _build_error():
        pytest.fail(f"The CPU kernel does not build:\n{_build_error()}", pytrace=False)


def _gap(pairs, run_fast, run_plain, shape, device, shared=()):
    """The largest difference of a logit or a gradient, relative to the largest of its tensor."""
    with torch.no_grad():
        for weight, parts in pairs:
            weight.copy_(torch.cat(parts))
    images = torch.rand(3, *shape.input, dtype=torch.float64, device=device)
    pull = torch.randn(3, shape.classes, dtype=torch.float64, device=device)
    with patch("torch.randn_like", torch.ones_like):  # the noise operation
        ours, theirs = run_fast(images), run_plain(images)

    def gradients(logits, wanted):
        return iter(torch.autograd.grad(logits, wanted, pull, materialize_grads=True))

    found = gradients(ours, [*shared, *(weight for weight, _ in pairs)])
    expected = gradients(theirs, [*shared, *(part for _, parts in pairs for part in parts)])
    compared = [(ours, theirs), *((next(found), next(expected)) for _ in shared)]
    compared += [(next(found), torch.cat([next(expected) for _ in parts])) for _, parts in pairs]
    return max(((a - b).abs().max() / (b.abs().max() + 1e-3)).item() for a, b in compared)


def supernet_gap(shape, space, settings, edge_normalisation, device="cpu"):
    fast = SuperNet(plan_supernet(shape, space, settings)).double().to(device)
    slow = plain.supernet(shape, space, settings).double().to(device)
    tables = (
        ArchitectureParameters(space, edge_normalisation=edge_normalisation).double().to(device)
    )
    for table in tables.parameters():
        torch.nn.init.normal_(table)
    auxiliary = torch.tensor(0.7, dtype=torch.float64, device=device)
    return _gap(
        list(plain.supernet_pairs(fast, slow)),
        lambda images: fast(
            images, MixWeights(tables.alpha.softmax(-1), tables.edge_weights(), auxiliary)
        ),
        lambda images: slow(images, tables.alpha, tables.beta, auxiliary),
        shape,
        device,
        list(tables.parameters()),
    )


def target_gap(plan, device="cpu", drop_path=0):
    fast = TargetNet(plan).double().to(device)
    slow = plain.target(plan.shape, plan.genotype).double().to(device)
    for weight in slow.parameters():
        if weight.ndim == 1:
            torch.nn.init.uniform_(weight, 0.5, 1.5)

    def run_fast(images):
        torch.manual_seed(1)
        return fast.heads(images, torch.tensor(drop_path, device=device) if drop_path else None)[0]

    def run_slow(images):
        torch.manual_seed(1)
        return slow(images, drop_path)

    gap = _gap(plain.target_pairs(fast, slow), run_fast, run_slow, plan.shape, device)
    statistics = zip(list(fast.buffers())[2:], slow.buffers(), strict=True)  # after mean and std
    return max(gap, *((a - b).abs().max().item() for a, b in statistics))
