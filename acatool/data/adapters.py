"""Any torch Dataset of (image, label) pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from acatool.console import progress, warn
from acatool.data.augmentation import crop_and_resize
from acatool.data.folders import SPLIT_NAMES, common_size
from acatool.data.pictures import is_grey, to_pixels
from acatool.data.splits import Data, Images, assemble
from acatool.data.stores import Streamed, resized
from acatool.errors import UserError, brief, choose
from acatool.plan.layers import Size

DATASET_PREFIX = "Dataset:"


def _as_stored(image: Any) -> Tensor:
    """H×W×C. Tensors come channels first and arrays channels last, as torchvision has them."""
    values = torch.as_tensor(image)
    if values.ndim not in (2, 3):
        raise UserError(f"a Dataset's image must be H×W or C×H×W, not {tuple(values.shape)}.")
    if values.ndim == 2:
        values = values[..., None]
    elif isinstance(image, Tensor):
        values = values.permute(1, 2, 0)
    return values if values.dtype == torch.uint8 else values.float()


@dataclass(frozen=True)
class Items:
    dataset: Any
    size: Size

    def read(self, row: int, crop: Tensor | None) -> Tensor:
        image = self.dataset[row][0]
        if isinstance(image, Image.Image):
            return to_pixels(image, self.size, crop=crop)
        images = resized(_as_stored(image)[None], self.size.height, self.size.width)
        if images.shape[3] not in (1, self.size.channels):
            raise UserError(
                f"image {row} has {images.shape[3]} channels, not {self.size.channels}."
            )
        images = images.expand(-1, -1, -1, self.size.channels)
        return (images if crop is None else crop_and_resize(images, crop[None]))[0]


def _survey(dataset: Any) -> tuple[list[Any], list[tuple[bool, int, int]], int, float]:
    """The labels, the kinds of image, the most channels, and the value of white."""
    labels, kinds, channels, whites, outside = [], [], 1, set(), False
    with progress("check", len(dataset)) as advance:
        for row in range(len(dataset)):
            item = dataset[row]
            if not isinstance(item, Sequence) or len(item) != 2:
                raise UserError(f"a Dataset's items must be (image, label), not {brief(item)}.")
            image, label = item
            if isinstance(image, Image.Image):
                own, height, width, white = 1 if is_grey(image) else 3, *image.size[::-1], 255
            else:
                stored = _as_stored(image)
                height, width, own = stored.shape
                white = 255 if stored.dtype == torch.uint8 else 1
                outside |= not 0 <= stored.min() <= stored.max() <= white
            if not isinstance(label, str) and torch.as_tensor(label).numel() != 1:
                raise UserError(
                    f"a Dataset's label must be one number or name, not {brief(label)}."
                )
            labels.append(label if isinstance(label, str) else int(torch.as_tensor(label)))
            kinds.append((own == 1, height, width))
            channels = max(channels, own)
            whites.add(white)
            advance()
    if len(whites) != 1:
        raise UserError("a Dataset must hold images, and all as bytes or all as floats.")
    if outside:
        warn("the Dataset's pixels leave [0, 1]. The trained net will expect them scaled alike.")
    return labels, kinds, channels, whites.pop()


def open_datasets(source: Any, sides: tuple[int, int] | None) -> Data:
    """One Dataset, or a mapping of train, val and test to one each."""
    given = source if isinstance(source, Mapping) else {"train": source}
    datasets = {
        choose("split", name, SPLIT_NAMES): list(each)
        if isinstance(each, IterableDataset)
        else each
        for name, each in given.items()
    }
    if "train" not in datasets or not all(hasattr(each, "__len__") for each in datasets.values()):
        raise UserError("data must be a name, a path, a Dataset, or a dict of them with a train.")
    labels, kinds, channels, white = _survey(datasets["train"])
    size, values = common_size(kinds, sides).with_channels(channels), sorted(set(labels))
    numbers = {value: number for number, value in enumerate(values)}

    def open_split(name: str) -> Images:
        own, *_, own_white = (labels, white) if name == "train" else _survey(datasets[name])
        if strangers := set(own) - set(numbers):
            raise UserError(f"the {name} label {brief(strangers.pop())} has no training images.")
        if own_white != white:
            raise UserError(f"the train and {name} images must both be bytes, or both floats.")
        index = torch.tensor([numbers[label] for label in own])
        reader, rows = Items(datasets[name], size), torch.arange(len(own))
        return Streamed(
            reader=reader, rows=rows, labels=index, size=size, white=white
        ).kept_if_small()

    names = getattr(datasets["train"], "classes", ())
    named = all(isinstance(value, int) and 0 <= value < len(names) for value in values)
    return assemble(
        DATASET_PREFIX + type(given.get("train", source)).__name__,
        [str(names[value] if named else value) for value in values],
        open_split("train"),
        open_split("val") if "val" in datasets else None,
        (lambda: open_split("test")) if "test" in datasets else None,
    )
