"""What the operators compute, in torch's own. Only these can be differentiated twice."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.kernels.eager import is_eager
from acatool.kernels.geometry import Block


def relu_conv_bn(x: Tensor, block: Block) -> Tensor:
    depthwise, weight, scale, shift, geometry, eps, _ = block
    x = x.relu() if geometry.rectifies else x
    if geometry.copies > 1:
        x = torch.cat([x] * geometry.copies, 1)
    if depthwise is None:
        x = x[..., :: geometry.stride, :: geometry.stride]
    else:
        side, dilation = depthwise.shape[-1], geometry.dilation
        if side % 2 == 0:  # such a window reaches further to the right and down
            x = F.pad(x, (0, dilation, 0, dilation))
        padding = dilation * ((side - 1) // 2)
        x = F.conv2d(x, depthwise, None, geometry.stride, padding, dilation, x.shape[1])
    x = F.conv2d(x, weight, padding=weight.shape[-1] // 2, groups=geometry.groups)
    if geometry.pool > 1:
        x = F.max_pool2d(x, geometry.pool, ceil_mode=True)
    return F.batch_norm(x, None, None, scale, shift, training=True, eps=eps)


def sum_of_chains(x: Tensor, blocks: Sequence[Block], keep: Tensor | None) -> Tensor:
    ends: list[Tensor] = []
    for block in blocks:
        ends.append(relu_conv_bn(ends.pop() if block.follows else x, block))
    y = reduce(torch.add, ends)
    return y if keep is None else y * keep


def weightless(x: Tensor, *strengths: Tensor | None, stride: int, eps: float | None) -> Tensor:
    pools = [F.max_pool2d(x, 3, stride, 1), F.avg_pool2d(x, 3, stride, 1, count_include_pad=False)]
    if eps is not None:
        pools = [F.batch_norm(each, None, None, training=True, eps=eps) for each in pools]
    terms = (
        strength.view(-1, 1, 1) * result.repeat(1, len(strength) // x.shape[1], 1, 1)
        for strength, result in zip(strengths, [*pools, x], strict=True)
        if strength is not None
    )
    return reduce(torch.add, terms)


def is_needed_for(gradient: Tensor) -> bool:
    """Whether this backward pass is itself differentiated or transformed."""
    return torch.is_grad_enabled() or not is_eager(gradient)


def gradients(
    forward: Callable[..., Tensor], learnt: Sequence[Any], wanted: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """Of the `learnt` tensors, by running `forward` on them again."""
    twice, wanted = torch.is_grad_enabled(), wanted[: len(learnt)]
    with torch.enable_grad():
        # Aliases, or a scale that also made x would get x's gradient too.
        aliases: list[Any] = [None if each is None else each.view_as(each) for each in learnt]
        y = forward(*aliases)
    inputs = [alias for alias, wants in zip(aliases, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad(y, inputs, gradient, create_graph=twice) if inputs else ())
    return [next(found) if wants else None for wants in wanted]
