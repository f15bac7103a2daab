"""Faults that would otherwise show only after a search, when its genotype is built."""

from collections.abc import Iterable
from itertools import product

from acatool.config.search import SearchRecipe
from acatool.errors import UserError
from acatool.genotype.model import BY_STRENGTH, INPUTS
from acatool.nets.cells.custom import OWN_OPERATIONS, require_saved_whole, why_not_exportable
from acatool.plan.layers import block
from acatool.plan.network import make_plan
from acatool.plan.operations import fixed_refill, operation
from acatool.plan.shape import Shape


def try_own_operations(recipe: SearchRecipe, shape: Shape, allocation: str) -> None:
    """At every width that the allocation could give them."""
    ops = [op for op in OWN_OPERATIONS if op in recipe.operations]
    require_saved_whole(ops)
    slots = dict.fromkeys(make_plan(recipe.stand_in(), shape).skeleton.slots) if ops else ()
    for op, slot, source in product(ops, slots, (0, INPUTS)):
        widths: Iterable[int] = [slot.width - fixed_refill(allocation)]
        if allocation in BY_STRENGTH:
            widths = (*range(shape.align, slot.width, shape.align), slot.width)
        for width in widths:
            try:
                block(
                    operation(op, width, slot.stride(source)),
                    slot.size(source).with_channels(width),
                )
            except UserError as error:
                raise UserError(f"{error} With --align N, widths are multiples of N.") from error


def require_exportable(recipe: SearchRecipe) -> None:
    if cause := why_not_exportable(recipe.operations):
        raise UserError(f"{cause} This run needs an ONNX file; `search` and `train` alone do not.")
