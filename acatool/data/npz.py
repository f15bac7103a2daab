"""Images and labels in a NumPy archive."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from acatool.data.splits import Data, Images, assemble
from acatool.data.stores import resident
from acatool.errors import UserError, brief

# The names of a split's images and labels: MedMNIST's, then Keras's.
NAMINGS = (("{}_images", "{}_labels"), ("x_{}", "y_{}"))
MAX_UNPACKED_BYTES = 32 * 2**30
COLOUR_COUNTS = (1, 3, 4)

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
            "named train_images and train_labels or x_train and y_train, and so for val and test."
        ) from error


def _keys(stored: Iterable[str], split: str) -> list[str]:
    """The keys of a split's images and labels, or none if the archive lacks the split."""
    spelt = {key.lower(): key for key in stored}
    for naming in NAMINGS:
        wanted = [name.format(split) for name in naming]
        if missing := [key for key in wanted if key not in spelt]:
            if len(missing) == 1:
                raise ValueError(f"it lacks {missing[0]}")
        else:
            return [spelt[key] for key in wanted]
    if split == "train":
        raise ValueError(f"it holds only {brief(sorted(spelt))}")
    return []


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


def _white(name: str, images: Array) -> float:
    if images.dtype == np.uint8:
        return 255
    if images.dtype == np.uint16:
        return 65535
    least, most = float(images.min()), float(images.max())
    if not 0 <= least <= most <= 255:
        raise UserError(
            f"{name} runs from {least:g} to {most:g}. "
            "Give plain pixels in [0, 1] or [0, 255]: acatool normalises them itself."
        )
    return 1 if most <= 1 else 255


def _labels(name: str, labels: Array, count: int) -> Array:
    if labels.shape not in ((count,), (count, 1)):
        raise UserError(
            f"{name} has shape {labels.shape} for {count:,} images. "
            "Give exactly one label for each image: N or N×1."
        )
    if labels.dtype.kind == "f":
        if not np.all(np.isfinite(labels) & (labels == labels.round())):
            raise UserError(f"{name} holds fractions. Give whole numbers or names.")
        labels = labels.astype(np.int64)
    return labels.reshape(count)


def open_npz(path: Path) -> Data:
    with _archive(path) as arrays:
        keys = {split: _keys(arrays, split) for split in ("train", "val", "test")}
        names = arrays.get("classes")

    def read(split: str) -> tuple[Array, Array, float]:
        images_key, labels_key = keys[split]
        with _archive(path) as arrays:
            images, labels = arrays[images_key], arrays[labels_key]
        images = _images(images_key, images)
        return images, _labels(labels_key, labels, len(images)), _white(images_key, images)

    def numbered(images: Array, labels: Array) -> Images:
        if strange := np.setdiff1d(labels, values).tolist():
            raise UserError(f"{path}: the label {strange[0]!r} has no training images.")
        stored = np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)
        index = np.searchsorted(values, labels)
        return resident(torch.from_numpy(stored), torch.from_numpy(index), white)

    def open_split(name: str) -> Images:
        images, labels, own_white = read(name)
        split = numbered(images, labels)
        if split.size != train.size or own_white != white:
            raise UserError(
                f"{path}: the training images are {train.size} in [0, {white}] and the {name} "
                f"images {split.size} in [0, {own_white}]. Store both alike."
            )
        return split

    images, labels, white = read("train")
    values = np.unique(labels)
    train = numbered(images, labels)
    return assemble(
        str(path.resolve()),
        _class_names(values, names),
        train,
        open_split("val") if keys["val"] else None,
        (lambda: open_split("test")) if keys["test"] else None,
    )


def _class_names(values: Array, names: Array | None) -> tuple[str, ...]:
    if names is not None and values.dtype.kind in "ui":
        names = names.ravel()
        if len(names) == len(values):
            values = names
        elif values[0] >= 0 and values[-1] < len(names):
            values = names[values]
        else:
            raise UserError(f"classes has {len(names)} names for {len(values)} labels.")
    return tuple(values.astype(str).tolist())
