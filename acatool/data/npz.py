"""Images and labels in a NumPy archive."""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from acatool.console import say, warn
from acatool.data.images import Images, ImageSource
from acatool.data.names import SPLIT_WORDS, words_of
from acatool.data.preprocessing import (
    BULK,
    PixelRange,
    Preprocessing,
    range_for,
    warn_if_crushed,
    warn_if_model_was_deeper,
)
from acatool.data.seen import digests_of
from acatool.data.stores import resident
from acatool.errors import UserError, brief
from acatool.plan.layers import Size

# A key is one of these and perhaps a split: MedMNIST's train_images, Keras's x_train, and the like.
ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data", "inputs"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
}
USUAL_KEYS = [
    naming.format(split)
    for split in ("train", "val", "test")
    for naming in ("{}_images", "{}_labels", "x_{}", "y_{}")
]
MAX_UNPACKED_BYTES = 32 * 2**30
COLOUR_COUNTS = (1, 3, 4)
SAMPLED_IMAGES = 256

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
        raise UserError(
            f"cannot read {path}: {str(error).rstrip('.')}. Save plain arrays with numpy.savez, "
            "named train_images and train_labels or x_train and y_train, and so for val and test. "
            "A table of labels ends in .csv, .txt or .jsonl."
        ) from error


def _meaning(key: str) -> tuple[str, str] | None:
    """The split and the role of an array."""
    words = words_of(key)
    roles = [ROLES[word] for word in words if word in ROLES]
    splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
    if len(roles) != 1 or len(splits) > 1 or len(words) > len(roles) + len(splits):
        return None
    return splits[0] if splits else "train", roles[0]


def _keys(stored: Iterable[str]) -> dict[str, dict[str, str]]:
    """By split, the keys of its images and of its labels."""
    keys: dict[str, dict[str, str]] = {}
    unused = []
    for key in sorted(stored, key=lambda key: key.lower() not in USUAL_KEYS):
        is_usual = key.lower() in USUAL_KEYS
        split, role = _meaning(key.lower() if is_usual else key) or ("", "")
        if role and role not in keys.get(split, ()):
            keys.setdefault(split, {})[role] = key
        elif key != "classes":
            unused.append(key)
    if "train" not in keys:
        raise ValueError(f"it holds only {brief(sorted(stored))}")
    if unused:
        warn(f"left out of the archive, as no images or labels of a split: {', '.join(unused)}.")
    if keys.get("test", {}).keys() == {"images"}:
        instead = "val is the test split" if "val" in keys else "a test split is held out"
        say(f"{keys.pop('test')['images']} has no labels: {instead}.")
    for own in keys.values():
        if len(own) == 1:
            raise ValueError(f"it lacks the partner of {next(iter(own.values()))}")
    return keys


def _images(name: str, images: Array) -> Array:
    """N×H×W×C, from that, N×H×W or N×C×H×W."""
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


def _warn_of_volumes(name: str, size: Size) -> None:
    if size.channels > max(COLOUR_COUNTS) and 2 * size.channels >= min(size.height, size.width):
        warn(
            f"{name} is read as flat images of {size.height}×{size.width} with {size.channels} "
            "channels. If they are volumes, the net will not know that their slices are neighbours."
        )


def _pixel_range(
    name: str, images: Array, preprocessing: Preprocessing, for_testing: bool
) -> PixelRange | None:
    if images.dtype == np.uint8:
        if for_testing:
            warn_if_model_was_deeper(preprocessing.pixel_range)
        return None
    least, most = float(images.min()), float(images.max())
    if not np.isfinite([least, most]).all():
        raise UserError(f"{name} holds NaN or infinity. Replace those values.")
    if preprocessing.eight_bits:
        return (0, 65535) if images.dtype == np.uint16 else (0, 1 if most <= 1 else 255)
    if preprocessing.pixel_range is None:
        sample = images[:: -(-len(images) // SAMPLED_IMAGES)].astype(np.float32)
        low, high = np.percentile(sample, BULK).tolist()
        wildest = images.argmin() if low - least > most - high else images.argmax()
        warn_if_crushed((least, most), (low, high), f"{name}[{wildest // images[0].size}]")
    return range_for(least, most, images.dtype.kind != "f", preprocessing.pixel_range, for_testing)


def _as_text(values: Array) -> Array:
    """Bytes are names in UTF-8."""
    return np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values


def _labels(name: str, labels: Array, count: int) -> Array:
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        is_binary = labels.dtype.kind in "buif" and np.isin(labels, (0, 1)).all()
        if not (is_binary and (labels.sum(1) == 1).all()):
            raise UserError(
                f"{name} has {labels.shape[1]} columns, but is not one-hot. "
                "Give exactly one label for each image."
            )
        return np.asarray(labels.argmax(1))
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


def _stored(images: Array, labels: Array, pixel_range: PixelRange | None) -> Images:
    digests, numbers = digests_of(images), torch.from_numpy(labels)
    if pixel_range is None:
        return resident(torch.from_numpy(np.ascontiguousarray(images)), numbers, 255, digests)
    black, white = pixel_range
    values = np.ascontiguousarray(images - float(black) if black else images, np.float32)
    return resident(torch.from_numpy(values), numbers, white - black, digests)


def class_names(values: Array, names: Array | None) -> tuple[str, ...]:
    """Name the classes of the sorted label `values`, by the archive's `classes` if it has them."""
    if names is None or values.dtype.kind not in "ui":
        return tuple(values.astype(str).tolist())
    names = _as_text(names.ravel()).astype(str)
    if len(names) == len(values):
        return tuple(names.tolist())
    if values[0] < 0 or values[-1] >= len(names):
        raise UserError(f"classes has {len(names)} names for {len(values)} labels.")
    if values[0] > 0:
        raise UserError(
            f"the labels run from {values[0]} to {values[-1]}, and classes has {len(names)} "
            "names, so they may count from 0 or from 1. Store the names as the labels, or only "
            "the names that occur."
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

    def read(split: str) -> tuple[Array, Array]:
        images_key, labels_key = keys[split]["images"], keys[split]["labels"]
        with _archive(path) as arrays:
            images, labels = arrays[images_key], arrays[labels_key]
        images = _images(images_key, images)
        return images, _labels(labels_key, labels, len(images))

    def open_split(split: str) -> Images:
        images, labels = read(split)
        if strange := np.setdiff1d(labels, values).tolist():
            raise UserError(f"{path}: the label {strange[0]!r} has no training images.")
        scaled = replace(preprocessing, pixel_range=scale)
        own_range = _pixel_range(keys[split]["images"], images, scaled, for_testing)
        opened = _stored(images, np.searchsorted(values, labels), own_range)
        if opened.size != train.size:
            raise UserError(
                f"{path}: the training images are {train.size} and the {split} images "
                f"{opened.size}. Store both alike."
            )
        return opened

    images, labels = read("train")
    values = np.unique(labels)
    own_range = _pixel_range(keys["train"]["images"], images, preprocessing, for_testing)
    scale = own_range or preprocessing.pixel_range
    train = _stored(images, np.searchsorted(values, labels), own_range)
    _warn_of_volumes(keys["train"]["images"], train.size)
    splits: dict[str, Callable[[], Images]] = {
        split: cache(partial(open_split, split)) for split in keys
    }
    splits["train"] = lambda: train
    found = Preprocessing(
        classes=name_classes(values, names), pixel_range=None if preprocessing.eight_bits else scale
    )
    return ImageSource(name=str(path.resolve()), preprocessing=found, splits=splits)
