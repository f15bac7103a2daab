"""Search spaces: which operations each edge of a cell may choose from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from acatool.errors import UserError, how_to_supply, require_whole, unknown
from acatool.genotype.model import INPUTS, NB201

MAX_SPACE_NODES = 16
NSA_STAGES, NSA_NODES = 3, 8  # of NSA's space, which holds wirings and no cells

NONE, SKIP, NOISE = "none", "skip_connect", "noise"
MAX_POOL, AVG_POOL = "max_pool_3x3", "avg_pool_3x3"
SEP_3, SEP_5, DIL_3, DIL_5 = "sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"
POOLS = (MAX_POOL, AVG_POOL)
CONVOLUTIONS = (SEP_3, SEP_5, DIL_3, DIL_5)
PARAMETER_FREE = (NONE, SKIP, NOISE, *POOLS)
DARTS_OPERATIONS = (NONE, *POOLS, SKIP, *CONVOLUTIONS)
DENSE_OPERATIONS = ("conv_3x3", "conv_1x1", "conv_3x1_1x3", "inverted_bottleneck")
BUILT_IN_OPERATIONS = (*DARTS_OPERATIONS, "sep_conv_7x7", "conv_7x1_1x7", NOISE, *DENSE_OPERATIONS)
OPERATIONS = list(BUILT_IN_OPERATIONS)  # and then those that the user registers

SPACES = {
    "s": DARTS_OPERATIONS,
    "s2": (SKIP, SEP_3),
    "s3": (NONE, SKIP, SEP_3),
    "s4": (NOISE, SEP_3),
    "s5": (NONE, *POOLS, *CONVOLUTIONS),
    "s6": CONVOLUTIONS,
    "s7": (SKIP, *CONVOLUTIONS),
    "no-none": (*POOLS, SKIP, *CONVOLUTIONS),
    "dense": (NONE, MAX_POOL, SKIP, SEP_3, "conv_3x3"),
}

NB201_OPERATIONS, NB201_NODES = (NONE, SKIP, "conv_1x1", "conv_3x3", AVG_POOL), 3
# Other names for a list of operations. pt.darts has DARTS's, in another order.
ALIASES = {"darts": DARTS_OPERATIONS, "pt.darts": (*DARTS_OPERATIONS[1:], NONE)}

# RobustDARTS's S1. Each node has a row, with the two candidates from each of its sources.
S1_NORMAL = (
    ((SKIP, DIL_3), (SKIP, DIL_5)),
    ((SKIP, DIL_5), (SKIP, SEP_3), (SKIP, DIL_3)),
    ((MAX_POOL, SKIP), (SKIP, SEP_3), (SKIP, SEP_3), (SKIP, DIL_3)),
    ((SKIP, SEP_3), (MAX_POOL, SKIP), (SKIP, DIL_3), (DIL_3, DIL_5), (DIL_3, DIL_5)),
)
S1_REDUCE = (
    (POOLS, (MAX_POOL, DIL_3)),
    (POOLS, POOLS, (SKIP, DIL_5)),
    (POOLS, (MAX_POOL, SEP_3), (SKIP, DIL_3), (SKIP, DIL_5)),
    (POOLS, POOLS, (SKIP, DIL_5), (SKIP, DIL_5), (SKIP, DIL_5)),
)

# One row of operations for each edge, in the order of `links`. It has the shape of α.
Candidates = tuple[tuple[str, ...], ...]


def links(nodes: int, first: int = 0) -> list[tuple[int, int]]:
    """List the (source, target) of every edge that a search weighs, by target and then source."""
    states = range(INPUTS, INPUTS + nodes)
    return [(source, state) for state in states for source in range(first, state)]


NB201_LINKS = links(NB201_NODES, first=1)  # its one input is state 1


@dataclass(frozen=True)
class Space:
    """The candidate operations on each edge of the normal and of the reduction cell."""

    nodes: int
    normal: Candidates
    reduce: Candidates
    # In a chain each node reads the state before it, and at most one other; the last is the output.
    chain: bool = False
    # NAS-Bench-201 has one cell with one input. Every edge is kept, even as `none`.
    is_nb201: bool = False

    @property
    def links(self) -> list[tuple[int, int]]:
        """List the (source, target) of its edges, in the order of α's rows."""
        return links(self.nodes, first=int(self.is_nb201))

    @property
    def outputs(self) -> int:
        """Count the states that a cell's output joins."""
        return 1 if self.chain or self.is_nb201 else self.nodes

    @property
    def cells(self) -> dict[str, Candidates]:
        """Return the candidates of each kind of cell that has a table of α."""
        return {"normal": self.normal} | ({} if self.is_nb201 else {"reduce": self.reduce})

    @property
    def alpha_size(self) -> tuple[int, int, int]:
        """Return the shape of α: cells × edges × operations."""
        return len(self.cells), len(self.normal), len(self.normal[0])

    def without(self, left_out: Sequence[str]) -> "Space":
        """Return the space with some operations taken from every edge."""

        def rest(rows: Candidates) -> Candidates:
            return tuple(tuple(op for op in row if op not in left_out) for row in rows)

        space = replace(self, normal=rest(self.normal), reduce=rest(self.reduce))
        rows = (*space.normal, *space.reduce)
        if len(set(map(len, rows))) > 1 or not all(set(row) - {NONE} for row in rows):
            raise UserError("left_out must leave every edge as many operations, besides none.")
        return space


