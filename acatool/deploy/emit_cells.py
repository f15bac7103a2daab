"""A target net as an ONNX graph, with each batch norm folded into the convolution before it.

onnxruntime keeps a CPU net in a blocked layout only while widths are round and nothing is
sliced. So in a padded file every tensor gets channels that have zero weights, an operation
reads its share of a state in place, and its refill is added instead of joined. The function is
the same. Unpadded, the file holds just the net's own weights, and computes just its multiply-adds.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn

from acatool.deploy.graph import Affine, Graph, folded
from acatool.deploy.padding import BLOCK, is_padded_by_default
from acatool.nets.cells.custom import CustomOp, traced
from acatool.nets.cells.layers import (
    MAXIMUM_SCALE,
    Branches,
    DepthwiseConv,
    Excite,
    Filler,
    Halve,
    HalveByMean,
    LinearHead,
    OffsetConvs,
)
from acatool.nets.cells.target import TargetCell, TargetEdge, TargetNet
from acatool.plan.shape import COMPACT

# Convolutions of whole quartets onnxruntime pads by itself, and only to the processor's own
# block. Its pools take none but whole blocks.
QUARTET = 4
POOLS = (nn.MaxPool2d, nn.AvgPool2d)


class ChannelMap(NamedTuple):
    """Where a tensor's true channels lie among all that it has."""

    places: Tensor
    width: int

    def part(self, start: int, end: int | None = None) -> "ChannelMap":
        return ChannelMap(self.places[start:end], self.width)

    def spread(self, values: Tensor, dim: int = 0) -> Tensor:
        size = (*values.shape[:dim], self.width, *values.shape[dim + 1 :])
        return values.new_zeros(size).index_copy_(dim, self.places, values)


class Features(NamedTuple):
    """A tensor of the graph."""

    name: str
    channels: ChannelMap


def _sliding(conv: nn.Conv2d) -> dict[str, Any]:
    return {"strides": conv.stride, "pads": [*conv.padding] * 2, "dilations": conv.dilation}


def _example_inputs(net: TargetNet) -> dict[nn.Module, Tensor]:
    """Return an input for each of the user's operations, with which to trace it."""
    examples: dict[nn.Module, Tensor] = {}

    def keep(op: nn.Module, inputs: Any) -> None:
        examples[op] = inputs[0].contiguous()

    hooks = [op.register_forward_pre_hook(keep) for op in net.modules() if isinstance(op, CustomOp)]
    if hooks:
        net(torch.zeros(2, *net.shape.input))
    for hook in hooks:
        hook.remove()
    return examples


