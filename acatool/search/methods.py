"""Search methods. Each is a row of settings for the one super-net and the one step."""

import math
from dataclasses import dataclass, replace

from acatool.errors import UserError
from acatool.genotype.derive import derive
from acatool.genotype.model import Genotype
from acatool.genotype.spaces import MAX_SPACE_NODES, Space, make_space
from acatool.nets.supernet import Wiring
from acatool.training.recipes import Recipe, number, one_of


@dataclass(frozen=True, kw_only=True)
class SearchRecipe(Recipe):
    """The defaults are DARTS's."""

    space: str = "s"
    nodes: int = number(4, 1, MAX_SPACE_NODES)
    partial: int = number(1, 1, 4096)
    shuffle: bool = False
    auxiliary_skip: str = one_of("off", "linear")
    allocation: str = "none"
    alpha_learning_rate: float = number(3e-4)
    alpha_weight_decay: float = number(1e-3)

    def check(self) -> None:
        """Refuse settings that make no sense together, before any work starts."""
        if self.cells < 3:
            raise UserError("a search needs at least 3 cells, or the normal cell would be unused.")
        if self.channels % self.partial:
            raise UserError(
                f"partial={self.partial} does not divide the super-net's {self.channels} channels. "
                f"Use a multiple of {self.partial} for --channels."
            )
        self.stand_in()

    def stand_in(self) -> Genotype:
        """A genotype that this search could find, to try later stages on before it has run."""
        space = self.search_space
        even = {
            kind: [[1 / len(ops)] * len(ops) for ops in rows] for kind, rows in space.cells.items()
        }
        return derive(even, space, self.allocation)

    @property
    def search_space(self) -> Space:
        return make_space(self.space, self.nodes)

    @property
    def wiring(self) -> Wiring:
        return Wiring(self.partial, self.shuffle, self.auxiliary_skip != "off")

    def auxiliary_skip_at(self, position: float) -> float:
        return 1 - math.floor(position) / self.epochs


METHODS = {
    "aca": SearchRecipe(
        space="s6",
        cells=5,
        partial=4,
        shuffle=True,
        auxiliary_skip="linear",
        allocation="adaptive",
        batch_size=512,
        learning_rate=0.2,
        final_learning_rate=0.001,
    ),
}


def recipes_of(paper: SearchRecipe) -> dict[str, SearchRecipe]:
    """`quick` keeps the method, with an α rate that moves the strengths in a hundred steps."""
    quick = replace(paper, epochs=6, batch_size=64, learning_rate=0.05, alpha_learning_rate=0.03)
    return {"paper": paper, "quick": quick}
