"""Finding near copies: the shots of a burst, and resized, recompressed or mirrored images.

Images are compared by their thumbnails, in all eight ways to mirror and turn a square. How close a
copy must be depends on the data. Under a fixed camera all images are alike and none is a copy, so a
copy must be much closer than the image's class is, and than the most similar of other classes are.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from acatool.data.images import Images

FLAT = 0.01  # the least deviation of a thumbnail that shows anything
# Distances are between thumbnails of mean 0 and length 1, so √2 is that of unrelated ones.
ALIKE = 0.4  # the greatest distance of a copy
OWN_CLASS, OTHER_CLASSES = 0.5, 0.05  # the quantiles of the distances that stand for the crowd
SAMPLE = 100  # images, from which each quantile is taken
# Only the images in one leaf of a random projection tree are compared, so the time is about linear.
LEAF, TREES, MOST_PARTNERS = 256, 4, 32
CHUNK = 4096


class NearCopies(NamedTuple):
    """Pairs of an image and one that it nearly copies, by their positions."""

    images: Tensor
    originals: Tensor


def _normalised(images: Images) -> Tensor:
    """Return the thumbnails without their mean and contrast, which an exposure changes."""
    thumbnails = images.thumbnails().float()
    centred = thumbnails - thumbnails.mean((2, 3), keepdim=True)
    deviation = centred.square().mean((1, 2, 3), keepdim=True).sqrt()
    length = deviation * math.sqrt(math.prod(centred.shape[1:]))
    return torch.where(deviation > FLAT, centred / length, 0)


def _views(thumbnails: Tensor) -> Tensor:
    """Return 8×N×D: the thumbnails in each of the ways to mirror and turn them."""
    mirrored = torch.stack([thumbnails.flip(sides) for sides in ((), (2,), (3,), (2, 3))])
    return torch.cat([mirrored, mirrored.mT]).flatten(2)


def _distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return each of our thumbnails' distance to the closest view of each of theirs."""
    likeness = (ours.flatten(1) @ _views(theirs).mT).amax(0)
    return (2 - 2 * likeness).clamp(min=0).sqrt()


def _crowd(thumbnails: Tensor, crowd: Tensor, quantile: float) -> Tensor:
    """Return each thumbnail's distance to a crowd, as that quantile of the distances."""
    rank = 1 + int(quantile * len(crowd))
    parts = (_distances(part, crowd).kthvalue(rank).values for part in thumbnails.split(CHUNK))
    return torch.cat(list(parts))


def _reach(images: Images, thumbnails: Tensor, places: Tensor) -> Tensor:
    """Return for the images at these places the distance within which another is a copy."""
    order = images.digests()[:, 0].argsort()  # so that more images change the samples little
    labels, crowds = images.labels.cpu(), torch.empty(len(places))
    for label in labels[places].unique():
        asked, is_own = labels[places] == label, labels[order] == label
        ours, own, others = thumbnails[places[asked]], order[is_own], order[~is_own]
        crowd = _crowd(ours, thumbnails[own[:SAMPLE]], OWN_CLASS)
        if len(others):
            crowd = crowd.minimum(_crowd(ours, thumbnails[others[:SAMPLE]], OTHER_CLASSES))
        crowds[asked] = crowd
    # Cubed, since among plain images, such as trousers, many are close by chance.
    return ALIKE * crowds**3


def _leaves(thumbnails: Tensor) -> Iterator[Tensor]:
    """Yield the positions in each leaf of a few trees. Similar images often share a leaf."""
    symmetric = torch.cat([_views(part).mean(0) for part in thumbnails.split(CHUNK)])
    depth = max(math.ceil(math.log2(len(thumbnails) / LEAF)), 0)
    generator = torch.Generator().manual_seed(0)
    for _ in range(TREES if depth else 1):
        leaves = [torch.arange(len(thumbnails))]
        for along in torch.randn(depth, symmetric.shape[1], generator=generator) @ symmetric.T:
            leaves = [half for leaf in leaves for half in leaf[along[leaf].argsort()].chunk(2)]
        yield from leaves


def near_copies(images: Images, known: Images | None = None) -> NearCopies:
    """Find the images that nearly copy one of the `known`, or else one another."""
    originals = images if known is None else known
    thumbnails, first_asked = _normalised(originals), 0
    if known is not None:
        thumbnails, first_asked = torch.cat([thumbnails, _normalised(images)]), len(known)
    found = []
    for leaf in _leaves(thumbnails):
        asked, among = leaf[leaf >= first_asked], leaf[leaf < len(originals)]
        distances = _distances(thumbnails[asked], thumbnails[among])
        distances[asked[:, None] == among] = math.inf  # no image is its own copy
        closest = distances.topk(min(MOST_PARTNERS, len(among)), largest=False)
        rows, ranks = (closest.values < ALIKE).nonzero().T
        found.append(
            (asked[rows], among[closest.indices[rows, ranks]], closest.values[rows, ranks])
        )
    ours, theirs, distances = map(torch.cat, zip(*found, strict=True))
    places, own = theirs.unique(return_inverse=True)
    is_near = distances < _reach(originals, thumbnails, places)[own]
    return NearCopies(ours[is_near] - first_asked, theirs[is_near])


def are_near(images: Images, known: Images) -> Tensor:
    """Tell for each image whether it nearly copies one of the `known`."""
    near = torch.zeros(len(images), dtype=torch.bool)
    if len(images) and len(known):
        near[near_copies(images, known).images] = True
    return near


def _first_of_each(keys: Tensor) -> Tensor:
    """Return for each key the position at which it first occurs."""
    _, firsts, own = np.unique(keys.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(firsts[own])


def clusters(images: Images) -> Tensor:
    """Return for each image the position of the first of its cluster of copies and near copies."""
    count, near = len(images), near_copies(images)
    ones = torch.cat([near.images, torch.arange(count)]).numpy()
    others = torch.cat([near.originals, _first_of_each(images.digests()[:, 0])]).numpy()
    links = coo_array((np.ones(len(ones), bool), (ones, others)), (count, count))
    _, components = connected_components(links, directed=False)
    return _first_of_each(torch.from_numpy(components))
