"""β-DARTS (Ye et al., 2022): a growing penalty that pulls each edge's strengths together."""

from torch import Tensor

from acatool.search.methods.table import register_method
from acatool.search.model import Progress


def beta_decay(alpha: Tensor, progress: Progress) -> Tensor:
    """Return the edges' mean of log Σ exp α, with a weight that rises to `beta_weight`."""
    weight: Tensor = progress.settings["beta_weight"] * progress.epoch / progress.epochs
    return weight * alpha.logsumexp(-1).mean()


register_method(
    "beta-darts",
    summary="β-DARTS: DARTS with a growing penalty on each edge's logsumexp of α",
    declares={"beta_weight": 25.0},  # its authors' 0.5 an epoch
    paper={"space": "no-none"},
    quick={"beta_weight": 1, "alpha_weight_decay": 0},
    nb201={"epochs": 100, "beta_weight": 50, "weight_decay": 3e-4, "nesterov": False},
    nb201_quick={"channels": 12, "epochs": 4, "weights_only_epochs": 1},  # narrower, skips win
    penalty=beta_decay,
)
