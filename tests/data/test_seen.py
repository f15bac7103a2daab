"""The same pixels are the same image, whatever holds them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import acatool
from acatool.data.seen import digests_of_image
from acatool.data.sources import open_images
from acatool.data.splits import fingerprint_of
from tests.data.helpers import open_data
from tests.helpers import BRIEF, SMALL_CELL, blobs, fill

ONE_NODE = {"settings": {"nodes": 1}}
HOLDERS = {
    "float32": lambda x: (x / 255).astype("float32"),
    "float16": lambda x: (x / 255).astype("float16"),
    "floats to 255": lambda x: x.astype("float64"),
    "int64": lambda x: x.astype("int64"),
    "opaque": lambda x: np.dstack([x, np.full(x.shape[:2], 255, "uint8")]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_image_is_known_in_any_array(holder):
    image, other = np.random.default_rng(0).integers(0, 256, (2, 9, 7, 3), "uint8")
    known = digests_of_image(image).of_pixels
    assert digests_of_image(HOLDERS[holder](image)).of_pixels == known
    assert digests_of_image(HOLDERS[holder](other)).of_pixels != known


def test_faint_images_stay_apart_and_deep_ones_are_known_as_floats():
    faint = np.random.default_rng(0).random((50, 4, 4, 1)) / 1e7
    assert len({digests_of_image(image).of_pixels for image in faint}) == 50
    deep = np.random.default_rng(0).integers(0, 65536, (8, 8, 1), "uint16")
    scaled = (deep / 65535).astype("float32")
    assert digests_of_image(deep).of_pixels == digests_of_image(scaled).of_pixels


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_files_and_their_tensors_share_their_held_out_images(suffix):
    fill("files", 40)
    for file in list(Path("files").rglob("*.png")):
        image = Image.open(file).copy()
        file.unlink()
        image.save(file.with_suffix(f".{suffix}"))
    trained = acatool.train(SMALL_CELL, **BRIEF, data="files")
    tensors = ImageFolder("files", ToTensor())
    found = acatool.evaluate(trained.folder, data=tensors)
    assert (found.images, found.loss) == (trained.test_images, pytest.approx(trained.test_loss))
    tuned = acatool.train(weights=trained.folder, data=tensors, epochs=1, device="cpu")
    assert tuned.test_images == trained.test_images == len(open_data(tensors).open_test().images)


@pytest.fixture
def test_holds_copies_of_val():
    fill("data/train", 24)
    fill("data/val", 16, seed=1)
    fill("data/test", 6, seed=2)
    for file in Path("data/val").rglob("*.png"):
        shutil.copy(file, Path("data/test", file.parent.name, f"copy-{file.name}"))


@pytest.mark.slow
@pytest.mark.usefixtures("test_holds_copies_of_val")
def test_images_that_chose_a_genotype_are_never_tested():
    options = BRIEF | {"data": "data"}
    assert acatool.train(SMALL_CELL, **options).test_images == 22  # here val chooses nothing
    whole = acatool.run(**options, settings={"nodes": 1, "search.channels": 4})
    assert whole.test_images == acatool.evaluate(whole.folder).images == 6
    found = acatool.run_search(**options, **ONE_NODE)
    for genotype in (found.folder, found.genotype, acatool.save(found.genotype, "copy.json")):
        assert acatool.train(genotype, **options).test_images == 6


@pytest.mark.usefixtures("test_holds_copies_of_val")
def test_a_search_on_other_data_is_remembered():
    shutil.copytree("data/val", "searched/train")
    fill("searched/test", 4, seed=3)
    found = acatool.run_search(**BRIEF, data="searched", **ONE_NODE)
    shutil.rmtree("data/val")
    assert acatool.train(found.folder, **BRIEF, data="data").test_images == 6


def test_a_search_of_the_second_release_keeps_its_split():
    images, labels = blobs(60)
    np.savez("floats.npz", x=images / 255, y=labels)
    options = BRIEF | {"data": "floats.npz"}
    folder = acatool.run_search(**options, **ONE_NODE).folder
    source = open_images(options)
    as_stored = {"data_rules": 2, "data_fingerprint": fingerprint_of(source, [source.open()])}
    for name, changes in (("settings.json", as_stored), ("splits.json", {"test": [0, 1, 2]})):
        stored = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(stored | changes))
    (folder / "seen.json").unlink()
    after, afresh = (acatool.train(each, **options).folder for each in (folder, SMALL_CELL))
    old, new, other = (
        json.loads((each / "splits.json").read_text())["test"] for each in (folder, after, afresh)
    )
    assert old == new != other
    (folder / "splits.json").unlink()
    with pytest.raises(acatool.UserError, match=r"splits\.json"):
        acatool.run_search(**options, **ONE_NODE, out=folder, resume=True)
