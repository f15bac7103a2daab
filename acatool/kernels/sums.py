"""The weighted sums of an NSA stage, each as one batched product over the tensors so far.

Every example has its own weights, so an architecture for each costs no more than one for all.
On a GPU this saves nearly half of a training step's launches.
"""

from typing import Any

import torch
from torch import Tensor


def _flat(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1)  # a view, of a channels-last tensor


def _like(flat: Tensor, shape: torch.Size) -> Tensor:
    return flat.view(-1, *shape[2:], shape[1]).permute(0, 3, 1, 2)


class _Sum(torch.autograd.Function):
    """Sum i depends on sum i - 1 through the chain. So when its gradient arrives, those of all
    later sums are stored, and the newest tensor's whole gradient is one product too."""

    @staticmethod
    def forward(ctx: Any, newest: Tensor, weights: Tensor, sums: "FusedSums", row: int) -> Tensor:
        ctx.sums, ctx.row, ctx.shape = sums, row, newest.shape
        ctx.save_for_backward(weights)
        sums.tensors[:, row] = _flat(newest)
        taken = slice(row + 1)
        return _like(weights[:, row, None, taken] @ sums.tensors[:, taken], ctx.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        (weights,) = ctx.saved_tensors
        sums, row = ctx.sums, ctx.row
        if sums.gradients is None:
            sums.gradients = torch.empty_like(sums.tensors)
        sums.gradients[:, row] = _flat(gradient)
        column = weights[:, None, row:, row].contiguous()  # else the product goes image by image
        of_newest = column @ sums.gradients[:, row:]
        of_weights = None
        if ctx.needs_input_grad[1]:
            of_weights, taken = torch.zeros_like(weights), slice(row + 1)
            of_weights[:, row, None, taken] = (
                sums.gradients[:, row, None] @ sums.tensors[:, taken].mT
            )
        if row == 0:  # the graph keeps `sums` for as long as anyone holds the loss
            sums.gradients = None
        return _like(of_newest, ctx.shape), of_weights, None, None


class PlainSums:
    """The sums in torch's own operators, which autograd can follow from any point and twice."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def take(self, row: int, newest: Tensor, weights: Tensor) -> Tensor:
        """Add tensor `row`, and return sum `row` under the N×side×side `weights`."""
        self.tensors.append(newest)
        total = torch.zeros_like(newest)
        for column, tensor in enumerate(self.tensors):
            total = torch.addcmul(total, tensor, weights[:, row, column].reshape(-1, 1, 1, 1))
        return total


class FusedSums:
    """The sums as batched products, for a first-order backward pass from the last sum only."""

    def __init__(self, first: Tensor, side: int) -> None:
        """For `side` tensors in the shape of the `first`."""
        self.tensors = first.new_empty(len(first), side, first[0].numel())
        self.gradients: Tensor | None = None

    def take(self, row: int, newest: Tensor, weights: Tensor) -> Tensor:
        """Add tensor `row`, and return sum `row` under the N×side×side `weights`."""
        result: Tensor = _Sum.apply(newest, weights, self, row)
        return result
