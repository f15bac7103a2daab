"""DARTS's mixed operation, for several edges at once.

The edges that leave one state all read the same tensor. So an operation that E of them hold runs
once, E times as wide, with each edge's weights in its own block of channels:

                         to node 2   to node 3   to node 4
                        ┌───────────┬───────────┬───────────┐
      ┌─ sep_conv_3x3 → │ C         │ C         │ C         │ × its strength on each edge
      │                 ├───────────┼───────────┼───────────┤
x ────┼─ dil_conv_3x3 → │ C         │ C         │ C         │ × its strength on each edge
(C)   │                 ├───────────┼───────────┼───────────┤
      └─ max_pool_3x3 → │ C         │ the same  │ the same  │ × its strength on each edge
                        └─────┬─────┴─────┬─────┴─────┬─────┘
                              Σ           Σ           Σ       one output for each edge

Convolutions are grouped by edge and batch norm is per channel, so the edges never mix. A strength
is a scale on its edge's channels, which the last batch norm applies in passing. An operation
without weights runs once, and `none` never. A sparse super-net does not stack, so that each edge
can skip its operations of weight 0.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from acatool.genotype.spaces import NONE, SKIP
from acatool.kernels import cpu
from acatool.kernels.eager import channels_last, is_untouched
from acatool.kernels.weightless import OPS, mix_weightless
from acatool.nets.cells.relu_conv_bn import (
    Epilogue,
    ReLUConvBN,
    Stacked,
    chain_of,
    make_block,
    repeated,
    run_chains,
)
from acatool.plan.layers import Custom, Filler, Norm, Pool
from acatool.plan.network import AUXILIARY_SKIP, CandidateOp, MixedEdgePlan

Edges = Mapping[int, MixedEdgePlan]  # by their row of α


def add_weighted(total: Tensor | None, x: Tensor, weights: Tensor) -> Tensor:
    """Return total + weights · x, with one weight for each channel or for all.

    The weights stay float32 under autocast. In bfloat16 a search's first strengths are all equal.
    """
    weights = weights.view(-1, 1, 1)
    weighted = x * weights if total is None else torch.addcmul(total, x, weights)
    return weighted.to(x.dtype)


def _weightless_kind(candidate: CandidateOp) -> str | None:
    """Return the weightless operator's name for the candidate, if it can compute it."""
    match candidate.searched.layers:
        case ():
            return "skip"
        case (Pool(kind),) | (Pool(kind), Norm(affine=False)):
            return "maximum" if kind == "max" else "average"
    return None


class StackedOp(nn.Module):
    """One candidate operation, on `copies` edges side by side."""

    def __init__(self, candidate: CandidateOp, copies: int) -> None:
        super().__init__()
        layers = candidate.searched.layers
        self.copies = copies
        self.is_identity_skip = candidate.op == SKIP and not layers
        self.is_noise = any(isinstance(layer, Filler) for layer in layers)
        self.is_custom = any(isinstance(layer, Custom) for layer in layers)
        self.weightless_kind = _weightless_kind(candidate)
        has_weights = self.is_custom or candidate.searched.cost.parameters > 0
        self.body = make_block(layers, copies=copies if has_weights else 1, tracked=False)

    def forward(
        self, state: Stacked, strengths: Tensor, skip_dropout: Tensor | None, total: Tensor | None
    ) -> Tensor:
        """Add the edges' outputs to the `total`. There is a strength for each output channel."""
        x = state.x
        if isinstance(self.body, ReLUConvBN):
            y: Tensor = self.body(x, Epilogue(scale=strengths, onto=total), state)
            return y
        if self.is_custom:
            y = self.body(x)
        elif self.is_noise:  # each edge draws its own
            y = self.body(repeated(x, self.copies))
        else:  # without weights, one result serves all edges
            y = repeated(self.body(x), self.copies)
        if self.is_identity_skip and skip_dropout is not None:
            kept = torch.rand_like(y, dtype=strengths.dtype) >= skip_dropout
            y = y * kept
            strengths = strengths / (1 - skip_dropout)
        return add_weighted(total, y, strengths)


def _weightless_at_once(
    x: Tensor, strengths: Mapping[StackedOp, Tensor], stride: int, *, drops: bool
) -> tuple[Tensor | None, Collection[StackedOp]]:
    """Return the sum of the skip and the pools from one pass, and the operations in it."""
    by_kind = {
        op.weightless_kind: op
        for op in strengths
        if op.weightless_kind
        and not (drops and op.is_identity_skip)
        and all(map(is_untouched, op.modules()))
    }
    if not by_kind.keys() - {"skip"}:  # a skip alone is one of torch's operators
        return None, ()
    # A space gives a batch norm to both of its pools, or to neither.
    layers = (layer for op in by_kind.values() for layer in op.body)
    eps = next((layer.eps for layer in layers if isinstance(layer, nn.BatchNorm2d)), None)
    own = [strengths[by_kind[kind]] if kind in by_kind else None for kind in OPS]
    total = mix_weightless(x, own, stride, eps)
    return total, () if total is None else by_kind.values()


