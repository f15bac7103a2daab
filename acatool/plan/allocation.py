"""Channel allocation: how much of each edge goes to its operation, and how much to a skip."""

from fractions import Fraction
from math import ceil

from acatool.errors import UserError
from acatool.genotype.model import Node


def shares(node: Node) -> list[Fraction]:
    """Each edge's strength over the node's largest.

    Exact on the decimals as written: in floats, 36 · 0.27 / 0.36 is a little over 27.
    """
    strengths = [Fraction(repr(edge.strength)) for edge in node]
    return [strength / max(strengths) for strength in strengths]


def fixed_refill(allocation: str) -> int:
    """The N of `fixed:N`, and 0 for the other allocations."""
    return int(allocation.partition(":")[2] or 0)


def allocate(node: Node, allocation: str, width: int) -> list[int]:
    """The channels that each edge's operation gets, out of `width` (ACA eq. 5)."""
    if allocation == "adaptive":
        return [ceil(share * width) for share in shares(node)]
    refill = fixed_refill(allocation)
    if refill >= width:
        raise UserError(
            f"{allocation} leaves the operations nothing in a cell of {width} channels. "
            f"Use more than {refill} channels, or fewer skip channels."
        )
    return [width - refill] * len(node)
