"""What an ONNX file computes for one image, counted from its nodes."""

from collections import defaultdict
from copy import deepcopy
from math import prod

import onnx

from acatool.plan.layers import Cost


def _sizes(proto: onnx.ModelProto) -> dict[str, list[int]]:
    """Of every tensor. A side that cannot be inferred is 0."""
    one_image = deepcopy(proto)
    one_image.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    graph = onnx.shape_inference.infer_shapes(one_image, data_prop=True).graph
    sizes = defaultdict(list, {each.name: list(each.dims) for each in graph.initializer})
    for each in (*graph.input, *graph.value_info, *graph.output):
        sizes[each.name] = [side.dim_value for side in each.type.tensor_type.shape.dim]
    return sizes


def cost_of_file(proto: onnx.ModelProto) -> Cost:
    """As a plan counts: convolutions and linear layers, here with their zero channels."""
    sizes, total = _sizes(proto), Cost()
    for node in proto.graph.node:
        if node.op_type in ("Conv", "Gemm"):
            weight, *bias = (sizes[name] for name in node.input[1:])
            outputs = prod(sizes[node.output[0]][1:])
            total += Cost(prod(weight) + sum(map(prod, bias)), outputs * prod(weight[1:]))
    return total
