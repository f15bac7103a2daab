"""The published data sets: downloading them, and reading their original files.

torchvision downloads them. Its CIFAR reader unpickles, so a user's own files are read here, where
no pickle is run.
"""

import gzip
import pickletools
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import cache, partial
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
# Where each unpacks to. torchvision puts it into the first.
SUBFOLDERS = {
    "cifar10": ("cifar-10-batches-py", "cifar-10-batches-bin"),
    "cifar100": ("cifar-100-python", "cifar-100-binary"),
    "fashion-mnist": ("FashionMNIST/raw", "fashion-mnist", "raw"),
}
FASHION = "fashion-mnist"
CLASS_COUNTS = {"cifar10": 10, "cifar100": 100, FASHION: 10}
CIFAR10_FILES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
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
    """Return the whole numbers and strings in a pickle. Its opcodes are read, never run."""
    opcodes = pickletools.genops(_content(path))
    values = (value for opcode, value, _ in opcodes if PLAIN_OPCODE.search(opcode.name))
    texts = (each.decode("latin-1") if isinstance(each, bytes) else each for each in values)
    return [each for each in texts if each != "latin1"]  # Python 3's codec for old-style bytes


def _after(key: str, values: list[Any]) -> list[Any]:
    return values[values.index(key) + 1 :]


def _cifar_file(path: Path, name: str) -> Arrays:
    label_bytes = 1 if name == "cifar10" else 2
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


def _class_names(folder: Path, count: int) -> Sequence[str]:
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if (folder / name).is_file():
            return (folder / name).read_text("utf-8-sig").split()
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        if (folder / name).is_file():
            return list(map(str, _after(key, _pickled(folder / name))[:count]))
    return list(map(str, range(count)))


def _idx(folder: Path, name: str) -> Any:
    files = sorted(filter(Path.is_file, folder.glob(f"{name}[-.]idx?-ubyte*")))
    content = _content(files[0]) if files else b""
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{name} is missing, or is no IDX file of bytes")
    shape = np.frombuffer(content, ">u4", content[3], 4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, EOFError, OSError, zlib.error) as error:
        raise UserError(
            f"cannot read the data set in {folder}: {error}. Fetch it again."
        ) from error


def _read_split(folder: Path, name: str, suffix: str, split: str) -> Images:
    """Read the train or test images of a data set. The `suffix` tells CIFAR's two forms apart."""
    with _reading(folder):
        if name == FASHION:
            prefix = "train" if split == "train" else "t10k"
            images = _idx(folder, f"{prefix}-images")[..., None]
            parts = [(images, _idx(folder, f"{prefix}-labels"))]
        else:
            stems = CIFAR10_FILES[split] if name == "cifar10" else [split]
            parts = [_cifar_file(folder / f"{stem}{suffix}", name) for stem in stems]
        images, labels = map(np.concatenate, zip(*parts, strict=True))
        if len(images) != len(labels):
            raise ValueError(f"it has {len(images):,} images and {len(labels):,} labels")
        if not 0 <= labels.min() <= labels.max() < CLASS_COUNTS[name]:
            raise ValueError(f"its labels are not all from 0 to {CLASS_COUNTS[name] - 1}")
        return resident(torch.from_numpy(images), torch.from_numpy(labels), 255)


def _source(folder: Path, name: str, suffix: str, *, is_fashion: bool = False) -> ImageSource:
    with _reading(folder):
        classes = FASHION_CLASSES if is_fashion else _class_names(folder, CLASS_COUNTS[name])
        if len(classes) != CLASS_COUNTS[name]:
            raise ValueError(f"it names {len(classes)} classes")
    read = cache(partial(_read_split, folder, name, suffix))
    return ImageSource(
        name=str(folder.resolve()),
        preprocessing=Preprocessing(
            classes=tuple(classes), flip=is_fashion if name == FASHION else None
        ),
        splits={split: partial(read, split) for split in ("train", "test")},
        statistics=STATISTICS.get(name),
        published=True,
    )


def open_originals(root: Path, name: str | None = None) -> ImageSource | None:
    """Open the data set whose files are in `root` or in their usual folder below it, if any."""
    names = [name] if name else list(SUBFOLDERS)
    for folder in (root, *(root / sub for each in names for sub in SUBFOLDERS.get(each, ()))):
        for suffix in ("", ".bin"):
            batches = (folder / f"{stem}{suffix}" for stem in CIFAR10_FILES["train"])
            if "cifar10" in names and any(map(Path.is_file, batches)):
                return _source(folder, "cifar10", suffix)
            if "cifar100" in names and (folder / f"train{suffix}").is_file():
                return _source(folder, "cifar100", suffix)
        if FASHION in names and any(folder.glob("train-images[-.]idx3-ubyte*")):
            # MNIST has the same file names, so only the folder's name tells.
            is_fashion = bool(name) or "fashion" in str(folder.resolve()).lower()
            return _source(folder, FASHION, "", is_fashion=is_fashion)
    return None


def _download(name: str, folder: Path, **which: str) -> Any:
    from torchvision import datasets

    dataset = getattr(datasets, DOWNLOADS[name])
    try:
        with redirect_stdout(sys.stderr):
            if name != FASHION:
                return dataset(folder, download=True, **which)
            raw = folder / SUBFOLDERS[name][0]
            for file, md5 in dataset.resources:  # the class itself would keep a damaged file
                datasets.utils.download_and_extract_archive(dataset.mirrors[0] + file, raw, md5=md5)
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"could not download {name} into {folder}: {reason}\n"
            "Check the connection, or point --data-dir at a folder that already holds it."
        ) from error


def _open_svhn(folder: Path) -> ImageSource:
    @cache
    def read(split: str) -> Images:
        dataset = _download("svhn", folder, split=split)
        images = torch.as_tensor(dataset.data).permute(0, 2, 3, 1)
        return resident(images, torch.as_tensor(dataset.labels), 255)

    read("train")
    return ImageSource(
        name="svhn",
        preprocessing=Preprocessing(classes=tuple(map(str, range(10))), flip=False),
        splits={split: partial(read, split) for split in ("train", "test")},
        statistics=STATISTICS["svhn"],
        published=True,
    )


def open_named(name: str, folder: Path) -> ImageSource:
    """Open a data set in the folder, and download it first if it is missing or damaged."""
    if name == "svhn":
        return _open_svhn(folder)
    try:
        if found := open_originals(folder, name):
            found.open("train")  # a download may have stopped in any of its files
            found.open("test")
            return replace(found, name=name)
    except UserError as error:
        say(f"Fetching {name} again: {error}")
    _download(name, folder)
    fetched = _source(folder / SUBFOLDERS[name][0], name, "", is_fashion=name == FASHION)
    return replace(fetched, name=name)


def open_digits() -> ImageSource:
    """Open the digits that come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.uint8).unsqueeze(3)
    pool = resident(images, torch.tensor(digits.target), 16)
    found = Preprocessing(classes=tuple(map(str, digits.target_names)))
    splits = {"train": lambda: pool}
    return ImageSource(name=DIGITS, preprocessing=found, splits=splits, published=True)
