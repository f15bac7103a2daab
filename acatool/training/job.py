"""A job: the data, the recipe, the shape and the device of one search or one training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

import torch

from acatool import ranks
from acatool.config.recipe import R
from acatool.data.batches import Augmentation, Batches
from acatool.data.images import Images, hold_out
from acatool.data.splits import Data, split_by_members
from acatool.devices import device_name
from acatool.errors import UserError
from acatool.plan.shape import Shape
from acatool.training.loss import log_shares_of


def whole_batch(wanted: int, images: int) -> int:
    """Return the batch size over all ranks: at most the images, and the same on every rank."""
    size, processes = min(wanted, images), ranks.count()
    if size < 2 * processes:
        cause = f"a split of {images} images is" if images < wanted else f"a batch of {size} is"
        raise UserError(
            f"{cause} too small: batch norm needs 2 images on each of {processes} ranks."
        )
    if size == wanted < images and size % processes:
        raise UserError(f"--batch-size {size} does not divide among {processes} ranks.")
    return size - size % processes


@dataclass(frozen=True)
class Job(Generic[R]):
    """All that the result of a search or a training depends on, besides its network."""

    data: Data
    recipe: R
    recipe_name: str
    shape: Shape
    device: torch.device
    seed: int
    stored_splits: Mapping[str, list[Any]] = field(default_factory=dict)  # of a resumed run

    def hold_out(self, name: str, images: Images, every: int) -> tuple[Images, Images]:
        """Return the rest, and one image in `every`. A resumed run gets its stored split."""
        if name in self.stored_splits:
            return split_by_members(images, self.stored_splits[name])
        return hold_out(images, every, self.seed)

    def batches(self, split: Images, cutout: int = 0, *, shared: bool = True) -> Batches:
        """Return a split's batches, augmented as the recipe says."""
        recipe, (fill, _) = self.recipe, self.data.statistics
        augmentation = Augmentation(
            crop_padding=recipe.crop_padding,
            flip=recipe.flip,
            cutout=cutout,
            fill=fill,
            resized_crop=recipe.resized_crop,
            brightness=recipe.brightness,
            jitter=recipe.jitter,
            warp=recipe.warp,
            mirrors=recipe.crop_fill == "mirror",
            alternates=recipe.alternating_flip,
        )
        size = whole_batch(recipe.batch_size, len(split))
        return Batches(split, size, augmentation, self.device, shared=shared)

    def log_shares(self, split: Images) -> torch.Tensor | None:
        """Return what a balanced loss adds to the logits of this split's images."""
        if not self.recipe.balance:
            return None
        return log_shares_of(split, len(self.data.classes)).to(self.device)

    def __str__(self) -> str:
        recipe = self.recipe
        shared = f", {ranks.count()} ranks" if ranks.count() > 1 else ""
        return (
            f"{self.recipe_name} recipe: {recipe.epochs} epochs, batch {recipe.batch_size}, "
            f"learning rate {recipe.learning_rate:.3g}, flips {'on' if recipe.flip else 'off'}, "
            f"{'classes balanced, ' if recipe.balance else ''}"
            f"on {device_name(self.device)}{shared}"
        )
