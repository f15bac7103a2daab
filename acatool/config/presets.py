"""The recipes that have names, for training, for NAS-Bench-201's searches and for NSA."""

from dataclasses import replace
from math import sqrt
from typing import Any

from acatool.config.recipe import StochasticRecipe, TrainingRecipe, customised, rescaled
from acatool.genotype.model import NB201

MODERN = "modern"  # the default in the compact layout, and under a budget or a time limit
TUNE = "tune"  # the one recipe of a pretrained backbone
SHORT_RECIPES = ("quick", MODERN, TUNE)
WARPED_SHARE = 0.5  # of the images, in a long run
LONG_RUN_STEPS, LEAST_RATE_SHARE = 3000, 0.2

IMAGENET_AUGMENTATION: dict[str, Any] = {"crop_padding": 0, "resized_crop": True}
_CIFAR = TrainingRecipe(channels=36, cells=20, epochs=600, batch_size=96)
_IMAGENET = TrainingRecipe(
    channels=48,
    cells=14,
    epochs=250,
    batch_size=256,
    learning_rate=0.1,
    schedule="linear",
    weight_decay=3e-5,
    jitter=0.4,
    cutout=0,
    drop_path=0,
    label_smoothing=0.1,
    **IMAGENET_AUGMENTATION,
)
_IMAGENET_LARGE_BATCH = replace(_IMAGENET, batch_size=1024, learning_rate=0.5, warmup_epochs=5)
_QUICK = TrainingRecipe(
    epochs=10,
    learning_rate=0.1,
    warmup_epochs=1,
    schedule_every="step",
    cutout=0,
    drop_path=0,
    auxiliary_weight=0,
    label_smoothing=0.1,
    precise_norm=True,
    calibrate=True,
)
# What pays in a short training of any kind. docs/evidence.md has the measurements.
MUON: dict[str, Any] = {
    "optimiser": "muon",
    "learning_rate": 0.1,
    "schedule": "trapezoid",
    "schedule_every": "step",
    "initialisation": "identity",
    "crop_padding": 2,
    "crop_fill": "mirror",
    "alternating_flip": True,
    "whitening": True,
    "shift_rate": 4,
}
_MODERN = replace(_QUICK, **MUON, warmup_epochs=0.5, label_smoothing=0.2, average_over=0.05)

_NB201 = TrainingRecipe(
    channels=16,
    cells=17,
    epochs=200,
    batch_size=256,
    learning_rate=0.1,
    nesterov=True,
    weight_decay=5e-4,
    gradient_clip=0,
    cutout=0,
    drop_path=0,
    auxiliary_weight=0,
)

# By layout. `paper` is ACA's, which follows DARTS on CIFAR and PC-DARTS on ImageNet;
# in NAS-Bench-201's layout it is the benchmark's.
TRAINING_RECIPES = {
    "cifar": {
        "paper": _CIFAR,
        "quick": _QUICK,
        MODERN: _MODERN,
        "darts": _CIFAR,
        "darts-minus": _CIFAR,
        "pc-darts": replace(_CIFAR, drop_path=0.3),
        "p-darts": replace(_CIFAR, drop_path=0.3, batch_size=128),
        "drnas": replace(_CIFAR, drop_path=0.3, batch_size=64),
    },
    "imagenet": {
        "paper": _IMAGENET_LARGE_BATCH,
        "quick": replace(_QUICK, **IMAGENET_AUGMENTATION),
        MODERN: rescaled(_MODERN, "side", 224 / 32),
        "darts": replace(_IMAGENET, batch_size=128, schedule="exponential"),
        "darts-minus": _IMAGENET,
        "pc-darts": _IMAGENET_LARGE_BATCH,
        "p-darts": _IMAGENET,
        "drnas": _IMAGENET_LARGE_BATCH,
    },
    NB201: {
        "paper": _NB201,
        "quick": replace(_QUICK, cells=8),
        MODERN: replace(_MODERN, cells=8),
    },
}


# Chosen on training images. docs/evidence.md says what else was tried.
_TUNE = replace(
    _QUICK,
    optimiser="adam",
    learning_rate=1e-3,  # for 1,000 images and at least 250 steps
    batch_size=32,
    schedule="trapezoid",
    warmup_epochs=0.5,
    weight_decay=0,
    gradient_clip=0,
    crop_padding=2,
    crop_fill="mirror",
    alternating_flip=True,
    precise_norm=False,
)
FROZEN_SHARE = (
    0.2  # of a backbone's blocks after its stem. The first take much time and gain little.
)


