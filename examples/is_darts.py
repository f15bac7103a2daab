"""IS-DARTS (He et al., 2024) as a plug-in. It has no α, and drops operations by their outputs.

acatool search --plugin examples/is_darts.py --method is-darts --space nb201 --recipe quick
"""

import torch

import acatool

LAST_EPOCHS = 4 / 15  # the share of the search in which it prunes: epochs 22 to 28 of 30


def equal_shares(alpha, progress):
    """An edge is the sum of its remaining operations, over the number that it began with."""
    return progress.searched.kept / alpha.shape[-1]


def information(z):
    """The mean of 3(z − μ)² / σ⁶, with μ and σ taken across the channels at each pixel."""
    variance, mean = torch.var_mean(z, dim=1, keepdim=True)
    return (3 * (z - mean).square() / variance**3).mean()


def operations_left(epoch, epochs, operations):
    """Spread the decisions over the last epochs, so that one operation remains."""
    steps = operations - 1
    due = [int(epochs * (1 - LAST_EPOCHS * (steps - n) / steps) + 1e-9) for n in range(steps)]
    return operations - sum(epoch >= each for each in due)


@torch.no_grad()
def drop_the_highest(searched):
    wanted = operations_left(searched.epoch, searched.recipe.epochs, searched.kept.shape[-1])
    while searched.kept[0, 0].sum() > wanted:
        searched.scores.zero_()
        for images, _ in searched.batches(searched.recipe.scoring_batches):
            for output in searched.outputs(images):
                searched.scores[output.place] += information(output.value)
        ranks = searched.scores.nan_to_num_(nan=1e30, posinf=1e30)  # NaN counts as highest
        highest = ranks.masked_fill(searched.kept == 0, -1).argmax(-1, keepdim=True)
        searched.kept.scatter_(-1, highest, 0)
    searched.log("operations_left", wanted)


acatool.register_method(
    "is-darts",
    summary="IS-DARTS: each edge drops the operations whose outputs score highest",
    settings={"learns_alpha": False, "scoring_batches": 4},
    paper={"epochs": 30},
    nb201={"epochs": 30},
    mix=equal_shares,
    prune=drop_the_highest,
)
