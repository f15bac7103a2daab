"""What training, storing, exporting and timing know of a network, whatever its kind."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from acatool.errors import UserError
from acatool.kernels.eager import channels_last
from acatool.plan.layers import Cost, Size

MAX_PARAMETERS = 500_000_000


class Architecture(Protocol):
    """A network before it has weights.

    A new kind needs an entry in `store.model.ARCHITECTURES` and in `deploy.export.EMITTERS`.
    """

    @property
    def kind(self) -> str:
        """The name that model files and tables know it by, such as `genotype` or `backbone`."""

    @property
    def input(self) -> Size:
        """The size of the images that it takes."""

    @property
    def classes(self) -> int:
        """The number of logits that it gives."""

    @property
    def cost(self) -> Cost:
        """What one image costs, without the auxiliary head."""

    def build(self, *, auxiliary: bool = False) -> "Classifier":
        """Make the network with fresh weights, and for training with an auxiliary head."""

    def to_dict(self) -> dict[str, Any]:
        """Return the entries that a model file needs to make it again. One is named `kind`."""


class Passes(NamedTuple):
    """The forward passes that an ensemble makes for one image."""

    number: int
    exact: bool  # whether they cover all that the net was trained as, and not a sample


def pooled(members: Tensor) -> Tensor:
    """Return the logarithm of the mean softmax of N×T×K logits, which cannot underflow."""
    return members.log_softmax(2).logsumexp(1) - math.log(members.shape[1])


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
        """Set the mean and the deviation of each input channel."""
        self.mean.copy_(torch.tensor(mean).view(-1, 1, 1))
        self.std.copy_(torch.tensor(std).view(-1, 1, 1))

    def normalised(self, images: Tensor) -> Tensor:
        """Return the normalised images, in the channels-last layout."""
        return channels_last((images - self.mean) / self.std)


class Classifier(nn.Module, ABC):
    """Maps N×C×H×W pixels in [0, 1] to N×K logits. A single net is an ensemble of one member."""

    stored_card: Mapping[str, Any] = {}  # the model card of the file that it was read from

    @property
    @abstractmethod
    def architecture(self) -> Architecture:
        """The architecture that it was built from."""

    @abstractmethod
    def classifier(self) -> nn.Linear:
        """Return the last layer, which gives the logits."""

    @abstractmethod
    def set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Set the mean and the deviation of each input channel. `Normalising` provides this."""

    def cost(self) -> Cost:
        """Return the cost of one image through all members, without the auxiliary head."""
        return self.architecture.cost

    def heads(self, images: Tensor, drop_path: Tensor | None = None) -> list[Tensor]:
        """Return the logits, followed in training mode by those of any auxiliary head."""
        return [self(images)]

    @property
    def passes(self) -> Passes | None:
        """The passes of an ensemble, or None for a single net."""
        return None

    def members(self, images: Tensor) -> Tensor:
        """Return the N×T×K logits of its T members."""
        logits: Tensor = self(images)
        return logits[:, None]

    def stored_part(self) -> nn.Module:
        """Return the module whose weights a model file holds, under their names in it."""
        return self

    def exportable(self) -> "Classifier":
        """Return the net as far as an ONNX file can hold it."""
        return self
