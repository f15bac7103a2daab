"""What qualifies a test's accuracy: its confidence interval, leaked images, and harmful flips."""

from math import sqrt

import torch
from torch import Tensor

from acatool.data.images import Images
from acatool.data.seen import MOST_ASKED, near_copies
from acatool.errors import brief
from acatool.evaluation.comparison import variance_of_mean
from acatool.evaluation.scoring import Scores

Z = 1.959964  # of the normal distribution, for 95%
LEAST_NEAR_COPIES = 0.01  # of the test images, for a warning
NAMED_PAIRS = 3
GOOD = 0.9  # an accuracy that is no poor result, however few images show it


def _independent_images(right: Tensor, groups: Tensor | None) -> float:
    """Return the effective sample size. A group's images tend to be right or wrong together."""
    if groups is None:
        return len(right)
    accuracy, count = float(right.double().mean()), len(groups.unique())
    of_mean = variance_of_mean(right.double().numpy(), groups.numpy())
    return min(max(accuracy * (1 - accuracy) / of_mean, count), len(right)) if of_mean else count


def accuracy_interval(right: Tensor, groups: Tensor | None) -> tuple[float, float]:
    """Return Wilson's 95% interval for the accuracy, widened where images come in groups."""
    accuracy, images = float(right.double().mean()), _independent_images(right, groups)
    spread = Z**2 / images
    margin = Z * sqrt(accuracy * (1 - accuracy) / images + spread / images / 4)
    centre = accuracy + spread / 2
    return (centre - margin) / (1 + spread), min((centre + margin) / (1 + spread), 1)


def near_copy_warnings(scores: Scores, test: Images, train: Images) -> list[str]:
    """Warn of test images that nearly copy training images, unless the data has groups."""
    copies = near_copies(test, train) if test.groups() is None else []
    if len(copies) < max(LEAST_NEAR_COPIES * min(len(test), MOST_ASKED), 1):
        return []
    others = torch.ones(len(test), dtype=torch.bool)
    others[[copy.image for copy in copies]] = False
    without = "No others are left to test on."
    if others.any():
        accuracy = float(scores.right[others].double().mean())
        without = f"On the other {int(others.sum()):,} the accuracy is {accuracy:.1%}."
    ours, theirs = test.members(), train.members()
    pairs = (
        f"{brief(ours[each.image])} and {brief(theirs[each.original])}"
        for each in copies[:NAMED_PAIRS]
    )
    return [
        f"at least {len(copies):,} of the {len(test):,} test images are near copies of training "
        f"images, such as {'; '.join(pairs)}. {without} Other shots of one object are not found by "
        "their pixels, and flatter it too. --group-by or --group-column keeps them all on one side."
    ]


def flip_warnings(scores: Scores) -> list[str]:
    """Warn if a net that was trained with flips is not clearly better than guessing."""
    guessing = int(scores.labels.bincount().max()) / len(scores.labels)
    low, _ = accuracy_interval(scores.right, None)
    if guessing == 1 or low > guessing or scores.accuracy > GOOD:
        return []
    return [
        f"{scores.accuracy:.1%} is not clearly better than guessing. The training flipped its "
        "images: if a mirror image belongs to another class, give --set flip=off."
    ]
