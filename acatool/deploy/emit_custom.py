"""A user's operation as ONNX nodes, which torch's own exporter writes."""

import io
import warnings
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from acatool.deploy.graph import OPSET
from acatool.errors import UserError
from acatool.nets.custom import CustomOp
from acatool.nets.target import TargetNet

MAX_MESSAGE = 300  # characters of torch's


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


def traced(op: CustomOp, example: Tensor) -> onnx.GraphProto:
    """By the tracing exporter, which needs no further package and takes milliseconds."""
    (module,), file = op.copies, io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):  # export checks the file against torch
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
        raise UserError(f"torch cannot export the operation {op.name} to ONNX: {cause}") from error
    return onnx.load_from_string(file.getvalue()).graph
