"""A teacher's features in a few components, and the logistic regression that classifies them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

COMPONENTS = 256
MOST_FITTED = 50_000  # images. Of more, an even sample is taken.
PENALTY = 0.05  # on the squared weights, beside the sum of the images' losses
ITERATIONS = 100
# With few labels the head then learns from its surest guesses too, more of them in each round.
GUESSED_SHARES, FEW_A_CLASS = (0.2, 0.4, 0.6), 100


def sampled(count: int) -> slice:
    return slice(None, None, max(-(-count // MOST_FITTED), 1))


@dataclass(frozen=True)
class Components:
    """The principal ones, of features of length 1. They are scaled to a mean length of about 1."""

    mean: Tensor
    axes: Tensor  # D×COMPONENTS

    def __call__(self, features: Tensor) -> Tensor:
        return (F.normalize(features) - self.mean) @ self.axes


def fit_components(features: Tensor) -> Components:
    mean = F.normalize(features).mean(0)
    centred = (F.normalize(features) - mean).double()
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    length = variances.sum().sqrt().clamp(min=1e-12)
    return Components(mean, (axes.flip(1)[:, :COMPONENTS] / length).float())


class Head(NamedTuple):
    weight: Tensor  # K×COMPONENTS
    bias: Tensor

    def __call__(self, components: Tensor) -> Tensor:
        return F.linear(components, self.weight, self.bias)


def fit_head(components: Tensor, labels: Tensor, classes: int) -> Head:
    sample = sampled(len(labels))
    components, labels = components[sample].float(), labels[sample]
    head = Head(torch.zeros(classes, components.shape[1]), torch.zeros(classes))
    optimiser = torch.optim.LBFGS(
        [each.requires_grad_() for each in head], max_iter=ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        penalty = PENALTY / 2 * head.weight.square().sum() / len(labels)
        total = F.cross_entropy(head(components), labels) + penalty
        total.backward()
        return total

    optimiser.step(loss)
    return Head(*(each.detach() for each in head))


def _surest(logits: Tensor, share: float) -> Tensor:
    """The positions of that share of the guesses for each class."""
    confidence, guesses = logits.softmax(1).max(1)
    order = confidence.argsort(descending=True, stable=True)
    by_class = (order[guesses[order] == label] for label in guesses.unique())
    return torch.cat([each[: round(share * len(each))] for each in by_class])


def self_trained_head(labelled: Tensor, labels: Tensor, unlabelled: Tensor, classes: int) -> Head:
    head = fit_head(labelled, labels, classes)
    if len(unlabelled) < len(labelled) or len(labelled) >= FEW_A_CLASS * classes:
        return head
    unlabelled = unlabelled[sampled(len(unlabelled))].float()
    for share in GUESSED_SHARES:
        logits = head(unlabelled)
        sure = _surest(logits, share)
        guessed = torch.cat([labels, logits[sure].argmax(1)])
        head = fit_head(torch.cat([labelled.float(), unlabelled[sure]]), guessed, classes)
    return head
