"""Which layers the CPU's fused operator gives exactly, and running it in their place."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from acatool.kernels.eager import is_untouched
from acatool.kernels.fused import sum_of_chains
from acatool.kernels.geometry import Block, Geometry
from acatool.nets.cells.layers import DenseConv, DepthwiseConv, Halve, OffsetConvs

Chain = list[tuple[Block, nn.BatchNorm2d]]  # each with the norm whose statistics it must keep


def rounds_of(layers: Iterable[nn.Module]) -> list[list[nn.Module]]:
    """Cut after each batch norm."""
    rounds: list[list[nn.Module]] = [[]]
    for layer in layers:
        if rounds[-1] and isinstance(rounds[-1][-1], nn.BatchNorm2d):
            rounds.append([])
        rounds[-1].append(layer)
    return rounds


def is_plain_relu(layer: nn.Module) -> bool:
    return type(layer) is nn.ReLU and not layer.inplace and is_untouched(layer)


def is_bare(layer: nn.Module) -> TypeGuard[nn.BatchNorm2d]:
    """A search's batch norm has no scale of its own, so it can apply another in the same pass."""
    return type(layer) is nn.BatchNorm2d and layer.weight is None and layer.running_mean is None


class _Convolutions(NamedTuple):
    depthwise: Tensor | None
    weight: Tensor
    geometry: Geometry


def _is_pointwise(conv: nn.Module) -> TypeGuard[DenseConv]:
    return type(conv) is DenseConv and conv.is_pointwise() and is_untouched(conv)


@cache
@torch.inference_mode(False)
def _offset_filters(channels: int, copies: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """2×2 filters that pick the even pixels of one copy of x, and the odd ones of the next."""
    even_and_odd = torch.eye(2, dtype=dtype, device=device).diag_embed()  # 2×2×2
    return even_and_odd.repeat_interleave(channels, 0).repeat(copies, 1, 1).unsqueeze(1)


def _offset_convolutions(halves: OffsetConvs, copies: int) -> _Convolutions | None:
    """A factorized reduce is a depthwise filter that picks pixels, and a grouped pointwise one."""
    convs = [conv for conv in halves.convs if _is_pointwise(conv)]
    if len(convs) != 2:
        return None
    even, odd = convs
    if even.weight.shape != odd.weight.shape or not even.groups == odd.groups == halves.copies:
        return None
    by_edge = [conv.weight.unflatten(0, (halves.copies, -1)) for conv in convs]
    pointwise = torch.stack(by_edge, 1).flatten(0, 2)
    picks = _offset_filters(pointwise.shape[1], halves.copies, pointwise.dtype, pointwise.device)
    return _Convolutions(picks, pointwise, Geometry(2 * copies, 2 * halves.copies, stride=2))


def _dense_3x3(conv: DenseConv, copies: int, pool: int = 1) -> _Convolutions | None:
    """A group for each copy of one input is a dense convolution of that input itself."""
    sliding = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode
    if type(conv) is not DenseConv or sliding != ((3, 3), (1, 1), (1, 1), (1, 1), "zeros"):
        return None
    if conv.bias is not None or conv.groups != copies:
        return None
    return _Convolutions(None, conv.weight, Geometry(pool=pool))


def _convolutions(layers: Sequence[nn.Module], copies: int) -> _Convolutions | None:
    """The layers between the ReLU and the batch norm, if the operator has a form for them."""
    match layers:
        case [DepthwiseConv() as first, DenseConv() as second]:
            if type(first) is DepthwiseConv and first.keeps_size() and _is_pointwise(second):
                geometry = Geometry(copies, second.groups, first.stride[0], first.dilation[0])
                return _Convolutions(first.weight, second.weight, geometry)
        case [DenseConv() as conv]:
            if _is_pointwise(conv):
                return _Convolutions(None, conv.weight, Geometry(copies, conv.groups))
            return _dense_3x3(conv, copies)
        case [DenseConv() as conv, Halve(kernel_size=2, stride=2, padding=0, dilation=1) as pool]:
            if type(pool) is Halve and pool.ceil_mode and not pool.return_indices:
                return _dense_3x3(conv, copies, pool=2)
        case [OffsetConvs() as halves]:
            if type(halves) is OffsetConvs:
                return _offset_convolutions(halves, copies)
    return None


def chain_of(layers: Iterable[nn.Module], copies: int, scale: Tensor | None) -> Chain | None:
    """With a `scale` for the last norm. None where the operator would differ in any way."""
    chain: Chain = []
    rounds = rounds_of(layers)
    for own in rounds:
        if not own or not all(map(is_untouched, own)):
            return None
        rectifies, norm = is_plain_relu(own[0]), own[-1]
        if type(norm) is not nn.BatchNorm2d or not norm.training:
            return None
        is_scaled = own is rounds[-1] and scale is not None
        if is_scaled and not is_bare(norm):
            return None
        # After the first round each edge has channels of its own.
        convolutions = _convolutions(own[int(rectifies) : -1], 1 if chain else copies)
        if convolutions is None:
            return None
        depthwise, weight, geometry = convolutions
        geometry = geometry._replace(rectifies=rectifies)
        affine = scale if is_scaled else norm.weight, norm.bias
        chain.append((Block(depthwise, weight, *affine, geometry, norm.eps, bool(chain)), norm))
    return chain


def run_chains(
    x: Tensor, chains: Iterable[Chain], onto: Tensor | None, keep: Tensor | None = None
) -> Tensor | None:
    """onto + keep · Σ chain(x). None if their sizes do not suit the operator."""
    links = [link for chain in chains for link in chain]
    result = sum_of_chains(x, [block for block, _ in links], onto, keep)
    if result is None:
        return None
    y, moments = result
    size: Sequence[int] = x.shape
    for (block, norm), own in zip(links, moments, strict=True):
        size = images, _, height, width = block.output_size(size if block.follows else x.shape)
        if norm.track_running_stats:
            _update_statistics(norm, own, count=images * height * width)
    return y


def _update_statistics(norm: nn.BatchNorm2d, moments: Tensor, count: int) -> None:
    """As the batch norm itself would, after `count` values in each channel."""
    mean, variance = moments
    momentum = norm.momentum
    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if momentum is None:  # a plain average
            momentum = 1 / int(norm.num_batches_tracked)
    if norm.running_mean is not None and norm.running_var is not None:
        norm.running_mean.lerp_(mean, momentum or 0)
        norm.running_var.lerp_(variance * (count / (count - 1)), momentum or 0)
