"""The torch module for each layer of a plan, singly or as independent copies side by side."""

from collections.abc import Callable
from functools import reduce
from typing import assert_never

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.kernels.depthwise import depthwise_conv, even_pixels
from acatool.kernels.eager import is_eager
from acatool.nets.cells.custom import CustomOp
from acatool.plan import layers as described

VECTOR_WIDTH = 8  # float32 lanes; grouped kernels are slow unless a group fills whole vectors
MAXIMUM_SCALE = 0.3  # brings a maximum to about the size of a mean, which the rates suit
# Before this, CUDA's backward pass of a padded channels-last average pool leaves out the padding's
# offset, and silently gives wrong gradients.
PADDED_POOL_IS_WRONG_ON_CUDA = torch.__version__ < "2.14.1"


def _in_float32(convolve: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Convolve in float32 under autocast, and return the result in autocast's type."""
    with torch.autocast(x.device.type, enabled=False):
        return convolve(x.float()).to(torch.get_autocast_dtype(x.device.type))


class DenseConv(nn.Conv2d):
    """A convolution without a bias, with a group for each copy."""

    in_float32 = False

    def __init__(self, layer: described.Conv, copies: int) -> None:
        widths = copies * layer.inputs, copies * layer.outputs
        super().__init__(
            *widths, layer.kernel, layer.stride, layer.padding, groups=copies, bias=False
        )
        self.narrow = copies > 1 and bool(layer.outputs % VECTOR_WIDTH)

    def is_pointwise(self) -> bool:
        """Return whether it is still a plain 1×1 convolution."""
        slides_plainly = self.stride == (1, 1) and self.padding == (0, 0)
        return slides_plainly and self.kernel_size == (1, 1) and self.bias is None

    def forward(self, input: Tensor) -> Tensor:
        if self.in_float32 and torch.is_autocast_enabled(input.device.type):
            return _in_float32(self.forward, input)
        stride = self.stride
        if self.kernel_size == (1, 1) and stride == (2, 2) and self.padding == (0, 0):
            # On a few channels-last channels, oneDNN's AVX2 weight gradient of a strided 1×1
            # convolution corrupts memory or never returns. So the pixels are picked first.
            input, stride = even_pixels(input), (1, 1)
        elif not self.narrow:
            return super().forward(input)
        if not self.narrow:
            return F.conv2d(input, self.weight, self.bias, groups=self.groups)
        # One dense kernel with the copies on its diagonal does more sums in less time.
        blocks = self.weight.unflatten(0, (self.groups, -1)).movedim(0, -1)
        dense = blocks.diag_embed(dim1=0, dim2=2).flatten(2, 3).flatten(0, 1)
        return F.conv2d(input, dense, self.bias, stride, self.padding, self.dilation)


class DepthwiseConv(nn.Conv2d):
    """A depthwise convolution that is padded to keep the size."""

    def __init__(self, channels: int, kernel: int, stride: int, dilation: int) -> None:
        padding = dilation * (kernel // 2)
        super().__init__(
            channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False
        )

    def keeps_size(self) -> bool:
        """Return whether it still slides as it was built to, which the fast paths require."""
        outputs, inputs, side, other_side = self.weight.shape
        stride, dilation = self.stride, self.dilation
        if not (isinstance(stride, tuple) and isinstance(dilation, tuple)):
            return False
        padding = dilation[0] * (side // 2)
        return (
            (outputs, inputs, other_side) == (self.groups, 1, side)
            and side % 2 == 1
            and stride == (stride[0], stride[0])
            and dilation in ((1, 1), (2, 2))
            and self.padding == (padding, padding)
            and self.padding_mode == "zeros"
            and self.bias is None
        )

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and torch.is_autocast_enabled("cpu"):
            # Without avx512_bf16, torch's dilated weight gradient in bfloat16 is wrong.
            return _in_float32(self.forward, input)
        if not (self.training and is_eager(input, self.weight) and input.is_cpu):
            return super().forward(input)
        if input.ndim != 4 or not self.keeps_size():
            return super().forward(input)
        return depthwise_conv(input, self.weight, self.stride[0], self.dilation[0])


class AveragePool(nn.AvgPool2d):
    """A padded 3×3 average pool. The padding does not count in the mean."""

    def __init__(self, stride: int) -> None:
        super().__init__(3, stride, padding=1, count_include_pad=False)

    def forward(self, input: Tensor) -> Tensor:
        if PADDED_POOL_IS_WRONG_ON_CUDA and input.is_cuda:
            return self.padded_by_hand(input)
        return super().forward(input)

    def padded_by_hand(self, x: Tensor) -> Tensor:
        """Return the same means without the pool's own padding."""

        def window_sums(values: Tensor) -> Tensor:
            padded = F.pad(values, (1, 1, 1, 1))
            return F.avg_pool2d(padded, self.kernel_size, self.stride, divisor_override=1)

        pixels_in_window = window_sums(x.new_ones(1, 1, *x.shape[2:]))
        return window_sums(x) / pixels_in_window


class Halve(nn.MaxPool2d):
    """A 2×2 max pool that rounds odd sizes up."""

    def __init__(self) -> None:
        super().__init__(2, ceil_mode=True)


class HalveByMean(nn.AvgPool2d):
    """A 2×2 average pool that rounds odd sizes up."""

    def __init__(self) -> None:
        super().__init__(2, ceil_mode=True)


class OffsetConvs(nn.Module):
    """A factorized reduce: 1×1 convolutions of the even and of the odd pixels, side by side."""

    def __init__(self, layer: described.OffsetConvs, copies: int) -> None:
        super().__init__()
        self.copies = copies
        self.convs = nn.ModuleList(
            DenseConv(described.Conv(layer.inputs, width), copies) for width in layer.widths
        )

    def forward(self, x: Tensor) -> Tensor:
        # The pixels are picked and not strided over, for the reason that DenseConv gives.
        # Shifting in zeros keeps the size, so both halves have ⌈n/2⌉ pixels when n is odd.
        halves = [self.convs[0](even_pixels(x))]
        if len(self.convs) > 1:
            shifted = F.pad(x, (-1, 1, -1, 1))
            halves.append(self.convs[1](even_pixels(shifted)))
        if self.copies == 1:
            return torch.cat(halves, 1)
        # Each copy's channels stay together.
        pixels = [half.permute(0, 2, 3, 1).unflatten(3, (self.copies, -1)) for half in halves]
        return torch.cat(pixels, 4).flatten(3).permute(0, 3, 1, 2)


class Filler(nn.Module):
    """Zeros or fresh noise. It never reads its input, so it cannot pass a NaN on."""

    def __init__(self, layer: described.Filler) -> None:
        super().__init__()
        self.noisy, self.stride = layer.kind == "noise", layer.stride

    def forward(self, x: Tensor) -> Tensor:
        fill = torch.randn_like if self.noisy else torch.zeros_like
        return fill(x[:, :, :: self.stride, :: self.stride])


class Excite(nn.Module):
    """A squeeze-and-excitation gate."""

    def __init__(self, layer: described.Excite) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(layer.channels, layer.hidden, 1)
        self.expand = nn.Conv2d(layer.hidden, layer.channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.squeeze(F.adaptive_avg_pool2d(x, 1)).relu()
        return x * torch.sigmoid(self.expand(hidden))


class LinearHead(nn.Module):
    """The classifier: a global pool and a linear layer, perhaps after a batch norm."""

    def __init__(self, layer: described.LinearHead, tracked: bool = True) -> None:
        super().__init__()
        self.norm = None
        if layer.normalised:
            self.norm = nn.BatchNorm2d(layer.inputs, track_running_stats=tracked)
        self.linear = nn.Linear(layer.inputs, layer.classes)
        self.by_maximum = layer.by_maximum

    def forward(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            x = self.norm(x).relu()
        if self.by_maximum:
            pooled = MAXIMUM_SCALE * x.amax((2, 3)).relu()
        else:
            pooled = F.adaptive_avg_pool2d(x, 1).flatten(1)
        logits: Tensor = self.linear(pooled)
        return logits


class Branches(nn.Module):
    """The sum of several sequences of layers that read one input."""

    def __init__(self, layer: described.Branches, tracked: bool) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(*(make_module(each, 1, tracked) for each in branch))
            for branch in layer.branches
        )

    def forward(self, x: Tensor) -> Tensor:
        outputs: list[Tensor] = [branch(x) for branch in self.branches]
        return reduce(torch.add, outputs)


def make_module(layer: described.Layer, copies: int, tracked: bool) -> nn.Module:
    """Return the module for a layer. A `tracked` batch norm keeps running statistics."""
    match layer:
        case described.Relu():
            return nn.ReLU()
        case described.Norm(channels, affine):
            return nn.BatchNorm2d(copies * channels, affine=affine, track_running_stats=tracked)
        case described.Conv():
            return DenseConv(layer, copies)
        case described.Depthwise(channels, kernel, stride, dilation):
            return DepthwiseConv(copies * channels, kernel, stride, dilation)
        case described.OffsetConvs():
            return OffsetConvs(layer, copies)
        case described.Pool(kind, stride):
            return nn.MaxPool2d(3, stride, padding=1) if kind == "max" else AveragePool(stride)
        case described.Halve(kind):
            return Halve() if kind == "max" else HalveByMean()
        case described.Windows(kernel, stride):
            return nn.AvgPool2d(kernel, stride)
        case described.Filler():
            return Filler(layer)
        case described.Excite():
            return Excite(layer)
        case described.LinearHead():
            return LinearHead(layer, tracked)
        case described.Branches():
            return Branches(layer, tracked)
        case described.Custom():
            return CustomOp(layer, copies)
        case _:
            assert_never(layer)
