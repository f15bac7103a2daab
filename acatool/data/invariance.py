"""Whether a mirror image, or one in another light, still shows the same class.

A linear probe on random convolutional features is cross-validated on the training images: as they
are, blind to mirroring, and blind to brightness. Mirroring changes a label if the blind probe then
loses much of a class. Brightness tells something of the classes if its loss clearly rises.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.data.images import Images, evenly
from acatool.data.preprocessing import Preprocessing
from acatool.data.probes import Probe, fit_probe
from acatool.data.stores import resized
from acatool.plan.layers import Size

MOST_IMAGES, SIDE = 1000, 32
EDGE_FILTERS, COLOUR_FILTERS, FEATURE_MAPS = 16, 8, 96
PENALTY = 0.1  # of the ridge regression
CLEARLY = 1.5  # standard errors of the loss
MOST_LOST = 0.3  # of the images of a class that the probe had right


class Invariance(NamedTuple):
    """The changes that leave every class as it is."""

    flip: bool
    brightness: bool


def _standardised(values: Tensor, over: tuple[int, ...]) -> Tensor:
    centred = values - values.mean(over, keepdim=True)
    return centred / (centred.square().mean(over, keepdim=True).sqrt() + 1e-6)


def _random_features(pixels: Tensor) -> Tensor:
    """Pass images through two random layers, and average over each image and over its quarters."""
    generator, filters = torch.Generator().manual_seed(0), EDGE_FILTERS + COLOUR_FILTERS
    first = torch.randn(filters, pixels.shape[1], 3, 3, generator=generator)
    first[:EDGE_FILTERS] -= first[:EDGE_FILTERS].mean((2, 3), keepdim=True)
    second = torch.randn(FEATURE_MAPS, filters, 3, 3, generator=generator)
    parts = (pixels - pixels.mean()).contiguous(memory_format=torch.channels_last).split(100)
    maps = [
        F.avg_pool2d(F.conv2d(each, first, padding=1).relu_(), 2, ceil_mode=True) for each in parts
    ]
    early = _standardised(torch.cat(maps), (0, 2, 3))
    late = F.conv2d(early, second, stride=2, padding=1).relu_()
    return torch.cat([F.adaptive_avg_pool2d(late, side).flatten(1) for side in (1, 2)], 1)


def _shrunk(images: Images) -> Tensor:
    sides = min(images.size.height, SIDE), min(images.size.width, SIDE)
    parts = images.fetch(torch.arange(len(images)).split(100))
    small = (resized(each, Size(images.size.channels, *sides), Preprocessing()) for each in parts)
    return torch.cat(list(map(images.pixels, small)))


def _probe(features: Tensor, images: Images) -> Probe:
    return fit_probe(features, images, int(images.labels.max()) + 1, PENALTY)


def random_probe(images: Images) -> Probe:
    """Fit a probe to the images' random features, which shows what no pretraining gives."""
    return _probe(_random_features(_shrunk(images)), images)


def _keeps_classes(before: Tensor, after: Tensor, labels: Tensor) -> bool:
    """Tell whether no class has lost many of its right answers, beyond what chance explains."""
    right, lost, gained = (
        labels.bincount(each.double()) for each in (before, before & ~after, after & ~before)
    )
    deviations = math.sqrt(2 * math.log(5 * len(right)))  # more classes give chance more tries
    allowed = torch.maximum(MOST_LOST * right, deviations * (lost + gained).sqrt())
    return bool((lost - gained <= allowed).all())


def invariance_of(images: Images) -> Invariance:
    """Find out from these training images which changes keep their classes."""
    sample = evenly(images, MOST_IMAGES, 0)
    labels, pixels = sample.labels, _shrunk(sample)
    plain, mirrored = _random_features(torch.cat([pixels, pixels.flip(3)])).chunk(2)
    seeing, blind = _probe(plain, sample), _probe(plain + mirrored, sample)
    evenly_lit = _probe(_random_features(_standardised(pixels, (1, 2, 3))), sample)
    are_photos = images.white == 255 and images.size.channels in (1, 3)
    return Invariance(
        flip=_keeps_classes(seeing.right, blind.right, labels),
        brightness=are_photos and not evenly_lit.is_worse_than(seeing, CLEARLY),
    )
