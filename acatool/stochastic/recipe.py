"""NSA's recipes, and its variants as rows of settings."""

from dataclasses import dataclass, replace
from typing import Any

from acatool.errors import UserError, require_whole
from acatool.genotype.counts import NSA_NODES
from acatool.genotype.wiring import MAX_ARCHITECTURES, MAX_NODES
from acatool.training.presets import IMAGENET_AUGMENTATION, MUON
from acatool.training.recipe import MAX_EPOCHS, SupervisedRecipe, number

DEFAULT_VARIANT = "nsa-i"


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


_RESIDUAL = {"residual": True, "architectures": 1, "learned_edges": True}
_NO_CONSISTENCY = {"consistency": 0}
VARIANTS: dict[str, dict[str, Any]] = {
    "nsa": {},
    "nsa-i": {"per_example": True},
    "nsa-id": {"per_example": True, "learned_edges": True, "conditional_norm": True},
    "residual": _RESIDUAL | _NO_CONSISTENCY,
    "mc-dropout": _RESIDUAL | _NO_CONSISTENCY | {"dropout": 0.2},
    "labels-only": _RESIDUAL | _NO_CONSISTENCY,
    "pi": _RESIDUAL | {"dropout": 0.2},
}
NEED_LABELS = ("labels-only", "pi")

_PAPER = StochasticRecipe(
    channels=160,
    epochs=300,
    batch_size=128,
    learning_rate=0.1,
    schedule="steps",
    milestones=(0.3, 0.6, 0.8),
    nesterov=True,
    weight_decay=5e-4,
    gradient_clip=0,
)
_PAPER_FEW_LABELS = replace(
    _PAPER, epochs=100, milestones=(0.4, 0.8), auxiliary_weight=0, patience=40
)
# Runs of the first release go on with this one.
_FIRST_QUICK = replace(
    _PAPER,
    channels=16,
    epochs=30,
    batch_size=64,
    learning_rate=0.05,
    warmup_epochs=2,
    schedule="cosine",
    schedule_every="step",
    milestones=(),
    cutout=0,
    auxiliary_weight=0,
)
# Changing wirings slow the learning, and the more so with more nodes and a higher rate.
_QUICK = replace(
    replace(_FIRST_QUICK, **MUON),
    learning_rate=0.03,
    cells=4,
    epochs=16,
    warmup_epochs=0.5,
    precise_norm=True,
)
# An epoch of the unlabelled images is many of the labelled ones. In so short a run the paper's
# consistency keeps the net from fitting even its labels.
_QUICK_FEW_LABELS = replace(_QUICK, learning_rate=0.04, epochs=5, warmup_epochs=0.25, consistency=1)


def recipes_for(
    variant: str, layout: str, *, few_labels: bool, as_version_1: bool = False
) -> dict[str, StochasticRecipe]:
    paper, quick = (_PAPER_FEW_LABELS, _QUICK_FEW_LABELS) if few_labels else (_PAPER, _QUICK)
    recipes = {"paper": paper, "quick": _FIRST_QUICK if as_version_1 else quick, "modern": quick}
    changes = VARIANTS[variant] | (IMAGENET_AUGMENTATION if layout == "imagenet" else {})
    return {name: replace(recipe, **changes) for name, recipe in recipes.items()}
