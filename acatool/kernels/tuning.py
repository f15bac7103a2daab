"""Settings of the libraries below torch that pay when the same step runs again and again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
# Where glibc's own tuning ends up once it has seen large tensors.
SETTLED_MALLOC = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}


@contextmanager
def tuned_kernels() -> Iterator[None]:
    """Let cuDNN time its algorithms, which pays because every step has the same shapes."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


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
