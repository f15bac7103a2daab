"""Blocks of ReLU, convolution and batch norm, chained and summed, as one operator on the CPU.

    y = onto + keep · Σ chain(x)

A chain is one block, or several of which each `follows` the last, as in a separable convolution.
A mixed operation has a chain for each candidate, whose last scale is its strength. `keep` is
drop-path's factor for each image, and has no gradient. Of each block, only the convolution's
product is ever written to memory.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.kernels import cpu
from acatool.kernels.cpu import are_like, contiguous, empty_image, evenly_spaced
from acatool.kernels.eager import gradients_by_rerun, is_eager, needs_torch_backward

WIDEST_VECTOR = 16  # lanes, as in dense.h

Sizes = tuple[int, ...]  # images, channels, height and width


class Geometry(NamedTuple):
    """How a block's convolutions slide over its input."""

    copies: int = 1  # x's channels are read this many times, once for each stacked edge
    groups: int = 1  # of the pointwise convolution
    stride: int = 1  # this and the dilation are the depthwise convolution's
    dilation: int = 1
    pool: int = 1  # 2 if a max pool follows a dense convolution
    rectifies: bool = True  # the dense convolution that reads the image has no ReLU before it


class Block(NamedTuple):
    """scale · normalised(convolution(relu(x))) + shift, with the batch's statistics.

    The convolution is a 1×1 `weight`, perhaps after a `depthwise` one. Or it is a dense 3×3
    `weight`, perhaps before a max pool.
    """

    depthwise: Tensor | None
    weight: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    geometry: Geometry = Geometry()
    eps: float = 0
    follows: bool = False  # then its x is the result of the block before it

    def output_size(self, size: Sequence[int]) -> Sizes:
        """Return the size of the block's result, for an input of this size."""
        images, _, height, width = size
        shrink = self.geometry.stride * self.geometry.pool
        return images, self.weight.shape[0], -(-height // shrink), -(-width // shrink)


LEARNT = Block._fields.index("geometry")  # the tensors that a block starts with


def learnt_of(blocks: Sequence[Block]) -> list[Tensor | None]:
    """Return the blocks' tensors in one flat list, as autograd needs them."""
    return [tensor for block in blocks for tensor in block[:4]]  # mypy needs LEARNT as a literal


def with_learnt(forms: Sequence[tuple[Any, ...]], learnt: Sequence[Any]) -> list[Block]:
    """Return the blocks again, from their other fields and the flat list of their tensors."""
    return [
        Block._make((*learnt[LEARNT * place : LEARNT * (place + 1)], *form))
        for place, form in enumerate(forms)
    ]


def _takes(block: Block, size: Sizes, x: Tensor) -> bool:
    """Return whether the block takes an input of this size, with x's type."""
    geometry, weight = block.geometry, block.weight
    if weight.ndim != 4:
        return False
    side = weight.shape[-1]
    if side == 3:
        dense = Geometry(pool=min(geometry.pool, 2), rectifies=geometry.rectifies)
        is_known = geometry == dense and block.depthwise is None and not block.follows
    else:
        is_known = side == geometry.pool == 1 and min(geometry) >= 1  # so it has a ReLU too
    if not is_known or (block.follows and geometry.copies > 1):
        return False
    channels = size[1] * geometry.copies
    images, outputs, height, width = block.output_size(size)
    if channels % geometry.groups or outputs % geometry.groups:
        return False
    if images * height * width < 2 or not channels or not outputs:  # batch norm needs two values
        return False
    window = 1 if block.depthwise is None else block.depthwise.shape[-1]
    return are_like(
        x,
        (block.depthwise, (channels, 1, window, window)),
        (weight, (outputs, channels // geometry.groups, side, side)),
        (block.scale, (outputs,)),
        (block.shift, (outputs,)),
    )


def _fits(x: Tensor, blocks: Sequence[Block], onto: Tensor | None, keep: Tensor | None) -> bool:
    """Return whether the tensors belong together. Otherwise the kernel would read past an end."""
    if x.ndim != 4 or not blocks or blocks[0].follows:
        return False
    ends: list[Sizes] = []  # of the chains so far
    for block in blocks:
        size = ends.pop() if block.follows else x.shape
        if not _takes(block, size, x):
            return False
        ends.append(block.output_size(size))
    if len(ends) > 1 and not all(block.geometry.rectifies for block in blocks):
        return False  # x's gradient passes one ReLU for all chains
    return len(set(ends)) == 1 and are_like(x, (onto, ends[0]), (keep, (len(x), 1, 1, 1)))


def _block_in_torch(x: Tensor, block: Block) -> Tensor:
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


def chains_in_torch(x: Tensor, blocks: Sequence[Block], keep: Tensor | None) -> Tensor:
    """Return keep · Σ chain(x) by torch's own operators, which can be differentiated twice."""
    ends: list[Tensor] = []
    for block in blocks:
        ends.append(_block_in_torch(ends.pop() if block.follows else x, block))
    y = reduce(torch.add, ends)
    return y if keep is None else y * keep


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
            }
        )
    return found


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
        depthwise, weight = block.depthwise, block.weight
        wants_depthwise, wants_weight, *_ = wanted[len(found) :]
        of_depthwise = None
        if depthwise is not None and wants_depthwise:
            of_depthwise = weight.new_empty(depthwise.shape)
        own = {
            "depthwise_gradient": of_depthwise,
            "weight_gradient": empty_image(weight, weight.shape) if wants_weight else None,
            "scale_gradient": weight.new_empty(len(weight)),  # the kernel always needs these two
            "shift_gradient": weight.new_empty(len(weight)),
        }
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
    if not (is_eager(x, onto, keep, *learnt) and _fits(x, blocks, onto, keep)):
        return None
    y, *moments = _Fused.apply([block[LEARNT:] for block in blocks], keep, onto, x, *learnt)
    return y, moments
