"""The super-net: every candidate operation on every edge, mixed by its strength."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.genotype.model import INPUTS
from acatool.kernels.eager import channels_last, is_eager, is_untouched
from acatool.nets.cells.layers import DenseConv, DepthwiseConv
from acatool.nets.cells.mixed_op import add_weighted, mixed_ops_of
from acatool.nets.cells.relu_conv_bn import make_block
from acatool.nets.cells.target import Stack
from acatool.nets.classifier import require_buildable
from acatool.plan.network import MixedEdgePlan, MixedOpSettings, SearchCellPlan, SuperNetPlan


class MixWeights(NamedTuple):
    """The weights of a super-net's edges. The kinds of cell are normal, then any reduction."""

    strengths: Tensor  # kinds × edges × operations; or a table for each of the net's `mixing` cells
    edge_weights: Tensor | None  # kinds × edges, with edge normalisation
    auxiliary_skip: Tensor  # a scalar
    skip_dropout: Tensor | None = None  # a scalar
    by_cell: bool = False  # whether `strengths` has a table for each cell


class Mix(NamedTuple):
    """The weights of one cell's edges."""

    strengths: Tensor  # edges × operations, with any auxiliary skip and times any edge weights
    running: list[bool] | None  # in a sparse net, those that are not 0


def shuffled(groups: Sequence[Tensor]) -> Tensor:
    """Join groups of channels and interleave them, in one pass and with a channels-last result.

    Torch's own shuffle gives NCHW on CUDA, which slows all that follows.
    """
    pixels = [group.permute(0, 2, 3, 1) for group in groups]  # N×H×W×C
    return torch.stack(pixels, 4).flatten(3).permute(0, 3, 1, 2)


class _PassedOn:
    """The sum, at each node, of tensors that earlier states hand to it with no operation.

    Every earlier state has an edge to the node. So unless the edges have weights of their own,
    each node's sum goes on from the last one's.
    """

    def __init__(self, edge_weights: Mapping[tuple[int, int], Tensor] | None) -> None:
        self.edge_weights = edge_weights  # by source and node
        self.terms: dict[int, Tensor] = {}  # by source

    def at(self, node: int) -> Tensor:
        if self.edge_weights is None:
            self.terms = {node - 1: reduce(torch.add, self.terms.values())}
            return self.terms[node - 1]
        total = None
        for source, term in self.terms.items():
            total = add_weighted(total, term, self.edge_weights[source, node])
        assert total is not None
        return total


class SearchCell(nn.Module):
    """A cell in which every edge is a mixed operation."""

    def __init__(self, plan: SearchCellPlan, settings: MixedOpSettings) -> None:
        super().__init__()
        self.plan, self.settings = plan, settings
        self.inputs = nn.ModuleList(make_block(each.layers, tracked=False) for each in plan.inputs)
        leaving: dict[int, dict[int, MixedEdgePlan]] = defaultdict(dict)
        for row, edge in enumerate(plan.edges):
            leaving[edge.source][row] = edge
        # For each state, the modules of the edges that leave it.
        self.mixed_ops = nn.ModuleList(
            mixed_ops_of(edges, stacked=not settings.sparse) for edges in leaving.values()
        )

    def _split(self, state: Tensor, source: int) -> tuple[Tensor, Tensor | None]:
        """Return the searched channels, and those that bypass the operations."""
        if self.settings.partial == 1:
            return state, None
        slot, searched_channels = self.plan.slot, self.plan.searched_channels
        searched, bypass = torch.split(
            state, [searched_channels, slot.width - searched_channels], 1
        )
        if slot.stride(source) == 2:
            bypass = F.max_pool2d(bypass, 2, ceil_mode=True)
        return channels_last(searched), bypass

    @property
    def kind(self) -> int:
        """Return the index of this cell's table of α."""
        return int(self.plan.slot.reduces)

    def _edge_weights(self, weights: MixWeights) -> dict[tuple[int, int], Tensor] | None:
        if weights.edge_weights is None:
            return None
        own = weights.edge_weights[self.kind].unbind()
        return {(edge.source, edge.state): own[row] for row, edge in enumerate(self.plan.edges)}

    def _join(self, mixed: list[Tensor], bypassed: Tensor | None) -> Tensor:
        """Joining and shuffling commute with the sum over edges, so a node does each just once."""
        total = reduce(torch.add, mixed)
        if bypassed is None:
            return total
        if self.settings.shuffle:
            return shuffled([total, *bypassed.chunk(self.settings.partial - 1, 1)])
        return torch.cat([total, bypassed], 1)

    def forward(self, older: Tensor, newer: Tensor, weights: MixWeights, mix: Mix | None) -> Tensor:
        states: list[Tensor] = [self.inputs[0](older), self.inputs[1](newer)]
        if mix is None:  # a fixed block
            return states[1]
        edge_weights = self._edge_weights(weights)
        # Not an index with repeats, whose gradients CUDA would add up in a random order.
        table = mix.strengths.reshape(-1, 1).expand(-1, self.plan.searched_channels).contiguous()
        arriving: dict[int, list[Tensor]] = defaultdict(list)
        bypasses, auxiliary_skips = _PassedOn(edge_weights), _PassedOn(edge_weights)
        for source, mixed_ops in enumerate(self.mixed_ops, self.plan.edges[0].source):
            searched, bypass = self._split(states[source], source)
            for mixed_op in mixed_ops.children():
                outputs = mixed_op(searched, table, weights.skip_dropout, mix.running)
                for row, output in outputs.items():
                    arriving[self.plan.edges[row].state].append(output)
            if bypass is not None:
                bypasses.terms[source] = bypass
            if self.settings.auxiliary_skip and self.plan.slot.stride(source) == 1:
                auxiliary_skips.terms[source] = searched
            node = source + 1
            if node >= INPUTS:  # it now has all its edges (ACA eq. 2)
                mixed = arriving.pop(node)
                if auxiliary_skips.terms:
                    mixed.append(weights.auxiliary_skip * auxiliary_skips.at(node))
                states.append(self._join(mixed, bypasses.at(node) if bypasses.terms else None))
        outputs = states[-self.plan.outputs :]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


