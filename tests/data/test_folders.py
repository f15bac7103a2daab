import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import acatool
from acatool.data.pictures import file_info, read_picture
from acatool.data.preprocessing import Preprocessing
from acatool.plan.layers import Size
from tests.data.helpers import open_data
from tests.helpers import BRIEF, SMALL_CELL, TINY, blobs, fill, same, state_of


def turned(picture):
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


@pytest.mark.parametrize(
    "stored_as",
    [
        lambda picture: (picture.convert("RGBA"), {}),
        lambda picture: (picture.convert("P"), {}),
        lambda picture: (Image.fromarray(np.uint16(picture) * 257), {}),
        turned,
    ],
    ids=["rgba", "palette", "16-bit", "exif"],
)
def test_however_a_picture_is_stored_it_gives_the_same_pixels(stored_as):
    grey = np.random.default_rng(0).integers(0, 256, (6, 9), "uint8")
    picture, options = stored_as(Image.fromarray(grey))
    picture.save("a.png", **options)
    assert np.array_equal(
        read_picture(Path("a.png"), Size(3, 6, 9), Preprocessing()), np.dstack([grey] * 3)
    )


def test_an_untidy_folder_just_works():
    fill("data", 21, classes=("cafe\u0301 noir", "thé vert", "x"))
    Image.new("L", (30, 11)).save("data/x/BIG.JPG")
    for stray in ("data/.DS_Store", "data/notes.txt", "data/x/._0.png", "data/x/Thumbs.db"):
        Path(stray).write_text("not an image")
    data = open_data("data")
    assert (data.classes, data.train.size) == (("café noir", "thé vert", "x"), (3, 8, 8))
    assert len(data.train) + len(data.open_test().images) == 22
    assert open_data("data", image_size="5x7").train.size == (3, 5, 7)


def test_made_splits_are_recorded_and_apart():
    fill("data", 40)
    folder = acatool.run_search(**BRIEF, data="data", settings={"nodes": 1}).folder
    splits = json.loads((folder / "splits.json").read_text())
    assert splits["alpha"]
    assert splits["test"]
    assert not set(splits["alpha"]) & set(splits["test"])


def test_a_search_learns_alpha_on_val_and_never_opens_test(capsys):
    fill("data/train", 16)
    fill("data/Val", 6)
    fill("data/test")
    Path("data/test/cat/0.png").write_text("broken")
    acatool.run_search(**BRIEF, data="data", settings={"nodes": 1})
    assert "16 images for the weights, 6 for α (the val split)" in capsys.readouterr().err
    with pytest.raises(acatool.UserError, match=r"test/cat/0\.png"):
        acatool.train(SMALL_CELL, **BRIEF, data="data", out="run")
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "layout"), [((28, 28), "cifar"), ((64, 64), "cifar"), ((224, 224, 3), "imagenet")]
)
def test_the_paper_recipe_fits_itself_to_the_data(size, layout, capsys):
    fill("data", 40, size)
    trained = acatool.train(
        SMALL_CELL, **BRIEF | {"recipe": "paper", "batch_size": None}, data="data"
    )
    net = acatool.load_model(trained.folder)
    assert net.plan.shape.layout == layout
    assert ("ImageNet layout is chosen" in capsys.readouterr().err) == (layout == "imagenet")
    rows = [int(Path(name).stem) for name in open_data("data").train.members()]
    assert net.mean.mean().item() == pytest.approx(
        blobs(40, size, 2)[0][rows].mean() / 255, abs=1e-4
    )
    assert any(name.startswith("auxiliary") for name in state_of(trained.folder)["net"])


