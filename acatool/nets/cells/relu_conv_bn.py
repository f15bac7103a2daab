"""ReLU, convolution and batch norm: what nearly all of a DARTS network is made of."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.kernels import cpu
from acatool.kernels.eager import is_untouched
from acatool.nets.cells.fusing import chain_of, is_bare, is_plain_relu, rounds_of, run_chains
from acatool.nets.cells.layers import DenseConv, make_module
from acatool.plan.layers import Conv, Layers, Norm, Relu


def repeated(x: Tensor, copies: int) -> Tensor:
    return torch.cat([x] * copies, 1) if copies > 1 else x


class Stacked:
    """One input, for `copies` edges side by side. Blocks that are given the same share its ReLU."""

    def __init__(self, x: Tensor, copies: int) -> None:
        self.x, self.copies = x, copies

    @cached_property
    def rectified(self) -> Tensor:
        return repeated(self.x.relu(), self.copies)


class Epilogue(NamedTuple):
    """What follows a block's last batch norm: onto + keep · scale · y."""

    scale: Tensor | None = None  # for each channel: a super-net's strengths
    keep: Tensor | None = None  # for each image: drop-path's factors
    onto: Tensor | None = None  # a running sum

    def apply(self, y: Tensor) -> Tensor:
        if self.scale is not None:
            y = y * self.scale.view(-1, 1, 1)
        if self.keep is not None:
            y = y * self.keep
        return y if self.onto is None else self.onto + y


class ReLUConvBN(nn.Sequential):
    """Its children run in order, as in any Sequential. A separable convolution has two rounds.

    Where the fused operator gives exactly what its rounds or one of them would, it runs instead.
    That is decided anew in each call, so children can be frozen, hooked, changed and replaced.
    """

    copies = 1  # in a super-net, the edges that stand side by side and all read the same input

    def forward(
        self, input: Tensor, epilogue: Epilogue | None = None, shared: Stacked | None = None
    ) -> Tensor:
        *earlier, last = rounds_of(self)
        x, copies, epilogue = input, self.copies, epilogue or Epilogue()
        if earlier and (y := _run_fused(self, x, copies, epilogue)) is not None:
            return y
        for layers in earlier:
            x = _run_round(layers, x, copies, Epilogue(), shared)
            copies = 1  # from here on each edge has channels of its own
        return _run_round(last, x, copies, epilogue, shared)


def _run_fused(
    layers: Iterable[nn.Module], x: Tensor, copies: int, epilogue: Epilogue
) -> Tensor | None:
    chain = chain_of(layers, copies, epilogue.scale) if cpu.is_available(x) else None
    return run_chains(x, [chain], epilogue.onto, epilogue.keep) if chain else None


def _run_round(
    layers: Sequence[nn.Module], x: Tensor, copies: int, epilogue: Epilogue, shared: Stacked | None
) -> Tensor:
    if (y := _run_fused(layers, x, copies, epilogue)) is not None:
        return y
    if copies > 1 and (y := _convolved_once(layers[:2], x, copies)) is not None:
        return _run_children(layers[2:], y, epilogue)
    if layers and shared is not None and shared.x is x and is_plain_relu(layers[0]):
        return _run_children(layers[1:], shared.rectified, epilogue)
    return _run_children(layers, repeated(x, copies), epilogue)


def make_block(layers: Layers, *, copies: int = 1, tracked: bool = True) -> nn.Sequential:
    """The module for a plan's layers. `tracked` batch norms keep running statistics."""
    modules = [make_module(layer, copies, tracked) for layer in layers]
    if layers and isinstance(layers[0], Relu | Conv) and isinstance(layers[-1], Norm):
        block = ReLUConvBN(*modules)
        block.copies = copies
        return block
    return nn.Sequential(*modules)


def _run_children(layers: Sequence[nn.Module], x: Tensor, epilogue: Epilogue) -> Tensor:
    for layer in layers:
        is_scaled = layer is layers[-1] and epilogue.scale is not None
        if is_scaled and is_bare(layer) and is_untouched(layer):
            x = F.batch_norm(x, None, None, epilogue.scale, training=True, eps=layer.eps)
            epilogue = epilogue._replace(scale=None)
        else:
            x = layer(x)
    return epilogue.apply(x)


def _convolved_once(layers: Sequence[nn.Module], x: Tensor, copies: int) -> Tensor | None:
    """A group for each copy of one input is a dense convolution of that input itself."""
    match layers:
        case [relu, DenseConv(padding_mode="zeros", stride=(1, 1)) as conv]:
            is_plain = type(conv) is DenseConv and conv.groups == copies and is_untouched(conv)
            if is_plain and is_plain_relu(relu):
                return F.conv2d(x.relu(), conv.weight, conv.bias, 1, conv.padding, conv.dilation)
    return None
