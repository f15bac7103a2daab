"""By default the net sees what tells the classes apart."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import acatool
from acatool.data import pictures
from acatool.data.preprocessing import Preprocessing
from acatool.data.sources import open_images
from acatool.plan.layers import Size
from acatool.store.opening import read_model
from tests.data.helpers import open_data
from tests.helpers import BRIEF, SMALL_CELL, blobs, fill, job_of


def noise(count, height=12, width=12):
    return np.random.default_rng(0).integers(60, 120, (count, height, width, 3), "uint8")


def recipe_for(images, labels, **options):
    np.savez("set.npz", x=images, y=labels)
    return job_of({"data": "set.npz", "recipe": "quick", **options}).recipe


def save(folder, images, labels, suffix="png"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(folder, str(label), f"{number}.{suffix}"))


@pytest.mark.parametrize("data", ["set", "set.npz"])
def test_the_edges_of_a_wide_image_are_shown(data):
    images, labels = noise(20, 10, 40), np.arange(20) % 2
    images[:, :, :6] = 255
    save("set", images, labels)
    np.savez("set.npz", x=images, y=labels)
    pixels, _ = next(open_data(data, image_size=10).train.chunks())
    assert pixels[..., 0].min() == 1


def test_only_imagenet_is_cropped_by_its_published_recipe():
    for name, classes in {"own": ("a", "b"), "imagenet": ("n01440764", "n01443537")}.items():
        for split in ("train", "val"):
            fill(f"{name}/{split}", 4, (128, 128, 3), classes, seed=len(split))
    own, published = (job_of({"data": name}) for name in ("own", "imagenet"))
    assert (own.recipe.resized_crop, own.data.preprocessing.crop_fraction) == (False, 1)
    assert (published.recipe.resized_crop, published.data.preprocessing.crop_fraction) == (
        True,
        0.875,
    )


def test_a_mirror_image_of_another_class_is_never_shown():
    images, labels = noise(180), np.arange(180) % 3
    for image, label in zip(images, labels, strict=True):
        image += (
            np.uint8(120)
            * [np.eye(12), np.eye(12)[::-1], np.zeros((12, 12))][label].astype("uint8")[..., None]
        )
    assert not recipe_for(images, labels).flip
    assert recipe_for(images, labels == 2).flip


def test_brightness_changes_unless_it_tells_the_classes_apart():
    assert recipe_for(*blobs(90)).brightness == 0
    images, labels = noise(90), np.arange(90) % 2
    images[labels == 1, ::2] += 60
    assert recipe_for(images, labels).brightness > 0
    assert job_of({"data": "digits"}).recipe.brightness == 0


def test_skewed_classes_are_balanced_and_that_accuracy_leads(cli):
    assert not recipe_for(noise(100), np.arange(100) % 3 == 0).balance
    assert recipe_for(noise(100), np.arange(100) % 10 == 0).balance
    out = cli("train resnet --data set.npz --layout compact --channels 4 --epochs 1").out
    assert out.index("balanced accuracy") < out.index("It is right on")


@pytest.mark.parametrize("data", ["set", "set.npz"])
@pytest.mark.parametrize("wild", [np.s_[7, 3, 3], np.s_[:, :4]])
def test_marks_for_missing_data_do_not_move_the_scale(data, wild):
    images, labels = np.random.default_rng(0).random((12, 16, 16), "float32"), np.arange(12) % 2
    images[wild] = -9999
    save("set", images, labels, "tif")
    np.savez("set.npz", x=images, y=labels)
    opened = open_data(data)
    assert opened.preprocessing.pixel_range == (0, 1)
    assert opened.statistics[1][0] < 1


def test_images_of_another_depth_are_refused():
    images, labels = noise(12)[..., 0].astype("uint16"), np.arange(12) % 2
    save("twelve", 30 * images, labels)
    save("sixteen", 480 * images, labels)
    save("eight", images.astype("uint8"), labels)
    trained = acatool.train(SMALL_CELL, data="twelve", **BRIEF)
    for other in ("sixteen", "eight"):
        with pytest.raises(acatool.UserError, match="trained on values from 0 to 4095"):
            acatool.predict(trained.folder, other)


def test_a_dataset_that_normalises_is_refused():
    items = [(torch.randn(3, 8, 8), number % 2) for number in range(12)]
    with pytest.raises(acatool.UserError, match="Leave Normalize out"):
        open_data(items)


def test_a_white_drawing_on_a_transparent_ground_shows():
    drawing = np.zeros((8, 8, 4), "uint8")
    drawing[2:4] = 255
    pixels = pictures.to_pixels(Image.fromarray(drawing), Size(3, 8, 8), Preprocessing())
    assert pixels[:, 0, 0].tolist() == [0, 0, 255, 255, 0, 0, 0, 0]


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_read_at_a_reduced_size_with_the_same_result(orientation, monkeypatch):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(noise(1)[0]).resize((640, 480)).save("a.jpg", exif=exif)
    read = lambda: pictures.read_picture(Path("a.jpg"), Size(3, 16, 16), Preprocessing()).float()  # noqa: E731
    plain, size = read(), pictures.file_info(Path("a.jpg")).size
    monkeypatch.setattr(pictures, "LARGE_JPEG", 1000)
    assert 0 < (read() - plain).abs().max() <= 3
    assert pictures.file_info(Path("a.jpg")).size == size


@pytest.mark.parametrize(("side", "decodings"), [(16, 1), (48, 2)])
def test_a_large_jpeg_is_decoded_once_if_its_draft_is_large_enough(side, decodings, monkeypatch):
    exif = Image.Exif()
    exif[274] = 6
    files = [Path("set", "ab"[number % 2], f"{number}.jpg") for number in range(4)]
    for file, pixels in zip(files, noise(4), strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((640, 480)).save(file, exif=exif)
    monkeypatch.setattr(pictures, "LARGE_JPEG", 1000)
    monkeypatch.setattr(pictures, "_jpeg", decode := Mock(wraps=pictures._jpeg))
    source = open_images({"data": "set"}, Preprocessing(sides=(side, side)))
    images = source.open()
    assert decode.call_count == 4 * decodings
    for file, stored in zip(sorted(files), images.store, strict=True):
        assert stored.equal(pictures.read_picture(file, images.size, source.preprocessing))


def test_an_update_with_a_few_new_images_stays_calibrated():
    fill("set", 300)
    first = acatool.train(SMALL_CELL, data="set", **BRIEF | {"batch_size": 64})
    fill("set", 12, classes=("new",), seed=1)
    updated = acatool.train(weights=first.folder, epochs=1)
    before, after = (
        json.loads((each.folder / "splits.json").read_text()) for each in (first, updated)
    )
    assert set(before["calibration"]) <= set(after["calibration"])
    assert read_model(updated.folder).card.calibration
