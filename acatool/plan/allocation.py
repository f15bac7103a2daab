"""Channel allocation: how much of each edge goes to its operation, and how much to a skip."""

from fractions import Fraction
from math import ceil

from acatool.errors import UserError
from acatool.genotype.model import BY_STRENGTH, Node


def shares(node: Node, allocation: str) -> list[Fraction]:
    """The part of each edge that goes to its operation.

    Exact on the decimals as written: in floats, 36 · 0.27 / 0.36 is a little over 27.
    """
    if allocation not in BY_STRENGTH:
        return [Fraction(1)] * len(node)
    strengths = [Fraction(repr(edge.strength)) for edge in node]
    whole = max(strengths) if allocation == "adaptive" else 1
    return [strength / whole for strength in strengths]


def fixed_refill(allocation: str) -> int:
    """The N of `fixed:N`, and 0 for the other allocations."""
    return int(allocation.partition(":")[2] or 0)


def allocate(node: Node, allocation: str, width: int, align: int = 1) -> list[int]:
    """The channels that each edge's operation gets, out of `width` (ACA eq. 5)."""
    refill = fixed_refill(allocation)
    if refill >= width:
        raise UserError(
            f"{allocation} leaves the operations nothing in a cell of {width} channels. "
            f"Use more than {refill} channels, or fewer skip channels."
        )
    parts = shares(node, allocation)
    return [min(ceil(part * (width - refill) / align) * align, width) for part in parts]
