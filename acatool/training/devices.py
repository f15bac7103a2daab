"""Choosing a device, its precision and its random numbers."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from acatool import ranks
from acatool.errors import UserError, brief

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
# Where glibc's own tuning ends up once it has seen large tensors.
SETTLED_MALLOC = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}


def parse_device(name: str) -> tuple[str, int]:
    """`auto`, `cpu` or `cuda`, and the GPU's number."""
    found = re.fullmatch(r"(auto|cpu|cuda)|(cuda):([0-9]{1,4})", name.strip().lower())
    if not found:
        raise UserError(f"unknown device {brief(name)}. Use auto, cpu, cuda or cuda:N.")
    return found[1] or found[2], int(found[3] or ranks.local())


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


def forked_random(device: torch.device) -> AbstractContextManager[None]:
    """After the block, the random numbers go on from where they were before it."""
    forked: AbstractContextManager[None]
    forked = torch.random.fork_rng([device.index] if device.type == "cuda" else [])
    return forked


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Give the block its own random numbers, and leave the caller's as they were."""
    seed = int(np.random.SeedSequence(len(keys), spawn_key=keys).generate_state(1)[0])
    with forked_random(device):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


@contextmanager
def _cudnn(flag: str, value: bool) -> Iterator[None]:
    before = getattr(torch.backends.cudnn, flag)
    setattr(torch.backends.cudnn, flag, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, flag, before)


def tuned_kernels() -> AbstractContextManager[None]:
    """Let cuDNN time its algorithms, which pays because every step has the same shapes."""
    return _cudnn("benchmark", True)


@contextmanager
def recycled_memory() -> Iterator[None]:
    """Stop glibc from handing each step's tensors back to the system. The next step would pay a
    page fault for every 4 KiB of them, which costs up to a third of its time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for option, value in SETTLED_MALLOC.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def full_precision() -> AbstractContextManager[None]:
    """Keep cuDNN from rounding float32 to TF32's 10 bits."""
    return _cudnn("allow_tf32", False)
