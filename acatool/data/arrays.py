"""Images that come with their labels as arrays: a NumPy archive, or any torch Dataset."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from acatool.console import progress, say, warn
from acatool.data.batches import crop_and_resize
from acatool.data.images import Images, ImageSource
from acatool.data.listings import common_size, say_how_resized
from acatool.data.names import SPLIT_WORDS, numbered, object_to, words_of
from acatool.data.pictures import ImageInfo, image_info, range_of, to_pixels
from acatool.data.preprocessing import (
    LEEWAY,
    OVERSHOOT,
    PixelRange,
    Preprocessing,
    deep_values,
    range_for,
)
from acatool.data.seen import digests_of, digests_of_image
from acatool.data.stores import Streamed, in_colours, resident, resized
from acatool.errors import UserError, brief, choose
from acatool.plan.layers import Size

# A key is one of these and perhaps a split: MedMNIST's train_images, Keras's x_train, and the like.
ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data", "inputs"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}
USUAL_SPLITS = {"train", "val", "test"}
MAX_UNPACKED_BYTES = 32 * 2**30
COLOUR_COUNTS = (1, 3, 4)
PACKED_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
SAMPLED_IMAGES = 256
DATASET_PREFIX = "Dataset:"
REREADINGS = 12  # of one image, to notice a transform that is random

Array = NDArray[Any]


@contextmanager
def _archive(path: Path) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if path.suffix.lower() in PACKED_SUFFIXES:
            raise UserError(f"{path} is an archive. Unpack it, and give its folder.") from error
        raise UserError(
            f"cannot read {path}: {str(error).rstrip('.')}. Save plain arrays with numpy.savez, "
            "named train_images and train_labels or x_train and y_train, and so for val and test. "
            "A table of labels ends in .csv, .txt or .jsonl."
        ) from error


def _keys(stored: list[str]) -> dict[str, dict[str, str]]:
    """Return, by split, the keys of its images and of its labels."""
    keys: dict[str, dict[str, str]] = {}
    unused = []
    # Of rivals for one role, `x_train` comes before `data`, and `x_val` before `x_dev`.
    for key in sorted(stored, key=lambda key: USUAL_SPLITS.isdisjoint(words_of(key))):
        words = words_of(key)
        roles = [ROLES[word] for word in words if word in ROLES]
        splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
        split = splits[0] if splits else "train"
        is_known = len(roles) == 1 and len(splits) == len(words) - 1 and len(splits) <= 1
        if is_known and roles[0] not in keys.get(split, ()):
            keys.setdefault(split, {})[roles[0]] = key
        elif key != "classes":
            unused.append(key)
    if "train" not in keys:
        raise ValueError(f"it holds only {brief(sorted(stored))}")
    if unused:
        warn(f"left out of the archive, as no images or labels of a split: {', '.join(unused)}.")
    if keys.get("test", {}).keys() == {"images"}:
        say(f"{keys.pop('test')['images']} has no labels, and is left out.")
    for own in keys.values():
        if len(own) == 1:
            raise ValueError(f"it lacks the partner of {next(iter(own.values()))}")
    return keys


def _channels_last(name: str, images: Array) -> Array:
    """Return N×H×W×C images, from that, N×H×W or N×C×H×W."""
    if images.ndim not in (3, 4) or not images.size or images.dtype.kind not in "buif":
        raise UserError(
            f"{name} must be numbers of shape N×H×W or N×H×W×C, "
            f"not {images.dtype} of shape {images.shape}."
        )
    if images.ndim == 3:
        return images[..., None]
    _, first, _, last = images.shape
    if last not in COLOUR_COUNTS and (first in COLOUR_COUNTS or first < last == images.shape[2]):
        return images.transpose(0, 2, 3, 1)
    return images


def _pixel_range(
    name: str, images: Array, preprocessing: Preprocessing, for_testing: bool
) -> PixelRange | None:
    if images.dtype == np.uint8:
        range_for([], preprocessing.pixel_range, for_testing)  # which may refuse them
        return None
    least, most = float(images.min()), float(images.max())
    if not np.isfinite([least, most]).all():
        raise UserError(f"{name} holds NaN or infinity. Replace those values.")
    if preprocessing.eight_bits:
        return (0, 65535) if images.dtype == np.uint16 else (0, 1 if most <= 1 else 255)
    sample = images[:: -(-len(images) // SAMPLED_IMAGES)]
    deep = [deep_values(sample), deep_values(np.array([least, most], images.dtype))]
    return range_for(deep, preprocessing.pixel_range, for_testing)


def _as_text(values: Array) -> Array:
    """Decode bytes, which are names in UTF-8."""
    return np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values


def _labels(name: str, labels: Array, count: int) -> Array:
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif":
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise UserError(f"{name} has several columns, but is not one-hot. Give one label each.")
        labels = labels.argmax(1)
    if labels.shape not in ((count,), (count, 1)):
        raise UserError(
            f"{name} has shape {labels.shape} for {count:,} images. "
            "Give exactly one label for each image: N, N×1 or one-hot."
        )
    if labels.dtype.kind == "f":
        if not np.all(np.isfinite(labels) & (labels == labels.round())):
            raise UserError(f"{name} holds fractions. Give whole numbers or names.")
        labels = labels.astype(np.int64)
    return _as_text(labels.reshape(count))


def _stored(images: Array, labels: Tensor, pixel_range: PixelRange | None) -> Images:
    if pixel_range is None:
        return resident(torch.from_numpy(np.ascontiguousarray(images)), labels, 255)
    black, white = pixel_range
    values = np.ascontiguousarray(images - float(black) if black else images, np.float32)
    values = values.clip(-LEEWAY * (white - black), (1 + LEEWAY) * (white - black))
    return resident(torch.from_numpy(values), labels, white - black, digests_of(images))


def class_names(values: Array, names: Array | None) -> tuple[str, ...]:
    """Name the classes of the sorted label `values`, by the archive's `classes` if it has them."""
    if names is None or values.dtype.kind not in "ui":
        return tuple(values.astype(str).tolist())
    names = _as_text(names.ravel()).astype(str)
    if len(names) == len(values):
        return tuple(names.tolist())
    if values[0] != 0 or values[-1] >= len(names):
        raise UserError(
            f"classes has {len(names)} names for the labels {values[0]} to {values[-1]}, which "
            "could count from 0 or from 1. Store the names as the labels, or only those that occur."
        )
    return tuple(names[values].tolist())


