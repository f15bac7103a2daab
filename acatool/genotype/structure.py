"""What a cell's graph and operations say about it, at any size."""

from acatool.genotype.model import INPUTS, Cell, Genotype
from acatool.genotype.spaces import PARAMETER_FREE, SKIP


def share_of(cell: Cell, ops: tuple[str, ...]) -> float:
    chosen = [edge.op in ops for _, edge in cell.edges()]
    return sum(chosen) / len(chosen)


def skip_share(cell: Cell) -> float:
    return share_of(cell, (SKIP,))


def depth(cell: Cell) -> int:
    """The edges on the longest path from an input to the output, the last arrow included."""
    longest = [0] * INPUTS
    for node in cell.nodes:
        longest.append(1 + max(longest[edge.source] for edge in node))
    return 1 + max(longest[state] for state in cell.concat)


def width(cell: Cell) -> float:
    """How many nodes read the cell's inputs. A node counts by the share of its edges that do."""
    return sum(sum(edge.source < INPUTS for edge in node) / len(node) for node in cell.nodes)


def unused_states(cell: Cell) -> list[int]:
    """The nodes from which no path leads to the output."""
    used = set(cell.concat)
    for state, edge in reversed(list(cell.edges())):
        if state in used:
            used.add(edge.source)
    return [state for state in cell.states if state not in used]


def collapse_warning(genotype: Genotype) -> str | None:
    """A search has collapsed when most of the normal cell has nothing left to learn.
    NAS-Bench-201 keeps every edge, and its residual block has only two of six that learn."""
    ops = [edge.op for _, edge in genotype.normal.edges()]
    free = sum(op in PARAMETER_FREE for op in ops)
    if free <= (4 if genotype.is_nb201 else len(ops) // 2):
        return None
    return (
        f"{free} of the normal cell's {len(ops)} edges have no parameters, "
        "which is the mark of a collapsed search."
    )
