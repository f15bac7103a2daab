"""An NSA ensemble as ONNX. Its architectures share one copy of the weights."""

import math
from functools import cache

import onnx
import torch
from onnx import TensorProto
from torch import Tensor

from acatool.deploy.graph import Graph, folded
from acatool.stochastic.ensemble import Ensemble
from acatool.stochastic.models import StochasticModel
from acatool.stochastic.network import Choice, StochasticNet, Unit


class _Emitter:
    def __init__(self, net: StochasticNet, precision: str) -> None:
        self.net, self.graph = net, Graph(precision)
        self.images = self.graph.normalised_input(net.mean, net.std)
        self.shared, self.scalar = cache(self._shared), cache(self._scalar)
        self.classifier = [self.graph.constant(p) for p in net.classifier.parameters()]

    def _shared(self, unit: Unit) -> tuple[str, str]:
        """The convolution, with as much of the batch norm as all architectures have in common."""
        norm, ones = unit.norm, torch.ones(unit.conv.out_channels)
        gain, shift = folded(norm, *((norm.weight, norm.bias) if norm.affine else (ones, 0 * ones)))
        weight = unit.conv.weight * gain.view(-1, 1, 1, 1)
        return self.graph.constant(weight), self.graph.constant(shift)

    def _scalar(self, value: float) -> str:
        return self.graph.constant(torch.tensor(value))

    def unit(self, unit: Unit, x: str, index: Tensor | None) -> str:
        graph, conv = self.graph, unit.conv
        x = graph.add("Conv", x, *self.shared(unit), strides=conv.stride, pads=2 * conv.padding)
        if unit.norm.affine:
            return x
        scale, shift = (graph.constant(t[index].view(-1, 1, 1)) for t in (unit.scale, unit.shift))
        return graph.add("Add", graph.add("Mul", x, scale), shift)

    def weighted_sum(self, tensors: list[str], weights: list[float]) -> str:
        """Terms of equal weight (all, unless gates were learned) are added first."""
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
            tensors = [self.unit(stage.entry, x, choice.index)]
            rows = stage.edge_weights(choice.links[:, number], choice.index)[0].tolist()
            for row, node in zip(rows, [*stage.nodes, None], strict=True):
                x = graph.add("Relu", self.weighted_sum(tensors, row))
                if isinstance(node, Unit):
                    tensors.append(self.unit(node, x, choice.index))
        pooled = graph.add("Flatten", graph.add("GlobalAveragePool", x))
        logits = graph.add("Gemm", pooled, *self.classifier, transB=1)
        return graph.add("LogSoftmax", graph.cast(logits, TensorProto.FLOAT), axis=1)


@torch.no_grad()
def ensemble_to_onnx(model: StochasticModel, ensemble: Ensemble, precision: str) -> onnx.ModelProto:
    emitter, shape = _Emitter(model.net, precision), model.net.shape
    graph, members = emitter.graph, list(map(emitter.log_probabilities, ensemble.choices))
    logits = members[0]
    if len(members) > 1:
        first_axis = graph.constant([0])
        stacked = graph.add(
            "Concat", *(graph.add("Unsqueeze", m, first_axis) for m in members), axis=0
        )
        total = graph.add("ReduceLogSumExp", stacked, axes=[0], keepdims=0)
        count = graph.constant(torch.tensor(math.log(len(members))), TensorProto.FLOAT)
        logits = graph.add("Sub", total, count)
    return graph.finish(logits, shape.input, shape.classes, model.description())
