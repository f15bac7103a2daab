"""No image that a model trained on is ever scored as held out."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

import acatool
from acatool.data.pictures import file_info
from acatool.data.preprocessing import Preprocessing
from acatool.data.seen import SeenImages, read_seen
from acatool.data.sources import open_images
from acatool.data.splits import split
from acatool.deploy.predict import open_predictor
from acatool.store.opening import ModelOptions
from acatool.store.reopen import open_test
from tests.data.helpers import open_data
from tests.helpers import BRIEF, SMALL_CELL, blobs, fill


def contents(root, images):
    return {Path(root, name).read_bytes() for name in images.members()}


def scored(model, data):
    _, test = open_test(open_predictor(model, "cpu", ModelOptions()), {"data": data})
    return test


def shake(root, rng, fresh):
    """Add, remove, rename, copy or relabel a few files."""
    for _ in range(6):
        file = rng.choice(sorted(root.rglob("*.png")))
        elsewhere = (
            root / rng.choice(["cat", "dog"]) / rng.choice(["", "more"]) / f"{rng.random()}.png"
        )
        elsewhere.parent.mkdir(exist_ok=True)
        match rng.choice(["add", "remove", "move", "copy"]):
            case "add":
                Image.fromarray(next(fresh)).save(elsewhere)
            case "remove":
                file.unlink()
            case "move":
                file.rename(elsewhere)
            case "copy":
                shutil.copy(file, elsewhere)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_files_keep_their_side_and_no_model_is_tested_on_what_it_trained_on(seed):
    rng, root, fresh = random.Random(seed), Path("data"), iter(blobs(200, seed=100 + seed)[0])
    fill(root, 60, seed=seed)
    trained_on = contents(root, open_data(root).train)
    run = acatool.train(SMALL_CELL, **BRIEF, data=root).folder
    models = [run, shutil.copy(run / "model.safetensors", "."), acatool.export(run).path]
    sides = {}
    for turn in range(8):
        data = open_data(root)
        for side, images in (("train", data.train), ("test", data.open_test().images)):
            assert {sides.setdefault(content, side) for content in contents(root, images)} == {side}
        for model in models:
            test = scored(model, root)
            assert test.name == "held-out"
            assert (
                contents(root, test.images)
                == {f.read_bytes() for f in root.rglob("*.png")} - trained_on
            )
        shake(root, rng, fresh)
        root = root.rename(f"moved-{turn}")


def test_an_image_is_known_in_another_format_and_without_its_tags():
    picture = Image.fromarray(blobs(1, (8, 8))[0][0])
    picture.save("a.png"), picture.convert("RGB").save("b.bmp")
    picture.save("a.jpg"), picture.save("b.jpg", comment="tagged", dpi=(300, 300))
    picture.rotate(90).save("c.jpg")
    png, bmp, jpeg, tagged, other = (
        file_info(Path(name)).digests.as_stored
        for name in ("a.png", "b.bmp", "a.jpg", "b.jpg", "c.jpg")
    )
    assert png == bmp
    assert jpeg == tagged != other
    seen = SeenImages(torch.tensor([png, 0, 2**40 - 1]))
    assert read_seen(seen.to_dict()).trained.tolist() == [0, png, 2**40 - 1]


@pytest.fixture
def run():
    fill("home/data", 60)
    return acatool.train(SMALL_CELL, **BRIEF, data="home/data", out="home/run")


def test_an_archive_of_the_same_images_has_the_same_test(run):
    images, labels = blobs(60, classes=2)
    np.savez("same.npz", x=images[::-1], y=np.array(["cat", "dog"])[labels[::-1]])
    assert acatool.evaluate(run.folder, data="same.npz").loss == pytest.approx(run.test_loss)


def test_new_data_is_scored_whole_and_training_images_by_their_name(run, capsys):
    fill("elsewhere", 25, seed=7)
    found = acatool.evaluate(run.folder, data="elsewhere")
    assert (found.images, found.split) == (25, "held-out")
    for name in json.loads(Path("home/run/splits.json").read_text())["test"]:
        Path("home/data", name).unlink()
    assert acatool.evaluate(run.folder).split == "training"
    assert "trained on all of these" in capsys.readouterr().err


def test_copies_in_a_given_test_split_are_left_out(capsys):
    fill("data/train", 20)
    fill("data/test", 10, seed=1)
    shutil.copy("data/train/cat/0.png", "data/test/cat/copy.png")
    trained = acatool.train(SMALL_CELL, **BRIEF, data="data")
    assert trained.test_images == acatool.evaluate(trained.folder).images == 10
    assert "1 of the 11 test images are copies" in capsys.readouterr().err


def test_weights_without_a_record_say_that_it_cannot_be_known(run, capsys):
    torch.save(acatool.load_model(run.folder).state_dict(), "bare.pt")
    found = acatool.evaluate(SMALL_CELL, weights="bare.pt", input="3x8x8", data="home/data")
    assert (found.images, found.split) == (60, "all")
    assert "cannot be known" in capsys.readouterr().err


def test_a_changed_image_stops_a_resume_and_a_moved_folder_does_not(run):
    Path("home").rename("away")
    assert acatool.evaluate("away/run").loss == run.test_loss
    again = BRIEF | {"data": "away/data", "out": "away/run", "resume": True}
    assert acatool.train(SMALL_CELL, **again).test_loss == run.test_loss
    Image.new("RGB", (8, 8)).save("away/data/cat/30.png")
    with pytest.raises(acatool.UserError, match="have changed"):
        acatool.train(SMALL_CELL, **again)


def test_a_resumed_run_holds_out_what_it_stored_and_refuses_if_that_is_gone(run):
    source = open_images({"data": "home/data", "epochs": 3})
    members = ["dog/3.png", "cat/0.png"]
    data = split(source, test_members=members)
    assert data.open_test().images.members() == members
    assert sorted(data.train.members() + members) == sorted(source.open().members())
    stored = json.loads(Path("home/run/splits.json").read_text())["test"]
    Path("home/data", stored[0]).unlink()
    with pytest.raises(acatool.UserError, match=f"missing.*{stored[0]}"):
        acatool.train(SMALL_CELL, **BRIEF, data="home/data", out="home/run", resume=True)


def test_opened_data_has_nothing_left_open_and_its_files_are_checked_once(monkeypatch):
    fill("data", 20, size=(12, 12, 3))
    options = {"data": "data", "group_by": r"(\d+)"}
    source = open_images(options)
    assert source.outline() == ((3, 12, 12), 20)
    monkeypatch.setattr("acatool.data.listings.file_info", None)
    smaller = open_images(options, Preprocessing(sides=(6, 6)), opened=source)
    assert split(smaller).preprocessing == Preprocessing(
        sides=(6, 6),
        channels=3,
        crop_fraction=1,
        classes=("cat", "dog"),
        flip=True,
        group_by=r"(\d+)",
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_handful_of_images_leaves_no_side_empty(seed):
    fill("data", 5, seed=seed)
    data = open_data("data")
    assert set(data.train.labels.tolist()) == {0, 1}
    assert 0 < len(data.open_test().images) == 5 - len(data.train)


def test_a_dataset_with_a_random_transform_keeps_its_split_by_position(capsys):
    class Noisy(Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, row):
            return torch.rand(3, 8, 8), row % 2

    first, second = (open_data(Noisy()).open_test().images.members() for _ in range(2))
    assert first == second
    trained = acatool.train(SMALL_CELL, **BRIEF, data=Noisy())
    assert acatool.evaluate(trained.folder, data=Noisy()).images == 6
    assert "cannot be known" in capsys.readouterr().err
