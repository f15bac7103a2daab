"""A batch's accuracy and loss, with classes balanced by logit adjustment (Menon et al., 2021).

The loss sees each logit plus the logarithm of its class's share of the images. That term accounts
for how common a class is, so the net's own logits need not, and they predict as if all classes were
as common. Drawing rare images more often does less, because the net learns those few by heart.
"""

import torch.nn.functional as F
from torch import Tensor

from acatool.data.images import Images


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the share of right predictions, as a tensor on the device."""
    return (logits.argmax(1) == labels).float().mean()


def log_shares_of(split: Images, classes: int) -> Tensor:
    """Return the logarithm of each class's share of the images."""
    counts = split.labels.bincount(minlength=classes).clamp(min=1)
    return (counts / counts.sum()).log()


def cross_entropy(
    logits: Tensor, labels: Tensor, log_shares: Tensor | None, smoothing: float = 0
) -> Tensor:
    """Return the mean cross-entropy, balanced if the classes' shares are given."""
    if log_shares is None:
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)
    log_probabilities = (logits + log_shares).log_softmax(1)
    # Labels are smoothed towards the shares. Smoothed evenly, every image would seem to be of a
    # rare class more often than any is, and the net would predict that class for all.
    of_smoothing = -(log_shares.exp() * log_probabilities).sum(1).mean()
    return (1 - smoothing) * F.nll_loss(log_probabilities, labels) + smoothing * of_smoothing
