"""RobustDARTS's warning sign: the validation loss growing sharp in α, and its rule for stopping."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from acatool.data.batches import Batch
from acatool.kernels.backends import full_precision
from acatool.search.bilevel import VALIDATION, BilevelStep
from acatool.store.files import Record
from acatool.training.loss import cross_entropy

IMAGES = 64  # at most. A second derivative takes several times a step's memory.
TOLERANCE = 1e-4
# In measurements, which its authors take every second epoch.
WINDOW, LAG, STEPS_BACK, FIRST_TESTED = 5, 4, 6, 11
MOST_GROWTH = 1.3


def dominant_eigenvalue(step: BilevelStep, batch: Batch) -> float:
    """Return the largest signed eigenvalue of the loss's Hessian in α, with α's weight decay.

    Lanczos iteration needs some dozens of products with the Hessian in place of one
    for each entry of α. Where the method draws its mix, the softmax stands for it.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh  # other searches run without scipy

    images, labels = (tensor[:IMAGES] for tensor in batch)
    alpha = step.architecture.alpha
    with step.learning_only([alpha]), full_precision():
        logits = step.logits(images, step.steady_mix())
        loss = cross_entropy(logits, labels, step.log_shares.get(VALIDATION))
        (gradient,) = torch.autograd.grad(loss, alpha, create_graph=True)

        def times_hessian(vector: Any) -> Any:
            direction = torch.tensor(vector).to(alpha).view_as(alpha)
            (product,) = torch.autograd.grad(gradient, alpha, direction, retain_graph=True)
            return product.flatten().double().cpu().numpy() + vector.ravel()

        # Shifted by 1, since the iteration cannot start on a Hessian that is all zeros.
        size = alpha.numel()
        shifted = LinearOperator((size, size), times_hessian, dtype=np.float64)
        start = np.random.default_rng(0).normal(size=size)
        (largest,) = eigsh(
            shifted, 1, which="LA", v0=start, tol=TOLERANCE, return_eigenvectors=False
        )
    return float(largest) - 1 + step.recipe.alpha_weight_decay


def epoch_to_return_to(history: Sequence[Record]) -> int | None:
    """Return an earlier epoch if the eigenvalue's running mean has just grown too fast."""
    stage = history[-1]["stage"]
    measured = [each for each in history if "eigenvalue" in each and each["stage"] == stage]
    if "eigenvalue" not in history[-1] or len(measured) <= FIRST_TESTED:
        return None
    values = [each["eigenvalue"] for each in measured]
    now, before = fmean(values[-WINDOW:]), fmean(values[-WINDOW - LAG : -LAG])
    has_grown = before > 0 and now > MOST_GROWTH * before
    return int(measured[-1 - STEPS_BACK]["epoch"]) if has_grown else None
