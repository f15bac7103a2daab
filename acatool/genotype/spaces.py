"""Search spaces: which operations each edge of a cell may choose from."""

from dataclasses import dataclass

from acatool.errors import choose, require_whole
from acatool.genotype.model import INPUTS

MAX_SPACE_NODES = 16

NONE, SKIP, NOISE = "none", "skip_connect", "noise"
POOLS = ("max_pool_3x3", "avg_pool_3x3")
CONVOLUTIONS = ("sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5")
PARAMETER_FREE = (NONE, SKIP, NOISE, *POOLS)
OPERATIONS = (NONE, *POOLS, SKIP, *CONVOLUTIONS, "sep_conv_7x7", "conv_7x1_1x7", NOISE)

SPACES = {
    "s": (NONE, *POOLS, SKIP, *CONVOLUTIONS),
    "s2": (SKIP, "sep_conv_3x3"),
    "s3": (NONE, SKIP, "sep_conv_3x3"),
    "s4": (NOISE, "sep_conv_3x3"),
    "s5": (NONE, *POOLS, *CONVOLUTIONS),
    "s6": CONVOLUTIONS,
    "s7": (SKIP, *CONVOLUTIONS),
}

# One row of operations for each edge, in the order of `links`. It has the shape of α.
Candidates = tuple[tuple[str, ...], ...]


def links(nodes: int) -> list[tuple[int, int]]:
    """The (source, target) of every edge that a search weighs, by target and then source."""
    return [(source, state) for state in range(INPUTS, INPUTS + nodes) for source in range(state)]


@dataclass(frozen=True)
class Space:
    nodes: int
    normal: Candidates
    reduce: Candidates

    @property
    def cells(self) -> dict[str, Candidates]:
        return {"normal": self.normal, "reduce": self.reduce}


def make_space(name: str, nodes: int = 4) -> Space:
    require_whole("nodes", nodes, 1, MAX_SPACE_NODES)
    rows = (choose("space", name, SPACES),) * len(links(nodes))
    return Space(nodes, rows, rows)
