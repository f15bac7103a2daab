"""What a cell's graph and operations say about it, at any size."""

from acatool.genotype.model import Cell, Genotype
from acatool.genotype.spaces import PARAMETER_FREE, SKIP


def share_of(cell: Cell, ops: tuple[str, ...]) -> float:
    chosen = [edge.op in ops for _, edge in cell.edges()]
    return sum(chosen) / len(chosen)


def skip_share(cell: Cell) -> float:
    return share_of(cell, (SKIP,))


def collapse_warning(genotype: Genotype) -> str | None:
    """A search has collapsed when most of the normal cell has nothing left to learn."""
    ops = [edge.op for _, edge in genotype.normal.edges()]
    free = sum(op in PARAMETER_FREE for op in ops)
    if 2 * free <= len(ops):
        return None
    return (
        f"{free} of the normal cell's {len(ops)} edges have no parameters, "
        "which is the mark of a collapsed search."
    )
