"""The training recipes that have names."""

from dataclasses import replace
from math import sqrt
from typing import Any

from acatool.config.changes import customised, rescaled
from acatool.config.recipe import TrainingRecipe
from acatool.genotype.model import NB201

TIMED = "timed"  # the default under a time limit
AVERAGED_SHARE = 0.05  # of its run
WARPED_SHARE = 0.5  # of its images, in a long run
LONG_RUN_STEPS, LEAST_CALMING = 3000, 0.2
SHORT_RECIPES = ("quick", "modern", TIMED)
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
_MODERN = replace(_QUICK, **MUON, warmup_epochs=0.5, label_smoothing=0.2)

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
        "modern": _MODERN,
        TIMED: _MODERN,
        "darts": _CIFAR,
        "darts-minus": _CIFAR,
        "pc-darts": replace(_CIFAR, drop_path=0.3),
        "p-darts": replace(_CIFAR, drop_path=0.3, batch_size=128),
        "drnas": replace(_CIFAR, drop_path=0.3, batch_size=64),
    },
    "imagenet": {
        "paper": _IMAGENET_LARGE_BATCH,
        "quick": replace(_QUICK, **IMAGENET_AUGMENTATION),
        "modern": replace(_MODERN, **IMAGENET_AUGMENTATION),
        TIMED: rescaled(_MODERN, "side", 224 / 32),
        "darts": replace(_IMAGENET, batch_size=128, schedule="exponential"),
        "darts-minus": _IMAGENET,
        "pc-darts": _IMAGENET_LARGE_BATCH,
        "p-darts": _IMAGENET,
        "drnas": _IMAGENET_LARGE_BATCH,
    },
    NB201: {
        "paper": _NB201,
        "quick": replace(_QUICK, cells=8),
        "modern": replace(_MODERN, cells=8),
        TIMED: replace(_MODERN, cells=8),
    },
}


def for_length(recipe: TrainingRecipe, epochs: int, images: int) -> TrainingRecipe:
    """The `timed` recipe, for so many epochs of so many images."""
    # The more often an image is seen, the further it is shifted and the more often it is warped.
    reach = min(max(sqrt(epochs / recipe.epochs), 1), 2)
    # Weights forget in 1 / (rate · decay) steps, which should stay the same share of a long run.
    steps = epochs * images / recipe.batch_size
    calming = round(min(max(sqrt(LONG_RUN_STEPS / steps), LEAST_CALMING), 1), 2)
    recipe = customised(recipe, {"weight_decay": recipe.weight_decay * calming})
    return replace(
        recipe,
        epochs=epochs,
        learning_rate=round(recipe.learning_rate * calming, 6),
        warmup_epochs=min(recipe.warmup_epochs * reach, epochs / 20),
        crop_padding=round(recipe.crop_padding * reach),
        warp=round(WARPED_SHARE * (reach - 1), 2),
        average_over=AVERAGED_SHARE,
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
    "schedule_every": "step",
    "alpha_learning_rate": 0.01,
    "alpha_weight_decay": 0,
}