class SuperNet(Stack):
    """The net of a search, without α. It only ever trains, so it keeps no running statistics."""

    def __init__(self, plan: SuperNetPlan) -> None:
        require_buildable(plan.cost.parameters)
        cells = (SearchCell(cell, plan.settings) for cell in plan.cells)
        super().__init__(plan.skeleton, cells, tracked=False)
        self.plan = plan

    @property
    def mixing(self) -> list[SearchCell]:
        """Return the cells that have edges."""
        return [cell for cell in self.cells if isinstance(cell, SearchCell) and cell.plan.edges]

    def _mixes(self, weights: MixWeights) -> dict[nn.Module, Mix]:
        cells, strengths, edge_weights = self.mixing, weights.strengths, weights.edge_weights
        if self.plan.settings.auxiliary_skip:  # it is each edge's last candidate
            column = weights.auxiliary_skip.expand(*strengths.shape[:2], 1)
            strengths = torch.cat([strengths, column], 2)
        if edge_weights is not None:
            if weights.by_cell:
                edge_weights = torch.stack([edge_weights[cell.kind] for cell in cells])
            strengths = strengths * edge_weights[..., None]
        running = (strengths != 0).flatten(1).tolist() if self.plan.settings.sparse else None
        tables = range(len(cells)) if weights.by_cell else [cell.kind for cell in cells]
        return {
            cell: Mix(strengths[table], None if running is None else running[table])
            for cell, table in zip(cells, tables, strict=True)
        }

    def forward(self, images: Tensor, weights: MixWeights) -> Tensor:
        mixes = self._mixes(weights)
        older, newer = self.first_inputs(images)
        for cell in self.cells:
            older, newer = newer, cell(older, newer, weights, mixes.get(cell))
        logits: Tensor = self.head(newer)
        return logits


class _Cast(torch.autograd.Function):
    """Cast many tensors in one launch. The gradient of a weight that did not run stays None."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = [None if each is None else torch.empty_like(each, dtype=dtype) for each in tensors]
        sources = [each for each in tensors if each is not None]
        torch._foreach_copy_([each for each in copies if each is not None], sources)
        ctx.dtype = sources[0].dtype
        ctx.set_materialize_grads(False)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_Cast.apply(ctx.dtype, *gradients)


def _is_cast(layer: nn.Module) -> bool:
    is_dense = type(layer) is DenseConv and not layer.in_float32
    return (is_dense or type(layer) is DepthwiseConv) and is_untouched(layer)


def call_with_cast_weights(net: nn.Module, images: Tensor, *others: object) -> Tensor:
    """Return net(images, *others), with all convolution weights cast at once on a GPU.

    Autocast takes a launch for each weight, and another for its gradient. A super-net has hundreds
    of tiny ones, so these would be a fifth of a search's launches.
    """
    if images.is_cuda and torch.is_autocast_enabled("cuda") and is_eager(images):
        layers = {name: layer for name, layer in net.named_modules() if _is_cast(layer)}
        weights = (layer.weight for layer in layers.values())
        cast = _Cast.apply(torch.get_autocast_dtype("cuda"), *weights)
        named = {f"{name}.weight": weight for name, weight in zip(layers, cast, strict=True)}
        result: Tensor = torch.func.functional_call(net, named, (images, *others))
    else:
        result = net(images, *others)
    return result
