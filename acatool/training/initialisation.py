"""Starting convolutions as the identity, so that a deep net begins as a shallow one."""

import torch
from torch import nn

from acatool.nets.custom import CustomOp
from acatool.training.recipe import Recipe


@torch.no_grad()
def initialise(net: nn.Module, recipe: Recipe) -> None:
    """A dense 3×3 convolution's first filters each pass one input channel on. The convolution
    that reads the image stays random, as do the filters beyond the inputs' number.
    A user's own operation keeps the weights that it was made with."""
    if recipe.initialisation != "identity":
        return
    convs = [module for module in net.modules() if isinstance(module, nn.Conv2d)]
    custom = {part for op in net.modules() if isinstance(op, CustomOp) for part in op.modules()}
    for conv in convs[1:]:
        inputs = conv.weight.shape[1]
        if conv.kernel_size == (3, 3) and inputs > 1 and conv not in custom:
            for filters in conv.weight.chunk(conv.groups):
                nn.init.dirac_(filters[:inputs])
