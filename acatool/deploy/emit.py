"""A target net as an ONNX graph.

The graph is written directly, because tracing a net of a thousand layers takes minutes. Each batch
norm is folded into the convolution before it.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from acatool import __version__
from acatool.genotype.stored import pack
from acatool.nets.layers import Classifier, Excite, Filler, OffsetConvs
from acatool.nets.target import TargetCell, TargetEdge
from acatool.training.models import Model

INPUT, OUTPUT = "images", "logits"
OPSET, IR_VERSION = 17, 8  # old enough for every runtime in use

Affine = tuple[Tensor, Tensor]  # each channel's scale and shift, in float64


def _folded(norm: nn.BatchNorm2d) -> Affine:
    mean, variance = (norm.get_buffer(f"running_{name}").double() for name in ("mean", "var"))
    scale = norm.weight.double() * (variance + norm.eps).rsqrt()
    return scale, norm.bias.double() - mean * scale


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.results: dict[str, str] = {}

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node and return its output's name. Edges that repeat a node share it."""
        key = repr((op, inputs, attributes, op.startswith("Random") and len(self.nodes)))
        if key not in self.results:
            name = self.results[key] = f"{op.lower()}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return self.results[key]

    def constant(self, value: Tensor | Sequence[int]) -> str:
        name = f"constant_{len(self.constants)}"
        if isinstance(value, Tensor):
            array = value.detach().float().cpu().numpy()
        else:
            array = np.array(value, np.int64)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def slice(self, x: str, axes: list[int], start: int, end: int = 2**31, step: int = 1) -> str:
        starts, ends, steps = ([value] * len(axes) for value in (start, end, step))
        return self.add("Slice", x, *map(self.constant, (starts, ends, axes, steps)))

    def conv(self, x: str, conv: nn.Conv2d, affine: Affine | None, **overrides: Any) -> str:
        tensors: list[Tensor] = list(conv.parameters())
        if affine:
            tensors = [conv.weight * affine[0].view(-1, 1, 1, 1), affine[1]]
        attributes = {
            "kernel_shape": conv.kernel_size,
            "strides": conv.stride,
            "pads": [*conv.padding] * 2,
            "dilations": conv.dilation,
            "group": conv.groups,
        }
        return self.add("Conv", x, *map(self.constant, tensors), **attributes | overrides)

    def offset_convs(self, x: str, module: OffsetConvs, affine: Affine) -> str:
        halves, start = [], 0
        for shifted, conv in enumerate(module.convs):
            assert isinstance(conv, nn.Conv2d)
            part = slice(start, start := start + conv.out_channels)
            padded = self.add("Pad", x, self.constant([0, 0, -1, -1, 0, 0, 1, 1])) if shifted else x
            own = affine[0][part], affine[1][part]
            halves.append(self.conv(padded, conv, own, strides=[2, 2]))
        return self.add("Concat", *halves, axis=1)

    def pool(self, x: str, module: nn.MaxPool2d | nn.AvgPool2d) -> str:
        op = "MaxPool" if isinstance(module, nn.MaxPool2d) else "AveragePool"
        return self.add(op, x, kernel_shape=[3, 3], strides=[module.stride] * 2, pads=[1] * 4)

    def layers(self, x: str, layers: nn.Module) -> str:
        modules = list(layers.children())
        for module, following in zip_longest(modules, modules[1:]):
            affine = _folded(following) if isinstance(following, nn.BatchNorm2d) else None
            match module:
                case nn.BatchNorm2d():
                    pass
                case nn.ReLU():
                    x = self.add("Relu", x)
                case nn.Conv2d():
                    x = self.conv(x, module, affine)
                case OffsetConvs() if affine:
                    x = self.offset_convs(x, module, affine)
                case nn.MaxPool2d() | nn.AvgPool2d():
                    x = self.pool(x, module)
                case Filler():
                    x = self.slice(x, [2, 3], 0, step=module.stride)
                    zeros = self.add("ConstantOfShape", self.add("Shape", x))
                    x = self.add("RandomNormalLike", zeros) if module.noisy else zeros
                case Excite():
                    hidden = self.conv(self.add("GlobalAveragePool", x), module.squeeze, None)
                    gates = self.conv(self.add("Relu", hidden), module.expand, None)
                    x = self.add("Mul", x, self.add("Sigmoid", gates))
                case Classifier():
                    pooled = self.add("Flatten", self.add("GlobalAveragePool", x))
                    tensors = map(self.constant, (module.linear.weight, module.linear.bias))
                    x = self.add("Gemm", pooled, *tensors, transB=1)
                case _:
                    raise NotImplementedError(f"no ONNX form for {module}")
        return x

    def edge(self, x: str, edge: TargetEdge) -> str:
        if edge.refill is None:
            return self.layers(x, edge.op)
        given, rest = self.slice(x, [1], 0, edge.widths[0]), self.slice(x, [1], edge.widths[0])
        parts = self.layers(given, edge.op), self.layers(rest, edge.refill)
        return self.add("Concat", *parts, axis=1)

    def cell(self, older: str, newer: str, cell: TargetCell) -> str:
        states = [self.layers(older, cell.inputs[0]), self.layers(newer, cell.inputs[1])]
        for node in cell.edges_by_node():
            outputs = [self.edge(states[edge.source], edge) for edge in node]
            states.append(reduce(lambda left, right: self.add("Add", left, right), outputs))
        joined = self.add("Concat", *(states[state] for state in cell.concat), axis=1)
        return self.layers(joined, cell.gate)

    def finish(self, result: str, model: Model) -> onnx.ModelProto:
        """Keep only what `result` needs: a cell may have nodes that reach no output."""
        needed = {result}
        for node in reversed(self.nodes):
            if node.output[0] in needed:
                needed.update(node.input)
        nodes = [node for node in self.nodes if node.output[0] in needed]
        nodes[-1].output[0] = OUTPUT
        shape, real = model.net.plan.shape, onnx.TensorProto.FLOAT
        graph = helper.make_graph(
            nodes,
            "acatool",
            [helper.make_tensor_value_info(INPUT, real, ["batch", *shape.input])],
            [helper.make_tensor_value_info(OUTPUT, real, ["batch", shape.classes])],
            [constant for constant in self.constants if constant.name in needed],
        )
        proto = helper.make_model(
            graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="acatool",
            producer_version=__version__,
        )
        helper.set_model_props(proto, pack(model.description()))
        return proto


@torch.no_grad()
def to_onnx(model: Model) -> onnx.ModelProto:
    net, graph = model.net, Graph()
    centred = graph.add("Sub", INPUT, graph.constant(net.mean))
    older = graph.layers(graph.add("Div", centred, graph.constant(net.std)), net.stems[0])
    newer = graph.layers(older, net.stems[1])
    for cell in net.cells:
        assert isinstance(cell, TargetCell)
        older, newer = newer, graph.cell(older, newer, cell)
    return graph.finish(graph.layers(newer, net.head), model)
