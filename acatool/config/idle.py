"""Settings that do nothing unless another is on. A user who changes one should know."""

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple

from acatool.config.options import Options
from acatool.config.recipe import Recipe
from acatool.console import warn


class Need(NamedTuple):
    settings: tuple[str, ...]
    words: str
    is_met: Callable[[Any, Options], object]  # given the recipe


NEEDS = (
    Need(("milestones",), "schedule=steps", lambda recipe, _: recipe.schedule == "steps"),
    Need(
        ("muon_rate", "muon_momentum", "muon_weight_decay"),
        "optimiser=muon",
        lambda recipe, _: recipe.optimiser == "muon",
    ),
    Need(("triton",), "the Triton kernels, which acatool no longer has", lambda *_: False),
    Need(("nesterov",), "momentum", lambda recipe, _: recipe.momentum),
    Need(("crop_fill",), "crop_padding", lambda recipe, _: recipe.crop_padding),
    Need(("alternating_flip",), "flip=on", lambda recipe, _: recipe.flip),
    Need(("shuffle",), "partial above 1", lambda recipe, _: recipe.partial > 1),
    Need(("added_cells",), "prune_to", lambda recipe, _: recipe.prune_to),
    Need(
        ("epochs", "learning_rate", "alpha_learning_rate", "alpha_weight_decay", "tuning_epochs"),
        "trains=on",
        lambda recipe, _: getattr(recipe, "trains", True),
    ),
    Need(("candidates", "random_baselines"), "a budget", lambda _, options: options.budget),
    Need(("teacher_size",), "--teacher", lambda _, options: options.teacher),
    Need(("consistency", "ramp", "patience"), "--labels", lambda _, options: options.labels),
)


def warn_of_idle_settings(recipe: Recipe, changed: Iterable[str], options: Options) -> None:
    """One that the user has turned off is no surprise."""
    for name, need in product(changed, NEEDS):
        if name in need.settings and getattr(recipe, name) and not need.is_met(recipe, options):
            warn(f"the setting {name} has no effect without {need.words}.")
