"""How sure an ensemble is, and whether it is right to be."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.console import progress
from acatool.data.splits import Images
from acatool.stochastic.ensemble import pooled
from acatool.training.scoring import Classify

BINS = 15


def mutual_information(members: Tensor) -> Tensor:
    """For each image of N×T×K logits, in nats: the entropy of the mean less the mean entropy."""
    probabilities = members.double().softmax(2)
    of_mean = torch.special.entr(probabilities.mean(1)).sum(1)  # entr(0) is 0, not NaN
    information: Tensor = of_mean - torch.special.entr(probabilities).sum(2).mean(1)
    return information.clamp(min=0)


def separation(positives: Iterable[float], negatives: Iterable[float]) -> float:
    """The area under the ROC curve: the chance that a positive scores above a negative."""
    from sklearn.metrics import roc_auc_score

    scores = [(1, score) for score in positives] + [(0, score) for score in negatives]
    return float(roc_auc_score(*zip(*scores, strict=True)))


@dataclass(frozen=True)
class Bin:
    """The images whose top probability is in (low, high]."""

    low: float
    high: float
    images: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Verdicts:
    """One entry for each image."""

    right: Tensor
    loss: Tensor
    confidence: Tensor
    information: Tensor

    def reliability(self) -> list[Bin]:
        """The bins that hold an image."""
        places = ((self.confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
        bins = []
        for place in sorted(set(places.tolist())):
            inside = places == place
            means = (float(values[inside].mean()) for values in (self.confidence, self.right))
            bins.append(Bin(place / BINS, (place + 1) / BINS, int(inside.sum()), *means))
        return bins

    def calibration_error(self) -> float:
        gaps = (each.images * abs(each.accuracy - each.confidence) for each in self.reliability())
        return sum(gaps) / len(self.right)


def judge(members: Classify, split: Images, *, shared: bool = False) -> Verdicts:
    """`members` gives N×T×K logits. If `shared`, all ranks call this and divide the images."""
    share = slice(ranks.own(), None, ranks.count()) if shared else slice(None)
    table, own, done = torch.zeros(4, len(split), dtype=torch.float64), split.select(share), 0
    with progress("test", len(own)) as advance:
        for pixels, labels in own.chunks():
            logits = members(pixels)
            mean = pooled(logits.double())
            right, loss = mean.argmax(1) == labels, F.nll_loss(mean, labels, reduction="none")
            found = [right.double(), loss, mean.amax(1).exp(), mutual_information(logits)]
            table[:, share][:, done : done + len(labels)] = torch.stack(found)
            done += len(labels)
            advance(len(labels))
    return Verdicts(*(ranks.total([table])[0] if shared else table))
