"""Opening data by name, by path or as a Dataset."""

import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from acatool.console import say
from acatool.data.adapters import DATASET_PREFIX, open_datasets
from acatool.data.collection import Collection
from acatool.data.images import Images
from acatool.data.npz import open_npz
from acatool.data.originals import STATISTICS, open_originals
from acatool.data.pictures import parse_image_size
from acatool.data.reading import Reading
from acatool.data.seen import SeenImages
from acatool.data.splits import Data, divide
from acatool.data.stores import Resident, resident
from acatool.data.tables.beside import open_any_folder
from acatool.data.tables.cells import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from acatool.data.tables.table import open_table
from acatool.errors import UserError, unknown
from acatool.files import PathLike
from acatool.plan.layers import Size

DIGITS, DEFAULT_FOLDER = "digits", "data"
DIGITS_SIZE = Size(1, 8, 8)
DOWNLOADS = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
}

DataSource = PathLike | Dataset[Any] | Mapping[str, Dataset[Any]]


def _open_digits() -> Collection:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.uint8).unsqueeze(3)
    pool = resident(images, torch.tensor(digits.target), 16)
    classes = tuple(map(str, digits.target_names))
    return Collection(name=DIGITS, classes=classes, open_train=lambda: pool, published=True)


def _fetch_again(dataset: Any, folder: Path) -> None:
    """torchvision takes the MNIST family's unpacked files for whole if they are there at all."""
    from torchvision.datasets import utils

    raw = str(folder / dataset.__name__ / "raw")
    for file, md5 in dataset.resources:
        utils.download_and_extract_archive(dataset.mirrors[0] + file, raw, filename=file, md5=md5)


def _download(name: str, folder: Path, *, damaged: bool) -> Collection:
    from torchvision import datasets

    def fetch(split: str) -> Any:
        which = {"split": split} if name == "svhn" else {"train": split == "train"}
        dataset = getattr(datasets, DOWNLOADS[name])
        try:
            with redirect_stdout(sys.stderr):
                if damaged and split == "train" and hasattr(dataset, "mirrors"):
                    _fetch_again(dataset, folder)
                return dataset(folder, download=True, **which)
        except (OSError, RuntimeError, EOFError, HTTPException) as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(
                f"could not download {name} into {folder}: {reason}\n"
                "Check the connection, or point --data-dir at a folder that already holds it."
            ) from error

    def images(dataset: Any) -> Images:
        stored = torch.as_tensor(dataset.data)
        if name == "svhn":
            return resident(stored.permute(0, 2, 3, 1), torch.as_tensor(dataset.labels), 255)
        stored = stored.unsqueeze(3) if stored.ndim == 3 else stored
        return resident(stored, torch.as_tensor(dataset.targets), 255)

    train = fetch("train")
    return Collection(
        name=name,
        classes=tuple(getattr(train, "classes", map(str, range(10)))),
        open_train=cache(lambda: images(train)),
        open_test=cache(lambda: images(fetch("test"))),
        flip=name != "svhn",
        statistics=STATISTICS.get(name),
        published=True,
    )


def _open_named(name: str, folder: Path) -> Collection:
    try:
        found = open_originals(folder, name)
        if found and found.open_test:  # a download may have stopped in any of its files
            found.open_train()
            found.open_test()
    except UserError as error:
        say(f"Fetching {name} again: {error}")
        return _download(name, folder, damaged=True)
    return replace(found, name=name) if found else _download(name, folder, damaged=False)


def _open_file(path: Path, reading: Reading) -> Collection:
    is_table = path.suffix.lower() in TABLE_SUFFIXES + WORKBOOK_SUFFIXES
    return open_table(path, reading) if is_table else open_npz(path, reading)


def _open(source: DataSource, folder: PathLike | None, reading: Reading) -> Collection:
    if not isinstance(source, str | os.PathLike):
        return open_datasets(source, reading)
    typed = os.fspath(source)
    path = Path(typed).expanduser()
    name = typed.lower().replace("_", "-").replace("cifar-", "cifar")
    if name == DIGITS:
        return _open_digits()
    if name in DOWNLOADS and not (folder is None and path.is_dir()):
        return _open_named(name, Path(folder or DEFAULT_FOLDER).expanduser())
    if path.is_dir():
        return open_originals(path) or open_any_folder(path, reading)
    if path.is_file():
        return _open_file(path, reading)
    if typed.startswith(DATASET_PREFIX):
        raise UserError("this run trained on a torch Dataset. Name its test images as the data.")
    if path.suffix or len(path.parts) > 1:
        raise UserError(
            f"{typed} does not exist. Give a folder, a .csv or .npz file, or a data set's name."
        )
    raise unknown("data set or folder", typed, [DIGITS, *DOWNLOADS])


def open_collection(source: DataSource, folder: PathLike | None, reading: Reading) -> Collection:
    """`folder` is where named data sets are downloaded to, or found."""
    found = _open(source, folder, reading)
    if (flags := reading.hints.flags()) and not found.reopen:
        raise UserError(f"{flags[0]} is for image files, and {found.name} holds arrays.")
    return found


def open_data(
    source: DataSource, folder: PathLike | None = None, image_size: int | str | None = None
) -> Data:
    """For a model without a past."""
    reading = Reading(sides=None if image_size is None else parse_image_size(image_size))
    return divide(open_collection(source, folder, reading), reading, SeenImages())


def read_again(source: Collection, reading: Reading) -> Collection | None:
    """For another image size. None if it must be opened anew."""
    if source.reopen:
        return source.reopen(reading)
    return source if isinstance(source.open_train(), Resident) else None
