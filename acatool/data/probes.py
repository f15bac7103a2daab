"""A linear probe: how well a ridge regression on some features tells the classes apart."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.data.images import Images, folds_of

FOLDS = 5
NEGLIGIBLE = 0.005  # a difference of mean losses
SHARPNESS = torch.logspace(0, 1.6, 17)  # the factors that are tried, to turn scores into logits


class Probe(NamedTuple):
    """A linear classifier of (features − centre) / spread, and how it fared in cross-validation."""

    centre: Tensor
    spread: Tensor
    weight: Tensor  # K×D
    right: Tensor  # for each image, as is the loss
    losses: Tensor

    @property
    def accuracy(self) -> float:
        return float(self.right.double().mean())

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def is_worse_than(self, other: "Probe", errors: float) -> bool:
        """Tell whether its loss on the same images is higher by over so many standard errors."""
        gaps = self.losses - other.losses
        return bool(
            gaps.mean() > max(errors * gaps.std(correction=0) / len(gaps) ** 0.5, NEGLIGIBLE)
        )


def _ridge(inputs: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return the D×K weights, by the smaller of the two systems that give them."""
    if len(inputs) < inputs.shape[1]:
        kernel = inputs @ inputs.T + penalty * torch.eye(len(inputs))
        return inputs.T @ torch.cholesky_solve(targets, torch.linalg.cholesky(kernel))
    gram = inputs.T @ inputs + penalty * torch.eye(inputs.shape[1])
    return torch.cholesky_solve(inputs.T @ targets, torch.linalg.cholesky(gram))


def fit_probe(features: Tensor, images: Images, classes: int, penalty: float = 0.5) -> Probe:
    """Fit a probe to the images' N×D features. Its cross-validation keeps groups whole."""
    labels, folds = images.labels.cpu(), folds_of(images, FOLDS)
    centre, deviation = features.mean(0), features.std(0, correction=0)
    spread = deviation + 0.1 * deviation.mean() + 1e-6  # so that a nearly dead feature stays small
    scale = features.shape[1] ** -0.5  # an image's inputs then have a length of about 1
    inputs, targets = scale * (features - centre) / spread, F.one_hot(labels, classes) - 1 / classes
    scores = torch.zeros(len(labels), classes)
    for fold in folds.unique():
        own = folds == fold
        scores[own] = inputs[own] @ _ridge(inputs[~own], targets[~own], penalty)
    sharpness = min(SHARPNESS, key=lambda each: float(F.cross_entropy(each * scores, labels)))
    losses = F.cross_entropy(sharpness * scores, labels, reduction="none")
    weight = sharpness * scale * _ridge(inputs, targets, penalty).T
    return Probe(centre, spread, weight, scores.argmax(1) == labels, losses)
