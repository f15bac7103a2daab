"""DARTS and those of its relatives that differ from it in settings alone."""

from dataclasses import replace

from acatool.config.search import SearchRecipe
from acatool.genotype.spaces import AVG_POOL, NONE, SKIP
from acatool.search.method import Method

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
    """ACA's change to any method: no skip to choose, a shallow super-net, and refills."""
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
