"""Images and labels in a NumPy archive."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from acatool.data.splits import Data, Split, measure
from acatool.errors import UserError

KEYS = ("train_images", "train_labels", "test_images", "test_labels")
MAX_UNPACKED_BYTES = 32 * 2**30
COLOUR_COUNTS = (1, 3, 4)

Array = NDArray[Any]


def _read(path: Path, *keys: str) -> dict[str, Array]:
    """Those of `keys` that the archive holds."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES // 2**30} GiB")
        with np.load(path, allow_pickle=False) as arrays:
            if missing := [key for key in KEYS if key not in arrays]:
                raise ValueError(f"it lacks {', '.join(missing)}")
            return {key: arrays[key] for key in keys if key in arrays}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"cannot read {path}: {str(error).rstrip('.')}. "
            f"Save plain arrays with numpy.savez, named {', '.join(KEYS)}."
        ) from error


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
            "Give one label for each image, not a one-hot row."
        )
    if labels.dtype.kind == "f":
        if not np.all(np.isfinite(labels) & (labels == labels.round())):
            raise UserError(f"{name} holds fractions. Give whole numbers or names.")
        labels = labels.astype(np.int64)
    return labels.reshape(count)


def open_npz(path: Path) -> Data:
    def read(split: str) -> tuple[Array, Array, float]:
        images_key, labels_key = f"{split}_images", f"{split}_labels"
        arrays = _read(path, images_key, labels_key)
        images = _images(images_key, arrays[images_key])
        labels = _labels(labels_key, arrays[labels_key], len(images))
        return images, labels, _white(images_key, images)

    def numbered(images: Array, labels: Array) -> Split:
        if strange := np.setdiff1d(labels, values).tolist():
            raise UserError(f"{path}: the test label {strange[0]!r} has no training images.")
        stored = np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)
        index = np.searchsorted(values, labels)
        return Split(torch.from_numpy(stored), torch.from_numpy(index), white)

    def open_test() -> Split:
        images, labels, test_white = read("test")
        test = numbered(images, labels)
        if test.size != train.size or test_white != white:
            raise UserError(
                f"{path}: the training images are {train.size} in [0, {white}] and the test images "
                f"{test.size} in [0, {test_white}]. Store both alike."
            )
        return test

    images, labels, white = read("train")
    values = np.unique(labels)
    if len(values) < 2:
        raise UserError(f"{path}: every training image has the same label. Give two or more.")
    train = numbered(images, labels)
    classes = _class_names(values, _read(path, "classes").get("classes"))
    # Colour images are taken for photographs; grey ones are often writing, which a flip changes.
    flip = train.size.channels > 1
    return Data(str(path.resolve()), classes, train, open_test, measure(train), flip)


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
