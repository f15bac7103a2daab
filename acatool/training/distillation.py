"""A small head on a teacher's features, and the distillation targets that the two give."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool import ranks
from acatool.data.images import Images, ImageSource
from acatool.data.preprocessing import Preprocessing
from acatool.data.sources import open_unlabelled
from acatool.data.splits import Data, with_unlabelled
from acatool.data.stores import joined
from acatool.files import PathLike
from acatool.plan.layers import Size
from acatool.training.teacher_features import FeatureExtractor, View, open_extractor

COMPONENTS = 256
MOST_FITTED = 50_000  # images. Of more, an even sample is taken.
PENALTY = 0.05  # on the squared weights, beside the sum of the images' losses
ITERATIONS = 100
# With few labels the head's guesses are spread among neighbours (Zhou et al., 2004).
FEW_A_CLASS = 100
NEIGHBOURS, NEIGHBOURS_SHARE, SPREADING_ROUNDS = 10, 0.8, 10
COMPARED_AT_ONCE = 1024  # images
LEAST_LEAD = 0.005  # in accuracy, without a warning


def sampled(count: int) -> slice:
    """Return an even sample of `count` positions, small enough to fit a model on."""
    return slice(None, None, max(-(-count // MOST_FITTED), 1))


@dataclass(frozen=True)
class Components:
    """Projects features of length 1 on their principal axes, to a mean length of about 1."""

    mean: Tensor
    axes: Tensor  # D×COMPONENTS

    def __call__(self, features: Tensor) -> Tensor:
        return (F.normalize(features) - self.mean) @ self.axes


def fit_components(features: Tensor) -> Components:
    """Find the principal components of N×D features."""
    mean = F.normalize(features).mean(0)
    centred = (F.normalize(features) - mean).double()
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    length = variances.sum().sqrt().clamp(min=1e-12)
    return Components(mean, (axes.flip(1)[:, :COMPONENTS] / length).float())


class Head(NamedTuple):
    """A linear classifier of components."""

    weight: Tensor  # K×COMPONENTS
    bias: Tensor

    def __call__(self, components: Tensor) -> Tensor:
        return F.linear(components, self.weight, self.bias)


def fit_head(components: Tensor, labels: Tensor, classes: int) -> Head:
    """Fit a logistic regression."""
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
    """Return each image's N×NEIGHBOURS nearest others, by the cosine."""
    directions, found = F.normalize(components), []
    for rows in torch.arange(len(components)).split(COMPARED_AT_ONCE):
        cosines = directions[rows] @ directions.T
        cosines[torch.arange(len(rows)), rows] = -torch.inf  # no image is its own neighbour
        found.append(cosines.topk(NEIGHBOURS).indices)
    return torch.cat(found)


def _spread(guesses: Tensor, labels: Tensor, neighbours: Tensor) -> Tensor:
    """Move each image's probabilities towards its neighbours'. The first keep their `labels`."""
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
    """Fit a head. With few labels, fit it again on guesses that neighbours have mended."""
    head = fit_head(labelled, labels, classes)
    has_few_labels = len(labelled) < min(FEW_A_CLASS * classes, len(unlabelled))
    has_neighbours = len(unlabelled) >= NEIGHBOURS * classes  # else they are of other classes
    if not (has_few_labels and has_neighbours):
        return head
    components = torch.cat([labelled, unlabelled[sampled(len(unlabelled))]]).float()
    spread = _spread(head(components).softmax(1), labels, nearest_neighbours(components))
    return fit_head(components, spread.argmax(1), classes)


@dataclass(frozen=True)
class DistillationTargets:
    """What a student learns from, for each of the images that it trains on."""

    images: Images  # labelled and unlabelled. Each has its own position in place of a label.
    labels: Tensor  # by position; NO_LABEL where there is none
    components: Tensor  # by position, in half precision
    head: Head