def spelled(op: Any) -> Any:
    """Return a known operation in its own spelling, and anything else as it is."""
    tidy = op.strip().lower() if isinstance(op, str) else None
    return tidy if tidy in OPERATIONS else op


def unknown_operation(name: object) -> UserError:
    """Make the error for an operation that is neither built in nor registered."""
    return UserError(f"{unknown('operation', name, OPERATIONS)} {how_to_supply('operation')}")


def operations_of(space: str | Sequence[str]) -> tuple[str, ...]:
    """Return a space's operations, from its name or from a list of them."""
    named = SPACES | ALIASES
    if isinstance(space, str):
        if space.strip().lower() in named:
            return named[space.strip().lower()]
        space = re.findall(r"[^\s,\[\]'\"]+", space)
        if len(space) == 1 and spelled(space[0]) not in OPERATIONS:
            known = [*sorted([*SPACES, "s1", NB201]), *ALIASES, *OPERATIONS]
            raise UserError(f"{unknown('space', space[0], known)} {how_to_supply('operation')}")
    ops = tuple(map(spelled, space))
    for op in ops:
        if op not in OPERATIONS:
            raise unknown_operation(op)
        if ops.count(op) > 1:
            raise UserError(f"the space lists {op} twice. Name each operation once.")
    if not set(ops) - {NONE}:
        raise UserError("a space needs an operation besides none, which is never kept.")
    return ops


def space_name(space: str | Sequence[str]) -> str:
    """Return the name under which a space is shown and stored."""
    return (space if isinstance(space, str) else ",".join(space)).strip().lower()


def names_nb201(space: str | Sequence[str]) -> bool:
    """Tell whether this is NAS-Bench-201's space, and not a user's operation of that name."""
    return space_name(space) == NB201 and NB201 not in OPERATIONS


def make_space(space: str | Sequence[str], nodes: int = 4, *, chain: bool = False) -> Space:
    """Make the space that a name or a list of operations stands for."""
    require_whole("nodes", nodes, 1, MAX_SPACE_NODES)
    if names_nb201(space):
        if chain:
            raise UserError("a NAS-Bench-201 cell keeps all six edges, so it is no chain.")
        six = (NB201_OPERATIONS,) * len(NB201_LINKS)
        return Space(NB201_NODES, six, six, is_nb201=True)
    if space_name(space) != "s1":
        rows = (operations_of(space),) * len(links(nodes))
        return Space(nodes, rows, rows, chain)
    if nodes > len(S1_NORMAL):
        raise UserError(f"s1 names the operations of {len(S1_NORMAL)} nodes, not of {nodes}.")
    normal = tuple(ops for node in S1_NORMAL[:nodes] for ops in node)
    reduce = tuple(ops for node in S1_REDUCE[:nodes] for ops in node)
    return Space(nodes, normal, reduce, chain)
