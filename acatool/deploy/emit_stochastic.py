"""An NSA ensemble as ONNX. Its architectures share one copy of the weights."""

import math
from functools import cache

import torch
from onnx import TensorProto
from torch import Tensor

from acatool.deploy.graph import Graph, folded
from acatool.nets.nsa.ensemble import Ensemble
from acatool.nets.nsa.network import Choice, ConvBN, StochasticNet


class _Emitter:
    def __init__(self, net: StochasticNet, graph: Graph) -> None:
        self.net, self.graph = net, graph
        self.images = self.graph.normalised_input(net.mean, net.std)
        self.shared, self.scalar = cache(self._shared), cache(self._scalar)
        self.classifier = [self.graph.constant(p) for p in net.classifier.parameters()]

    def _shared(self, layer: ConvBN) -> tuple[str, str]:
        """Add the weight and bias, with the part of the batch norm that all members share."""
        norm, ones = layer.norm, torch.ones(layer.conv.out_channels)
        own_scale, own_shift = (norm.weight, norm.bias) if norm.affine else (ones, 0 * ones)
        gain, shift = folded(norm, own_scale, own_shift)
        weight = layer.conv.weight * gain.view(-1, 1, 1, 1)
        return self.graph.constant(weight), self.graph.constant(shift)

    def _scalar(self, value: float) -> str:
        return self.graph.constant(torch.tensor(value))

    def layer(self, layer: ConvBN, x: str, index: Tensor | None) -> str:
        graph, conv = self.graph, layer.conv
        sliding = {
            "kernel_shape": conv.kernel_size,
            "strides": conv.stride,
            "pads": 2 * conv.padding,
        }
        x = graph.add("Conv", x, *self.shared(layer), **sliding)
        if layer.norm.affine:
            return x
        scale, shift = (graph.constant(t[index].view(-1, 1, 1)) for t in (layer.scale, layer.shift))
        return graph.add("Add", graph.add("Mul", x, scale), shift)

    def weighted_sum(self, tensors: list[str], weights: list[float]) -> str:
        """Add a sum. Terms of equal weight (all, without learned gates) are added first."""
        terms = []
        for weight in dict.fromkeys(filter(None, weights)):
            alike = [x for x, own in zip(tensors, weights, strict=False) if own == weight]
            term = self.graph.add("Sum", *alike) if len(alike) > 1 else alike[0]
            terms.append(term if weight == 1 else self.graph.add("Mul", term, self.scalar(weight)))
        return self.graph.add("Sum", *terms) if len(terms) > 1 else terms[0]

    def log_probabilities(self, choice: Choice) -> str:
        graph, x = self.graph, self.images
        for number, stage in enumerate(self.net.stages):
            if number:
                x = graph.add("AveragePool", x, kernel_shape=(2, 2), strides=(2, 2), ceil_mode=1)
            tensors = [self.layer(stage.entry, x, choice.index)]
            rows = stage.edge_weights(choice.links[:, number], choice.index)[0].tolist()
            for row, node in zip(rows, [*stage.nodes, None], strict=True):
                x = graph.add("Relu", self.weighted_sum(tensors, row))
                if isinstance(node, ConvBN):
                    tensors.append(self.layer(node, x, choice.index))
        pooled = graph.add("Flatten", graph.add("GlobalAveragePool", x))
        logits = graph.add("Gemm", pooled, *self.classifier, transB=1)
        return graph.add("LogSoftmax", graph.cast(logits, TensorProto.FLOAT), axis=1)


def emit_ensemble(ensemble: Ensemble, graph: Graph) -> str:
    """Add an NSA ensemble to the graph, and return the name of its logits."""
    emitter = _Emitter(ensemble.net, graph)
    members = [emitter.log_probabilities(choice) for choice in ensemble.choices]
    if len(members) == 1:
        return members[0]
    second_axis = graph.constant([1])  # OpenCV takes the first for the batch's
    rows = [graph.add("Unsqueeze", member, second_axis) for member in members]
    total = graph.add("ReduceLogSumExp", graph.add("Concat", *rows, axis=1), axes=[1])
    count = graph.constant(torch.tensor(math.log(len(members))), TensorProto.FLOAT)
    return graph.add("Sub", graph.add("Flatten", total), count)  # OpenCV ignores keepdims=0
