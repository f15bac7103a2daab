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

from acatool.data.adapters import DATASET_PREFIX, open_datasets
from acatool.data.folders import open_folder
from acatool.data.npz import open_npz
from acatool.data.originals import STATISTICS, open_originals
from acatool.data.pictures import parse_image_size
from acatool.data.splits import Data, Images, assemble
from acatool.data.stores import Resident, resident, resized
from acatool.errors import UserError, unknown
from acatool.files import PathLike

DIGITS, DEFAULT_FOLDER = "digits", "data"
DOWNLOADS = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
}

DataSource = PathLike | Dataset[Any] | Mapping[str, Dataset[Any]]


def _open_digits() -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.uint8).unsqueeze(3)
    classes = list(map(str, digits.target_names))
    return assemble(DIGITS, classes, resident(images, torch.tensor(digits.target), 16))


def _download(name: str, folder: Path) -> Data:
    from torchvision import datasets

    def fetch(split: str) -> Any:
        which = {"split": split} if name == "svhn" else {"train": split == "train"}
        try:
            with redirect_stdout(sys.stderr):
                return getattr(datasets, DOWNLOADS[name])(folder, download=True, **which)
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
    return assemble(
        name,
        getattr(train, "classes", list(map(str, range(10)))),
        images(train),
        open_test=lambda: images(fetch("test")),
        flip=name != "svhn",
        statistics=STATISTICS.get(name),
    )


def _open_arrays(source: str, folder: PathLike | None) -> Data | None:
    """Whatever comes as arrays of one size. A folder of image files does not."""
    path, name = (
        Path(source).expanduser(),
        source.lower().replace("_", "-").replace("cifar-", "cifar"),
    )
    if name == DIGITS:
        return _open_digits()
    if name in DOWNLOADS and not (folder is None and path.is_dir()):
        place = Path(folder or DEFAULT_FOLDER).expanduser()
        return replace(open_originals(place, name) or _download(name, place), name=name)
    if path.is_dir():
        return open_originals(path)
    if path.is_file():
        return open_npz(path)
    if source.startswith(DATASET_PREFIX):
        raise UserError("this run trained on a torch Dataset. Name its test images as the data.")
    if path.suffix or len(path.parts) > 1:
        raise UserError(
            f"{source} does not exist. Give a folder, an .npz file or a data set's name."
        )
    raise unknown("data set or folder", source, [DIGITS, *DOWNLOADS])


def _at_size(data: Data, sides: tuple[int, int]) -> Data:
    def change(split: Images) -> Images:
        assert isinstance(split, Resident)
        store = resized(split.store[split.rows], *sides)
        return resident(store, split.labels, split.white)

    validation = data.validation and change(data.validation)
    open_test = cache(lambda: change(data.open_test()))
    return replace(data, train=change(data.train), validation=validation, open_test=open_test)


def open_data(
    source: DataSource, folder: PathLike | None = None, image_size: int | str | None = None
) -> Data:
    """`folder` is where named data sets are downloaded to, or found."""
    sides = None if image_size is None else parse_image_size(image_size)
    if not isinstance(source, str | os.PathLike):
        return open_datasets(source, sides)
    data = _open_arrays(os.fspath(source), folder)
    if data is None:
        return open_folder(Path(source).expanduser(), sides)
    return _at_size(data, sides) if sides and sides != data.train.size[1:] else data
