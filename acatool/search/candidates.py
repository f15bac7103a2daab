"""One candidate operation of a super-net on its own: its output, and its parameters.

The super-net runs the edges that leave a state side by side, and adds each operation to a running
sum in passing. So a hook on one of its modules sees neither one edge nor one operation.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from acatool.errors import UserError
from acatool.genotype.spaces import NONE
from acatool.nets.cells.mixed_op import MixedOp, StackedOp
from acatool.nets.cells.relu_conv_bn import Stacked
from acatool.nets.cells.supernet import SearchCell, SuperNet


class Output(NamedTuple):
    """What one operation on one edge of one cell puts out, before any weight is applied."""

    cell: int  # its place in the stack, from 0
    place: tuple[int, int, int]  # in a table such as α: the kind of cell, the edge, the column
    op: str
    value: Tensor  # N×C×H×W, on the searched channels


def _mixed_ops(cell: SearchCell) -> Iterator[MixedOp]:
    return (each for each in cell.modules() if isinstance(each, MixedOp))


def _outputs_of(mixed: MixedOp, x: Tensor) -> dict[tuple[int, str], Tensor]:
    """Run each operation alone with a strength of 1, and part the result by edge."""
    ones, outputs = x.new_ones(len(mixed.rows) * mixed.channels), {}
    for op, stacked in mixed.ops.items():
        together = stacked(Stacked(x, len(mixed.rows)), ones, None, None)
        for row, value in zip(mixed.rows, together.split(mixed.channels, 1), strict=True):
            outputs[row, op] = value
    return outputs


def outputs(net: SuperNet, run: Callable[[], object]) -> Iterator[Output]:
    """Run the net once, and yield the output of every candidate, cell by cell."""
    inputs: dict[Any, Tensor] = {}
    with ExitStack() as hooks:
        for cell in net.mixing:
            for mixed in _mixed_ops(cell):
                keep = mixed.register_forward_pre_hook(lambda m, x: inputs.update({m: x[0]}))
                hooks.enter_context(keep)
        run()
    for number, module in enumerate(net.cells):
        cell = cast(SearchCell, module)
        values: dict[tuple[int, str], Tensor] = {}
        for mixed in _mixed_ops(cell):
            values |= _outputs_of(mixed, inputs[mixed])
        for row, ops in enumerate(net.plan.space.cells[cell.plan.slot.kind] if values else ()):
            for column, op in enumerate(ops):
                value = (
                    torch.zeros_like(next(iter(values.values()))) if op == NONE else values[row, op]
                )
                yield Output(number, (cell.kind, row, column), op, value)


def parameters_of(
    net: SuperNet, cell: int, edge: int, op: str, *, gradients: bool
) -> dict[str, Tensor]:
    """Return views of one operation's weights, or of their gradients, by name."""
    edges = cast(SearchCell, net.cells[cell]).plan.edges if 0 <= cell < len(net.cells) else ()
    if not 0 <= edge < len(edges) or op not in [each.op for each in edges[edge].candidates]:
        raise UserError(
            f"cell {cell} has no {op} on edge {edge}. `searched.edges` and `searched.operations` "
            "list what a cell has, and a fixed reduction has nothing."
        )
    holders = (m for m in _mixed_ops(cast(SearchCell, net.cells[cell])) if edge in m.rows)
    mixed = next((each for each in holders if op in each.ops), None)
    if mixed is None:  # `none`
        return {}
    stacked, copy = cast(StackedOp, mixed.ops[op]), mixed.rows.index(edge)
    module = stacked.body.get_submodule(f"0.copies.{copy}") if stacked.is_custom else stacked.body
    found = {}
    for name, weight in module.named_parameters():
        whole = weight.grad if gradients else weight
        if whole is None:
            whole = torch.zeros_like(weight)
        found[name] = whole if stacked.is_custom else whole.unflatten(0, (stacked.copies, -1))[copy]
    return found
