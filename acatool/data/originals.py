"""The published data sets: downloading them, and reading their original files.

torchvision's CIFAR reader unpickles, so it only reads what it has downloaded and checked by its
MD5 sum. A user's own files are read here, where no pickle is run.
"""

import gzip
import pickletools
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from http.client import HTTPException
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acatool.console import say
from acatool.data.images import Images, ImageSource, Statistics
from acatool.data.preprocessing import Preprocessing
from acatool.data.stores import resident
from acatool.errors import UserError
from acatool.plan.layers import Size

STATISTICS: dict[str, Statistics] = {
    "cifar10": ((0.49139968, 0.48215827, 0.44653124), (0.24703233, 0.24348505, 0.26158768)),
    "cifar100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
    "svhn": ((0.4377, 0.4438, 0.4728), (0.1980, 0.2010, 0.1970)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
DOWNLOADS = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
}
DIGITS, DIGITS_SIZE = "digits", Size(1, 8, 8)
# Where each unpacks to, and where torchvision puts it.
SUBFOLDERS = {
    "cifar10": ("cifar-10-batches-py", "cifar-10-batches-bin"),
    "cifar100": ("cifar-100-python", "cifar-100-binary"),
    "fashion-mnist": ("FashionMNIST/raw", "fashion-mnist", "raw"),
}
CIFAR_SIZE, CIFAR_BYTES, MAX_FILE_BYTES = (3, 32, 32), 3072, 2**30
PLAIN_OPCODE = re.compile("INT|STRING|UNICODE|BYTES")

Arrays = tuple[Any, Any]  # N×H×W×C images and their labels


def _content(path: Path) -> bytes:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        content = bytearray()
        while piece := file.read(2**20):
            content += piece
            if len(content) > MAX_FILE_BYTES:
                raise ValueError(f"{path.name} is larger than 1 GiB")
    return bytes(content)


def _pickled(path: Path) -> list[Any]:
    """The whole numbers and strings in a pickle, in order. Its opcodes are read, never run."""
    opcodes = pickletools.genops(_content(path))
    values = (value for opcode, value, _ in opcodes if PLAIN_OPCODE.search(opcode.name))
    texts = (each.decode("latin-1") if isinstance(each, bytes) else each for each in values)
    return [each for each in texts if each != "latin1"]  # Python 3's codec for old-style bytes


def _after(key: str, values: list[Any]) -> list[Any]:
    return values[values.index(key) + 1 :]


def _cifar_file(path: Path, label_bytes: int) -> Arrays:
    if path.suffix == ".bin":
        records = np.frombuffer(_content(path), np.uint8).reshape(-1, label_bytes + CIFAR_BYTES)
        pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1]
    else:
        values = _pickled(path)
        longest = max((value for value in values if isinstance(value, str)), key=len)
        pixels = np.frombuffer(longest.encode("latin-1"), np.uint8)
        following = _after("labels" if label_bytes == 1 else "fine_labels", values)
        labels = np.array(list(takewhile(lambda value: isinstance(value, int), following)))
    return pixels.reshape(-1, *CIFAR_SIZE).transpose(0, 2, 3, 1), labels


def _cifar_classes(folder: Path, count: int) -> Sequence[str]:
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if (folder / name).is_file():
            return (folder / name).read_text("utf-8-sig").split()
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        if (folder / name).is_file():
            return list(map(str, _after(key, _pickled(folder / name))[:count]))
    return list(map(str, range(count)))


