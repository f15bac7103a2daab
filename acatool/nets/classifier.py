"""What a trained net offers to the code that saves, tests and exports it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from acatool.plan.layers import Cost, Size
from acatool.plan.shape import Shape


class Architecture(Protocol):
    """A network before it has weights. Training, storing, exporting and timing know only this."""

    @property
    def kind(self) -> str:
        """`genotype` or `nsa`."""

    @property
    def input(self) -> Size:
        """The size of the images that it takes."""

    @property
    def cost(self) -> Cost:
        """What one image costs, without the auxiliary head."""

    def build(self, *, auxiliary: bool = False) -> "Classifier":
        """Make the network with fresh weights, and for training with an auxiliary head."""

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of a model file from which it can be made again."""


class Passes(NamedTuple):
    """Of an ensemble."""

    number: int
    exact: bool  # whether they are all that the net was trained as, and not a sample


def pooled(members: Tensor) -> Tensor:
    """From N×T×K logits to the logarithm of their mean softmax, which cannot underflow."""
    return members.log_softmax(2).logsumexp(1) - math.log(members.shape[1])


class Classifier(nn.Module, ABC):
    """Maps N×C×H×W pixels in [0, 1] to N×K logits. A cell net is an ensemble of one member."""

    stored_card: Mapping[str, Any] = {}  # what the file that it came from said of it

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def cost(self) -> Cost:
        """Of one image through all members, without the auxiliary head."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """What it takes, besides the shape, to build the net again."""

    @property
    def passes(self) -> Passes | None:
        return None

    def members(self, images: Tensor) -> Tensor:
        """N×T×K logits."""
        logits: Tensor = self(images)
        return logits[:, None]

    def stored_part(self) -> nn.Module:
        """The module whose weights a model file holds, under their names in it."""
        return self

    def exportable(self) -> "Classifier":
        """The net as far as an ONNX file can hold it."""
        return self
