"""How often a net is right on a split, and how sure it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.console import progress
from acatool.data.images import Images
from acatool.errors import UserError
from acatool.kernels.backends import full_precision
from acatool.nets.classifier import Classifier, pooled

BINS = 15
Members = Callable[[Tensor], Tensor]  # pixels on the CPU to N×T×K logits on the CPU


def mutual_information(members: Tensor) -> Tensor:
    """Return, for N×T×K logits, the entropy of the members' mean less their mean entropy (nats)."""
    probabilities = members.double().softmax(2)
    of_mean = torch.special.entr(probabilities.mean(1)).sum(1)  # entr(0) is 0, not NaN
    information: Tensor = of_mean - torch.special.entr(probabilities).sum(2).mean(1)
    return information.clamp(min=0)


def separation(positives: Sequence[float], negatives: Sequence[float]) -> float:
    """Return the area under the ROC curve: the chance that a positive scores above a negative."""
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
    """Sort the images into bins by their top probability, and return those that hold any."""
    places = ((confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
    bins = []
    for place in places.unique().tolist():
        inside = places == place
        sure, accuracy = (float(each[inside].double().mean()) for each in (confidence, right))
        bins.append(Bin(place / BINS, (place + 1) / BINS, int(inside.sum()), sure, accuracy))
    return bins


def calibration_error(bins: Sequence[Bin]) -> float:
    """Return the mean gap between the top probability and the accuracy."""
    gaps = sum(each.images * abs(each.accuracy - each.confidence) for each in bins)
    return gaps / sum(each.images for each in bins)


@dataclass(frozen=True)
class Scores:
    """A net's results on a split, with one entry for each image."""

    labels: Tensor
    predictions: Tensor
    losses: Tensor
    confidence: Tensor  # the top probability
    information: Tensor  # between the prediction and the member; 0 where there is just one

    @property
    def right(self) -> Tensor:
        """Whether each prediction is right."""
        return self.predictions == self.labels

    @property
    def accuracy(self) -> float:
        """The share of right predictions."""
        return int(self.right.sum()) / len(self.labels)

    @property
    def loss(self) -> float:
        """The mean cross-entropy."""
        return float(self.losses.mean())

    def reliability(self) -> list[Bin]:
        """Return the bins of a reliability diagram."""
        return reliability_bins(self.confidence, self.right)


def require_finite(results: Tensor) -> None:
    """Refuse results that hold NaN or infinity."""
    if not results.isfinite().all():
        raise UserError(
            "the network gives NaN or infinity in evaluation, so its training has diverged. "
            "Train it with a lower rate: --set learning_rate=..."
        )


def in_torch(net: Classifier, device: torch.device) -> Members:
    """Move the net to the device, and return its forward pass in float32, as a file computes."""
    net.to(device).eval()

    @torch.no_grad()
    def members(pixels: Tensor) -> Tensor:
        with full_precision():
            return net.members(pixels.to(device)).cpu()

    return members


def score(members: Members, split: Images, *, shared: bool = False) -> Scores:
    """Test a net on a split. If `shared`, all ranks must call this, and they divide the images."""
    share = slice(ranks.own(), None, ranks.count()) if shared else slice(None)
    table = torch.zeros(4, len(split), dtype=torch.float64)
    own, own_columns = split.select(share), table[:, share]
    done = 0
    with progress("test", len(own)) as advance:
        for pixels, labels in own.chunks():
            logits = members(pixels)
            log_probabilities = pooled(logits.double())
            top, predictions = log_probabilities.max(1)
            losses = F.nll_loss(log_probabilities, labels, reduction="none")
            rows = [predictions.double(), losses, top.exp(), mutual_information(logits)]
            own_columns[:, done : done + len(labels)] = torch.stack(rows)
            done += len(labels)
            advance(len(labels))
    if shared:
        (table,) = ranks.total([table])
    predictions, losses, confidence, information = table
    return Scores(split.labels, predictions.long(), losses, confidence, information)
