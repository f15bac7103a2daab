"""What a search method is: a row of settings, and the functions in which it differs from DARTS.

The first three functions run inside the step, which a CUDA graph may replay. So they compute with
tensors alone, and read no value back.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from acatool.genotype.derive import derive
from acatool.genotype.model import Genotype
from acatool.nets.supernet import SuperNet
from acatool.search.architecture import ArchitectureParameters
from acatool.search.recipe import SearchRecipe
from acatool.training.changes import customised
from acatool.training.presets import IMAGENET_AUGMENTATION, MUON


class Progress(NamedTuple):
    """How far a stage has come."""

    epoch: Tensor  # a scalar on the device, from 0
    epochs: int


class Searched(NamedTuple):
    """What a search has learnt so far."""

    net: SuperNet
    architecture: ArchitectureParameters
    recipe: SearchRecipe


def softmax(alpha: Tensor, _: Progress) -> Tensor:
    """ACA eq. 1."""
    return alpha.softmax(-1)


def strongest(searched: Searched) -> Genotype:
    """ACA eq. 3 and 4."""
    net, architecture, recipe = searched
    return derive(architecture.strengths(), net.plan.space, recipe.allocation, recipe.skip_limit)


@dataclass(frozen=True)
class Method:
    summary: str
    recipe: SearchRecipe  # as published for CIFAR
    evaluation: str = "paper"  # the training recipe that its paper judges genotypes by
    imagenet: SearchRecipe | None = None
    short: Mapping[str, Any] = field(default_factory=dict)  # its own changes in the short recipes

    # α and the weights of the operations are both 2 × edges × operations.
    mix: Callable[[Tensor, Progress], Tensor] = softmax  # from α to those weights, in every pass
    penalty: Callable[[Tensor, Progress], Tensor] | None = None  # from α to a term of its loss
    perturb: Callable[[Tensor, Progress], Tensor] | None = None  # those weights, in the weight step
    select: Callable[[Searched], Genotype] = strongest  # once, after the last epoch

    def recipes(self, layout: str) -> dict[str, SearchRecipe]:
        """`quick` keeps the method, with an α rate that moves the strengths in a hundred steps."""
        short = customised(self.recipe, {"epochs": 3 if self.recipe.prune_to else 6})
        quick = replace(short, batch_size=64, learning_rate=0.05, alpha_learning_rate=0.03)
        quick = replace(quick, **self.short)
        # The second order unrolls a step of SGD.
        modern = replace(quick, **MUON) if quick.order == 1 else quick
        if layout == "cifar":
            return {"paper": self.recipe, "quick": quick, "modern": modern}
        recipes = {"paper": self.imagenet or self.recipe, "quick": quick, "modern": modern}
        return {name: replace(recipe, **IMAGENET_AUGMENTATION) for name, recipe in recipes.items()}
