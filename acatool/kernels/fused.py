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

from acatool.kernels import cpu
from acatool.kernels.blocks import LEARNT, Block, chains_in_torch, fits, learnt_of, with_learnt
from acatool.kernels.cpu import contiguous, empty_image, evenly_spaced
from acatool.kernels.eager import gradients_by_rerun, is_eager, needs_torch_backward

WIDEST_VECTOR = 16  # lanes


class _Saved(NamedTuple):
    """What a block's forward pass saves for its backward pass."""

    product: Tensor
    moments: Tensor
    winners: Tensor | None  # for each pooled value, which pixel of its window it was


def _empty_saved(block: Block, size: Sequence[int], like: Tensor) -> _Saved:
    images, outputs, height, width = size
    winners = None
    if block.geometry.pool > 1:
        pitch = -(-outputs // WIDEST_VECTOR) * WIDEST_VECTOR
        winners = like.new_empty(images, height, width, pitch, dtype=torch.uint8)
    return _Saved(empty_image(like, size), like.new_empty(2, outputs), winners)


def _fields(x: Tensor, blocks: Sequence[Block], saved: Sequence[_Saved]) -> list[dict[str, Any]]:
    """Return each block's arguments that both passes need."""
    found: list[dict[str, Any]] = []
    x = evenly_spaced(x)
    for block, own in zip(blocks, saved, strict=True):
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


def _empty_gradients(block: Block, wanted: Sequence[bool]) -> dict[str, Tensor | None]:
    """Allocate a block's gradients. The kernel always needs the last two for its own sums."""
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
    saved: Sequence[_Saved],
    wanted: Sequence[bool],
    gradient: Tensor,
) -> list[Tensor | None]:
    """Return x's gradient and then those of the blocks' tensors, in the order of `wanted`."""
    of_x = empty_image(x, x.shape) if wanted[0] else None
    found, each = [of_x], _fields(x, blocks, saved)
    for block, fields in zip(blocks, each, strict=True):
        own = _empty_gradients(block, wanted[len(found) :])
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


def _in_torch(forms: Sequence[Any], keep: Tensor | None, x: Tensor, *learnt: Any) -> Tensor:
    return chains_in_torch(x, with_learnt(forms, learnt), keep)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.forms, keep, onto, x, *learnt = inputs
        blocks = with_learnt(ctx.forms, learnt)
        saved: list[_Saved] = []
        for block in blocks:
            source = saved[-1].product if block.follows else x
            saved.append(_empty_saved(block, block.output_size(source.shape), x))
        y = empty_image(x, saved[-1].product.shape)
        onto = None if onto is None else evenly_spaced(onto)
        pitch = 0 if onto is None else onto.stride(3)
        whole = {"keep": contiguous(keep), "onto": onto, "y_pitch": pitch, "y": y}
        cpu.call("sum", "forward", x, whole, _fields(x, blocks, saved))

        moments = [own.moments for own in saved]
        ctx.save_for_backward(keep, x, *learnt, *chain.from_iterable(saved))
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
        if needs_torch_backward(gradient):
            again = partial(_in_torch, ctx.forms, keep)
            found = gradients_by_rerun(again, [x, *learnt], wanted, gradient)
        else:
            saved = [_Saved(*own) for own in zip(rest[::3], rest[1::3], rest[2::3], strict=True)]
            found = _gradients(x, with_learnt(ctx.forms, learnt), keep, saved, wanted, gradient)
        of_inputs = [None, None, gradient, *found]  # `onto` is only added
        pairs = zip(of_inputs, ctx.needs_input_grad, strict=True)
        return tuple(each if wants else None for each, wants in pairs)


def sum_of_chains(
    x: Tensor, blocks: Sequence[Block], onto: Tensor | None = None, keep: Tensor | None = None
) -> tuple[Tensor, list[Tensor]] | None:
    """Return y, and each block's channel means and variances.

    Return None if the tensors do not belong together, so that torch's own layers raise the error.
    """
    learnt = learnt_of(blocks)
    if not (is_eager(x, onto, keep, *learnt) and fits(x, blocks, onto, keep)):
        return None
    y, *moments = _Fused.apply([block[LEARNT:] for block in blocks], keep, onto, x, *learnt)
    return y, moments
