"""Settings of the libraries below torch: their precision, cuDNN's tuning and the allocator."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

FLOAT16_FROM, BFLOAT16_FROM = 7, 8  # CUDA's compute capabilities
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
# Where glibc's own tuning ends up once it has seen large tensors.
SETTLED_MALLOC = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}


def computing_type(device: torch.device, precision: str) -> torch.dtype:
    """Return the type that a precision names. `auto` is the one that a GPU's tensor cores take."""
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    if generation >= BFLOAT16_FROM:
        return torch.bfloat16
    return torch.float16 if generation >= FLOAT16_FROM else torch.float32


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the autocast context for a precision."""
    dtype = computing_type(device, precision)
    enabled = dtype != torch.float32
    # No cache of cast weights: it would outlive the capture of a CUDA graph.
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep cuDNN from rounding float32 to TF32's 10 bits."""
    # Not the older allow_tf32, which raises once a caller has used these settings.
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined, unused-ignore]
    before = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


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
    """Stop glibc from handing each step's tensors back to the system."""
    # Otherwise the next step pays a page fault for every 4 KiB, up to a third of its time.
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
