"""ReLU, convolution and batch norm: what nearly all of a DARTS network is made of."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.kernels import cpu
from acatool.kernels.eager import is_untouched
from acatool.kernels.fused import Block, Geometry, sum_of_chains
from acatool.nets.cells.layers import DenseConv, DepthwiseConv, Halve, OffsetConvs, make_module
from acatool.plan.layers import Conv, Layers, Norm, Relu

Chain = list[tuple[Block, nn.BatchNorm2d]]  # each with the norm whose statistics it must keep


def repeated(x: Tensor, copies: int) -> Tensor:
    """Return x with its channels repeated `copies` times."""
    return torch.cat([x] * copies, 1) if copies > 1 else x


class Stacked:
    """One input, for `copies` edges side by side. Blocks that are given the same share its ReLU."""

    def __init__(self, x: Tensor, copies: int) -> None:
        self.x, self.copies = x, copies

    @cached_property
    def rectified(self) -> Tensor:
        """Return relu(x), once for each edge."""
        return repeated(self.x.relu(), self.copies)


class Epilogue(NamedTuple):
    """What follows a block's last batch norm: onto + keep · scale · y."""

    scale: Tensor | None = None  # for each channel: a super-net's strengths
    keep: Tensor | None = None  # for each image: drop-path's factors
    onto: Tensor | None = None  # a running sum

    def apply(self, y: Tensor) -> Tensor:
        """Return onto + keep · scale · y, without the parts that are None."""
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
        *earlier, last = _rounds_of(self)
        x, copies, epilogue = input, self.copies, epilogue or Epilogue()
        whole = _run_fused(self, x, copies, epilogue) if earlier else None
        if whole is not None:
            return whole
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
    fused = _run_fused(layers, x, copies, epilogue)
    if fused is not None:
        return fused
    convolved = _convolved_once(layers[:2], x, copies) if copies > 1 else None
    if convolved is not None:
        return _run_children(layers[2:], convolved, epilogue)
    if layers and shared is not None and shared.x is x and _is_plain_relu(layers[0]):
        return _run_children(layers[1:], shared.rectified, epilogue)
    return _run_children(layers, repeated(x, copies), epilogue)


def make_block(layers: Layers, *, copies: int = 1, tracked: bool = True) -> nn.Sequential:
    """Return the module for a plan's layers. `tracked` batch norms keep running statistics."""
    modules = [make_module(layer, copies, tracked) for layer in layers]
    if layers and isinstance(layers[0], Relu | Conv) and isinstance(layers[-1], Norm):
        block = ReLUConvBN(*modules)
        block.copies = copies
        return block
    return nn.Sequential(*modules)


def _run_children(layers: Sequence[nn.Module], x: Tensor, epilogue: Epilogue) -> Tensor:
    """Run the layers one by one. A last batch norm without a scale takes the epilogue's."""
    for layer in layers:
        is_scaled = layer is layers[-1] and epilogue.scale is not None
        if is_scaled and _is_bare(layer) and is_untouched(layer):
            x = F.batch_norm(x, None, None, epilogue.scale, training=True, eps=layer.eps)
            epilogue = epilogue._replace(scale=None)
        else:
            x = layer(x)
    return epilogue.apply(x)


def _convolved_once(layers: Sequence[nn.Module], x: Tensor, copies: int) -> Tensor | None:
    """Run a ReLU and a convolution with a group for each copy as a dense one of x itself."""
    match layers:
        case [relu, DenseConv(padding_mode="zeros", stride=(1, 1)) as conv]:
            is_plain = type(conv) is DenseConv and conv.groups == copies and is_untouched(conv)
            if is_plain and _is_plain_relu(relu):
                return F.conv2d(x.relu(), conv.weight, conv.bias, 1, conv.padding, conv.dilation)
    return None


# Which layers the CPU's fused operator computes exactly, and running it in their place.


def _rounds_of(layers: Iterable[nn.Module]) -> list[list[nn.Module]]:
    """Split the layers after each batch norm."""
    rounds: list[list[nn.Module]] = [[]]
    for layer in layers:
        if rounds[-1] and isinstance(rounds[-1][-1], nn.BatchNorm2d):
            rounds.append([])
        rounds[-1].append(layer)
    return rounds


def _is_plain_relu(layer: nn.Module) -> bool:
    return type(layer) is nn.ReLU and not layer.inplace and is_untouched(layer)


def _is_bare(layer: nn.Module) -> TypeGuard[nn.BatchNorm2d]:
    """Return whether it is a search's batch norm, which has no scale and so can apply another."""
    return type(layer) is nn.BatchNorm2d and layer.weight is None and layer.running_mean is None


def _is_pointwise(conv: nn.Module) -> TypeGuard[DenseConv]:
    return type(conv) is DenseConv and conv.is_pointwise() and is_untouched(conv)


