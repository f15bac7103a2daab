"""What a search method is: a row of settings, and the functions in which it differs from DARTS.

The first three functions run inside the step, which a CUDA graph may replay. So they compute with
tensors alone, and read no value back.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acatool.errors import UserError, brief
from acatool.genotype.model import Genotype
from acatool.nets.behaviour import Behaviour, digest_of_code, sketch, waves
from acatool.search.searched import Searched
from acatool.seeds import forked_random, seeded
from acatool.settings.changes import customised
from acatool.settings.presets import IMAGENET_AUGMENTATION, MUON
from acatool.settings.search import SearchRecipe


class Progress(NamedTuple):
    """How far a stage has come."""

    epoch: Tensor  # a scalar on the device, from 0
    epochs: int


OnTables = Callable[[Tensor, Progress], Tensor]


def softmax(alpha: Tensor, _: Progress) -> Tensor:
    """ACA eq. 1."""
    return alpha.softmax(-1)


def strongest(searched: Searched) -> Genotype:
    """ACA eq. 3 and 4."""
    return searched.derive()


def _sketch_of(function: OnTables, table: Tensor, *, of_alpha: bool) -> list[float]:
    """Early and late in a search, since it may follow a schedule."""
    results = []
    for epoch in (0, 1, 3, 5):
        given = (table if of_alpha else table.softmax(-1)).clone().requires_grad_()
        with seeded(torch.device("cpu"), 0), torch.enable_grad():
            result = function(given, Progress(torch.tensor(float(epoch)), 6))
        results.append(result)
        if result.requires_grad:
            pull = waves(*result.shape, phase=2)
            results += torch.autograd.grad(result, given, pull, materialize_grads=True)
    return sketch(*results)


@dataclass(frozen=True)
class Method:
    summary: str
    recipe: SearchRecipe  # as published for CIFAR
    evaluation: str = "paper"  # the training recipe that its paper judges genotypes by
    imagenet: SearchRecipe | None = None
    short: Mapping[str, Any] = field(default_factory=dict)  # its own changes in the short recipes

    # α and the weights of the operations are both 2 × edges × operations.
    mix: OnTables = softmax  # from α to those weights, in every pass
    penalty: OnTables | None = None  # from α to a term of its loss
    perturb: OnTables | None = None  # those weights, in the weight step
    prune: Callable[[Searched], None] | None = None  # after each epoch; it may zero `kept`
    select: Callable[[Searched], Genotype] = strongest  # once, after the last epoch
    on_epoch: Callable[[dict[str, Any]], object] | None = None  # sees the record; true stops

    def weights(self, alpha: Tensor, progress: Progress) -> Tensor:
        """What its mix gives. If that is drawn at random, α's softmax stands for it."""
        with forked_random(alpha.device):
            first, second = self.mix(alpha, progress), self.mix(alpha, progress)
        return first if torch.equal(first, second) else softmax(alpha, progress)

    def behaviour(self, recipe: SearchRecipe) -> Behaviour:
        """The functions of tables are tried out, with their gradients. The others are read."""
        parts: dict[str, Any] = {}
        rows = recipe.search_space.normal
        table = waves(2, len(rows), len(rows[0]))
        for name in ("mix", "penalty", "perturb"):
            if function := getattr(self, name):
                parts[name] = _sketch_of(function, table, of_alpha=name != "perturb")
        for name in ("prune", "select"):
            function = getattr(self, name)
            if function and not getattr(function, "__module__", "").startswith("acatool."):
                parts[name] = digest_of_code(function)
        defaults = asdict(SearchRecipe())
        own = {name: each for name, each in asdict(self.recipe).items() if each != defaults[name]}
        settings = (sorted(own.items()), sorted(self.short.items()), self.evaluation)
        return parts | {"settings": repr(settings)}

    def check(self, recipe: SearchRecipe) -> None:
        """Refuse a function that gives the wrong shape. Broadcasting would hide it."""
        rows = recipe.search_space.normal
        table = torch.full((2, len(rows), len(rows[0])), 1 / len(rows[0]), requires_grad=True)
        progress = Progress(torch.zeros(()), recipe.epochs)
        for name, wanted in (("mix", table.shape), ("perturb", table.shape), ("penalty", ())):
            if (function := getattr(self, name)) is None:
                continue
            with forked_random(table.device):
                result = function(table, progress)
            if not (isinstance(result, Tensor) and result.shape == wanted):
                found = list(result.shape) if isinstance(result, Tensor) else brief(result)
                raise UserError(
                    f"the method's {name} must give a tensor of shape {list(wanted)}, not {found}."
                )
            if name != "perturb" and not result.requires_grad:
                raise UserError(f"the method's {name} passes no gradient back to α.")

    def recipes(self, layout: str) -> dict[str, SearchRecipe]:
        """`quick` keeps the method, with an α rate that moves the strengths in a hundred steps."""
        short = customised(self.recipe, {"epochs": 3 if self.recipe.prune_to else 6})
        quick = replace(short, batch_size=64, learning_rate=0.05, alpha_learning_rate=0.03)
        modern = replace(quick, **MUON) if quick.order == 1 else quick  # the second unrolls SGD
        quick, modern = (replace(each, **self.short) for each in (quick, modern))
        if layout == "cifar":
            return {"paper": self.recipe, "quick": quick, "modern": modern}
        recipes = {"paper": self.imagenet or self.recipe, "quick": quick, "modern": modern}
        return {name: replace(recipe, **IMAGENET_AUGMENTATION) for name, recipe in recipes.items()}
