"""A user's own operations: any torch module that keeps the width and follows the stride."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from math import sqrt

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from acatool.config.search import SearchRecipe
from acatool.console import warn
from acatool.errors import UserError, brief
from acatool.genotype.model import BY_STRENGTH, INPUTS
from acatool.genotype.spaces import OPERATIONS
from acatool.kernels.eager import channels_last
from acatool.nets.behaviour import Behaviour, sketch, waves
from acatool.plan.layers import LAYERS, Cost, Custom, Size
from acatool.plan.network import fixed_refill, make_plan
from acatool.plan.shape import Shape
from acatool.seeds import seeded

NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
FIRST_TRIED = Size(96, 8, 8)  # a width that nearly any number of groups divides
IMAGES = 2
# This set never grows: a user's operation keeps its name if a later acatool ships the same.
TAKEN_NAMES = {
    *("none", "max_pool_3x3", "avg_pool_3x3", "skip_connect", "noise", "inverted_bottleneck"),
    *("sep_conv_3x3", "sep_conv_5x5", "sep_conv_7x7", "dil_conv_3x3", "dil_conv_5x5"),
    *("conv_1x1", "conv_3x3", "conv_3x1_1x3", "conv_7x1_1x7", "auxiliary_skip"),
    *("s", "s1", "s2", "s3", "s4", "s5", "s6", "s7", "dense", "darts"),
}
IN_EVALUATION = "result in evaluation"
OPSET = 17  # of ONNX: old enough for every runtime in use
MAX_MESSAGE = 300  # characters of torch's error

MakeModule = Callable[[int, int], nn.Module]


@contextmanager
def _plain_attention() -> Iterator[None]:
    """Turn off torch's fused attention, which hides products from the counter and the exporter."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def traced(name: str, module: nn.Module, example: Tensor) -> bytes:
    """Return the module as ONNX, by the tracing exporter, which needs no further package."""
    file = io.BytesIO()
    torch._C._jit_set_onnx_log_output_stream("stderr")  # on a failure it prints the whole graph
    try:
        # Export checks the file against torch, so the tracer's warnings say nothing.
        with warnings.catch_warnings(action="ignore"), _plain_attention():
            torch.onnx.export(
                module,
                (example,),
                file,  # type: ignore[arg-type]
                input_names=["x"],
                output_names=["y"],
                dynamic_axes={"x": {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,
            )
    except Exception as error:  # the user's code may raise anything
        cause = " ".join(str(error).split())[:MAX_MESSAGE]
        raise UserError(f"torch cannot export the operation {name} to ONNX: {cause}") from error
    return file.getvalue()


@dataclass(frozen=True, eq=False)
class ModuleFactory:
    """A registered operation: it builds the modules, and measures what they do."""

    name: str
    make: MakeModule
    costs: dict[tuple[Size, int], Cost] = field(default_factory=dict)

    def build(self, width: int, stride: int) -> nn.Module:
        """Return a new module."""
        module = self.make(width, stride)
        if not isinstance(module, nn.Module):
            raise TypeError(f"its factory gives {brief(module)}, which is no torch module")
        return module

    def _measure(self, size: Size, stride: int) -> Cost:
        module = self.build(size.channels, stride).eval()
        x = torch.randn(IMAGES, *size)
        given = x.clone()
        with FlopCounterMode(display=False) as counter, _plain_attention():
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
        """Return the operation's cost on an input of this size, and refuse a faulty module."""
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

    def _built(self, stride: int, seed: int) -> nn.Module:
        with seeded(torch.device("cpu"), seed):
            return self.build(FIRST_TRIED.channels, stride)

    @staticmethod
    @torch.no_grad()
    def _result(module: nn.Module) -> Tensor:
        with seeded(torch.device("cpu"), 0):
            y: Tensor = module(2 * waves(IMAGES, *FIRST_TRIED))
        return y

    @cached_property
    def behaviour(self) -> Behaviour:
        """Return sketches of its results. They use fixed weights, and so outlive torch's own."""
        modules = [self._built(stride, 0) for stride in (1, 2)]
        weights = [each.detach() for module in modules for each in module.parameters()]
        first_weights = sketch(*weights)
        for place, weight in enumerate(weights):
            fan_in = weight[0].numel() if weight.ndim > 1 else 1
            weight.copy_(waves(*weight.shape, phase=place) / sqrt(fan_in))
        return {
            IN_EVALUATION: sketch(*(self._result(module.eval()) for module in modules)),
            "result in training": sketch(*(self._result(module.train()) for module in modules)),
            "first weights": first_weights,
        }

    @cached_property
    def is_saved_whole(self) -> bool:
        """Return whether its state dict holds all that was drawn at random when it was made."""
        for stride in (1, 2):
            trained, loaded = (self._built(stride, seed).eval() for seed in (0, 1))
            loaded.load_state_dict(trained.state_dict())
            if not torch.allclose(self._result(trained), self._result(loaded), equal_nan=True):
                return False
        return True


class CustomOp(nn.Module):
    """A user's operation. In a super-net it has a module for each of the stacked edges."""

    def __init__(self, layer: Custom, copies: int) -> None:
        super().__init__()
        self.name = layer.factory.name
        modules = (layer.factory.build(layer.width, layer.stride) for _ in range(copies))
        self.copies = nn.ModuleList(modules)

    def forward(self, x: Tensor) -> Tensor:
        plain = x.contiguous()  # the module may `view` it, which fails on channels-last
        y = torch.cat([module(plain) for module in self.copies], 1)
        return channels_last(y)


OWN_OPERATIONS: dict[str, ModuleFactory] = {}


def behaviours_of(operations: Iterable[str]) -> dict[str, Behaviour]:
    """Return the behaviour of each of these operations that the user registered."""
    used = {name.lower() for name in operations}
    return {name: own.behaviour for name, own in OWN_OPERATIONS.items() if name in used}


def _unsaved_state(name: str) -> str:
    return (
        f"the operation {name} draws random values that its state dict does not hold, so a saved "
        "model would compute something else. Keep them in a buffer that is persistent."
    )


def require_saved_whole(operations: Iterable[str]) -> None:
    """Refuse an operation whose state dict lacks random values that it depends on."""
    for name in behaviours_of(operations):
        if not OWN_OPERATIONS[name].is_saved_whole:
            raise UserError(_unsaved_state(name))


def why_not_exportable(operations: Iterable[str]) -> str | None:
    """Return why one of the user's operations cannot be exported to ONNX, or None if all can."""
    for name, stride in product(behaviours_of(operations), (1, 2)):
        with seeded(torch.device("cpu"), 0):
            module = OWN_OPERATIONS[name].build(FIRST_TRIED.channels, stride).eval()
            try:
                traced(name, module, torch.randn(IMAGES, *FIRST_TRIED))
            except UserError as error:
                return str(error)
    return None


def require_exportable(recipe: SearchRecipe) -> None:
    """Refuse a search whose genotype might not be exported to ONNX."""
    cause = why_not_exportable(recipe.operations)
    if cause:
        raise UserError(f"{cause} This run needs an ONNX file; `search` and `train` alone do not.")


def try_own_operations(recipe: SearchRecipe, shape: Shape, allocation: str) -> None:
    """Refuse, before a search, an operation that fails at a width that it could be allocated."""
    ops = [op for op in OWN_OPERATIONS if op in recipe.operations]
    require_saved_whole(ops)
    slots = dict.fromkeys(make_plan(recipe.stand_in(), shape).skeleton.slots) if ops else ()
    for op, slot, source in product(ops, slots, (0, INPUTS)):
        widths = [slot.width - fixed_refill(allocation)]
        if allocation in BY_STRENGTH:
            widths = [*range(shape.align, slot.width, shape.align), slot.width]
        try:
            for width in widths:
                OWN_OPERATIONS[op].cost(slot.size(source).with_channels(width), slot.stride(source))
        except UserError as error:
            raise UserError(f"{error} With --align N, widths are multiples of N.") from error


def register_operation(name: str, factory: MakeModule) -> None:
    """Add an operation. `factory(width, stride)` gives a new module that turns N×width×H×W into
    N×width×⌈H/stride⌉×⌈W/stride⌉. Registering a name of your own again replaces it."""
    key = str(name).lower()
    if not NAME.fullmatch(key):
        raise UserError(
            f"name the operation {brief(name)} with up to 64 letters, digits and underscores, "
            "beginning with a letter."
        )
    if key in TAKEN_NAMES or hasattr(nn.ModuleDict(), key):
        raise UserError(f"the name {key} is taken. Give your operation another.")
    checked = ModuleFactory(key, factory)
    for stride in (1, 2):
        checked.cost(FIRST_TRIED, stride)
    if not checked.is_saved_whole:
        warn(_unsaved_state(key))
    LAYERS[key] = lambda width, stride: (Custom(checked, width, stride),)
    OWN_OPERATIONS[key] = checked
    if key not in OPERATIONS:
        OPERATIONS.append(key)
