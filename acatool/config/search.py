"""The settings that make up a search method, and their schedules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from acatool.config.recipe import MAX_EPOCHS, Recipe, one_of, setting
from acatool.errors import UserError
from acatool.genotype.derive import derive
from acatool.genotype.model import Genotype
from acatool.genotype.spaces import (
    BUILT_IN_OPERATIONS,
    MAX_SPACE_NODES,
    NB201_NODES,
    NOISE,
    OPERATIONS,
    Space,
    make_space,
    unknown_operation,
)
from acatool.plan.network import MixedOpSettings
from acatool.plan.shape import MAX_CELLS, MAX_CHANNELS

DROPOUT_DECAY = 5  # P-DARTS's 0.2 an epoch, over its 25 epochs


@dataclass(frozen=True, kw_only=True)
class SearchRecipe(Recipe):
    """The defaults are first-order DARTS. `epochs` and all schedules are for one stage."""

    cells: int = setting(8, "How many cells the super-net stacks.", 1, MAX_CELLS)
    final_learning_rate: float = setting(0.001, "The weights' last rate.", follows="batch_size")

    space: str = setting("s", "The candidate operations, by a space's name or as a list.")
    nodes: int = setting(4, "The nodes in a cell.", 1, MAX_SPACE_NODES)
    chain: bool = setting(False, "Each node reads the state before it, and the last is the output.")
    left_out: tuple[str, ...] = setting((), "Operations of the space that are not candidates.")
    allocation: str = setting("none", "The channel allocation of the genotype that is found.")

    partial: int = setting(1, "K: search 1/K of each edge's channels.", 1, MAX_CHANNELS)
    shuffle: bool = setting(False, "Shuffle the searched and the bypassed channels.")
    edge_normalisation: bool = setting(False, "Learn a weight for each edge.")
    auxiliary_skip: str = one_of("How an extra skip fades.", "off", "linear", "cosine", "constant")
    sparse: bool = setting(False, "Leave out operations of weight 0. It rules out a CUDA graph.")

    order: int = setting(1, "The order of α's gradient, 1 or 2.", 1, 2)
    alpha_learning_rate: float = setting(3e-4, "Adam's rate for α.")
    alpha_weight_decay: float = setting(1e-3, "The weight decay of α.")
    alpha_gradient_clip: float = setting(0, "The largest norm of α's gradient; 0 is any.")
    alpha_scale: float = setting(1e-3, "The deviation of α's first values.")
    learns_alpha: bool = setting(True, "Whether α learns at all.")
    weights_first: bool = setting(False, "In each step the weights learn before α, and not after.")
    weights_only_epochs: float = setting(0, "Epochs before α starts to learn.", follows="epochs")
    alpha_every: int = setting(2, "Without a val split, one image in so many is α's.", 2, 1000)
    data_share: float = setting(1, "The share of the training images that is used.", 1e-6, 1)

    prune_to: tuple[int, ...] = setting(
        (), "How many operations an edge keeps in each later stage.", 2, 100
    )
    added_cells: int = setting(0, "The cells that each later stage adds.", 0, MAX_CELLS)
    skip_dropout: tuple[float, ...] = setting((), "Each stage's dropout on skips.", 0, 0.99)
    skip_limit: int | None = setting(None, "The most skips in the normal cell.", 0, 100)

    # For methods that choose by asking the super-net.
    trains: bool = setting(True, "Whether the super-net is trained at all.")
    tuning_epochs: int = setting(0, "Epochs after the last stage.", 0, MAX_EPOCHS, follows="epochs")
    scoring_batches: int = setting(0, "The batches that score a choice; 0 is all.", 0, 1_000_000)
    projections: int = setting(1, "How many orders of the edges are tried.", 1, 1000)

    eigenvalue_every: int = setting(0, "Epochs between eigenvalues; 0 is never.", 0, MAX_EPOCHS)
    eigenvalue_stop: bool = setting(False, "Stop when the eigenvalue grows fast.")

    # For searches that score whole cells, and have no super-net.
    sampler: str = one_of("How a sampling search proposes cells.", "off", "random", "evolution")
    score: str = setting("naswot", "What ranks the cells. A sum is written as in naswot+skips.")
    score_size: int = setting(16, "The longest side of the images that a score sees.", 1, 4096)
    initialisations: int = setting(1, "The fresh nets over which a score is averaged.", 1, 100)
    population: int = setting(25, "The cells that evolution keeps.", 2, 10_000)
    tournament: int = setting(5, "The cells among which evolution finds two parents.", 2, 10_000)

    candidates: int = setting(
        1,
        "How many cells a sampler scores. For a super-net, how many of its last cells are "
        "fitted to a budget.",
        1,
        100_000,
    )
    random_baselines: int = setting(0, "How many random cells are trained too.", 0, 100)

    own_settings: Mapping[str, Any] = field(default_factory=dict)  # that the method declares

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.own_settings.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{name} must be a finite number, not {value}.")

    def _check_nb201(self) -> None:
        if self.prune_to or self.skip_limit is not None:
            raise UserError(
                "P-DARTS's stages deepen a shallow super-net, and its limit counts the skips among "
                "chosen edges. NAS-Bench-201's super-net has its full depth and keeps every edge, "
                "so choose another method."
            )
        if self.nodes != NB201_NODES:
            raise UserError(f"a NAS-Bench-201 cell has {NB201_NODES} nodes. Leave --nodes out.")

    def check(self) -> None:
        """Refuse settings that make no sense together, before any work starts."""
        if self.search_space.is_nb201:
            self._check_nb201()
        if strangers := set(self.left_out) - set(OPERATIONS):
            raise unknown_operation(strangers.pop())
        if self.cells < 3 or self.cells_in(self.stages - 1) > MAX_CELLS:
            raise UserError(
                f"a super-net has 3 to {MAX_CELLS} cells; with fewer, the normal cell is unused."
            )
        if self.channels % self.partial:
            raise UserError(
                f"partial={self.partial} does not divide the super-net's {self.channels} channels. "
                f"Use a multiple of {self.partial} for --channels."
            )
        if self.order == 2 and (self.optimiser != "sgd" or self.shift_rate != 1):
            raise UserError(
                "order=2 unrolls a step of SGD, so it takes no other optimiser or rate."
            )
        if self.chain and self.skip_limit is not None:
            raise UserError("a chain has no limit on its skips. Add --set skip_limit=off.")
        if self.weights_only_epochs >= self.epochs:
            raise UserError("weights_only_epochs leaves α no epoch to learn in. Lower it.")
        if len(self.skip_dropout) not in (0, 1, self.stages):
            raise UserError(
                f"skip_dropout takes one rate, one for each of {self.stages} stages, or off."
            )
        if list(self.prune_to) != sorted(self.prune_to, reverse=True):
            raise UserError("prune_to must not rise: a pruned operation never comes back.")
        self.stand_in()

    def stand_in(self) -> Genotype:
        """Return a genotype that this search could find, to try later stages on beforehand."""
        space = self.search_space
        even = {
            kind: [[1 / len(ops)] * len(ops) for ops in candidates]
            for kind, candidates in space.cells.items()
        }
        return derive(even, space, self.allocation)

    @property
    def search_space(self) -> Space:
        return make_space(self.space, self.nodes, chain=self.chain).without(self.left_out)

    @property
    def operations(self) -> set[str]:
        return {op for rows in self.search_space.cells.values() for row in rows for op in row}

    @property
    def draws_in_a_pass(self) -> bool:
        """Whether the super-net may take random numbers. A user's own operation might."""
        return bool(self.skip_dropout) or not self.operations <= set(BUILT_IN_OPERATIONS) - {NOISE}

    @property
    def mixed_op(self) -> MixedOpSettings:
        return MixedOpSettings(
            self.partial, self.shuffle, self.auxiliary_skip != "off", self.sparse
        )

    @property
    def stages(self) -> int:
        return 1 + len(self.prune_to)

    @property
    def all_epochs(self) -> int:
        return self.stages * self.epochs + self.tuning_epochs if self.trains else 0

    @property
    def eigenvalue_interval(self) -> int:
        return self.eigenvalue_every or (2 if self.eigenvalue_stop else 0)

    @property
    def samples(self) -> bool:
        """Whether it scores whole cells, in place of training a super-net."""
        return self.sampler != "off"

    @property
    def finalists(self) -> int:
        """How many of its cells a run within a budget fits and tries."""
        return 1 if self.samples else self.candidates

    def cells_in(self, stage: int) -> int:
        """Return the super-net's depth in a stage."""
        return self.cells + stage * self.added_cells

    def learns_alpha_in(self, epoch: int) -> bool:
        """Say whether α learns in this epoch of a stage."""
        return self.learns_alpha and epoch >= math.floor(self.weights_only_epochs)

    def auxiliary_skip_in(self, epoch: int) -> float:
        """Return the weight of the auxiliary skip in this epoch."""
        done = min(epoch / self.epochs, 1)
        curves = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return curves.get(self.auxiliary_skip, 0.0)

    def skip_dropout_in(self, stage: int, epoch: int) -> float:
        """Return the dropout on skips. It falls until α starts, jumps back, and decays."""
        rate = self.skip_dropout[stage % len(self.skip_dropout)]
        if not self.learns_alpha_in(epoch):
            return rate * (self.epochs - 1 - epoch) / self.epochs
        since = epoch - math.floor(self.weights_only_epochs)
        return rate * math.exp(-DROPOUT_DECAY * since / self.epochs)
