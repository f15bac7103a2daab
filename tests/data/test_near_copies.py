"""Near copies stay on one side of every split, and images that are merely alike do not."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import acatool
from acatool.data import near_copies
from acatool.data.near_copies import are_near, clusters
from acatool.data.stores import resident
from tests.data.helpers import open_data
from tests.helpers import BRIEF, SMALL_CELL, blobs


def scenes(count, seed=0):
    coarse = torch.rand(count, 3, 5, 5, generator=torch.Generator().manual_seed(seed))
    return 200 * F.interpolate(coarse, 24, mode="bilinear").permute(0, 2, 3, 1) + 20


def shot(pixels):
    return (pixels + 3 * torch.randn(pixels.shape)).byte()


def as_images(pixels, labels=None):
    return resident(pixels, torch.arange(len(pixels)) % 2 if labels is None else labels, 255)


CHANGES = {
    "mirrored": lambda x: x.flip(2),
    "upside down": lambda x: x.flip(1),
    "turned": lambda x: x.rot90(1, (1, 2)),
    "darker": lambda x: 0.6 * x,
    "smaller": lambda x: F.avg_pool2d(x.permute(0, 3, 1, 2), 3).permute(0, 2, 3, 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_image_is_known_and_another_is_not(change):
    known = scenes(50)
    asked = CHANGES[change](torch.cat([known[:10], scenes(10, seed=1)]))
    found = are_near(as_images(shot(asked)), as_images(shot(known)))
    assert found.tolist() == [True] * 10 + [False] * 10


@pytest.mark.parametrize(("count", "shots"), [(600, 3), (10, 150)])
def test_the_trees_find_the_clusters_that_comparing_all_pairs_does(count, shots, monkeypatch):
    scene = torch.arange(count).repeat(shots)
    images = as_images(shot(scenes(count)[scene]), scene % 2)
    assert clusters(images).equal(scene)
    monkeypatch.setattr(near_copies, "LEAF", len(images))
    assert clusters(images).equal(scene)


def test_parts_under_a_fixed_camera_are_no_copies():
    parts = scenes(3)[torch.arange(120) % 3]
    parts[::2, 3:5, 3:5] = 255
    assert len(clusters(as_images(shot(parts))).unique()) == 120
    assert len(clusters(resident(*map(torch.from_numpy, blobs(90)), 255)).unique()) == 90


def save(folder, pixels, suffix=""):
    for number, image in enumerate(shot(pixels)):
        Path(folder, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.numpy()).save(Path(folder, "ab"[number % 2], f"{number}{suffix}.png"))


def test_an_image_keeps_its_side_when_more_shots_and_scenes_are_added():
    save("set", scenes(60))
    before = set(open_data("set").open_test().images.members())
    save("set", scenes(60).flip(2), "_again")
    save("set", scenes(40, seed=1), "_new")
    after = set(open_data("set", image_size=12).open_test().images.members())
    again = {name.replace(".", "_again.") for name in before}
    assert {name for name in after if "new" not in name} == before | again


def test_near_copies_are_left_out_of_a_given_test_and_out_of_later_ones():
    save("set/train", scenes(40))
    save("set/test", torch.cat([scenes(40)[:6].flip(2), scenes(10, seed=1)]))
    trained = acatool.train(SMALL_CELL, data="set", **BRIEF)
    assert trained.test_images == acatool.evaluate(trained.folder).images == 10
    assert "6 of the 16 test images" in " ".join(trained.warnings)
    assert "6 of the 16 test images" in acatool.report(trained.folder).read_text()
    assert acatool.evaluate(trained.folder, data="set/test").images == 10
