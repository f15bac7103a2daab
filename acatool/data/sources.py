"""The data sets that have a name, and opening data by name or path."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch

from acatool.data.npz import open_npz
from acatool.data.splits import Data, Split, Statistics, hold_out, measure
from acatool.errors import UserError, unknown
from acatool.files import PathLike

DIGITS = "digits"
DEFAULT_FOLDER = "data"

CIFAR10_STATISTICS = (0.49139968, 0.48215827, 0.44653124), (0.24703233, 0.24348505, 0.26158768)


@dataclass(frozen=True)
class Download:
    """A torchvision data set, with its published statistics if it has any."""

    loader: str
    statistics: Statistics | None = None


DOWNLOADS = {
    "cifar10": Download("CIFAR10", CIFAR10_STATISTICS),
    "cifar100": Download("CIFAR100", ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761))),
    "fashion-mnist": Download("FashionMNIST"),
}


def _open_digits() -> Data:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.uint8).unsqueeze(3)
    # One fixed split whatever the run's seed, so that accuracies compare.
    train, test = hold_out(Split(images, torch.tensor(digits.target), 16), every=5, seed=0)
    classes = tuple(map(str, digits.target_names))
    return Data(DIGITS, classes, train, lambda: test, measure(train), flip=False)


def _open_download(name: str, folder: Path) -> Data:
    from torchvision import datasets

    download = DOWNLOADS[name]

    def fetch(*, train: bool) -> Any:
        try:
            with redirect_stdout(sys.stderr):
                return getattr(datasets, download.loader)(folder, train=train, download=True)
        except (OSError, RuntimeError, EOFError, HTTPException) as error:
            reason = " ".join(str(error).split())[:200]
            raise UserError(
                f"could not download {name} into {folder}: {reason}\n"
                "Check the connection, or point --data-dir at a folder that already holds it."
            ) from error

    def split(dataset: Any) -> Split:
        images = torch.as_tensor(dataset.data)
        images = images.unsqueeze(3) if images.ndim == 3 else images
        return Split(images.contiguous(), torch.as_tensor(dataset.targets), 255)

    dataset = fetch(train=True)
    train = split(dataset)
    statistics = download.statistics or measure(train)
    classes = tuple(dataset.classes)
    return Data(name, classes, train, lambda: split(fetch(train=False)), statistics, flip=True)


def open_data(source: PathLike, folder: PathLike | None = None) -> Data:
    """`folder` is where named data sets are downloaded to, or found."""
    path = Path(source).expanduser()
    name = str(source).lower().replace("_", "-").replace("cifar-", "cifar")
    if name == DIGITS:
        return _open_digits()
    if name in DOWNLOADS:
        return _open_download(name, Path(folder or DEFAULT_FOLDER).expanduser())
    if path.is_file():
        return open_npz(path)
    if path.suffix or path.is_dir() or len(path.parts) > 1:
        raise UserError(f"{source} is not a file. Give an .npz file, or a data set's name.")
    raise unknown("data set", str(source), [DIGITS, *DOWNLOADS])
