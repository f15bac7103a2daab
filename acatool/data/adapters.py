"""Any torch Dataset of (image, label) pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from acatool.console import progress, warn
from acatool.data.batches import crop_and_resize
from acatool.data.images import Images, ImageSource
from acatool.data.listings import common_size, say_how_resized
from acatool.data.names import SPLIT_WORDS
from acatool.data.pictures import ImageInfo, image_info, range_of, to_pixels
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import digests_of_image
from acatool.data.stores import Streamed, in_colours, resized
from acatool.errors import UserError, brief, choose
from acatool.plan.layers import Size

DATASET_PREFIX = "Dataset:"
REREADINGS = 12  # of one image, to notice a transform that is random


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
    preprocessing: Preprocessing
    is_thread_safe = False

    def read(self, row: int, crop: Tensor | None) -> Tensor:
        image = self.dataset[row][0]
        if isinstance(image, Image.Image):
            return to_pixels(image, self.size, self.preprocessing, crop)
        images = resized(_as_stored(image)[None], self.size.height, self.size.width)
        images = in_colours(images, self.size.channels)
        if self.preprocessing.pixel_range and not images.is_floating_point():
            images = images / 255
        return (images if crop is None else crop_and_resize(images, crop[None]))[0]


class Survey(NamedTuple):
    labels: list[Any]
    infos: list[ImageInfo]
    white: float  # of its tensors and arrays, and of its pictures of 8 bits


def _label(label: Any) -> str | int:
    if isinstance(label, str):
        return label
    if torch.as_tensor(label).numel() != 1:
        raise UserError(f"a Dataset's label must be one number or name, not {brief(label)}.")
    return int(torch.as_tensor(label))


def _survey(dataset: Any) -> Survey:
    labels, infos, whites, outside = [], [], set(), False
    with progress("check", len(dataset)) as advance:
        for row in range(len(dataset)):
            item = dataset[row]
            if not isinstance(item, Sequence) or len(item) != 2:
                raise UserError(f"a Dataset's items must be (image, label), not {brief(item)}.")
            image, label = item
            labels.append(_label(label))
            if isinstance(image, Image.Image):
                infos.append(image_info(image))
                whites.add(255)
            else:
                stored = _as_stored(image)
                height, width, channels = stored.shape
                digests = digests_of_image(stored.numpy(force=True))
                infos.append(ImageInfo(Size(channels, height, width), digests))
                white = 255 if stored.dtype == torch.uint8 else 1
                whites.add(white)
                outside |= not 0 <= stored.min() <= stored.max() <= white
            advance()
    if len(whites) != 1:
        raise UserError("a Dataset must hold images, and all as bytes or all as floats.")
    if outside:
        warn("the Dataset's pixels leave [0, 1]. The trained net will expect them scaled alike.")
    return Survey(labels, infos, whites.pop())


def _varies(dataset: Any, info: ImageInfo) -> bool:
    return any(_survey([dataset[0]]).infos[0] != info for _ in range(REREADINGS))


def open_datasets(source: Any, preprocessing: Preprocessing, for_testing: bool) -> ImageSource:
    """Open one Dataset, or a mapping of train, val and test to one each."""
    given = source if isinstance(source, Mapping) else {"train": source}
    datasets = {}
    for name, each in given.items():
        is_stream = isinstance(each, IterableDataset)
        datasets[choose("split", name, SPLIT_WORDS)] = list(each) if is_stream else each
    if "train" not in datasets or not all(hasattr(each, "__len__") for each in datasets.values()):
        raise UserError("data must be a name, a path, a Dataset, or a dict of them with a train.")
    train = _survey(datasets["train"])
    size, values = common_size(train.infos, preprocessing), sorted(set(train.labels))
    say_how_resized(train.infos, size, preprocessing)
    numbers = {value: number for number, value in enumerate(values)}
    scaled = replace(preprocessing, pixel_range=range_of(train.infos, preprocessing, for_testing))

    def open_split(name: str) -> Images:
        own = train if name == "train" else _survey(datasets[name])
        if strangers := set(own.labels) - set(numbers):
            raise UserError(f"the {name} label {brief(strangers.pop())} has no training images.")
        if own.white != train.white:
            raise UserError(f"the train and {name} images must both be bytes, or both floats.")
        return Streamed(
            reader=Items(datasets[name], size, scaled),
            rows=torch.arange(len(own.labels)),
            labels=torch.tensor([numbers[label] for label in own.labels]),
            size=size,
            white=1 if scaled.pixel_range else train.white,
            all_digests=torch.tensor([info.digests for info in own.infos]),
        ).kept_if_small()

    names = getattr(datasets["train"], "classes", ())
    named = all(isinstance(value, int) and 0 <= value < len(names) for value in values)
    classes = tuple(str(names[value] if named else value) for value in values)
    return ImageSource(
        name=DATASET_PREFIX + type(given.get("train", source)).__name__,
        preprocessing=Preprocessing(classes=classes, pixel_range=scaled.pixel_range),
        splits={name: cache(partial(open_split, name)) for name in datasets},
        changeable=_varies(datasets["train"], train.infos[0]),
    )