def _idx(path: Path) -> Any:
    content = _content(path)
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = np.frombuffer(content, ">u4", content[3], 4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _idx_pair(folder: Path, split: str) -> Arrays:
    def read(part: str) -> Any:
        files = sorted(filter(Path.is_file, folder.glob(f"{split}-{part}[-.]idx?-ubyte*")))
        if not files:
            raise ValueError(f"{split}-{part} is missing")
        return _idx(files[0])

    return read("images")[..., None], read("labels")


def _split(folder: Path, classes: int, read: Callable[[], list[Arrays]]) -> Images:
    try:
        images, labels = map(np.concatenate, zip(*read(), strict=True))
        if len(images) != len(labels):
            raise ValueError(f"it has {len(images):,} images and {len(labels):,} labels")
        if not 0 <= labels.min() <= labels.max() < classes:
            raise ValueError(f"its labels are not all from 0 to {classes - 1}")
        return resident(torch.from_numpy(images), torch.from_numpy(labels), 255)
    except (ValueError, IndexError, EOFError, OSError, zlib.error) as error:
        raise UserError(
            f"cannot read the data set in {folder}: {error}. Fetch it again."
        ) from error


def _open_cifar(folder: Path, name: str, train: list[Path], test: Path) -> ImageSource:
    count, label_bytes = (10, 1) if name == "cifar10" else (100, 2)

    def split(files: list[Path]) -> Images:
        return _split(folder, count, lambda: [_cifar_file(file, label_bytes) for file in files])

    images = split(train)
    try:
        classes = _cifar_classes(folder, count)
    except ValueError as error:
        raise UserError(f"cannot read the class names in {folder}: {error}.") from error
    if len(classes) != count:
        raise UserError(f"{folder} names {len(classes)} classes, not {count}. Fetch it again.")
    return ImageSource(
        name=str(folder.resolve()),
        preprocessing=Preprocessing(classes=tuple(classes)),
        splits={"train": lambda: images, "test": cache(lambda: split([test]))},
        statistics=STATISTICS[name],
        published=True,
    )


def _open_idx(folder: Path, *, fashion: bool) -> ImageSource:
    """MNIST and Fashion-MNIST have the same file names, so only the folder's name tells."""
    classes = FASHION_CLASSES if fashion else tuple(map(str, range(len(FASHION_CLASSES))))

    def split(name: str) -> Images:
        return _split(folder, len(classes), lambda: [_idx_pair(folder, name)])

    return ImageSource(
        name=str(folder.resolve()),
        preprocessing=Preprocessing(classes=classes, flip=fashion),
        splits={"train": cache(lambda: split("train")), "test": cache(lambda: split("t10k"))},
        published=True,
    )


def open_originals(root: Path, name: str | None = None) -> ImageSource | None:
    """Open the data set whose files are in `root` or in their usual folder below it, if any."""
    names = [name] if name else list(SUBFOLDERS)
    for folder in (root, *(root / sub for each in names for sub in SUBFOLDERS.get(each, ()))):
        for suffix in ("", ".bin"):
            batches = [folder / f"data_batch_{number}{suffix}" for number in range(1, 6)]
            if "cifar10" in names and any(map(Path.is_file, batches)):
                return _open_cifar(folder, "cifar10", batches, folder / f"test_batch{suffix}")
            train = folder / f"train{suffix}"
            if "cifar100" in names and train.is_file():
                return _open_cifar(folder, "cifar100", [train], folder / f"test{suffix}")
        if "fashion-mnist" in names and any(folder.glob("train-images[-.]idx3-ubyte*")):
            is_fashion = bool(name) or "fashion" in str(folder.resolve()).lower()
            return _open_idx(folder, fashion=is_fashion)
    return None


def _fetch_again(dataset: Any, folder: Path) -> None:
    """torchvision takes the MNIST family's unpacked files for whole if they are there at all."""
    from torchvision.datasets import utils

    raw = str(folder / dataset.__name__ / "raw")
    for file, md5 in dataset.resources:
        utils.download_and_extract_archive(dataset.mirrors[0] + file, raw, filename=file, md5=md5)


def _download(name: str, folder: Path, split: str, *, damaged: bool = False) -> Any:
    from torchvision import datasets

    which = {"split": split} if name == "svhn" else {"train": split == "train"}
    dataset = getattr(datasets, DOWNLOADS[name])
    try:
        with redirect_stdout(sys.stderr):
            if damaged and hasattr(dataset, "mirrors"):
                _fetch_again(dataset, folder)
            return dataset(folder, download=True, **which)
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"could not download {name} into {folder}: {reason}\n"
            "Check the connection, or point --data-dir at a folder that already holds it."
        ) from error


def _open_downloaded(name: str, folder: Path, *, damaged: bool) -> ImageSource:
    def images(dataset: Any) -> Images:
        stored = torch.as_tensor(dataset.data)
        if name == "svhn":
            return resident(stored.permute(0, 2, 3, 1), torch.as_tensor(dataset.labels), 255)
        stored = stored.unsqueeze(3) if stored.ndim == 3 else stored
        return resident(stored, torch.as_tensor(dataset.targets), 255)

    train = _download(name, folder, "train", damaged=damaged)
    classes = tuple(getattr(train, "classes", map(str, range(10))))
    return ImageSource(
        name=name,
        preprocessing=Preprocessing(classes=classes, flip=name != "svhn"),
        splits={
            "train": cache(lambda: images(train)),
            "test": cache(lambda: images(_download(name, folder, "test"))),
        },
        statistics=STATISTICS.get(name),
        published=True,
    )


def open_named(name: str, folder: Path) -> ImageSource:
    """Open a data set in the folder, and download it first if it is missing or damaged."""
    try:
        found = open_originals(folder, name)
        if found:  # a download may have stopped in any of its files
            found.open("train")
            found.open("test")
    except UserError as error:
        say(f"Fetching {name} again: {error}")
        return _open_downloaded(name, folder, damaged=True)
    return replace(found, name=name) if found else _open_downloaded(name, folder, damaged=False)


def open_digits() -> ImageSource:
    """Open the digits that come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.uint8).unsqueeze(3)
    pool = resident(images, torch.tensor(digits.target), 16)
    found = Preprocessing(classes=tuple(map(str, digits.target_names)))
    splits = {"train": lambda: pool}
    return ImageSource(name=DIGITS, preprocessing=found, splits=splits, published=True)
