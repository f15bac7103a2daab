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
# With few labels the head's guesses are spread among neighbours (Zhou et al., 2004).
FEW_A_CLASS = 100
NEIGHBOURS, NEIGHBOURS_SHARE, SPREADING_ROUNDS = 10, 0.8, 10
COMPARED_AT_ONCE = 1024  # images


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


def nearest_neighbours(components: Tensor) -> Tensor:
    """N×NEIGHBOURS positions, by the cosine."""
    directions, found = F.normalize(components), []
    for rows in torch.arange(len(components)).split(COMPARED_AT_ONCE):
        cosines = directions[rows] @ directions.T
        cosines[torch.arange(len(rows)), rows] = -torch.inf  # no image is its own neighbour
        found.append(cosines.topk(NEIGHBOURS).indices)
    return torch.cat(found)


def _spread(guesses: Tensor, labels: Tensor, neighbours: Tensor) -> Tensor:
    """Each image's probabilities move towards its neighbours'. The first images keep `labels`."""
    known = F.one_hot(labels, guesses.shape[1]).float()
    spread = torch.cat([known, guesses[len(known) :]])
    for _ in range(SPREADING_ROUNDS):
        around = F.embedding_bag(neighbours, spread, mode="mean")
        spread = guesses.lerp(around, NEIGHBOURS_SHARE)
        spread[: len(known)] = known
    return spread


def semi_supervised_head(
    labelled: Tensor, labels: Tensor, unlabelled: Tensor, classes: int
) -> Head:
    """With few labels it is fitted again, on its guesses as each image's neighbours mend them."""
    head = fit_head(labelled, labels, classes)
    has_few_labels = len(labelled) < min(FEW_A_CLASS * classes, len(unlabelled))
    has_neighbours = len(unlabelled) >= NEIGHBOURS * classes  # else they are of other classes
    if not (has_few_labels and has_neighbours):
        return head
    components = torch.cat([labelled, unlabelled[sampled(len(unlabelled))]]).float()
    spread = _spread(head(components).softmax(1), labels, nearest_neighbours(components))
    return fit_head(components, spread.argmax(1), classes)
