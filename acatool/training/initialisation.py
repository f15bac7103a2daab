"""Better first weights for a short training, both from Keller Jordan's airbench."""

import torch
import torch.nn.functional as F
from torch import nn

from acatool.config.recipe import Recipe
from acatool.data.splits import Data
from acatool.nets.cells.custom import CustomOp
from acatool.nets.cells.layers import DenseConv

WHITENING_IMAGES = 128  # at most
LEAST_VARIANCE = 5e-4


def start_as_identity(conv: nn.Conv2d) -> None:
    """Let the first filters each pass one channel on, so a deep net begins as a shallow one."""
    inputs = conv.weight.shape[1]
    for filters in conv.weight.chunk(conv.groups):
        nn.init.dirac_(filters[:inputs])


def start_whitening(conv: nn.Conv2d, data: Data) -> None:
    """Set the first filters to the principal components of image patches, at unit variance.

    Each comes with both signs, so that the ReLU loses nothing.
    """
    spread = slice(None, None, max(len(data.train) // WHITENING_IMAGES, 1))
    pixels, _ = next(data.train.select(spread).chunks())
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in data.statistics)
    size = conv.weight.shape[-1]
    padding = size // 2 if min(pixels.shape[2:]) < size else 0
    patches = F.unfold((pixels - mean) / std, size, padding=padding).mT.flatten(0, 1).double()
    variances, components = torch.linalg.eigh(patches.T @ patches / len(patches))
    whitening = (components / (variances + LEAST_VARIANCE).sqrt()).T.flip(0)  # the largest first
    used = whitening[: conv.out_channels // 2]
    filters = torch.cat([used, -used])
    if isinstance(conv, DenseConv):
        conv.in_float32 = True  # these filters take small differences of large values
    conv.weight[: len(filters)] = filters.view(len(filters), *conv.weight.shape[1:])


@torch.no_grad()
def initialise(net: nn.Module, recipe: Recipe, data: Data) -> None:
    """Set the first weights as the recipe says. A user's own operation keeps its own."""
    first, *others = (module for module in net.modules() if isinstance(module, nn.Conv2d))
    custom = {part for op in net.modules() if isinstance(op, CustomOp) for part in op.modules()}
    if recipe.whitening:
        start_whitening(first, data)
    if recipe.initialisation == "identity":
        for conv in others:
            if conv.kernel_size == (3, 3) and conv.weight.shape[1] > 1 and conv not in custom:
                start_as_identity(conv)
