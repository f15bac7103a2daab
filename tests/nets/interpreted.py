"""Run the GPU back end on CPU tensors. Start it with TRITON_INTERPRET=1."""

import random
from unittest.mock import Mock, patch

import torch

from acatool.genotype.spaces import make_space
from acatool.kernels import fused, gpu
from acatool.nets.supernet import SuperNet
from acatool.plan.shape import make_shape
from acatool.plan.supernet import MixedOpSettings, plan_supernet
from tests.nets.blocks import assert_equals_layers, random_case
from tests.twins import gpu_back_end_on_the_cpu

GUARD = 4096  # elements


def guarded(tensor):
    """A copy, with NaN all round it and between its pixels: a stray read spoils the result."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    buffer = tensor.new_full([span + 2 * GUARD], torch.nan)
    return buffer, buffer.as_strided(tensor.shape, tensor.stride(), GUARD).copy_(tensor)


def launch_guarded(name, grid, launch=gpu.launch, **arguments):
    copies = {key: guarded(each) for key, each in arguments.items() if torch.is_tensor(each)}
    launch(name, grid, **arguments | {key: inner for key, (_, inner) in copies.items()})
    for key, (buffer, inner) in copies.items():
        arguments[key].data.copy_(inner)
        inner.fill_(torch.nan)
        assert buffer.isnan().all(), f"{name} wrote outside {key}"


def stacked_edges():
    """A super-net's modules under autocast, with a factorized reduce among them."""
    space = make_space("skip_connect,sep_conv_3x3", 2)
    shape = make_shape({"channels": 2, "cells": 3, "input": "3x6x6"})
    mixed_op = SuperNet(plan_supernet(shape, space, MixedOpSettings())).cells[1].mixed_ops[0]["0"]
    x, table = torch.randn(4, 4, 5, 5).half(), torch.rand(5, 2)
    wanted = [x.requires_grad_(), table.requires_grad_(), *mixed_op.parameters()]

    def outcome(y):
        y = torch.cat(list(y.values())).float()
        return [each.float() for each in (y, *torch.autograd.grad(y.sin().sum(), wanted))]

    with patch.object(gpu, "launch", Mock(wraps=gpu.launch)), torch.autocast("cpu", torch.float16):
        found = outcome(mixed_op(x, table, None))
        assert gpu.launch.call_count == 3 * 5  # three blocks, forward and backward
    with patch.dict(fused.BACK_ENDS, clear=True):
        expected = outcome(mixed_op(x.float(), table, None))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def main():
    gpu.launch = launch_guarded
    torch.use_deterministic_algorithms(True)  # new tensors are then full of NaN too
    torch.manual_seed(0)
    rng = random.Random(0)
    with gpu_back_end_on_the_cpu():
        for number in range(18):
            gpu.MOST_PROGRAMS = rng.choice([1, 2, 256])  # with few, each takes several tiles
            dtype = gpu.DTYPES[max(number % 6 - 3, 0)]
            assert_equals_layers(*random_case(rng, dtype, most_side=7), rng)
        stacked_edges()
    print("all equal")


if __name__ == "__main__":
    main()
