"""A timm model as a sequence of blocks, with its batch norms folded into its convolutions."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from acatool.kernels.folded import ACTIVATIONS, Activation, folded_layer

HEADS = ("global_pool", "head", "classifier", "fc")  # timm's names for what follows the features
LEAST_KERNEL_BATCH = 8  # torch predicts for fewer images faster, and needs no compiler


class FoldedConv(nn.Conv2d):
    """A depthwise or pointwise convolution with its activation, which our CPU kernel can run."""

    activation: Activation = nn.Identity

    def forward(self, input: Tensor) -> Tensor:
        assert self.bias is not None
        y = None
        if torch.is_grad_enabled() or len(input) >= LEAST_KERNEL_BATCH:
            y = folded_layer(input, self.weight, self.bias, self.stride[0], self.activation)
        return self.activation()(super().forward(input)) if y is None else y


def _suits_the_kernel(conv: nn.Module) -> bool:
    if type(conv) is not nn.Conv2d or conv.bias is None:
        return False
    side, stride = conv.kernel_size[0], conv.stride[0]
    geometry = conv.kernel_size, conv.stride, conv.dilation, conv.padding, conv.padding_mode
    if geometry != ((side, side), (stride, stride), (1, 1), (side // 2, side // 2), "zeros"):
        return False
    return conv.groups == 1 if side == 1 else conv.groups == conv.in_channels == conv.out_channels


def _fold(module: nn.Module) -> None:
    """Fold each batch norm into the convolution that is declared just before it."""
    for (_, conv), (name, norm) in pairwise(list(module.named_children())):
        if type(conv) is not nn.Conv2d or not isinstance(norm, nn.BatchNorm2d):
            continue
        if conv.out_channels != norm.num_features:
            continue
        statistics: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        conv.bias.requires_grad_()
        activation = getattr(norm, "act", nn.Identity())  # timm's norms hold that too
        if _suits_the_kernel(conv) and type(activation) in ACTIVATIONS:
            vars(conv)["activation"], activation = type(activation), nn.Identity()
        setattr(module, name, activation)
    for child in module.children():
        if _suits_the_kernel(child):
            child.__class__ = FoldedConv
        _fold(child)


class _Features(nn.Module):
    """All that a model does before its head."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.model.forward_features(x)
        is_channels_last = getattr(self.model, "output_fmt", "") == "NHWC"
        return features.permute(0, 3, 1, 2) if is_channels_last else features


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers and blocks in a module, looking into its stages."""
    if isinstance(module, nn.Sequential) or type(module).__name__.endswith("Stage"):
        for child in module.children():
            yield from _units(child)
    else:
        yield module


def _in_sequence(model: Any) -> list[nn.Module]:
    """Cut a convolutional net. Each block begins with a layer that has filters."""
    blocks: list[list[nn.Module]] = []
    for name, child in model.named_children():
        if name in HEADS:
            break
        for unit in _units(child):
            if not blocks or any(weight.ndim > 1 for weight in unit.parameters()):
                blocks.append([])
            blocks[-1].append(unit)
    return [nn.Sequential(*block) for block in blocks]


def _of_transformer(model: Any) -> list[nn.Module]:
    """Cut a transformer. Its first block turns the image into tokens."""
    *blocks, last = model.blocks
    ending = nn.Sequential(last, model.norm)
    model.blocks, model.norm = nn.Sequential(), nn.Identity()
    return [_Features(model), *blocks, ending]


@torch.no_grad()
def blocks_of(model: Any, example: Tensor) -> nn.Sequential:
    """Return the blocks that compute a model's features, the stem first.

    Whether its layers run in the order of their declaration shows only on an `example` image. A
    model whose layers do not is one block.
    """
    whole = _Features(model.eval())
    expected = whole(example)
    for cut, folds in ((_in_sequence, True), (_in_sequence, False), (_of_transformer, False)):
        copy = deepcopy(model)
        try:
            if folds:
                _fold(copy)
            blocks = nn.Sequential(*cut(copy))
            if (blocks(example) - expected).norm() <= 1e-3 * expected.norm():
                return blocks
        except (RuntimeError, TypeError, ValueError, AttributeError, AssertionError):
            continue  # it is not of this kind
    return nn.Sequential(whole)
