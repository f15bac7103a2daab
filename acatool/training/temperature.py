"""Holding a few images out of a training, and fitting the net's temperature on them."""

import torch

from acatool import ranks
from acatool.data.images import Images, held_one_in
from acatool.data.seen import SeenImages, apart_from
from acatool.data.splits import Data
from acatool.evaluation.calibration import Calibration, calibrate
from acatool.evaluation.scoring import in_torch, require_finite
from acatool.nets.cells.target import TargetNet

EVERY, LEAST_IMAGES, MOST_IMAGES = 12, 16, 500  # one number is fitted, so a few hundred do
MOST_OF_VALIDATION = 5000


def _of_validation(data: Data, past: SeenImages) -> Images | None:
    if data.validation is None:
        return None
    fresh = data.validation.select(~past.has_trained_on(data.validation))
    own = apart_from(apart_from(fresh, data.train), data.open_test().images)
    return (
        own.select(slice(None, None, -(-len(own) // MOST_OF_VALIDATION)))
        if len(own) >= LEAST_IMAGES
        else None
    )


def set_aside(data: Data, seed: int, past: SeenImages) -> tuple[Images, Images | None]:
    """The images that train, and those for the temperature: the val split's, or else a few of the
    training images. The weights that the training starts from may have a `past`."""
    if own := _of_validation(data, past):
        return data.train, own
    every = max(EVERY, len(data.train) // MOST_IMAGES)
    held = held_one_in(data.train, every, seed, of_every_class=False) & ~past.has_trained_on(
        data.train
    )
    rest = data.train.select(~held)
    own = apart_from(data.train.select(held), rest)
    return (rest, own) if len(own) >= LEAST_IMAGES else (data.train, None)


@torch.no_grad()
def fold_temperature(net: TargetNet, images: Images, device: torch.device) -> Calibration:
    """Into the classifier's weights, so that every runtime gives the same probabilities."""
    members = in_torch(net, device)
    logits = torch.cat([members(pixels)[:, 0] for pixels, _ in images.chunks()])
    require_finite(logits)
    calibration = ranks.on_leader(lambda: calibrate(logits, images.labels))
    for parameter in net.classifier().parameters():
        parameter.div_(calibration.temperature)
    return calibration
