"""Choosing a device, its precision and its random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from acatool.errors import UserError, brief


def choose_device(name: str) -> torch.device:
    name = name.lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    kind, _, number = name.partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise UserError(f"unknown device {brief(name)}. Use auto, cpu, cuda or cuda:N.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(number or 0) >= count:
        seen = f"only {count} CUDA devices" if count else "no CUDA GPU on this machine"
        raise UserError(f"--device {name} was asked for, but torch sees {seen}. Use --device cpu.")
    return torch.device("cuda", int(number or 0))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"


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
