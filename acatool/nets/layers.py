"""The torch module for each layer of a plan, singly or as independent copies side by side."""

from typing import assert_never

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.nets.depthwise import DepthwiseConv, even_pixels
from acatool.plan import layers as described

VECTOR_WIDTH = 8  # float32 lanes; grouped kernels are slow unless a group fills whole vectors


def join_channels(parts: list[Tensor], copies: int = 1) -> Tensor:
    """Concatenate, keeping each copy's channels together."""
    if copies == 1:
        return torch.cat(parts, 1)
    pixels = [part.permute(0, 2, 3, 1).unflatten(3, (copies, -1)) for part in parts]
    return torch.cat(pixels, 4).flatten(3).permute(0, 3, 1, 2)


class DenseConv(nn.Conv2d):
    def __init__(self, layer: described.Conv, copies: int) -> None:
        widths = copies * layer.inputs, copies * layer.outputs
        super().__init__(*widths, layer.kernel, layer.stride, layer.padding, 1, copies, False)
        self.narrow = copies > 1 and bool(layer.outputs % VECTOR_WIDTH)

    def forward(self, input: Tensor) -> Tensor:
        if not self.narrow:
            return super().forward(input)
        # One dense kernel with the copies on its diagonal does more sums in less time.
        blocks = self.weight.unflatten(0, (self.groups, -1)).movedim(0, -1)
        dense = blocks.diag_embed(dim1=0, dim2=2).flatten(2, 3).flatten(0, 1)
        return F.conv2d(input, dense, None, self.stride, self.padding)


class OffsetConvs(nn.Module):
    def __init__(self, layer: described.OffsetConvs, copies: int) -> None:
        super().__init__()
        self.copies, self.even = copies, layer.outputs % 2 == 0
        self.convs = nn.ModuleList(
            DenseConv(described.Conv(layer.inputs, width), copies) for width in layer.widths
        )

    def forward(self, x: Tensor) -> Tensor:
        # The pixels are picked here and not by a stride: on a few channels-last channels, oneDNN's
        # AVX2 weight gradient of a strided 1×1 convolution corrupts memory or never returns.
        # Shifting in zeros keeps the size, so both halves have ⌈n/2⌉ pixels when n is odd.
        halves = [
            conv(even_pixels(F.pad(x, (-1, 1, -1, 1)) if shifted else x))
            for shifted, conv in enumerate(self.convs)
        ]
        return join_channels(halves, self.copies)


class Filler(nn.Module):
    """Zeros or fresh noise. It never reads its input, so it cannot pass a NaN on."""

    def __init__(self, layer: described.Filler) -> None:
        super().__init__()
        self.noisy, self.stride = layer.kind == "noise", layer.stride

    def forward(self, x: Tensor) -> Tensor:
        fill = torch.randn_like if self.noisy else torch.zeros_like
        return fill(x[:, :, :: self.stride, :: self.stride])


class Excite(nn.Module):
    def __init__(self, layer: described.Excite) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(layer.channels, layer.hidden, 1)
        self.expand = nn.Conv2d(layer.hidden, layer.channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.expand(self.squeeze(F.adaptive_avg_pool2d(x, 1)).relu()))


class Classifier(nn.Module):
    def __init__(self, layer: described.Classifier) -> None:
        super().__init__()
        self.linear = nn.Linear(layer.inputs, layer.classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits


def make_module(layer: described.Layer, copies: int, affine: bool, tracked: bool) -> nn.Module:
    match layer:
        case described.Relu():
            return nn.ReLU()
        case described.Norm(channels):
            return nn.BatchNorm2d(copies * channels, affine=affine, track_running_stats=tracked)
        case described.Conv():
            return DenseConv(layer, copies)
        case described.Depthwise(channels, kernel, stride, dilation):
            return DepthwiseConv(copies * channels, kernel, stride, dilation)
        case described.OffsetConvs():
            return OffsetConvs(layer, copies)
        case described.Pool(kind, stride):
            if kind == "max":
                return nn.MaxPool2d(3, stride, 1)
            return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
        case described.Windows(kernel, stride):
            return nn.AvgPool2d(kernel, stride)
        case described.Filler():
            return Filler(layer)
        case described.Excite():
            return Excite(layer)
        case described.Classifier():
            return Classifier(layer)
        case _:
            assert_never(layer)
