"""Tensors as a back end reads them from memory."""

from collections.abc import Sequence

import torch
from torch import Tensor


def empty_image(like: Tensor, size: Sequence[int]) -> Tensor:
    return torch.empty(
        size, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def evenly_spaced(x: Tensor) -> Tensor:
    """With one pitch between all pixels, as in any slice of a channels-last tensor's channels."""
    _, channels, height, width = x.shape
    pitch = x.stride(3)
    if pitch >= channels and x.stride() == (height * width * pitch, 1, width * pitch, pitch):
        return x
    return empty_image(x, x.shape).copy_(x)


def contiguous(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.contiguous()
