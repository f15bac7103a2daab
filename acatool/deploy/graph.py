"""Writing an ONNX graph node by node, and reading a finished one's costs and normalisation.

Graphs are written directly, because tracing a net of a thousand layers takes minutes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper
from torch import Tensor, nn

from acatool.data.images import Statistics
from acatool.genotype.stored import pack
from acatool.nets.cells.custom import OPSET
from acatool.plan.layers import Cost
from acatool.version import __version__

INPUT, OUTPUT = "images", "logits"
IR_VERSION = 8  # that of the operator set
PRECISIONS = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16}

Affine = tuple[Tensor, Tensor]  # each channel's scale and shift, in float64


def folded(norm: nn.BatchNorm2d, scale: Tensor, shift: Tensor) -> Affine:
    """Return the scale and the shift that a batch norm applies in evaluation."""
    mean, variance = (norm.get_buffer(f"running_{name}").double() for name in ("mean", "var"))
    gain = scale.double() * (variance + norm.eps).rsqrt()
    return gain, shift.double() - mean * gain


def _inputs(node: onnx.NodeProto) -> set[str]:
    """Return a node's inputs, with those that the branches of an If or a Loop read."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return set(filter(None, node.input)).union(*map(_inputs, inner))


class Graph:
    """An ONNX graph under construction. Its methods take and return the names of tensors."""

    def __init__(self, precision: str, *, padded: bool | None) -> None:
        self.padded = padded  # whether tensors may get zero channels; None leaves it to the net
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.results: dict[str, str] = {}
        self.spans: dict[nn.Module, range] = {}  # the nodes that each edge of a cell has added
        self.real = PRECISIONS[precision]

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Add a node and return its output's name. Edges that repeat a node share it."""
        key = repr((op, inputs, attributes))
        is_random = op.startswith("Random")  # each such node draws its own numbers
        if key not in self.results or is_random:
            name = f"{op.lower()}_{len(self.nodes)}"
            self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
            self.results[key] = name
        return self.results[key]

    def constant(self, value: Tensor | Sequence[int], kind: int | None = None) -> str:
        """Add a tensor of that kind, by default the graph's precision, or a list of integers."""
        name = f"constant_{len(self.constants)}"
        if isinstance(value, Tensor):
            real = helper.tensor_dtype_to_np_dtype(kind or self.real)
            array = value.detach().cpu().numpy().astype(real)
        else:
            array = np.array(value, np.int64)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def cast(self, x: str, kind: int) -> str:
        """Cast into or out of half precision. The file's input and output are always float32."""
        return x if self.real == TensorProto.FLOAT else self.add("Cast", x, to=kind)

    def splice(self, x: str, other: onnx.GraphProto) -> str:
        """Add a float32 graph that has one input and one output."""
        given = self.cast(x, TensorProto.FLOAT)
        other = compose.add_prefix_graph(other, f"own_{len(self.nodes)}_")
        self.nodes.append(helper.make_node("Identity", [given], [other.input[0].name]))
        self.nodes += other.node
        self.constants += other.initializer
        return self.cast(other.output[0].name, self.real)

    def normalised_input(self, mean: Tensor, std: Tensor) -> str:
        """Normalise the input images, and cast them to the graph's precision."""
        centred = self.add("Sub", INPUT, self.constant(mean, TensorProto.FLOAT))
        return self.cast(self.add("Div", centred, self.constant(std, TensorProto.FLOAT)), self.real)

    def slice(self, x: str, axes: list[int], start: int, end: int = 2**31, step: int = 1) -> str:
        """Take the same range along each of the axes."""
        starts, ends, steps = ([value] * len(axes) for value in (start, end, step))
        return self.add("Slice", x, *map(self.constant, (starts, ends, axes, steps)))

    def conv(self, x: str, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> str:
        """Add a convolution with weights of its own."""
        tensors = map(self.constant, [weight] if bias is None else [weight, bias])
        return self.add("Conv", x, *tensors, kernel_shape=weight.shape[2:], **attributes)

    def classifier(
        self, x: str, weight: Tensor, bias: Tensor, pool: str = "GlobalAveragePool"
    ) -> str:
        """Add a global pool and a linear layer, which give float32 logits."""
        pooled = self.add("Flatten", self.add(pool, x))
        logits = self.add("Gemm", pooled, self.constant(weight), self.constant(bias), transB=1)
        return self.cast(logits, TensorProto.FLOAT)

    def finish(
        self,
        last: str,
        given: onnx.ValueInfoProto,
        result: onnx.ValueInfoProto,
        description: Mapping[str, Any],
    ) -> onnx.ModelProto:
        """Return the model whose result is `last`, without the nodes that this does not need."""
        needed = {last}
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(_inputs(node))
        nodes = [node for node in self.nodes if needed.intersection(node.output)]
        nodes[-1].output[0] = result.name
        graph = helper.make_graph(
            nodes,
            "acatool",
            [given],
            [result],
            [constant for constant in self.constants if constant.name in needed],
        )
        proto = helper.make_model(
            graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="acatool",
            producer_version=__version__,
        )
        helper.set_model_props(proto, pack(description))
        return proto


def statistics_of(path: Path) -> Statistics:
    """Return the mean and the deviation that a file normalises with, or empty ones."""
    graph = onnx.load(path, load_external_data=False).graph
    constants = {each.name: each for each in graph.initializer}
    first = [node.input[1] for node in graph.node if node.op_type in ("Sub", "Div")][:2]
    if len(first) != 2 or not constants.keys() >= set(first):
        return (), ()
    mean, std = (numpy_helper.to_array(constants[name]).ravel().tolist() for name in first)
    return tuple(mean), tuple(std)


def _sizes(proto: onnx.ModelProto) -> dict[str, list[int]]:
    """Return the size of every tensor for one image. A side that cannot be inferred is 0."""
    one_image = deepcopy(proto)
    one_image.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    graph = onnx.shape_inference.infer_shapes(one_image, data_prop=True).graph
    sizes = defaultdict(list, {each.name: list(each.dims) for each in graph.initializer})
    for each in (*graph.input, *graph.value_info, *graph.output):
        sizes[each.name] = [side.dim_value for side in each.type.tensor_type.shape.dim]
    return sizes


def cost_of_file(proto: onnx.ModelProto) -> Cost:
    """Count a file's convolutions and linear layers for one image, with their zero channels."""
    sizes, total = _sizes(proto), Cost()
    for node in proto.graph.node:
        if node.op_type in ("Conv", "Gemm"):
            weight, *bias = (sizes[name] for name in node.input[1:])
            outputs = prod(sizes[node.output[0]][1:])
            total += Cost(prod(weight) + sum(map(prod, bias)), outputs * prod(weight[1:]))
    return total
