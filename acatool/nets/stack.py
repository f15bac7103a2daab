"""What the target net and the super-net have in common: the input, the stems and the head."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from acatool.errors import UserError
from acatool.kernels.eager import channels_last
from acatool.nets.cells.relu_conv_bn import make_block
from acatool.plan.frame import Frame

MAX_PARAMETERS = 500_000_000


def require_buildable(parameters: int) -> None:
    """Refuse a net before its weights fill the memory."""
    if parameters > MAX_PARAMETERS:
        raise UserError(
            f"this net has {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Make it narrower or shallower."
        )


class Normalising(nn.Module):
    """Takes pixels in [0, 1]. Normalisation is inside, so it is saved and exported with the net."""

    mean: Tensor
    std: Tensor

    def __init__(self, colours: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(colours, 1, 1))
        self.register_buffer("std", torch.ones(colours, 1, 1))

    def set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean.copy_(torch.tensor(mean).view(-1, 1, 1))
        self.std.copy_(torch.tensor(std).view(-1, 1, 1))

    def normalised(self, images: Tensor) -> Tensor:
        return channels_last((images - self.mean) / self.std)


class Stack(Normalising):
    def __init__(self, frame: Frame, cells: Iterable[nn.Module], *, tracked: bool = True) -> None:
        super().__init__(frame.stems[0].input.channels)
        self.stems = nn.ModuleList(make_block(s.layers, tracked=tracked) for s in frame.stems)
        self.cells = nn.ModuleList(cells)
        self.head = make_block(frame.head.layers, tracked=tracked)

    def first_inputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # Again after the stem, because a one-channel image has no layout to pass on.
        older = channels_last(self.stems[0](self.normalised(images)))
        return older, self.stems[1](older)
