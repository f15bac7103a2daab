"""How well a net does on a split."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.console import progress
from acatool.data.images import Images
from acatool.errors import UserError
from acatool.evaluation.uncertainty import Bin, mutual_information, reliability_bins
from acatool.kernels.precision import full_precision
from acatool.nets.classifier import Classifier, pooled

Members = Callable[[Tensor], Tensor]  # pixels on the CPU to N×T×K logits on the CPU


@dataclass(frozen=True)
class Scores:
    """One entry for each image."""

    labels: Tensor
    predictions: Tensor
    losses: Tensor
    confidence: Tensor  # the top probability
    information: Tensor  # between the prediction and the member; 0 where there is just one

    @property
    def right(self) -> Tensor:
        return self.predictions == self.labels

    @property
    def accuracy(self) -> float:
        return int(self.right.sum()) / len(self.labels)

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def reliability(self) -> list[Bin]:
        return reliability_bins(self.confidence, self.right)


def require_finite(results: Tensor) -> None:
    if not results.isfinite().all():
        raise UserError(
            "the network gives NaN or infinity in evaluation, so its training has diverged. "
            "Train it with a lower rate: --set learning_rate=..."
        )


def in_torch(net: Classifier, device: torch.device) -> Members:
    """In float32 on any device, as the exported net will compute."""
    net.to(device).eval()

    @torch.no_grad()
    def members(pixels: Tensor) -> Tensor:
        with full_precision():
            return net.members(pixels.to(device)).cpu()

    return members


def score(members: Members, split: Images, *, shared: bool = False) -> Scores:
    """If `shared`, every rank must call this, and each image is scored by exactly one."""
    share = slice(ranks.own(), None, ranks.count()) if shared else slice(None)
    table = torch.zeros(4, len(split), dtype=torch.float64)
    own_columns, own, done = table[:, share], split.select(share), 0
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