@cache
@torch.inference_mode(False)
def _offset_filters(channels: int, copies: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return 2×2 filters that pick the even pixels of one copy of x, and the odd of the next."""
    even_and_odd = torch.eye(2, dtype=dtype, device=device).diag_embed()  # 2×2×2
    return even_and_odd.repeat_interleave(channels, 0).repeat(copies, 1, 1).unsqueeze(1)


def _offset_convolutions(halves: OffsetConvs, copies: int) -> Block | None:
    """Restate a factorized reduce as a filter that picks pixels, and a grouped pointwise one."""
    convs = [conv for conv in halves.convs if _is_pointwise(conv)]
    if len(convs) != 2:
        return None
    even, odd = convs
    if even.weight.shape != odd.weight.shape or not even.groups == odd.groups == halves.copies:
        return None
    by_edge = [conv.weight.unflatten(0, (halves.copies, -1)) for conv in convs]
    pointwise = torch.stack(by_edge, 1).flatten(0, 2)
    picks = _offset_filters(pointwise.shape[1], halves.copies, pointwise.dtype, pointwise.device)
    return Block(picks, pointwise, geometry=Geometry(2 * copies, 2 * halves.copies, stride=2))


def _dense_3x3(conv: DenseConv, copies: int, pool: int = 1) -> Block | None:
    """Return a plain 3×3 convolution's block. Its groups all read one input, so it is dense."""
    sliding = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode
    if type(conv) is not DenseConv or sliding != ((3, 3), (1, 1), (1, 1), (1, 1), "zeros"):
        return None
    if conv.bias is not None or conv.groups != copies:
        return None
    return Block(None, conv.weight, geometry=Geometry(pool=pool))


def _convolutions(layers: Sequence[nn.Module], copies: int) -> Block | None:
    """Return the block for the layers between the ReLU and the batch norm, if there is one."""
    match layers:
        case [DepthwiseConv() as first, DenseConv() as second]:
            if type(first) is DepthwiseConv and first.keeps_size() and _is_pointwise(second):
                geometry = Geometry(copies, second.groups, first.stride[0], first.dilation[0])
                return Block(first.weight, second.weight, geometry=geometry)
        case [DenseConv() as conv]:
            if _is_pointwise(conv):
                return Block(None, conv.weight, geometry=Geometry(copies, conv.groups))
            return _dense_3x3(conv, copies)
        case [DenseConv() as conv, Halve(kernel_size=2, stride=2, padding=0, dilation=1) as pool]:
            if type(pool) is Halve and pool.ceil_mode and not pool.return_indices:
                return _dense_3x3(conv, copies, pool=2)
        case [OffsetConvs() as halves]:
            if type(halves) is OffsetConvs:
                return _offset_convolutions(halves, copies)
    return None


def chain_of(layers: Iterable[nn.Module], copies: int, scale: Tensor | None) -> Chain | None:
    """Return the layers as blocks, with `scale` in the last norm; None if results would differ."""
    chain: Chain = []
    rounds = _rounds_of(layers)
    for own in rounds:
        if not own or not all(map(is_untouched, own)):
            return None
        rectifies, norm = _is_plain_relu(own[0]), own[-1]
        if type(norm) is not nn.BatchNorm2d or not norm.training:
            return None
        is_scaled = own is rounds[-1] and scale is not None
        if is_scaled and not _is_bare(norm):
            return None
        # After the first round each edge has channels of its own.
        block = _convolutions(own[int(rectifies) : -1], 1 if chain else copies)
        if block is None:
            return None
        block = block._replace(
            scale=scale if is_scaled else norm.weight,
            shift=norm.bias,
            geometry=block.geometry._replace(rectifies=rectifies),
            eps=norm.eps,
            follows=bool(chain),
        )
        chain.append((block, norm))
    return chain


def run_chains(
    x: Tensor, chains: Iterable[Chain], onto: Tensor | None, keep: Tensor | None = None
) -> Tensor | None:
    """Return onto + keep · Σ chain(x), or None if the sizes do not suit the operator."""
    links = [link for chain in chains for link in chain]
    result = sum_of_chains(x, [block for block, _ in links], onto, keep)
    if result is None:
        return None
    y, moments = result
    size: Sequence[int] = x.shape
    for (block, norm), own in zip(links, moments, strict=True):
        size = block.output_size(size if block.follows else x.shape)
        images, _, height, width = size
        if norm.track_running_stats:
            _update_statistics(norm, own, count=images * height * width)
    return y


def _update_statistics(norm: nn.BatchNorm2d, moments: Tensor, count: int) -> None:
    """Update the running statistics as the norm would, after `count` values in each channel."""
    mean, variance = moments
    momentum = norm.momentum
    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if momentum is None:  # a plain average
            momentum = 1 / int(norm.num_batches_tracked)
    if norm.running_mean is not None and norm.running_var is not None:
        norm.running_mean.lerp_(mean, momentum or 0)
        norm.running_var.lerp_(variance * (count / (count - 1)), momentum or 0)
