"""How unlike a model's own images another image is, by the distance between their features.

A net is often sure of a class for an image that is of none. Its early layers still see that the
colours and textures are foreign, so the features come from all depths.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from acatool.data.images import Images, evenly, held_one_in
from acatool.errors import parsing, within
from acatool.evaluation.scoring import Members
from acatool.files import check_format, write_atomically
from acatool.genotype.stored import FINGERPRINT
from acatool.nets.backbone.net import BackboneNet
from acatool.nets.classifier import Classifier
from acatool.store.files import FAMILIAR_FILE

LAYERS = 12  # that are read, evenly over the depth
COMPARED_AT_ONCE = 2000
FORMAT, VERSION = "acatool.familiar", 1
LEAST_IMAGES, MOST_IMAGES = 40, 400  # of which a training computes the features
ASKED_EVERY = 3  # one in so many is held against the others, to find the limit
USUAL, MARGIN = 0.95, 1.05  # the limit is so many times that quantile of its own images' distances

Features = Callable[[Tensor], Tensor]  # N×C×H×W pixels to N×D, on the CPU


def spread_over(count: int) -> list[int]:
    """Return the places of the layers that are read, among so many."""
    return sorted({round(place * (count - 1) / (LAYERS - 1)) for place in range(LAYERS)})


def channel_statistics(maps: Tensor) -> Tensor:
    """Describe each channel by the root of its mean after a ReLU, and by its deviation."""
    values = maps.flatten(2) if maps.ndim == 4 else maps.mT  # tokens have their channels last
    return torch.cat([values.relu().mean(2).sqrt(), values.std(2, correction=0)], 1).cpu()


def features_in_torch(net: Classifier, members: Members) -> Features:
    """Return a function that reads a backbone's blocks, or the batch norms of a first member."""
    layers: list[nn.Module] = [each for each in net.modules() if isinstance(each, nn.BatchNorm2d)]
    if isinstance(net, BackboneNet):
        layers = list(net.blocks)

    def features(pixels: Tensor) -> Tensor:
        found: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, _: object, output: Tensor) -> None:
            found.setdefault(layer, channel_statistics(output))

        with ExitStack() as hooks:
            for place in spread_over(len(layers)):
                hooks.enter_context(layers[place].register_forward_hook(keep))
            members(pixels)
        return torch.cat(list(found.values()), 1)

    return features


def novelty_against(reference: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that gives the distance to the nearest reference, in deviations."""
    mean, deviation = reference.mean(0), reference.std(0, correction=0)
    deviation += 0.01 * deviation.mean() + 1e-12  # a padded or dead channel has none
    known = (reference - mean) / deviation

    def novelty(features: Tensor) -> Tensor:
        parts = ((features - mean) / deviation).split(COMPARED_AT_ONCE)
        return torch.cat([torch.cdist(part, known).amin(1) for part in parts])

    return novelty


class Familiar(NamedTuple):
    """The features of some training images, and how far from them an image of their kind lies."""

    reference: Tensor
    limit: Tensor

    def are_foreign(self, features: Tensor) -> Tensor:
        """Tell for each row of features whether it lies beyond the limit."""
        return novelty_against(self.reference.float())(features) > self.limit


def write_familiar(folder: Path, features: Features, images: Images, weights: str) -> None:
    """Store what training images look like to the model with the fingerprint `weights`."""
    sample = evenly(images, MOST_IMAGES, 0)
    is_asked = held_one_in(sample, ASKED_EVERY, 0)
    if len(sample) < LEAST_IMAGES or not is_asked.any():
        return
    found = torch.cat([features(pixels) for pixels, _ in sample.chunks()])
    reference = found[~is_asked].bfloat16()
    limit = MARGIN * novelty_against(reference.float())(found[is_asked]).quantile(USUAL)
    header = {"format": FORMAT, "version": str(VERSION), FINGERPRINT: weights}
    content = safetensors.torch.save(Familiar(reference, limit)._asdict(), header)
    write_atomically(folder / FAMILIAR_FILE, content)


def read_familiar(folder: Path, weights: str) -> Familiar | None:
    """Read what a training has stored in a folder, if that is of the model with these `weights`."""
    path = folder / FAMILIAR_FILE
    if not path.is_file():
        return None
    with within(path), parsing("it is damaged, and may be deleted"):
        header = safetensors.safe_open(path, "pt").metadata()
        check_format(header | {"version": int(header["version"])}, FORMAT, VERSION)
        stored = Familiar(**safetensors.torch.load_file(path))
    return stored if header[FINGERPRINT] == weights else None
