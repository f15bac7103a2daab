"""Whatever goes on from a run reads images as that run did."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import acatool
from tests.helpers import BRIEF, SMALL_CELL, blobs, fill

SMALL = {"epochs": 1, "batch_size": 8, "device": "cpu"}


def patients(folder, numbers, seed):
    for shot, pixels in enumerate(blobs(3 * len(numbers), (12, 12, 3), seed=seed)[0]):
        number = numbers[shot // 3]
        Path(folder, "bd"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path(folder, "bd"[number % 2], f"p{number}_{shot}.png"))


@pytest.fixture
def first():
    patients("first", range(20), seed=0)
    options = {"group_by": r"(p\d+)_", "image_size": 6, "settings": {"jitter": 0.3}}
    return acatool.train(SMALL_CELL, **BRIEF, data="first", **options).folder


def stored(folder, name):
    return json.loads(Path(folder, name).read_text())


def held_out(folder):
    return {Path(name).name.partition("_")[0] for name in stored(folder, "splits.json")["test"]}


def test_new_shots_of_patients_who_trained_are_never_tested_on(first):
    patients("later", range(20), seed=1)
    assert acatool.evaluate(first, data="later").images == 3 * len(held_out(first))
    for trained in (
        acatool.train(first, data="later", **SMALL, channels=4, cells=3),
        acatool.train(weights=first, data="later", **SMALL),
    ):
        assert held_out(trained.folder) == held_out(first)


def test_a_run_hands_on_its_data_size_recipe_and_augmentation(first):
    for source in ({"genotype": first, "channels": 4, "cells": 3}, {"weights": first}):
        trained = acatool.train(**source, **SMALL)
        settings = stored(trained.folder, "settings.json")
        assert settings["data"] == str(Path("first").resolve())
        assert (settings["shape"]["input"], settings["jitter"]) == ([3, 6, 6], 0.3)
        assert settings["recipe"] == "quick"
        assert acatool.train(**source, **SMALL, out=trained.folder, resume=True) == trained


def test_an_update_keeps_every_logit_in_its_place(first):
    fill("other", 24, (12, 12, 3), classes=("a", "D"))
    options = SMALL | {"weights": first, "data": "other", "group_by": r"(\d+)"}
    options["settings"] = {"learning_rate": 0, "calibrate": False}
    updated = acatool.train(**options)
    assert [each.name for each in updated.classes] == ["b", "d", "a"]
    assert updated.classes[0].images == 0
    before, after = (acatool.load_model(each).classifier() for each in (first, updated.folder))
    assert torch.equal(after.weight[:2], before.weight)
    assert acatool.train(**options, out=updated.folder, resume=True) == updated


def test_folders_that_only_count_are_not_taken_for_named_classes(first):
    for number, name in enumerate("db"):
        shutil.copytree(Path("first", name), Path("counted", str(number)))
    with pytest.raises(acatool.UserError, match="no class '0'"):
        acatool.evaluate(first, data="counted")
