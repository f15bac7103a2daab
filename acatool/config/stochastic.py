"""The settings of a network with stochastic architectures."""

from dataclasses import dataclass

from acatool.config.recipe import MAX_EPOCHS, SupervisedRecipe, number
from acatool.errors import UserError, require_whole
from acatool.genotype.counts import NSA_NODES
from acatool.genotype.wiring import MAX_ARCHITECTURES, MAX_NODES


@dataclass(frozen=True, kw_only=True)
class StochasticRecipe(SupervisedRecipe):
    cells: int = number(NSA_NODES, 1, MAX_NODES)  # the nodes in a stage
    architectures: int = number(5, 1, MAX_ARCHITECTURES)
    per_example: bool = False  # else a batch shares its architecture
    learned_edges: bool = False
    conditional_norm: bool = False
    residual: bool = False  # one fixed wiring, in place of the seeded ones
    dropout: float = number(0, 0, 0.99)  # stays on in the ensemble's passes
    auxiliary_weight: float = number(0.1)
    # The rest counts only when some images have no label.
    consistency: float = number(20)
    ramp: float = number(0.5, 0, 1)  # the share of the run over which the consistency rises
    patience: float = number(0, 0, MAX_EPOCHS, follows="epochs")  # 0 never stops early

    def __post_init__(self) -> None:
        require_whole("nodes", self.cells, 1, MAX_NODES)  # under the name that its flag has
        super().__post_init__()
        if self.residual and self.architectures > 1:
            raise UserError("the residual net has one architecture. Leave --architectures out.")