@pytest.mark.parametrize("has_room", [False, True])
def test_images_beyond_the_memory_train_the_same_net(has_room, monkeypatch):
    monkeypatch.setattr("acatool.data.stores.has_room_for", lambda _: has_room)
    fill("data", 40)
    kept = acatool.train(SMALL_CELL, **BRIEF, data="data")
    monkeypatch.setattr("acatool.data.stores.MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr("acatool.data.stores.LEAST_FOR_WORKERS", 0)
    images = open_data("data").train
    assert hasattr(images, "store") == has_room
    if has_room:  # they lie in a file of the cache that has no name
        assert re.search(r"acatool/.*\(deleted\)", Path("/proc/self/maps").read_text())
    streamed = acatool.train(SMALL_CELL, **BRIEF, data="data")
    assert same(state_of(kept.folder), state_of(streamed.folder))


def test_predict_sees_what_evaluation_sees(cli):
    fill("data/train", 24, (12, 12, 3))
    fill("data/test", 8, (20, 31, 3), seed=1)
    folder = acatool.train(SMALL_CELL, **TINY, data="data").folder
    for model in (folder, acatool.export(folder, folder / "model.onnx").path):
        found = cli("predict", model, "data/test --json").json["predictions"]
        right = [each["probabilities"][Path(each["image"]).parent.name] for each in found]
        loss = -torch.tensor(right).log().mean().item()
        assert loss == pytest.approx(cli("eval", model, "--json").json["loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Path("data").mkdir(), "no class folders"),
        (lambda: fill("data", classes=("cat",)), "class"),
        (lambda: (fill("data/train"), fill("data/val", classes=("cat", "emu"))), "'emu'"),
        (lambda: (fill("data"), Path("data/cat/0.png").write_bytes(b"\x89PNG")), "cat/0.png"),
        (lambda: None, "data"),
    ],
    ids=["empty", "one class", "class missing from train", "unreadable", "missing"],
)
def test_bad_folders_exit_2(cli, make, cause):
    make()
    answer = cli("search --data data")
    assert (answer.code, cause in answer.err, Path("runs").exists()) == (2, True, False)


def test_an_image_is_read_whatever_its_name_and_heic_is_refused_until_converted():
    fill("data")
    Path("data/cat/0.png").rename("data/cat/0.HEIC")
    Path("data/dog/new.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(acatool.UserError, match=r"new\.heic.*Convert"):
        open_data("data")
    Image.new("RGB", (8, 8)).save("data/dog/new.jpg")
    data = open_data("data")
    assert len(data.train) + len(data.open_test().images) == 13


def test_folders_that_differ_in_case_are_refused():
    fill("data", classes=("Cat", "cat", "dog"))
    with pytest.raises(acatool.UserError, match="'Cat' and 'cat'"):
        open_data("data")


def test_exif_that_cannot_be_written_back_still_turns_its_photo():
    tags = struct.pack("<IH HHIHH HHII I", 8, 2, 274, 3, 1, 6, 0, 0x8825, 4, 1, 38, 0)
    below_sea = struct.pack("<H HHII I ii", 1, 6, 10, 1, 56, 0, -3, 1)
    Image.new("RGB", (9, 6)).save("a.jpg", exif=b"Exif\0\0II*\0" + tags + below_sea)
    assert file_info(Path("a.jpg")).size == (3, 9, 6)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("tail", [b"", b"other \xff\x05 data"])
def test_a_jpeg_needs_all_its_pixels_but_not_its_end(progressive, tail):
    file, noise = Path("a.jpg"), np.random.default_rng(0).integers(0, 256, (32, 48, 3), "uint8")
    Image.fromarray(noise).save(file, progressive=progressive)
    whole, expected = file.read_bytes(), read_picture(file, Size(3, 32, 48), Preprocessing())
    file.write_bytes(whole[:-2] + tail)
    assert read_picture(file, Size(3, 32, 48), Preprocessing()).equal(expected)
    file.write_bytes(whole[:-100] + tail)
    with pytest.raises(acatool.UserError, match=r"a\.jpg"):
        file_info(file)


def test_a_jpeg_past_pillows_limit_is_read_smaller_up_to_our_own(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    monkeypatch.setattr("acatool.data.pictures.MAX_PIXELS", 1000)
    monkeypatch.setattr("acatool.data.pictures.MAX_JPEG_PIXELS", 2000)
    Image.new("L", (40, 40)).save("a.jpg")
    assert file_info(Path("a.jpg")).size == (1, 10, 10)
    for name in ("b.jpg", "b.png"):
        Image.new("L", (48, 48)).save(name)
        with pytest.raises(acatool.UserError, match="the limit is"):
            file_info(Path(name))


def test_workers_need_no_shared_memory(monkeypatch):
    fill("data")
    expected = open_data("data").train
    monkeypatch.setattr("acatool.data.stores.MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr("acatool.data.stores.LEAST_FOR_WORKERS", 0)
    monkeypatch.setattr("acatool.data.stores.has_room_for", lambda _: False)
    rows = [torch.arange(4)]
    (images,) = open_data("data").train.fetch(rows)
    assert not images.is_shared()
    assert images.equal(next(expected.fetch(rows)))
