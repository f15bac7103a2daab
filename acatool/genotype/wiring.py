"""NSA's wiring space, its seeded architectures, and their JSON form."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acatool.errors import UserError, brief, parsing, require_whole, within
from acatool.files import check_format
from acatool.genotype.spaces import NSA_NODES, NSA_STAGES

FORMAT, VERSION = "acatool.wiring", 1
WIRINGS_FILE, RESIDUAL = "wirings.jsonl", "residual"
MAX_ARCHITECTURES, MAX_NODES, MAX_SEED, MAX_FILE_BYTES = 50_000, 32, 2**32 - 1, 2**28
SKIP_PROBABILITY = 0.3
FIRST_UNSEEN_SEED = 50_501

# For each stage a lower triangle: links[stage, i, j] says whether sum i takes tensor j. Sum i feeds
# the node that makes tensor i + 1, and the last sum is the stage's output.
Links = NDArray[np.bool_]


def seeded_links(seeds: Iterable[int], nodes: int) -> Links:
    """Draw one architecture for each seed."""
    generator = np.random.RandomState()  # NumPy keeps this legacy generator's draws fixed
    side, drawn = nodes + 1, []
    for seed in seeds:
        generator.seed(seed)
        drawn.append(generator.rand(NSA_STAGES, side, side) > 1 - SKIP_PROBABILITY)
    return np.tril(drawn, -1) | np.eye(side, dtype=bool)


def residual_links(nodes: int) -> Links:
    """Return the baseline's one architecture, as a set of one."""
    even = np.arange(nodes + 1) % 2 == 0
    stage = np.tril(np.outer(even, even)) | np.eye(nodes + 1, dtype=bool)
    return np.tile(stage, (1, NSA_STAGES, 1, 1))


@dataclass(frozen=True, eq=False)
class Wiring:
    """One of NSA's architectures."""

    name: str
    links: Links
    index: int | None = None  # in the set that it was taken from

    @property
    def title(self) -> str:
        """Return what a picture calls it."""
        return self.name if self.index is None else f"architecture {self.index}"

    @property
    def nodes(self) -> int:
        """Count the nodes in a stage."""
        return len(self.links[0]) - 1

    @property
    def skips(self) -> list[list[list[int]]]:
        """List each stage's [sum, tensor] pairs, without the chain that is always there."""
        return [np.argwhere(stage).tolist() for stage in np.tril(self.links, -1)]

    def to_dict(self) -> dict[str, Any]:
        """Return the value that its JSON holds."""
        header = {"format": FORMAT, "version": VERSION}
        return {**header, "name": self.name, "nodes": self.nodes, "skips": self.skips}


def from_dict(stored: Mapping[str, Any]) -> Wiring:
    """Read a wiring from the value of its JSON."""
    check_format(stored, FORMAT, VERSION)
    nodes, stages = stored.get("nodes", NSA_NODES), stored.get("skips")
    require_whole("nodes", nodes, 1, MAX_NODES)
    if not (isinstance(stages, list) and [type(s) for s in stages] == [list] * NSA_STAGES):
        raise UserError(f"skips must hold {NSA_STAGES} lists, one for each stage.")
    links = np.tile(np.eye(nodes + 1, dtype=bool), (NSA_STAGES, 1, 1))
    for stage, skips in zip(links, stages, strict=True):
        for skip in skips:
            match skip:
                case [int(row), int(column)] if 0 <= column < row <= nodes:
                    stage[int(row), int(column)] = True
                case _:
                    raise UserError(
                        f"{brief(skip)} is no skip. Write [sum, tensor], "
                        f"with 0 ≤ tensor < sum ≤ {nodes}."
                    )
    return Wiring(str(stored.get("name", "wiring")), links)


def read_wiring(path: Path) -> Wiring:
    """Read a wiring from a JSON file."""
    with within(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"the limit for a wiring is {MAX_FILE_BYTES // 2**20} MiB.")
        with parsing("this is not one wiring in JSON"):
            return from_dict(json.loads(path.read_bytes()))


def require_index(index: int, architectures: int) -> None:
    """Refuse an index that is outside a set of so many architectures."""
    if not 0 <= index < architectures:
        raise UserError(
            f"there is no architecture {brief(index)}: the set has {architectures:,}, "
            f"numbered from 0 to {architectures - 1:,}."
        )


def as_index(name: object) -> int | None:
    """Return the whole number that a name spells, or None."""
    text = str(name).strip()
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 100 else None


def named_wiring(name: object, nodes: int) -> Wiring:
    """Return the wiring that `seed:N`, `residual` or a JSON file's path stands for."""
    require_whole("nodes", nodes, 1, MAX_NODES)
    word, colon, rest = str(name).strip().lower().partition(":")
    if word == RESIDUAL:
        return Wiring(RESIDUAL, residual_links(nodes)[0])
    if word == "seed" and colon:
        seed = as_index(rest)
        require_whole("a wiring's seed", rest if seed is None else seed, 0, MAX_SEED)
        return Wiring(f"seed {seed}", seeded_links([seed or 0], nodes)[0])
    path = Path(str(name))
    if not path.is_file():
        raise UserError(
            f"{brief(str(name))} is no architecture. Give an index, seed:N, residual "
            "or a wiring's JSON file."
        )
    return read_wiring(path)
