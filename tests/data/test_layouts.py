"""Data as people really store it gives the same images, or a message that names the cause."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import acatool
from acatool.data.sources import open_data
from tests.helpers import BRIEF, SMALL_CELL, TINY, blobs, fill

NAMES = np.array(["cat", "dog"])
IMAGES, LABELS = blobs(40, (8, 8), 2)


def sizes(data):
    return len(data.train), len(data.validation or ()), len(data.open_test().images), data.test_name


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("seg_train seg_test", (12, 0, 10, "test")),
        ("seg_train/seg_train seg_test/seg_test", (12, 0, 10, "test")),
        ("training_set test_set", (12, 0, 10, "test")),
        ("TrainImages ValImages", (12, 0, 10, "val")),
        ("train2017 val2017", (12, 0, 10, "val")),
        ("trainset testset", (12, 0, 10, "test")),
        ("train dev eval", (12, 10, 8, "test")),
    ],
)
def test_splits_by_other_names(folders, expected):
    for number, folder in enumerate(folders.split()):
        fill(f"data/{folder}", 12 - 2 * number, seed=number)
    data = open_data("data")
    assert (data.classes, sizes(data)) == (("cat", "dog"), expected)


def test_classes_may_be_named_like_splits():
    fill("data", 30, classes=("freight_train", "test_tube", "train"))
    assert open_data("data").classes == ("freight_train", "test_tube", "train")


def test_ambiguous_layouts_are_named(capsys):
    fill("folds/a"), fill("folds/b", seed=1)
    open_data("folds")
    assert "each holds the same folders: cat, dog" in said(capsys)
    fill("two/train_a"), fill("two/train_b"), fill("two/test")
    with pytest.raises(acatool.UserError, match="could both be the train split"):
        open_data("two")


@pytest.mark.parametrize("inner", ["", "test", "unknown"])
def test_a_test_folder_without_labels_gives_way_to_val(inner, capsys):
    fill("data/train"), fill("data/val", 6, seed=1), fill("data/test", 3, classes=(inner,))
    assert sizes(open_data("data")) == (12, 0, 6, "val")
    assert "no labels: val is the test split" in said(capsys)


def test_whatever_is_left_out_is_counted_and_named(capsys):
    fill("data/train"), fill("data/test", seed=1), fill("data/extra")
    for number in range(3):
        Path(f"data/train/cat/{number}.HEIC").touch()
    Path("data/train/emu").symlink_to("gone")
    Path("data/train/dog/lost.png").symlink_to("gone.png")
    Image.new("L", (8, 8)).save("data/train/loose.png")
    assert len(open_data("data").train) == 12
    message = said(capsys)
    for part in (
        ".heic files, which acatool does not read (3)",
        "nowhere (2)",
        "folder (1)",
        "extra",
    ):
        assert part in message


def test_the_limit_of_eight_levels_below_a_class():
    fill("data")
    deepest = Path("data/cat", *"12345678")
    deepest.mkdir(parents=True)
    assert open_data("data").classes == ("cat", "dog")
    (deepest / "9").mkdir()
    with pytest.raises(acatool.UserError, match="more than 8"):
        open_data("data")


def write_48_bit_png(path, values):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


DEEP = {
    "12-bit": lambda x: x.astype("uint16") * 16,
    "8-in-16-bit": lambda x: x.astype("uint16"),
    "32-bit": lambda x: x.astype("int32") * 2**16 - 1000,
    "large floats": lambda x: x.astype("float32") * 12 + 300,
    "decibels": lambda x: x.astype("float32") / 4 - 80,
    "tiny floats": lambda x: x.astype("float32") * 1e-9,
    "12-bit colour": lambda x: np.stack([x, x, x], -1).astype("uint16") * 16,
}


def store(values, where):
    if where.endswith(".npz"):
        return np.savez(where, x_train=values, y_train=NAMES[LABELS])
    for number, image in enumerate(values):
        file = Path(where, NAMES[LABELS[number]], f"{number:02}.tiff")
        file.parent.mkdir(parents=True, exist_ok=True)
        if image.ndim == 3:
            write_48_bit_png(file.with_suffix(".png"), image)
        else:
            Image.fromarray(image).save(file)
    return None


@pytest.mark.parametrize("where", ["data", "data.npz"])
@pytest.mark.parametrize("kind", DEEP)
def test_deep_images_keep_their_levels_on_one_scale(kind, where):
    values = DEEP[kind](IMAGES)
    store(values, where)
    data = open_data(where)
    rows = [row if where == "data.npz" else int(Path(row).stem) for row in data.train.members()]
    pixels = torch.cat([pixels for pixels, _ in data.train.chunks()])[:, 0]
    black, white = data.pixel_range
    expected = (values[rows].reshape(len(rows), 8, 8, -1)[..., 0] - float(black)) / (white - black)
    np.testing.assert_allclose(pixels, expected, atol=1e-6)
    assert len(pixels.unique()) == len(np.unique(IMAGES[rows]))
    assert 0 <= pixels.min() < 0.5 < pixels.max() <= 1


def probabilities(model, images):
    return [each.probabilities["cat"] for each in acatool.predict(model, images)]


def test_the_scale_travels_with_the_model():
    store(DEEP["12-bit"](IMAGES), "data")
    run = acatool.train(SMALL_CELL, **TINY, data="data").folder
    darkest = sorted(Path("data/cat").iterdir())[0]  # alone, it would seem to have 10 bits
    for model in (run, acatool.export(run).path):
        assert probabilities(model, darkest) == pytest.approx(
            probabilities(run, "data")[:1], abs=1e-5
        )


@pytest.mark.parametrize("values", [IMAGES / 149 * 1.0001, IMAGES.astype("uint16"), IMAGES + 0.0])
def test_arrays_of_plain_pixels_train_a_model_for_plain_files(values):
    store(values, "data.npz")
    assert open_data("data.npz").pixel_range == (0, 1 if values.max() < 2 else 255)


def test_images_on_another_scale_than_the_models_get_a_warning(capsys):
    store(DEEP["12-bit"](IMAGES), "data.npz"), store(IMAGES / 255, "floats.npz")
    acatool.evaluate(acatool.train(SMALL_CELL, **BRIEF, data="data.npz").folder, data="floats.npz")
    assert "the model's scale from 0 to 4095" in said(capsys)
    store(IMAGES, "bytes")
    acatool.predict("runs/train-1", "bytes")
    assert "these images have 8 bits" in said(capsys)


def test_plain_pixels_may_be_stored_either_way():
    store(IMAGES / 255, "ones.npz"), store(IMAGES.astype("int64"), "whole.npz")
    run = acatool.train(SMALL_CELL, **BRIEF, data="ones.npz").folder
    np.savez(
        "both.npz",
        x_train=IMAGES[:4],
        y_train=NAMES[LABELS[:4]],
        x_test=IMAGES,
        y_test=NAMES[LABELS],
    )
    whole, in_bytes = (acatool.evaluate(run, data=name).loss for name in ("whole.npz", "both.npz"))
    assert whole == pytest.approx(in_bytes)


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"y_train": np.eye(2)[LABELS]}, ("0", "1")),
        ({"y_train": np.eye(2, dtype=bool)[LABELS], "classes": [b"a", b"b"]}, ("a", "b")),
        ({"y_train": np.array(["grúa".encode(), "čáp".encode()])[LABELS]}, ("grúa", "čáp")),
        ({"y_train": LABELS, "classes": ["crane", "crane"]}, ("crane", "crane (2)")),
    ],
    ids=["one-hot", "one-hot with names", "bytes", "one name twice"],
)
def test_labels_in_other_forms(arrays, classes):
    np.savez("a.npz", x_train=IMAGES, **arrays)
    trained = acatool.train(SMALL_CELL, **BRIEF, data="a.npz")
    assert tuple(each.name for each in trained.classes) == classes
    assert acatool.evaluate(trained.folder).confusion == trained.confusion
    data = open_data("a.npz")
    assert data.train.labels.tolist() == LABELS[data.train.members()].tolist()


def test_an_archives_other_keys_are_read_or_named(capsys):
    parts = {"train": slice(20), "valid": slice(20, 32), "test": slice(32, 40)}
    arrays = {
        f"{key}_{split}": each[rows]
        for split, rows in parts.items()
        for key, each in (("X", IMAGES), ("y", LABELS))
    }
    np.savez("a.npz", **arrays, x_unlabelled=IMAGES)
    assert sizes(open_data("a.npz")) == (20, 12, 8, "test")
    assert "x_unlabelled" in said(capsys)
    del arrays["y_test"]
    np.savez("a.npz", **arrays)
    assert sizes(open_data("a.npz")) == (20, 0, 12, "val")


def test_numbered_classes_pair_in_numeric_order(capsys):
    images, labels = blobs(120, classes=12)
    np.savez("twelve.npz", x=images, y=labels)
    run = acatool.train(SMALL_CELL, **BRIEF, data="twelve.npz").folder
    for number in range(1, 13):
        fill("from-one", number, classes=(str(number),), seed=number)
    found = acatool.evaluate(run, data="from-one")
    assert [each.images for each in found.classes] == list(range(1, 13))
    assert "paired in order: 1 = 0, 2 = 1" in said(capsys)


def test_eval_brings_any_images_to_the_models_size_and_colours(small_data):
    trained = acatool.train(SMALL_CELL, **BRIEF, data=small_data, image_size=6)
    file = acatool.export(trained.folder).path
    assert acatool.evaluate(file, data=small_data).loss == pytest.approx(
        trained.test_loss, abs=1e-5
    )
    fill("grey", 5, (9, 11), classes=("02",))
    found = acatool.evaluate(file, data="grey")
    assert [each.images for each in found.classes] == [0, 0, 5]
    with pytest.raises(acatool.UserError, match="Name its data"):
        acatool.evaluate(file)


def test_an_interrupted_download_is_fetched_again(monkeypatch):
    def fetch(url, folder, filename, md5):
        values = IMAGES if "images" in filename else LABELS
        head = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
        content = head + values.astype("uint8").tobytes()
        Path(folder, filename).write_bytes(gzip.compress(content))
        Path(folder, filename).with_suffix("").write_bytes(content)

    raw = Path("data/FashionMNIST/raw")
    raw.mkdir(parents=True)
    (raw / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(IMAGES.tobytes())[:50])
    monkeypatch.setattr("torchvision.datasets.utils.download_and_extract_archive", fetch)
    assert len(open_data("fashion-mnist").train) == 40
