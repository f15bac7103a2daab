"""Adding, joining and shuffling a super-net's channels in one pass, and splitting them.

Torch's CPU loops run along the channels, and a super-net's slices may have just four.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.kernels import cpu
from acatool.kernels.eager import is_eager
from acatool.kernels.geometry import are_like
from acatool.kernels.layout import empty_image

Parts = Sequence[Sequence[Tensor]]  # each a sum of terms


def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """With a channels-last result."""
    if x.is_cpu:
        return F.channel_shuffle(x, groups)
    return shuffled_by_hand(x, groups)


def shuffled_by_hand(x: Tensor, groups: int) -> Tensor:
    """Torch's own shuffle gives NCHW on CUDA, which slows all that follows."""
    pixels = x.permute(0, 2, 3, 1)  # N×H×W×C
    shuffled: Tensor = pixels.unflatten(3, (groups, -1)).transpose(3, 4).flatten(3)
    return shuffled.permute(0, 3, 1, 2)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spans: Sequence[tuple[int, int]], groups: int, *terms: Tensor) -> Tensor:
        """A span is a term's first channel before the shuffle, and its number of channels."""
        channels, (images, _, height, width) = sum(spans[-1]), terms[0].shape
        y = empty_image(terms[0], (images, channels, height, width))
        each = [
            {**cpu.image_fields(term), "first": first, "channels": count}
            for term, (first, count) in zip(terms, spans, strict=True)
        ]
        cpu.call("join", "forward", y, {"channels": channels, "groups": groups, "y": y}, each)
        ctx.spans, ctx.groups = spans, groups
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.groups > 1:  # this shuffle undoes the other
            gradient = add_and_join([[gradient]], gradient.shape[1] // ctx.groups)
        of_parts = {span: gradient.narrow(1, *span) for span in set(ctx.spans)}
        return None, None, *(of_parts[span] for span in ctx.spans)


def _suits_kernel(parts: Parts, groups: int) -> bool:
    like, terms = parts[0][0], [term for part in parts for term in part]
    if not (cpu.is_available(like) and is_eager(*terms)):
        return False
    if any(term.ndim != 4 or not term.numel() for term in terms):
        return False
    images, _, *sides = like.shape
    expected = ((term, (images, part[0].shape[1], *sides)) for part in parts for term in part)
    return are_like(like, *expected) and sum(part[0].shape[1] for part in parts) % groups == 0


def add_and_join(parts: Parts, groups: int = 1) -> Tensor:
    """The parts' sums side by side, shuffled if there are several `groups`."""
    if not _suits_kernel(parts, groups):
        sums = [reduce(torch.add, part) for part in parts]
        joined = torch.cat(sums, 1) if len(sums) > 1 else sums[0]
        return channel_shuffle(joined, groups) if groups > 1 else joined
    widths = [part[0].shape[1] for part in parts]
    places = zip(parts, accumulate(widths, initial=0), widths, strict=False)
    spans = [(first, width) for part, first, width in places for _ in part]
    y: Tensor = _Join.apply(spans, groups, *(term for part in parts for term in part))
    return y


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        return torch.split(x, widths, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return add_and_join([[each] for each in gradients]), None


def split(x: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """Views of its channels."""
    if len(widths) == 1:
        return [x]
    parts: Sequence[Tensor] = (
        _Split.apply(x, widths) if cpu.is_available(x) else torch.split(x, widths, 1)
    )
    return parts