def for_teacher(preprocessing: Preprocessing, side: int) -> Preprocessing:
    """Return how a teacher reads images: whole, and at its own size."""
    return replace(preprocessing, sides=(side, side), crop_fraction=1)


@dataclass(frozen=True)
class Teacher:
    """A teacher for one run's data. It computes nothing unasked, so a plan can count it first."""

    extractor: FeatureExtractor
    source: ImageSource  # read for the teacher
    data: Data  # read for the student
    folder: Images | None  # the unlabelled images from outside the source, read for the teacher
    device: torch.device

    def _view(self, images: Images) -> View:
        return View(self.extractor, images, self.source.preprocessing, self.device)

    @cached_property
    def _parts(self) -> list[tuple[View, Images]]:
        """The training images, and then the unlabelled ones."""
        own = self._view(self.source.open())
        parts = [(own, images) for images in (self.data.train, self.data.hidden) if images]
        if self.folder and self.data.unlabelled:
            parts.append((self._view(self.folder), self.data.unlabelled))
        return parts

    @cached_property
    def _test(self) -> tuple[View, Images]:
        name = "train" if self.data.held_out else self.data.test_name
        return self._view(self.source.open(name)), self.data.open_test().images

    def seconds(self) -> float:
        """Estimate how long it still needs to look at all images."""
        return sum(view.seconds(images) for view, images in (*self._parts, self._test))

    @cached_property
    def _components(self) -> Components:
        with ranks.one_first():  # all looking comes before the training, as the plan has it
            for view, images in (self._test, *self._parts):
                view.compute(images)
        sample = sampled(sum(len(images) for _, images in self._parts))
        parts = (
            part for view, images in self._parts for part in view.features(images.select(sample))
        )
        features = torch.cat(list(parts))
        return ranks.on_leader(lambda: fit_components(features))

    def _described(self, view: View, images: Images) -> Tensor:
        return torch.cat([self._components(part).half() for part in view.features(images)])

    def targets(self, labelled: Images) -> DistillationTargets:
        """Return the targets for these training images and for all unlabelled ones."""
        (own, _), *others = self._parts
        parts = [(own, labelled), *others]
        components = torch.cat([self._described(*part) for part in parts])
        images = joined([each for _, each in parts])
        count, classes = len(labelled), len(self.data.classes)
        head = ranks.on_leader(
            lambda: semi_supervised_head(
                components[:count], labelled.labels, components[count:], classes
            )
        )
        numbered = replace(images, labels=torch.arange(len(images)))
        return DistillationTargets(numbered, images.labels, components, head)

    def accuracy(self, targets: DistillationTargets) -> float:
        """Test the head that gave these targets."""
        view, test = self._test
        guesses = targets.head(self._described(view, test).float()).argmax(1)
        return float((guesses == test.labels).double().mean())


def open_teacher(
    name: PathLike,
    side: int,
    source: ImageSource,
    data: Data,
    unlabelled: PathLike | None,
    device: torch.device,
) -> Teacher:
    """Open a teacher for a run. Its `data` is the run's with the `unlabelled` folder's images."""
    with ranks.one_first():
        extractor = open_extractor(name, side)
    folder = None
    if unlabelled is not None:
        data = with_unlabelled(data, open_unlabelled(unlabelled, data.preprocessing))
        folder = open_unlabelled(unlabelled, for_teacher(data.preprocessing, side))
    if source.reopen:
        source = source.reopen(for_teacher(source.preprocessing, side))
    return Teacher(extractor, source, data, folder, device)


def teacher_warnings(teacher: float, student: float, size: Size) -> list[str]:
    """Return a warning if the teacher's accuracy is no better than its student's."""
    if teacher >= student + LEAST_LEAD:
        return []
    return [
        f"the teacher is no better than its student on these images: {teacher:.1%} against "
        f"{student:.1%}. Either the net has learnt all that it can teach, or the images, of "
        f"{size}, are too unlike the colour photos that it learnt from. A run without it tells."
    ]
