"""How many bits a device computes with."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """`auto` is bfloat16 on a GPU that has it. Weights, α and losses stay float32 throughout."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    enabled = precision == "bfloat16" or (precision == "auto" and native)
    # No cache of cast weights: it would outlive the capture of a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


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
