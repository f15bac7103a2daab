"""Writing a backbone's net into an ONNX graph.

The operators of mobile nets are written as they run, which takes milliseconds, so that many
candidates can be timed. Any other net goes through torch's exporter.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from acatool.deploy.graph import Graph
from acatool.errors import UserError
from acatool.nets.backbone.net import COLOURS, BackboneNet
from acatool.nets.cells.custom import traced

PLAIN = {"relu": "Relu", "sigmoid": "Sigmoid", "hardswish": "HardSwish", "add": "Add", "mul": "Mul"}


class _UnknownOperator(Exception):
    """One that only torch's exporter can write."""


class _Recorder(TorchFunctionMode):
    """Adds a node to the graph for each operator that runs."""

    def __init__(self, graph: Graph, example: Tensor, name: str) -> None:
        super().__init__()
        self.graph, self.names = graph, {example: name}

    def _node(self, operator: str, x: str, rest: Sequence[Any], named: Mapping[str, Any]) -> str:
        graph = self.graph
        if operator == "conv2d" and not isinstance(rest[3], str):
            weight, bias, strides, padding, dilations, groups = rest
            pads = [*padding, *padding]
            return graph.conv(
                x, weight, bias, strides=strides, pads=pads, dilations=dilations, group=groups
            )
        if operator in PLAIN and all(
            isinstance(each, Tensor) and each in self.names for each in rest
        ):
            return graph.add(PLAIN[operator], x, *(self.names[each] for each in rest))
        if operator == "hardsigmoid":
            return graph.add("HardSigmoid", x, alpha=1 / 6)
        if operator == "hardtanh":  # as in ReLU6
            bounds = rest[:2] or (named["min_val"], named["max_val"])
            return graph.add("Clip", x, *(graph.constant(torch.tensor(each)) for each in bounds))
        if operator == "silu":
            return graph.add("Mul", x, graph.add("Sigmoid", x))
        if operator == "mean" and list(rest) == [(2, 3)] and named == {"keepdim": True}:
            return graph.add("GlobalAveragePool", x)
        raise _UnknownOperator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            if not (args and isinstance(args[0], Tensor) and args[0] in self.names):
                raise _UnknownOperator
            operator = func.__name__.strip("_")
            self.names[result] = self._node(operator, self.names[args[0]], args[1:], kwargs or {})
        return result


def emit_backbone(net: BackboneNet, graph: Graph) -> str:
    """Add the net's nodes to the graph, and return the name of the logits."""
    architecture, x = net.architecture, graph.normalised_input(net.mean, net.std)
    if architecture.sides != architecture.input[1:]:
        sides = graph.constant(architecture.sides)
        sizes = graph.add("Concat", graph.add("Shape", x, end=2), sides, axis=0)
        x = graph.add("Resize", x, "", "", sizes, mode="linear")
    example = torch.zeros(1, COLOURS, *architecture.sides)
    try:
        with _Recorder(graph, example, x) as recorder:
            last = net.blocks(example)
        x = recorder.names[last]
    except _UnknownOperator:
        if graph.real != onnx.TensorProto.FLOAT:
            raise UserError(f"{architecture.name} cannot be written in fp16. Use fp32.") from None
        x = graph.splice(
            x, onnx.load_from_string(traced(architecture.name, net.blocks, example)).graph
        )
    if len(architecture.all_blocks[architecture.blocks - 1].output) == 2:  # tokens
        x = graph.add("Transpose", x, perm=[0, 2, 1])
    weight = net.head.weight / net.spread
    return graph.classifier(x, weight, net.head.bias - weight @ net.centre)
