"""A user's operation as ONNX nodes, which torch's own exporter writes."""

from typing import Any

import onnx
import torch
from torch import Tensor, nn

from acatool.nets.cells.custom import CustomOp, traced
from acatool.nets.cells.target import TargetNet


def example_inputs(net: TargetNet) -> dict[nn.Module, Tensor]:
    """What each of the user's operations is given, for tracing it."""
    examples: dict[nn.Module, Tensor] = {}

    def keep(op: nn.Module, inputs: Any) -> None:
        examples[op] = inputs[0].contiguous()

    hooks = [op.register_forward_pre_hook(keep) for op in net.modules() if isinstance(op, CustomOp)]
    if hooks:
        net(torch.zeros(2, *net.shape.input))
    for hook in hooks:
        hook.remove()
    return examples


def graph_of(op: CustomOp, example: Tensor) -> onnx.GraphProto:
    (module,) = op.copies
    return onnx.load_from_string(traced(op.name, module, example)).graph