def open_npz(
    path: Path,
    preprocessing: Preprocessing,
    for_testing: bool,
    name_classes: Callable[[Array, Array | None], tuple[str, ...]] = class_names,
) -> ImageSource:
    """Open an archive. Its training arrays are read now, and the others on demand."""
    with _archive(path) as arrays:
        keys = _keys(list(arrays))
        names = arrays.get("classes")

    def read(split: str, asked: Preprocessing) -> tuple[Array, Array, PixelRange | None]:
        images_key, labels_key = keys[split]["images"], keys[split]["labels"]
        with _archive(path) as arrays:
            images, labels = _channels_last(images_key, arrays[images_key]), arrays[labels_key]
        labels = _labels(labels_key, labels, len(images))
        return images, labels, _pixel_range(images_key, images, asked, for_testing)

    def open_split(split: str) -> Images:
        if split == "train":
            return train
        images, labels, own_range = read(split, replace(preprocessing, pixel_range=scale))
        opened = _stored(images, numbered(labels.tolist(), values.tolist(), split), own_range)
        if opened.size != train.size:
            raise UserError(
                f"{path}: the training images are {train.size} and the {split} images "
                f"{opened.size}. Store both alike."
            )
        return opened

    images, labels, own_range = read("train", preprocessing)
    values, numbers = np.unique(labels, return_inverse=True)
    train = _stored(images, torch.from_numpy(numbers), own_range)
    scale = own_range or preprocessing.pixel_range
    channels, height, width = train.size
    if channels > max(COLOUR_COUNTS) and 2 * channels >= min(height, width):
        warn(
            f"{path} is read as flat images of {height}×{width} with {channels} channels. "
            "If they are volumes, the net will not know that their slices are neighbours."
        )
    splits = {split: cache(partial(open_split, split)) for split in keys}
    found = Preprocessing(
        classes=name_classes(values, names), pixel_range=None if preprocessing.eight_bits else scale
    )
    return ImageSource(name=str(path.resolve()), preprocessing=found, splits=splits)


