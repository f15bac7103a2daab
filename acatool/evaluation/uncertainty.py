"""How sure a net is, and whether it is right to be."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BINS = 15


def mutual_information(members: Tensor) -> Tensor:
    """For each image of N×T×K logits, in nats: the entropy of the mean less the mean entropy."""
    probabilities = members.double().softmax(2)
    of_mean = torch.special.entr(probabilities.mean(1)).sum(1)  # entr(0) is 0, not NaN
    information: Tensor = of_mean - torch.special.entr(probabilities).sum(2).mean(1)
    return information.clamp(min=0)


def separation(positives: Sequence[float], negatives: Sequence[float]) -> float:
    """The area under the ROC curve: the chance that a positive scores above a negative."""
    from sklearn.metrics import roc_auc_score

    is_positive = [True] * len(positives) + [False] * len(negatives)
    return float(roc_auc_score(is_positive, [*positives, *negatives]))


@dataclass(frozen=True)
class Bin:
    """The images whose top probability is in (low, high]."""

    low: float
    high: float
    images: int
    confidence: float
    accuracy: float


def reliability_bins(confidence: Tensor, right: Tensor) -> list[Bin]:
    """The bins that hold an image."""
    places = ((confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
    bins = []
    for place in places.unique().tolist():
        inside = places == place
        bins.append(
            Bin(
                low=place / BINS,
                high=(place + 1) / BINS,
                images=int(inside.sum()),
                confidence=float(confidence[inside].mean()),
                accuracy=float(right[inside].double().mean()),
            )
        )
    return bins


def calibration_error(bins: Sequence[Bin]) -> float:
    gaps = sum(each.images * abs(each.accuracy - each.confidence) for each in bins)
    return gaps / sum(each.images for each in bins)
