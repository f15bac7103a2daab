"""The network of a cut backbone: its first blocks, a global average, and a linear head."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.config.time_limit import BACKBONE_IN_WORDS
from acatool.errors import UserError, require_whole
from acatool.kernels.eager import channels_last
from acatool.nets.backbone.blocks import blocks_of
from acatool.nets.backbone.weights import create
from acatool.nets.classifier import Classifier, Normalising
from acatool.plan.layers import Cost, Size
from acatool.plan.shape import MAX_CLASSES, parse_size

COLOURS = 3
EXAMPLE_SIDES = (64, 64)  # on which a model that takes any size is tried


def example_for(arguments: Mapping[str, Any]) -> Tensor:
    """Return an image that a timm model with these arguments takes."""
    sides = torch.tensor(arguments.get("img_size", EXAMPLE_SIDES)).expand(2).tolist()
    return torch.randn(1, COLOURS, *sides, generator=torch.Generator().manual_seed(0))


def averaged(maps: Tensor) -> Tensor:
    """Average N×C×H×W maps over their pixels, or N×T×C tokens over the tokens."""
    return maps.mean((2, 3)) if maps.ndim == 4 else maps.mean(1)


@lru_cache(maxsize=4)
def _random_blocks(model: str, arguments: str) -> nn.Sequential:
    given = json.loads(arguments)
    try:
        made = create(model, given)
        for norm in (each for each in made.modules() if isinstance(each, nn.BatchNorm2d)):
            nn.init.constant_(norm.weight, 0.7)  # or a wrong fold or cut would change nothing
            nn.init.constant_(norm.bias, 0.3)
        return blocks_of(made, example_for(given))
    except (TypeError, RuntimeError, AssertionError) as error:
        raise UserError(f"timm cannot make {model} with {arguments}: {error}") from error


class BlockCost(NamedTuple):
    """What one block costs for one image, and what it puts out."""

    cost: Cost
    output: tuple[int, ...]
    width: int  # of its features


@lru_cache(maxsize=256)
@torch.no_grad()
def _block_costs(model: str, arguments: str, sides: tuple[int, int]) -> tuple[BlockCost, ...]:
    x, costs = torch.zeros(1, COLOURS, *sides), []
    layers: list[tuple[int, int]] = []  # each one's outputs, and the weights behind one of them

    def count(layer: Any, _: object, output: Tensor) -> None:
        layers.append((output.numel(), layer.weight[0].numel()))

    for block in _random_blocks(model, arguments):
        layers.clear()
        with ExitStack() as hooks:
            for layer in block.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(count))
            try:
                x = block(x)
            except (RuntimeError, AssertionError) as error:
                raise UserError(f"{model} does not take images of {sides}: {error}") from error
        parameters = sum(each.numel() for each in block.parameters())
        macs = sum(outputs * weights for outputs, weights in layers)
        cost = Cost(parameters, macs, sum(outputs for outputs, _ in layers))
        costs.append(BlockCost(cost, tuple(x.shape[1:]), averaged(x).shape[1]))
    return tuple(costs)


@dataclass(frozen=True, kw_only=True)
class BackboneArchitecture:
    """The first blocks of a timm model. The stem counts as one."""

    kind: ClassVar[str] = "backbone"
    name: str  # of the pretrained weights
    licence: str  # of those
    model: str  # timm's name for the architecture
    arguments: str  # for timm, as JSON
    blocks: int
    input: Size
    sides: tuple[int, int]  # at which the blocks see an image. The net enlarges a smaller input.
    classes: int

    @property
    def all_blocks(self) -> tuple[BlockCost, ...]:
        """The costs of the whole model's blocks, with those that are cut off."""
        return _block_costs(self.model, self.arguments, self.sides)

    @property
    def width(self) -> int:
        """The number of features that the head reads."""
        return self.all_blocks[self.blocks - 1].width

    @property
    def cost(self) -> Cost:
        head = Cost((self.width + 1) * self.classes, self.width * self.classes)
        return sum((each.cost for each in self.all_blocks[: self.blocks]), head)

    def build(self, *, auxiliary: bool = False) -> "BackboneNet":
        return BackboneNet(self)

    def to_dict(self) -> dict[str, Any]:
        return {self.kind: json.loads(json.dumps(asdict(self)))}

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Read what `to_dict` gives."""
        own = entries[cls.kind]
        size, (_, height, width) = parse_size(own["input"]), parse_size([1, *own["sides"]])
        architecture = cls(**{**own, "input": size, "sides": (height, width)})
        require_whole("its blocks", architecture.blocks, 1, len(architecture.all_blocks))
        require_whole("its classes", architecture.classes, 1, MAX_CLASSES)
        return architecture

    def __str__(self) -> str:
        return BACKBONE_IN_WORDS.format_map(vars(self))


class BackboneNet(Normalising, Classifier):
    """The head reads features from which their `centre` is taken, divided by their `spread`."""

    centre: Tensor
    spread: Tensor

    def __init__(self, architecture: BackboneArchitecture) -> None:
        super().__init__(COLOURS)  # against which a grey image is broadcast
        self.built_as = architecture
        whole = list(_random_blocks(architecture.model, architecture.arguments))
        self.blocks = deepcopy(nn.Sequential(*whole[: architecture.blocks])).eval()
        self.register_buffer("centre", torch.zeros(architecture.width))
        self.register_buffer("spread", torch.ones(architecture.width))
        self.head = nn.Linear(architecture.width, architecture.classes)
        self.to(memory_format=torch.channels_last)

    @property
    def architecture(self) -> BackboneArchitecture:
        return self.built_as

    def classifier(self) -> nn.Linear:
        return self.head

    def train(self, mode: bool = True) -> Self:
        """The blocks always run as in evaluation, so any batch norm keeps its statistics."""
        super().train(mode)
        self.blocks.eval()
        return self

    def _enlarged(self, images: Tensor) -> Tensor:
        x = self.normalised(images)
        if x.shape[2:] == self.built_as.sides:
            return x
        return channels_last(F.interpolate(x, self.built_as.sides, mode="bilinear"))

    def maps(self, images: Tensor) -> Iterator[Tensor]:
        """Yield each block's output."""
        x = self._enlarged(images)
        for block in self.blocks:
            x = block(x)
            yield x

    def forward(self, images: Tensor) -> Tensor:
        features = averaged(self.blocks(self._enlarged(images)))
        logits: Tensor = self.head((features - self.centre) / self.spread)
        return logits