def _convolutions_at_once(
    x: Tensor, strengths: Mapping[StackedOp, Tensor], onto: Tensor | None
) -> tuple[Tensor | None, Collection[StackedOp]]:
    """Return `onto` plus the convolutions from one call, and the operations in it."""
    chains = {}
    for op, own in strengths.items():
        if type(op.body) is ReLUConvBN and is_untouched(op) and is_untouched(op.body):
            chain = chain_of(op.body, op.body.copies, own)
            if chain:
                chains[op] = chain
    total = run_chains(x, chains.values(), onto)
    return (onto, ()) if total is None else (total, chains)


class MixedOp(nn.Module):
    """Σ strength · op(x) over some operations (ACA eq. 1), for each of the edges that hold them."""

    positions: Tensor

    def __init__(self, edges: Edges, ops: Sequence[str]) -> None:
        super().__init__()
        self.rows = tuple(edges)
        first = edges[self.rows[0]]
        self.channels, self.stride = first.candidates[0].searched.input.channels, first.stride
        candidates = {candidate.op: candidate for candidate in first.candidates}
        self.ops = nn.ModuleDict({op: StackedOp(candidates[op], len(edges)) for op in ops})
        # operations × edges: where each strength is in the flattened table
        self.by_edge = [[_position(row, edge, op) for row, edge in edges.items()] for op in ops]
        self.register_buffer("positions", torch.tensor(self.by_edge), persistent=False)

    def forward(
        self,
        x: Tensor,
        table: Tensor,
        skip_dropout: Tensor | None,
        running: Sequence[bool] | None = None,
    ) -> dict[int, Tensor]:
        """Return each edge's output, by its row of α.

        The `table` has a row for each entry of α, which holds its strength once for each channel.
        `running` tells for each entry whether to compute it.
        """
        by_op = table.index_select(0, self.positions.flatten()).view(len(self.ops), -1).unbind()
        ops = cast(Iterable[StackedOp], self.ops.values())
        left = {
            op: own_strengths
            for op, own_strengths, places in zip(ops, by_op, self.by_edge, strict=True)
            if running is None or any(running[place] for place in places)
        }
        total, done = None, set[StackedOp]()
        if cpu.is_available(x):
            drops = skip_dropout is not None
            total, weightless = _weightless_at_once(x, left, self.stride, drops=drops)
            total, convolutions = _convolutions_at_once(x, left, total)
            done = {*weightless, *convolutions}
        state = Stacked(x, len(self.rows))
        for op, own_strengths in left.items():
            if op not in done:
                total = op(state, own_strengths, skip_dropout, total)
        if total is None:  # zeros that autograd can still follow back to α
            height, width = x[0, 0, :: self.stride, :: self.stride].shape
            zeros = x.new_zeros(len(x), len(by_op[0]), height, width)
            total = add_weighted(None, channels_last(zeros), by_op[0])
        if len(self.rows) == 1:  # the backward pass of a split would copy it
            return {self.rows[0]: total}
        return dict(zip(self.rows, torch.split(total, self.channels, 1), strict=True))


def _position(row: int, edge: MixedEdgePlan, op: str) -> int:
    ops = [candidate.op for candidate in edge.candidates]
    return row * len(ops) + ops.index(op)


def _stack_edges(edges: Edges) -> list[tuple[Edges, list[str]]]:
    """Group the operations that exactly the same edges hold.

    There is just one group unless the edges have different candidates, as in S1.
    """
    rows_holding: dict[str, list[int]] = defaultdict(list)
    for row, edge in edges.items():
        for candidate in edge.candidates:
            if candidate.op != NONE:  # it takes its share of the softmax and adds nothing
                rows_holding[candidate.op].append(row)
    ops_held_by: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for op, rows in rows_holding.items():
        ops_held_by[tuple(rows)].append(op)
    return [({row: edges[row] for row in held}, ops) for held, ops in ops_held_by.items()]


def mixed_ops_of(edges: Edges, *, stacked: bool) -> nn.ModuleDict:
    """Return the modules of the edges that leave one state. Their keys are in stored names."""
    groups = [edges] if stacked else [{row: edge} for row, edge in edges.items()]
    stacks = (stack for group in groups for stack in _stack_edges(group))
    keeps_size = all(edge.stride == 1 for edge in edges.values())
    mixed_ops = nn.ModuleDict()
    for number, (stacked_edges, ops) in enumerate(stacks):
        if keeps_size and AUXILIARY_SKIP in ops:  # then it is just x, which the cell adds
            ops.remove(AUXILIARY_SKIP)
        if ops:
            mixed_ops[str(number)] = MixedOp(stacked_edges, ops)
    return mixed_ops
