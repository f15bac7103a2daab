"""Blocks of ReLU, convolution and batch norm, chained and summed, as one operator on the CPU.

    y = onto + keep · Σ chain(x)

A chain is one block, or several of which each `follows` the last, as in a separable convolution.
A mixed operation has a chain for each candidate, whose last scale is its strength. `keep` is
drop-path's factor for each image, and has no gradient. Of each block, only the convolution's
product is ever written to memory.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acatool.kernels import cpu, stock
from acatool.kernels.eager import is_eager
from acatool.kernels.geometry import LEARNT, Block, Sizes, fits, learnt_of, with_learnt
from acatool.kernels.layout import contiguous, empty_image, evenly_spaced

WIDEST_VECTOR = 16  # lanes


class _Kept(NamedTuple):
    """Of a block, for the backward pass."""

    product: Tensor
    moments: Tensor
    winners: Tensor | None  # for each pooled value, which pixel of its window it was


def _room_for(block: Block, size: Sizes, like: Tensor) -> _Kept:
    images, outputs, height, width = size
    winners = None
    if block.geometry.pool > 1:
        pitch = -(-outputs // WIDEST_VECTOR) * WIDEST_VECTOR
        winners = like.new_empty(images, height, width, pitch, dtype=torch.uint8)
    return _Kept(empty_image(like, size), like.new_empty(2, outputs), winners)


def _fields(x: Tensor, blocks: Sequence[Block], kept: Sequence[_Kept]) -> list[dict[str, Any]]:
    """What both passes tell the kernel of each block."""
    found: list[dict[str, Any]] = []
    x = evenly_spaced(x)
    for block, own in zip(blocks, kept, strict=True):
        source = found[-1]["product"] if block.follows else x
        outputs, _, _, side = block.weight.shape
        weight = block.weight.permute(0, 2, 3, 1) if side > 1 else block.weight
        found.append(
            {
                **cpu.image_fields(source),
                **block.geometry._asdict(),
                "inputs": source.shape[1],
                "outputs": outputs,
                "kernel": 1 if block.depthwise is None else block.depthwise.shape[-1],
                "is_dense": side > 1,
                "follows": block.follows,
                "epsilon": block.eps,
                "depthwise": contiguous(block.depthwise),
                "weight": weight.contiguous(),
                "scale": contiguous(block.scale),
                "shift": contiguous(block.shift),
                "product": evenly_spaced(own.product),
                "moments": own.moments.contiguous(),
                "winners": contiguous(own.winners),
                "winners_pitch": 0 if own.winners is None else own.winners.shape[3],
            }
        )
    return found


def _room_for_gradients(block: Block, wanted: Sequence[bool]) -> dict[str, Tensor | None]:
    """In the order of a block's tensors. The kernel needs the last two for its own sums."""
    depthwise, weight = block.depthwise, block.weight
    of_depthwise = None if depthwise is None or not wanted[0] else weight.new_empty(depthwise.shape)
    return {
        "depthwise_gradient": of_depthwise,
        "weight_gradient": empty_image(weight, weight.shape) if wanted[1] else None,
        "scale_gradient": weight.new_empty(weight.shape[0]),
        "shift_gradient": weight.new_empty(weight.shape[0]),
    }


def _gradients(
    x: Tensor,
    blocks: Sequence[Block],
    keep: Tensor | None,
    kept: Sequence[_Kept],
    wanted: Sequence[bool],
    gradient: Tensor,
) -> list[Tensor | None]:
    """Of x, and then of the blocks' tensors. So are the `wanted` ordered."""
    of_x = empty_image(x, x.shape) if wanted[0] else None
    found, each = [of_x], _fields(x, blocks, kept)
    for block, fields in zip(blocks, each, strict=True):
        own = _room_for_gradients(block, wanted[len(found) :])
        fields |= own
        found += own.values()
    gradient = evenly_spaced(gradient)
    whole = {
        "keep": contiguous(keep),
        "y_gradient": gradient,
        "y_pitch": gradient.stride(3),
        "x_gradient": of_x,
    }
    cpu.call("sum", "backward", x, whole, each)
    return found


def _by_stock(forms: Sequence[Any], keep: Tensor | None, x: Tensor, *learnt: Any) -> Tensor:
    return stock.sum_of_chains(x, with_learnt(forms, learnt), keep)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.forms, keep, onto, x, *learnt = inputs
        blocks = with_learnt(ctx.forms, learnt)
        kept: list[_Kept] = []
        for block in blocks:
            source = kept[-1].product if block.follows else x
            kept.append(_room_for(block, block.output_size(source.shape), x))
        y = empty_image(x, kept[-1].product.shape)
        onto = None if onto is None else evenly_spaced(onto)
        pitch = 0 if onto is None else onto.stride(3)
        whole = {"keep": contiguous(keep), "onto": onto, "y_pitch": pitch, "y": y}
        cpu.call("sum", "forward", x, whole, _fields(x, blocks, kept))

        moments = [own.moments for own in kept]
        ctx.save_for_backward(keep, x, *learnt, *chain.from_iterable(kept))
        ctx.mark_non_differentiable(*moments)
        ctx.set_materialize_grads(False)
        return y, *moments

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *of_moments: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        _, _, _, *wanted = ctx.needs_input_grad
        keep, x, *others = ctx.saved_tensors
        count = LEARNT * len(ctx.forms)
        learnt, rest = others[:count], others[count:]
        if stock.is_needed_for(gradient):
            again = partial(_by_stock, ctx.forms, keep)
            found = stock.gradients(again, [x, *learnt], wanted, gradient)
        else:
            kept = [_Kept(*own) for own in zip(rest[::3], rest[1::3], rest[2::3], strict=True)]
            found = _gradients(x, with_learnt(ctx.forms, learnt), keep, kept, wanted, gradient)
        of_inputs = [None, None, gradient, *found]  # `onto` is only added
        pairs = zip(of_inputs, ctx.needs_input_grad, strict=True)
        return tuple(each if wants else None for each, wants in pairs)


def sum_of_chains(
    x: Tensor, blocks: Sequence[Block], onto: Tensor | None = None, keep: Tensor | None = None
) -> tuple[Tensor, list[Tensor]] | None:
    """y, and each block's moments: its channels' means, then their variances. None if the tensors
    do not belong together, which torch's own layers will put into words."""
    learnt = learnt_of(blocks)
    if not (is_eager(x, onto, keep, *learnt) and fits(x, blocks, onto, keep)):
        return None
    y, *moments = _Fused.apply([block[LEARNT:] for block in blocks], keep, onto, x, *learnt)
    return y, moments
