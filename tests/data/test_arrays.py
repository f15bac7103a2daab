import gzip
import pickle
import struct
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import acatool
from acatool.data.splits import limited
from tests.data.helpers import open_data
from tests.helpers import TINY, blobs

IMAGES, LABELS = blobs(30, (32, 32, 3), 10)
PLANES = IMAGES.transpose(0, 3, 1, 2)


def assert_holds(split, images, labels):
    pixels, found = map(torch.cat, zip(*split.chunks(), strict=True))
    expected = images.reshape(*images.shape[:3], -1) / 255
    np.testing.assert_allclose(pixels.permute(0, 2, 3, 1), expected, atol=1e-6)
    assert found.tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("keys", "stored", "labels", "expected"),
    [
        ("x_{} y_{}", IMAGES, LABELS[:, None], IMAGES),
        ("{}_images {}_labels", IMAGES[..., 0], LABELS[:, None], IMAGES[..., 0]),
        ("X_{} Y_{}", PLANES / 255, LABELS + 1.0, IMAGES),
    ],
    ids=["keras", "medmnist", "floats, channels first, labels from 1"],
)
def test_npz(keys, stored, labels, expected):
    names = (keys.format(split, split).split() for split in ("train", "test"))
    np.savez(
        "a.npz", **{k: v for pair in names for k, v in zip(pair, (stored, labels), strict=True)}
    )
    data = open_data("a.npz")
    assert_holds(data.train, expected, LABELS)
    assert_holds(data.open_test().images, expected, LABELS)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_train": IMAGES, "y_train": LABELS[1:]}, "one label for each image"),
        ({"x_train": IMAGES}, "lacks the partner of x_train"),
        ({"x_train": IMAGES * np.nan, "y_train": LABELS}, "NaN"),
        ({"x_train": IMAGES, "y_train": np.ones((30, 3))}, "not one-hot"),
        ({"x_train": IMAGES, "y_train": LABELS.astype(object)}, "plain arrays"),
    ],
)
def test_bad_npz(arrays, cause):
    np.savez("a.npz", **arrays)
    with pytest.raises(acatool.UserError, match=cause):
        open_data("a.npz")


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_original_cifar_files(name, binary):
    ten = name == "cifar10"
    files = ["test_batch", *(f"data_batch_{n}" for n in range(1, 6))] if ten else ["test", "train"]
    rows = PLANES.reshape(30, -1)
    for file in files:
        if binary:
            coarse = [] if ten else [LABELS * 0]
            np.column_stack([*coarse, LABELS, rows]).astype("uint8").tofile(f"{file}.bin")
        else:
            batch = {b"labels" if ten else b"fine_labels": LABELS.tolist(), b"data": rows}
            Path(file).write_bytes(pickle.dumps(batch, 2))
    data = open_data(name, ".")
    assert (len(data.train), len(data.classes)) == ((150, 10) if ten else (30, 100))
    assert_holds(data.open_test().images, IMAGES, LABELS)


def test_original_fashion_mnist_files():
    Path("fashion").mkdir()
    for split in ("train", "t10k"):
        for part, values in (("images-idx3", IMAGES[..., 0]), ("labels-idx1", LABELS)):
            head = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            content = gzip.compress(head + values.astype("uint8").tobytes())
            Path(f"fashion/{split}-{part}-ubyte.gz").write_bytes(content)
    data = open_data("fashion")
    assert data.classes[1] == "Trouser"
    assert_holds(data.open_test().images, IMAGES[..., 0], LABELS)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.tensor(PLANES / 255), torch.tensor(LABELS)),
        [(Image.fromarray(image), label) for image, label in zip(IMAGES, LABELS, strict=True)],
    ],
    ids=["tensors", "pictures"],
)
def test_torch_datasets(dataset):
    splits = {"train": dataset, "test": dataset}
    assert_holds(open_data(splits).open_test().images, IMAGES, LABELS)
    trained = acatool.train(acatool.sample(nodes=1), **TINY, data=splits)
    assert acatool.evaluate(trained.folder, data=splits).loss == pytest.approx(trained.test_loss)


def test_the_digits_are_not_flipped_and_a_limit_is_even():
    data = open_data("digits")
    assert (data.preprocessing.flip, data.train.size, data.train.white) == (False, (1, 8, 8), 16)
    assert limited(data, 50, seed=0).train.labels.bincount().tolist() == [5] * 10


def test_a_failed_download_names_the_cure(cli, monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr("torchvision.datasets.SVHN.download", offline)
    answer = cli("search --data svhn")
    assert (answer.code, "--data-dir" in answer.err) == (2, True)


def test_damaged_files_are_fetched_again_and_then_read(monkeypatch):
    def download(folder, download):
        (folder / "cifar-100-python").mkdir()
        batch = {b"fine_labels": LABELS.tolist(), b"data": PLANES.reshape(30, -1)}
        for file in ("train", "test"):
            (folder / "cifar-100-python" / file).write_bytes(pickle.dumps(batch, 2))

    monkeypatch.setattr("torchvision.datasets.CIFAR100", download)
    Path("train").write_bytes(b"cut short")
    data = open_data("cifar100", ".")
    assert data.name == "cifar100"
    assert_holds(data.open_test().images, IMAGES, LABELS)