def _as_stored(image: Any) -> Tensor:
    """Return H×W×C values. As in torchvision, tensors come channels first and arrays last."""
    values = torch.as_tensor(image)
    if values.ndim not in (2, 3):
        raise UserError(f"a Dataset's image must be H×W or C×H×W, not {tuple(values.shape)}.")
    if values.ndim == 2:
        values = values[..., None]
    elif isinstance(image, Tensor):
        values = values.permute(1, 2, 0)
    return values if values.dtype == torch.uint8 else values.float()


def _read_item(
    dataset: Any, size: Size, preprocessing: Preprocessing, row: int, crop: Tensor | None
) -> Tensor:
    image = dataset[row][0]
    if isinstance(image, Image.Image):
        return to_pixels(image, size, preprocessing, crop)
    images = in_colours(resized(_as_stored(image)[None], size, preprocessing), size.channels)
    if preprocessing.pixel_range and not images.is_floating_point():
        images = images / 255
    return (images if crop is None else crop_and_resize(images, crop[None]))[0]


class Survey(NamedTuple):
    """What one pass over a Dataset tells."""

    labels: list[Any]
    infos: list[ImageInfo]
    white: float  # of its tensors and arrays, and of its pictures of 8 bits
    is_rescaled: bool  # whether its values leave [0, 1]


def _item_label(label: Any) -> str | int:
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
            labels.append(_item_label(label))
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
                outside |= bool(stored.min() < -OVERSHOOT or stored.max() > white + OVERSHOOT)
            advance()
    if len(whites) != 1:
        raise UserError("a Dataset must hold images, and all as bytes or all as floats.")
    return Survey(labels, infos, whites.pop(), outside)


def open_datasets(
    source: Any, preprocessing: Preprocessing, for_testing: bool, strict: bool
) -> ImageSource:
    """Open one Dataset, or a mapping of train, val and test to one each."""
    given = source if isinstance(source, Mapping) else {"train": source}
    datasets = {}
    for name, each in given.items():
        is_stream = isinstance(each, IterableDataset)
        datasets[choose("split", name, SPLIT_WORDS)] = list(each) if is_stream else each
    if "train" not in datasets or not all(hasattr(each, "__len__") for each in datasets.values()):
        raise UserError("data must be a name, a path, a Dataset, or a dict of them with a train.")
    train = _survey(datasets["train"])
    if train.is_rescaled:
        object_to(
            "the Dataset's pixels leave [0, 1], so its model would misread image files. Leave "
            "Normalize out of its transforms, since the net normalises for itself.",
            strict,
        )
    size, values = common_size(train.infos, preprocessing), sorted(set(train.labels))
    say_how_resized(train.infos, size, preprocessing)
    scaled = replace(preprocessing, pixel_range=range_of(train.infos, preprocessing, for_testing))

    def open_split(name: str) -> Images:
        own = train if name == "train" else _survey(datasets[name])
        if (own.white, own.is_rescaled) != (train.white, train.is_rescaled):
            raise UserError(
                f"the train and {name} images must both be bytes, or both floats in [0, 1]."
            )
        return Streamed(
            read=partial(_read_item, datasets[name], size, scaled),
            is_thread_safe=False,
            rows=torch.arange(len(own.labels)),
            labels=numbered(own.labels, values, name),
            size=size,
            white=1 if scaled.pixel_range else train.white,
            all_digests=torch.tensor([info.digests for info in own.infos]),
        ).kept(on_disk=False)  # its transforms may be meant to differ in each epoch

    names = getattr(datasets["train"], "classes", ())
    named = all(isinstance(value, int) and 0 <= value < len(names) for value in values)
    classes = tuple(str(names[value] if named else value) for value in values)
    rereadings = (_survey([datasets["train"][0]]).infos[0] for _ in range(REREADINGS))
    return ImageSource(
        name=DATASET_PREFIX + type(given.get("train", source)).__name__,
        preprocessing=Preprocessing(classes=classes, pixel_range=scaled.pixel_range),
        splits={name: cache(partial(open_split, name)) for name in datasets},
        changeable=any(info != train.infos[0] for info in rereadings),
    )
