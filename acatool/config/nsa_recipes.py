"""NSA's recipes, and its variants as rows of settings."""

from dataclasses import replace
from typing import Any

from acatool.config.presets import IMAGENET_AUGMENTATION, MUON
from acatool.config.stochastic import StochasticRecipe

DEFAULT_VARIANT = "nsa-i"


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
_QUICK_BY_SGD = replace(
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
    replace(_QUICK_BY_SGD, **MUON),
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
    variant: str, layout: str, *, few_labels: bool, quick_by_sgd: bool = False
) -> dict[str, StochasticRecipe]:
    paper, quick = (_PAPER_FEW_LABELS, _QUICK_FEW_LABELS) if few_labels else (_PAPER, _QUICK)
    recipes = {"paper": paper, "quick": _QUICK_BY_SGD if quick_by_sgd else quick, "modern": quick}
    changes = VARIANTS[variant] | (IMAGENET_AUGMENTATION if layout == "imagenet" else {})
    return {name: replace(recipe, **changes) for name, recipe in recipes.items()}
