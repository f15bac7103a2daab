"""Images that are nearly the same, such as the shots of one burst."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from acatool.data.images import Images

SIDE = 12  # of the thumbnails that are compared
MOST_KNOWN, MOST_ASKED = 100_000, 10_000  # images. Of more, an even sample is compared.
CHUNK = 512
# Distances are between thumbnails of mean 0 and length 1, so √2 is that of unrelated ones.
SAME, ALIKE = 0.08, 0.45
# Where all images are alike, as digits are, a copy must also stand out from the crowd.
CROWD, STANDING_OUT = 20, 0.3
FLAT = 0.01  # the least deviation of a thumbnail that shows anything


class NearCopy(NamedTuple):
    image: int  # the position among those asked about
    original: int  # the position among those known
    distance: float


def _sampled(images: Images, most: int) -> Tensor:
    return torch.arange(0, len(images), -(-len(images) // most))


def thumbnails(images: Images) -> Tensor:
    """N×D. Without each channel's mean and the contrast, which an exposure changes."""
    parts, sides = [], (min(images.size.height, SIDE), min(images.size.width, SIDE))
    for pixels, _ in images.chunks():
        small = F.adaptive_avg_pool2d(pixels, sides)
        centred = (small - small.mean((2, 3), keepdim=True)).flatten(1)
        shows_anything = centred.square().mean(1, keepdim=True) > FLAT**2
        parts.append(F.normalize(centred) * shows_anything)
    return torch.cat(parts)


def near_copies(images: Images, known: Images | None = None) -> list[NearCopy]:
    """Each of the images that has one among the `known`, or else among the other images. The
    closest come first."""
    asked = _sampled(images, MOST_ASKED if known else MOST_KNOWN)
    among = _sampled(known, MOST_KNOWN) if known else asked
    ours = thumbnails(images.select(asked))
    theirs = thumbnails(known.select(among)) if known else ours
    crowd, found = min(CROWD, max(len(theirs) // 4, 3), len(theirs)), list[NearCopy]()
    for rows in torch.arange(len(ours)).split(CHUNK):
        likeness = ours[rows] @ theirs.T
        if not known:
            likeness[torch.arange(len(rows)), rows] = -1
        top, places = likeness.topk(crowd)
        distances = (2 - 2 * top).clamp(min=0).sqrt()
        nearest, of_crowd = distances[:, 0], distances[:, -1]
        is_near = (nearest < SAME) | (nearest < ALIKE) & (nearest < STANDING_OUT * of_crowd)
        columns = asked[rows], among[places[:, 0]], nearest
        found += map(NearCopy, *(column[is_near].tolist() for column in columns))
    return sorted(found, key=lambda copy: copy.distance)
