"""Starting from a pretrained backbone: its frozen features, and the head that they give."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.data.images import Images, evenly
from acatool.data.probes import fit_probe
from acatool.errors import UserError
from acatool.kernels.backends import recycled_memory
from acatool.nets.backbone.blocks import blocks_of
from acatool.nets.backbone.net import BackboneArchitecture, BackboneNet, averaged, example_for
from acatool.nets.backbone.weights import TimmWeights
from acatool.nets.classifier import Classifier
from acatool.plan.layers import Size
from acatool.training.job import Job

BATCH_SIZE = 32
HEAD_IMAGES, HEAD_IMAGES_A_CLASS = 600, 5  # to which the first head is fitted, whichever is more
HEAD_SHARE = 0.7  # of the probe's weights, since the smoothed labels ask for less confidence


@dataclass(frozen=True)
class Backbone:
    """Pretrained weights, from which a net of any cut and image size can start."""

    weights: TimmWeights
    _blocks: dict[str, nn.Sequential] = field(default_factory=dict)  # by timm's arguments

    def whole(self, size: Size, sides: tuple[int, int], classes: int) -> BackboneArchitecture:
        """Return the architecture of all its blocks, which see images of `size` at `sides`."""
        weights = self.weights
        if size.channels not in (1, 3):
            raise UserError(f"a backbone takes grey or RGB images, and these are {size}.")
        arguments = json.dumps({**weights.arguments, **weights.sized(sides)})
        return BackboneArchitecture(
            name=weights.name,
            licence=weights.licence,
            model=weights.architecture,
            arguments=arguments,
            blocks=len(self._loaded(arguments)),
            input=size,
            sides=sides,
            classes=classes,
        )

    def _loaded(self, arguments: str) -> nn.Sequential:
        if arguments not in self._blocks:
            given = json.loads(arguments)
            self._blocks[arguments] = blocks_of(self.weights.model(**given), example_for(given))
        return self._blocks[arguments]

    def frozen(self, architecture: BackboneArchitecture) -> BackboneNet:
        """Build a net with the pretrained blocks, and with a random head."""
        net = architecture.build()
        pretrained = nn.Sequential(
            *list(self._loaded(architecture.arguments))[: architecture.blocks]
        )
        net.blocks.load_state_dict(pretrained.state_dict())
        net.set_normalisation(*self.weights.statistics)
        return net


@dataclass(frozen=True)
class FromBackbone:
    """The start of a training from a backbone's pretrained blocks."""

    backbone: Backbone
    architecture: BackboneArchitecture

    def digest(self) -> str:
        """Compute a digest of the weights, which a resumed run compares."""
        return self.backbone.weights.digest()

    def load_into(self, net: Classifier, job: Job[Any], images: Images) -> None:
        """Give a net the pretrained blocks, and as its head their linear probe on these images."""
        frozen, classes = self.backbone.frozen(self.architecture), self.architecture.classes
        sample = evenly(images, max(HEAD_IMAGES, HEAD_IMAGES_A_CLASS * classes), 0)
        probe = fit_probe(frozen_features(frozen, sample, job.device)[-1], sample, classes)
        head = {"head.weight": HEAD_SHARE * probe.weight, "head.bias": torch.zeros(classes)}
        scale = {"centre": probe.centre, "spread": probe.spread}
        net.load_state_dict(frozen.state_dict() | head | scale)


@torch.no_grad()
def frozen_features(net: BackboneNet, images: Images, device: torch.device) -> list[Tensor]:
    """Return the N×D features after each block. Images larger than the net's input are shrunk."""
    net.to(device)
    found, sides = [], net.architecture.input[1:]
    with recycled_memory():
        for stored in images.fetch(torch.arange(len(images)).split(BATCH_SIZE)):
            planes = stored.permute(0, 3, 1, 2)
            if planes.shape[2:] != sides:
                planes = F.interpolate(planes, sides, mode="bilinear", antialias=True)
            pixels = planes.to(device) / images.white
            found.append([averaged(each).cpu() for each in net.maps(pixels)])
    features = [torch.cat(parts) for parts in zip(*found, strict=True)]
    if not features[-1].isfinite().all():
        raise UserError(f"the features of {net.architecture.name} are not finite. Choose another.")
    return features