class _Emitter:
    def __init__(self, graph: Graph, net: TargetNet) -> None:
        self.graph = graph
        self.padded = is_padded_by_default(net.shape) if graph.padded is None else graph.padded
        self.slices_blocks = net.shape.layout == COMPACT  # its dense convolutions gain from that
        self.examples = _example_inputs(net)
        has_pools = any(isinstance(module, POOLS) for module in net.cells.modules())
        self.step = BLOCK if has_pools or self.slices_blocks else QUARTET

    def fresh_map(self, channels: int) -> ChannelMap:
        padded_width = max(BLOCK, channels + -channels % self.step)
        return ChannelMap(torch.arange(channels), padded_width if self.padded else channels)

    def apply(self, op: str, x: Features, *others: Features, **attributes: Any) -> Features:
        return x._replace(name=self.graph.add(op, x.name, *(o.name for o in others), **attributes))

    def total(self, parts: Sequence[Features]) -> Features:
        return reduce(lambda left, right: self.apply("Add", left, right), parts)

    def joined(self, parts: Sequence[Features]) -> Features:
        if len(parts) == 1:
            return parts[0]
        places, width = [], 0
        for part in parts:
            places.append(part.channels.places + width)
            width += part.channels.width
        return Features(
            self.apply("Concat", *parts, axis=1).name, ChannelMap(torch.cat(places), width)
        )

    def dense(
        self,
        x: Features,
        conv: nn.Conv2d,
        affine: Affine | None,
        into: ChannelMap | None,
        **changes: Any,
    ) -> Features:
        weight, bias = conv.weight, conv.bias
        if affine:
            weight, bias = weight * affine[0].view(-1, 1, 1, 1), affine[1]
        into = into or self.fresh_map(len(weight))
        weight = into.spread(x.channels.spread(weight, 1))
        bias = None if bias is None else into.spread(bias)
        return Features(self.graph.conv(x.name, weight, bias, **_sliding(conv) | changes), into)

    def depthwise(self, x: Features, weight: Tensor, **sliding: Any) -> Features:
        """Add a depthwise convolution. A single filter in `weight` serves all channels."""
        filters = x.channels.spread(weight.expand(len(x.channels.places), -1, -1, -1))
        return x._replace(name=self.graph.conv(x.name, filters, group=x.channels.width, **sliding))

    def odd_pixels(self, x: Features) -> Features:
        if self.padded:  # a filter that picks them keeps the blocked layout
            corner = torch.tensor([[[[0.0, 0], [0, 1]]]])
            return self.depthwise(x, corner, strides=[2, 2], pads=[0, 0, 1, 1])
        longer = self.graph.add("Pad", x.name, self.graph.constant([0, 0, 0, 0, 0, 0, 1, 1]))
        return x._replace(name=self.graph.slice(longer, [2, 3], 1, step=2))

    def offset_convs(
        self, x: Features, module: OffsetConvs, affine: Affine, into: ChannelMap | None
    ) -> Features:
        into = into or self.fresh_map(len(affine[0]))
        halves, start = [], 0
        for shifted, conv in enumerate(module.convs):
            assert isinstance(conv, nn.Conv2d)
            end = start + conv.out_channels
            own = affine[0][start:end], affine[1][start:end]
            place = into.part(start, end) if self.padded else None
            start = end
            if shifted:
                halves.append(self.dense(self.odd_pixels(x), conv, own, place))
            else:
                halves.append(self.dense(x, conv, own, place, strides=[2, 2]))
        return self.total(halves)._replace(channels=into) if self.padded else self.joined(halves)

    def halved(self, x: Features, pool: str = "MaxPool") -> Features:
        return self.apply(pool, x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)

    def transition(self, x: Features, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Features:
        """Fold a batch norm back through a max pool, which only a positive scale passes."""
        scale, shift = folded(norm, norm.weight, norm.bias)
        signs = torch.where(scale < 0, -1.0, 1.0)
        x = self.halved(self.dense(x, conv, (signs * scale, signs * shift), None))
        if (signs > 0).all():
            return x
        if self.padded:
            return self.depthwise(x, signs.view(-1, 1, 1, 1))
        return self.apply("Mul", x, x._replace(name=self.graph.constant(signs.view(-1, 1, 1))))

    def filler(self, x: Features, module: Filler) -> Features:
        graph = self.graph
        size = graph.add("Shape", graph.slice(x.name, [2, 3], 0, step=module.stride))
        zeros = graph.add("ConstantOfShape", size)
        fill = graph.add("RandomNormalLike", zeros) if module.noisy else zeros
        return x._replace(name=graph.cast(fill, graph.real))

    def custom(self, x: Features, op: CustomOp, into: ChannelMap | None) -> Features:
        """Add a user's operation. It gets only the true channels, and its output is padded."""
        graph, count = self.graph, len(x.channels.places)
        given = x.name
        if x.channels.width > count:
            given = graph.add("Gather", given, graph.constant(x.channels.places.tolist()), axis=1)
        (module,) = op.copies
        content = traced(op.name, module, self.examples[op])
        result = graph.splice(given, onnx.load_from_string(content).graph)
        into = into or self.fresh_map(count)
        if into.width > count:
            with_zeros = graph.add("Pad", result, graph.constant([0, 1, 0, 0, 0, 0, 0, 0]))
            sources = into.spread(1 + torch.arange(count))
            result = graph.add("Gather", with_zeros, graph.constant(sources.tolist()), axis=1)
        return Features(result, into)

    def head(self, x: Features, module: LinearHead) -> Features:
        weight, pool = x.channels.spread(module.linear.weight, 1), "GlobalAveragePool"
        norm = module.norm
        if norm is not None:  # no convolution is before it, to fold it into
            scale, shift = (
                x._replace(name=self.graph.constant(x.channels.spread(values).view(-1, 1, 1)))
                for values in folded(norm, norm.weight, norm.bias)
            )
            x = self.apply("Relu", self.apply("Add", self.apply("Mul", x, scale), shift))
        if module.by_maximum:
            x, weight, pool = self.apply("Relu", x), MAXIMUM_SCALE * weight, "GlobalMaxPool"
        return x._replace(name=self.graph.classifier(x.name, weight, module.linear.bias, pool))

    def layers(self, x: Features, layers: nn.Module, into: ChannelMap | None = None) -> Features:
        """Add a block's layers. `into` is where the last batch norm's channels go."""
        modules = list(layers.children())
        with_ends = [None, *modules, None, None]
        for index in range(len(modules)):
            before, module, after, beyond = with_ends[index : index + 4]
            norm = after if isinstance(after, nn.BatchNorm2d) else None
            affine = folded(norm, norm.weight, norm.bias) if norm else None
            place = into if after is modules[-1] else None
            match module:
                case nn.BatchNorm2d():
                    pass
                case nn.ReLU():
                    x = self.apply("Relu", x)
                case DepthwiseConv():
                    x = self.depthwise(x, module.weight, **_sliding(module))
                case nn.Conv2d() if isinstance(beyond, nn.BatchNorm2d) and isinstance(after, Halve):
                    x = self.transition(x, module, beyond)
                case Halve():
                    x = x if isinstance(before, nn.Conv2d) else self.halved(x)
                case nn.Conv2d():
                    x = self.dense(x, module, affine, place)
                case OffsetConvs() if affine:
                    x = self.offset_convs(x, module, affine, place)
                case HalveByMean():
                    x = self.halved(x, "AveragePool")
                case Branches():
                    x = self.total([self.layers(x, branch) for branch in module.branches])
                case nn.MaxPool2d() | nn.AvgPool2d():
                    op = "MaxPool" if isinstance(module, nn.MaxPool2d) else "AveragePool"
                    strides = [module.stride] * 2
                    x = self.apply(op, x, kernel_shape=[3, 3], strides=strides, pads=[1] * 4)
                case Filler():
                    x = self.filler(x, module)
                case CustomOp():
                    x = self.custom(x, module, into)
                case Excite():
                    means = self.apply("GlobalAveragePool", x)
                    hidden = self.apply("Relu", self.dense(means, module.squeeze, None, None))
                    gates = self.dense(hidden, module.expand, None, x.channels)
                    x = self.apply("Mul", x, self.apply("Sigmoid", gates))
                case LinearHead():
                    x = self.head(x, module)
                case _:
                    raise NotImplementedError(f"no ONNX form for {module}")
        return x

    def edge(self, x: Features, edge: TargetEdge) -> list[Features]:
        """Return the terms that the edge adds to its node."""
        if edge.refill is None:
            return [self.layers(x, edge.op)]
        given, terms = edge.widths[0], []
        whole_blocks = given % BLOCK == 0 and x.channels.width == sum(edge.widths)
        sliced = not self.padded or (self.slices_blocks and whole_blocks)
        for layers, span in ((edge.op, (0, given)), (edge.refill, (given, sum(edge.widths)))):
            if sliced:
                part = Features(
                    self.graph.slice(x.name, [1], *span), self.fresh_map(span[1] - span[0])
                )
                terms.append(self.layers(part, layers))
                continue
            place = x.channels.part(*span)
            term = self.layers(x._replace(channels=place), layers, place)
            if not list(layers.parameters()):  # no weights have zeroed the other channels
                term = self.depthwise(term, torch.ones(1, 1, 1, 1))
            terms.append(term._replace(channels=x.channels))
        return [self.joined(terms)] if sliced else terms

    def cell(self, older: Features, newer: Features, cell: TargetCell) -> Features:
        states = [self.layers(older, cell.inputs[0]), self.layers(newer, cell.inputs[1])]
        for node in cell.edges_by_node():
            terms = []
            for edge in node:
                start = len(self.graph.nodes)
                terms += self.edge(states[edge.source], edge)
                self.graph.spans[edge] = range(start, len(self.graph.nodes))
            states.append(self.total(terms))
        return self.layers(self.joined([states[state] for state in cell.concat]), cell.gate)


def emit_cells(net: TargetNet, graph: Graph) -> str:
    """Add a genotype's net to the graph, and return the name of its logits."""
    emitter = _Emitter(graph, net)
    colours = net.shape.input.channels
    unpadded = ChannelMap(torch.arange(colours), colours)
    images = Features(graph.normalised_input(net.mean, net.std), unpadded)
    older = emitter.layers(images, net.stems[0])
    newer = emitter.layers(older, net.stems[1])
    for cell in net.cells:
        assert isinstance(cell, TargetCell)
        older, newer = newer, emitter.cell(older, newer, cell)
    return emitter.layers(newer, net.head).name
