"""Choosing a device, its precision and its random numbers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from acatool.errors import UserError, brief


def parse_device(name: str) -> tuple[str, int]:
    """`auto`, `cpu` or `cuda`, and the GPU's number."""
    found = re.fullmatch(r"(auto|cpu|cuda)|(cuda):([0-9]{1,4})", name.strip().lower())
    if not found:
        raise UserError(f"unknown device {brief(name)}. Use auto, cpu, cuda or cuda:N.")
    return found[1] or found[2], int(found[3] or 0)


def choose_device(name: str) -> torch.device:
    kind, index = parse_device(name)
    count = torch.cuda.device_count() if kind != "cpu" and torch.cuda.is_available() else 0
    if kind != "cuda" and not count:
        return torch.device("cpu")
    if index >= count:
        seen = f"only {count} CUDA devices" if count else "no CUDA GPU on this machine"
        raise UserError(f"--device {name} was asked for, but torch sees {seen}. Use --device cpu.")
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """`auto` is bfloat16 on a GPU that has it. Weights, α and losses stay float32 throughout."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    enabled = precision == "bfloat16" or (precision == "auto" and native)
    # No cache of cast weights: it would outlive the capture of a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Give the block its own random numbers, and leave the caller's as they were."""
    seed = int(np.random.SeedSequence(len(keys), spawn_key=keys).generate_state(1)[0])
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


@contextmanager
def tuned_kernels() -> Iterator[None]:
    """Let cuDNN time its algorithms, which pays because every step has the same shapes."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
