"""Layers in sequence. On a CPU, each run of them that makes a unit trains as one kernel."""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.nets.depthwise import DepthwiseConv
from acatool.nets.layers import DenseConv, OffsetConvs, make_module
from acatool.nets.unit import EPSILON, Geometry, fuses, unit
from acatool.plan.layers import Layers


def tile(x: Tensor, copies: int) -> Tensor:
    return torch.cat([x] * copies, 1) if copies > 1 else x


def _is_unit(modules: Sequence[nn.Module]) -> bool:
    match modules:
        case [nn.ReLU(), DepthwiseConv(), DenseConv(kernel_size=(1, 1)), nn.BatchNorm2d()]:
            return True
        case [nn.ReLU(), DenseConv(kernel_size=(1, 1)), nn.BatchNorm2d()]:
            return True
        case [nn.ReLU(), OffsetConvs() as halves, nn.BatchNorm2d()]:
            return halves.even
    return False


@cache
def _offset_filters(inputs: int, copies: int, dtype: torch.dtype) -> Tensor:
    """2×2 filters that pick the even pixels of one tile, and the odd ones of the next."""
    picks = torch.eye(2, dtype=dtype).diag_embed()
    return picks.repeat_interleave(inputs, 0).repeat(copies, 1, 1)


def _run_unit(
    modules: Sequence[nn.Module], x: Tensor, tiles: int, scale: Tensor | None, onto: Tensor | None
) -> Tensor:
    match modules[1:-1]:
        case [DepthwiseConv() as first, DenseConv() as second]:
            depthwise: Tensor | None = first.weight
            pointwise: Tensor = second.weight
            geometry = Geometry(tiles, second.groups, first.stride[0], first.dilation[0])
        case [DenseConv() as conv]:
            depthwise, pointwise, geometry = None, conv.weight, Geometry(tiles, conv.groups)
        case [OffsetConvs() as halves]:
            blocks = [weight.unflatten(0, (halves.copies, -1)) for weight in halves.parameters()]
            pointwise = torch.stack(blocks, 1).flatten(0, 2)
            depthwise = _offset_filters(x.shape[1], halves.copies, x.dtype)
            geometry = Geometry(2 * tiles, 2 * halves.copies, stride=2)
    norm = modules[-1]
    assert isinstance(norm, nn.BatchNorm2d)
    scale = norm.weight if scale is None else scale
    y, moments = unit(x, depthwise, pointwise, scale, norm.bias, geometry, onto)
    if norm.running_mean is not None and norm.running_var is not None:
        count, seen = y[:, 0].numel(), norm.get_buffer("num_batches_tracked").add_(1)
        momentum = 1 / int(seen) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(moments[0], momentum)
        norm.running_var.lerp_(moments[1] * (count / max(count - 1, 1)), momentum)
    return y


class Chain(nn.Sequential):
    def __init__(
        self, layers: Layers, *, copies: int = 1, affine: bool = True, tracked: bool = True
    ) -> None:
        """`copies` of the layers stand side by side, and all read the same input. `affine` and
        `tracked` say whether batch norms learn a scale and keep running statistics."""
        modules = [make_module(layer, copies, affine, tracked) for layer in layers]
        super().__init__(*modules)
        self.copies = copies
        ends = [at for at, module in enumerate(modules, 1) if isinstance(module, nn.BatchNorm2d)]
        self.runs = [modules[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)]
        self.runs = [run for run in self.runs if run]
        self.units = bool(modules) and all(map(_is_unit, self.runs))

    def forward(
        self, input: Tensor, scale: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        """A `scale` for each channel rides along with the last layer, a batch norm without one of
        its own. The result is added `onto` a running sum."""
        if self.units and self.training and fuses(input):
            tiles = self.copies
            for run in self.runs[:-1]:
                input, tiles = _run_unit(run, input, tiles, None, None), 1
            return _run_unit(self.runs[-1], input, tiles, scale, onto)
        x = tile(input, self.copies)
        for module in list(self)[: None if scale is None else -1]:
            x = module(x)
        if scale is not None:
            x = F.batch_norm(x, None, None, scale, training=True, eps=EPSILON)
        return x if onto is None else onto + x
