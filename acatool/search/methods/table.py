"""The table of search methods: DARTS, its relatives that only change settings, and adding more."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from acatool.config.presets import TRAINING_RECIPES
from acatool.config.search import SearchRecipe
from acatool.config.values import as_text
from acatool.errors import UserError, brief, choose, how_to_supply, unknown
from acatool.genotype.model import Genotype
from acatool.genotype.spaces import AVG_POOL, NONE, SKIP
from acatool.nets.behaviour import Behaviour
from acatool.nets.cells.custom import behaviours_of
from acatool.search.method import Method, changed
from acatool.search.model import OnTables, Searched, WeightStep

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell
SETTING = re.compile(r"[a-z][a-z0-9_]{0,39}")

DARTS = SearchRecipe()
PC_DARTS = replace(
    DARTS,
    partial=4,
    shuffle=True,
    edge_normalisation=True,
    batch_size=256,
    learning_rate=0.1,
    final_learning_rate=0,
    alpha_learning_rate=6e-4,
    weights_only_epochs=15,
)
PC_DARTS_IMAGENET = replace(
    PC_DARTS,
    partial=2,
    batch_size=1024,
    learning_rate=0.5,
    warmup_epochs=5,
    alpha_learning_rate=6e-3,
    alpha_gradient_clip=5,
    weights_only_epochs=35,
    data_share=0.125,
    alpha_every=5,
)
P_DARTS = replace(
    DARTS,
    cells=5,
    added_cells=6,
    prune_to=(5, 3),
    skip_dropout=(0.1, 0.4, 0.7),
    skip_limit=2,
    epochs=25,
    batch_size=96,
    final_learning_rate=0,
    alpha_learning_rate=6e-4,
    alpha_gradient_clip=5,
    weights_only_epochs=10,
)


def _allocating(recipe: SearchRecipe) -> SearchRecipe:
    """Apply ACA to a recipe: no skip to choose, a shallow super-net, and refills."""
    return replace(recipe, space="s6", cells=5, allocation="adaptive")


# In NAS-Bench-201's space, what `s6` is in DARTS's.
CONVOLUTIONS_ONLY = {"left_out": (NONE, SKIP, AVG_POOL)}

FAMILY = {
    "aca": Method(
        "ACA-DARTS: searches convolutions only, then refills weak edges with skips",
        replace(
            _allocating(DARTS),
            partial=4,
            shuffle=True,
            auxiliary_skip="linear",
            batch_size=512,
            learning_rate=0.2,
        ),
        imagenet=replace(_allocating(PC_DARTS_IMAGENET), auxiliary_skip="linear", data_share=1),
        nb201=CONVOLUTIONS_ONLY,
        nb201_quick={"partial": 2},
    ),
    "darts": Method("DARTS, first order", DARTS, "darts"),
    "darts-v2": Method("DARTS, second order", replace(DARTS, order=2), "darts"),
    "darts-s": Method(
        "DARTS without the skip; every edge gets 8 skip channels",
        replace(DARTS, space="s5", allocation="fixed:8"),
        "darts",
        nb201={"left_out": (SKIP,)},
    ),
    "darts-minus": Method(
        "DARTS-: a decaying auxiliary skip beside every edge",
        replace(DARTS, auxiliary_skip="linear"),
        "darts-minus",
    ),
    "pc-darts": Method(
        "PC-DARTS: partial channels and edge normalisation",
        PC_DARTS,
        "pc-darts",
        PC_DARTS_IMAGENET,
        nb201_quick={"partial": 2},
    ),
    "p-darts": Method(
        "P-DARTS: three ever deeper stages with ever fewer operations", P_DARTS, "p-darts"
    ),
    "p-aca": Method(
        "P-DARTS with ACA, and without its skip dropout and skip limit",
        replace(_allocating(P_DARTS), prune_to=(3, 2), skip_dropout=(), skip_limit=None),
        "p-darts",
    ),
    "pc-aca": Method(
        "PC-DARTS with ACA, on half the channels and without the shuffle",
        replace(_allocating(PC_DARTS), partial=2, shuffle=False),
        "pc-darts",
        replace(_allocating(PC_DARTS_IMAGENET), shuffle=False),
        nb201=CONVOLUTIONS_ONLY,
    ),
    "chain": Method(
        "Ours, for budgets: DARTS on chains of two nodes, with dense convolutions",
        replace(DARTS, space="dense", nodes=2, chain=True, cells=3),
        short={"epochs": 3},
    ),
}
METHODS = dict(FAMILY)
SHIPPED: dict[str, Method] = {}  # the package fills it once every paper's file has registered


def method_named(name: str) -> Method:
    """Return the method of this name, in any case, or refuse an unknown one."""
    if name.lower() not in METHODS:
        raise UserError(f"{unknown('method', name, METHODS)} {how_to_supply('method')}")
    return METHODS[name.lower()]


def own_methods() -> dict[str, Method]:
    """Return the methods that the user has registered."""
    return {name: method for name, method in METHODS.items() if method is not SHIPPED.get(name)}


def declared_settings() -> list[str]:
    """Return the names of the settings that any method declares."""
    return [name for method in METHODS.values() for name in method.recipe.own_settings]


def _declared(defaults: Mapping[str, object]) -> dict[str, object]:
    for name, default in defaults.items():
        if not SETTING.fullmatch(name) or name in asdict(SearchRecipe()):
            raise UserError(f"name the setting {brief(name)} otherwise: in lower case, and anew.")
        if type(default) not in (bool, int, float, str):
            raise UserError(f"the default of {name} must be a switch, a number or a word.")
    return dict(defaults)


def register_method(
    name: str,
    base: str = "darts",
    *,
    summary: str = "",
    declares: Mapping[str, object] | None = None,
    settings: Mapping[str, object] | None = None,
    paper: Mapping[str, object] | None = None,
    quick: Mapping[str, object] | None = None,
    nb201: Mapping[str, object] | None = None,
    nb201_quick: Mapping[str, object] | None = None,
    evaluation: str | None = None,
    mix: OnTables | None = None,
    penalty: OnTables | None = None,
    perturb: OnTables | None = None,
    weight_step: Callable[[WeightStep], Sequence[Tensor]] | None = None,
    prune: Callable[[Searched], None] | None = None,
    select: Callable[[Searched], Genotype] | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
) -> None:
    """Add a search method: the `base`, with other settings and functions. See docs/extending.md.

    `settings` hold in every recipe. The short recipes may replace those of `paper`, and `quick`
    is for them alone. `declares` adds settings of its own, with their defaults. A method that has
    this name already, even a built-in one, is replaced for this process.
    """
    key = str(name).lower()
    if not NAME.fullmatch(key):
        raise UserError(f"name the method {brief(name)} with up to 40 letters, digits and dashes.")
    if key == "random":  # a study's baseline
        raise UserError(f"the name {key} is taken. Give your method another.")
    parent = method_named(base)
    functions: dict[str, Any] = {
        "mix": mix,
        "penalty": penalty,
        "perturb": perturb,
        "weight_step": weight_step,
        "prune": prune,
        "select": select,
        "on_epoch": on_epoch,
    }
    given = {role: function for role, function in functions.items() if function is not None}
    for role, function in given.items():
        if not callable(function):
            raise UserError(f"a method's {role} is a function, not {brief(function)}.")
    declared = {**parent.recipe.own_settings, **_declared(declares or {})}
    everywhere, published = settings or {}, paper or {}

    def as_published(recipe: SearchRecipe) -> SearchRecipe:
        return changed(replace(recipe, own_settings=declared), everywhere, published)

    def joined(*layers: Mapping[str, object] | None) -> dict[str, str]:
        """Merge the layers as text, and refuse a wrong setting now."""
        layer = {name: value for each in layers for name, value in (each or {}).items()}
        changed(as_published(parent.recipe), layer)
        return {name: as_text(value) for name, value in layer.items()}

    evaluation = (evaluation or parent.evaluation).lower()
    choose("recipe", evaluation, TRAINING_RECIPES["cifar"])
    METHODS[key] = replace(
        parent,
        summary=summary or f"Your own, based on {base}",
        recipe=as_published(parent.recipe),
        imagenet=as_published(parent.imagenet) if parent.imagenet else None,
        short=joined(parent.short, everywhere, quick),
        nb201=joined(parent.nb201, everywhere, nb201),
        nb201_quick=joined(parent.nb201_quick, everywhere, quick, nb201_quick),
        evaluation=evaluation,
        **given,
    )


def behaviours_in(recipe: SearchRecipe, method: str | None) -> dict[str, Behaviour]:
    """Return the behaviours of the user's own operations and method that a search needs."""
    behaviours = behaviours_of(recipe.operations)
    if method and method in own_methods():  # it may share its name with an operation
        behaviours[method] = {**behaviours.get(method, {}), **METHODS[method].behaviour(recipe)}
    return behaviours