def tuning_recipe(layout: str, blocks: int, epochs: int, images: int) -> TrainingRecipe:
    """Return the recipe for a backbone of so many blocks, on so many images of a layout."""
    # More images, and enough steps, can take the weights further from the pretrained ones.
    of_images = min(max(sqrt(images / 1000), 0.5), 3)
    of_steps = min(max(epochs * images / _TUNE.batch_size / 250, 0.4), 1)
    rate = round(_TUNE.learning_rate * of_images * of_steps, 6)
    frozen = str(int(FROZEN_SHARE * blocks)) if blocks > 1 else "off"
    recipe = replace(_TUNE, learning_rate=rate, freeze=frozen)
    return rescaled(recipe, "side", 224 / 32) if layout == "imagenet" else recipe


def for_length(recipe: TrainingRecipe, epochs: int, images: int) -> TrainingRecipe:
    """Adapt the `modern` or `tune` recipe to a run of so many epochs of so many images."""
    # The more often an image is seen, the further it is shifted and the more often it is warped.
    reach = min(max(sqrt(epochs / recipe.epochs), 1), 2)
    # Weights forget in 1 / (rate · decay) steps, which should stay the same share of a long run.
    steps = epochs * images / recipe.batch_size
    rate_share = round(min(max(sqrt(LONG_RUN_STEPS / steps), LEAST_RATE_SHARE), 1), 2)
    recipe = customised(recipe, {"weight_decay": recipe.weight_decay * rate_share})
    return replace(
        recipe,
        epochs=epochs,
        learning_rate=round(recipe.learning_rate * rate_share, 6),
        warmup_epochs=min(recipe.warmup_epochs * reach, epochs / 20),
        crop_padding=round(recipe.crop_padding * reach),
        warp=round(WARPED_SHARE * (reach - 1), 2),
    )


# What a search in NAS-Bench-201's space changes of its method's recipe.
NB201_SEARCH: dict[str, Any] = {
    "channels": 16,
    "cells": 17,
    "epochs": 50,
    "batch_size": 64,
    "learning_rate": 0.025,
    "final_learning_rate": 0.001,
    "nesterov": True,
    "weight_decay": 5e-4,
    "schedule_every": "step",
    "weights_first": True,
    "alpha_learning_rate": 3e-4,
}
NB201_QUICK_SEARCH: dict[str, Any] = {
    "channels": 8,
    "cells": 8,
    "epochs": 6,
    "weights_only_epochs": 2,
    "optimiser": "muon",
    "learning_rate": 0.1,
    "final_learning_rate": 0,
    "muon_rate": 0.3,
    "nesterov": True,
    "weight_decay": 5e-4,
    "weights_first": False,
    "alpha_learning_rate": 0.01,
    "alpha_weight_decay": 0,
}


_RESIDUAL = {"residual": True, "architectures": 1, "learned_edges": True}
_NO_CONSISTENCY = {"consistency": 0}
NSA_VARIANTS: dict[str, dict[str, Any]] = {
    "nsa": {},
    "nsa-i": {"per_example": True},
    "nsa-id": {"per_example": True, "learned_edges": True, "conditional_norm": True},
    "residual": _RESIDUAL | _NO_CONSISTENCY,
    "mc-dropout": _RESIDUAL | _NO_CONSISTENCY | {"dropout": 0.2},
    "labels-only": _RESIDUAL | _NO_CONSISTENCY,
    "pi": _RESIDUAL | {"dropout": 0.2},
}

_NSA = StochasticRecipe(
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
_NSA_FEW_LABELS = replace(_NSA, epochs=100, milestones=(0.4, 0.8), auxiliary_weight=0, patience=40)
# Changing wirings slow the learning, and the more so with more nodes and a higher rate.
_NSA_QUICK = replace(
    replace(_NSA, **MUON),
    channels=16,
    cells=4,
    epochs=16,
    batch_size=64,
    learning_rate=0.03,
    warmup_epochs=0.5,
    milestones=(),
    cutout=0,
    auxiliary_weight=0,
    precise_norm=True,
)
# An epoch of the unlabelled images is many of the labelled ones. In so short a run the paper's
# consistency keeps the net from fitting even its labels.
_NSA_QUICK_FEW_LABELS = replace(
    _NSA_QUICK, learning_rate=0.04, epochs=5, warmup_epochs=0.25, consistency=1
)


def nsa_recipes(variant: str, layout: str, *, few_labels: bool) -> dict[str, StochasticRecipe]:
    """Return the named recipes of one of NSA's variants."""
    paper, quick = (_NSA_FEW_LABELS, _NSA_QUICK_FEW_LABELS) if few_labels else (_NSA, _NSA_QUICK)
    changes = NSA_VARIANTS[variant] | (IMAGENET_AUGMENTATION if layout == "imagenet" else {})
    recipes = {"paper": paper, "quick": quick, MODERN: quick}
    return {name: replace(recipe, **changes) for name, recipe in recipes.items()}
