"""A user's own operations: any torch module that keeps the width and follows the stride."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from acatool.errors import UserError, brief
from acatool.genotype.spaces import ALIASES, BUILT_IN_OPERATIONS, OPERATIONS, SPACES
from acatool.kernels.eager import channels_last
from acatool.plan.layers import Cost, Custom, Size
from acatool.plan.operations import LAYERS
from acatool.plan.supernet import AUXILIARY_SKIP
from acatool.seeds import seeded

NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
FIRST_TRIED = Size(96, 8, 8)  # a width that nearly any number of groups divides
IMAGES = 2

MakeModule = Callable[[int, int], nn.Module]


@dataclass(frozen=True, eq=False)
class ModuleFactory:
    name: str
    make: MakeModule
    costs: dict[tuple[Size, int], Cost] = field(default_factory=dict)

    def build(self, width: int, stride: int) -> nn.Module:
        module = self.make(width, stride)
        if not isinstance(module, nn.Module):
            raise TypeError(f"its factory gives {brief(module)}, which is no torch module")
        return module

    def _measure(self, size: Size, stride: int) -> Cost:
        module = self.build(size.channels, stride).eval()
        x = torch.randn(IMAGES, *size)
        given = x.clone()
        with FlopCounterMode(display=False) as counter:
            y = module(given)
        wanted = [IMAGES, *size.strided((stride, stride))]
        found = list(y.shape) if isinstance(y, Tensor) else type(y).__name__
        if found != wanted:
            raise ValueError(f"it must turn {list(x.shape)} into {wanted}, but gives {found}")
        if not torch.equal(given, x):
            raise ValueError("it overwrites its input, which other edges read. Drop inplace=True")
        weights = set(module.parameters())
        if weights & set(self.build(size.channels, stride).parameters()):
            raise ValueError("its factory must make new weights in each call")
        parameters = sum(weight.numel() for weight in weights)
        return Cost(parameters, counter.get_total_flops() // (2 * IMAGES))

    def cost(self, size: Size, stride: int) -> Cost:
        if (size, stride) not in self.costs:
            try:
                with seeded(torch.device("cpu"), 0), torch.no_grad():
                    self.costs[size, stride] = self._measure(size, stride)
            except Exception as error:  # the user's code may raise anything
                raise UserError(
                    f"the operation {self.name} fails at width {size.channels} and stride "
                    f"{stride}: {str(error).rstrip('.') or type(error).__name__}."
                ) from error
        return self.costs[size, stride]


class CustomOp(nn.Module):
    """In a super-net, one module for each of the edges that stand side by side."""

    def __init__(self, layer: Custom, copies: int) -> None:
        super().__init__()
        self.name = layer.factory.name
        modules = (layer.factory.build(layer.width, layer.stride) for _ in range(copies))
        self.copies = nn.ModuleList(modules)

    def forward(self, x: Tensor) -> Tensor:
        plain = x.contiguous()  # the module may `view` it, which fails on channels-last
        y = torch.cat([module(plain) for module in self.copies], 1)
        return channels_last(y)


OWN_OPERATIONS: dict[str, MakeModule] = {}


def register_operation(name: str, factory: MakeModule) -> None:
    """Add an operation. `factory(width, stride)` gives a new module that turns N×width×H×W into
    N×width×⌈H/stride⌉×⌈W/stride⌉. Registering a name of your own again replaces it."""
    key = str(name).lower()
    if not NAME.fullmatch(key):
        raise UserError(
            f"name the operation {brief(name)} with up to 64 letters, digits and underscores, "
            "beginning with a letter."
        )
    taken = (*BUILT_IN_OPERATIONS, *SPACES, "s1", *ALIASES, AUXILIARY_SKIP)
    if key in taken or hasattr(nn.ModuleDict(), key):
        raise UserError(f"the name {key} is taken. Give your operation another.")
    checked = ModuleFactory(key, factory)
    for stride in (1, 2):
        checked.cost(FIRST_TRIED, stride)
    LAYERS[key] = lambda width, stride: (Custom(checked, width, stride),)
    OWN_OPERATIONS[key] = factory
    if key not in OPERATIONS:
        OPERATIONS.append(key)
