"""A run knows what it is, and resumes as nothing else."""

import json
from dataclasses import fields, replace
from pathlib import Path

import pytest

import acatool
from acatool.config.recipe import FREE_SETTINGS, OWN
from acatool.config.values import as_text
from acatool.store.migration import read_run
from acatool.store.record import record_from, require_same_request
from tests.helpers import BRIEF, ROOT, SMALL_CELL, fill, history
from tests.release import jobs

STORED = sorted((ROOT / "tests/release").glob("v*/**/settings.json"))
BUDGETED = read_run(ROOT / "tests/release/v2/budgeted")
STUDY = read_run(ROOT / "tests/release/v2/study")


def test_every_released_folder_is_read_and_written_without_loss():
    assert len(STORED) > 60
    renamed = {"version", "image_size", "registered", "recipe", "lower_latencies", "most_epochs"}
    for file in STORED:
        record = replace(read_run(file.parent), data_from_run=None)
        written = json.loads(json.dumps(record.to_dict()))
        assert record_from(written) == record
        stored = json.loads(file.read_text())
        scalars = {key for key, value in stored.items() if value and not isinstance(value, dict)}
        for key in scalars - renamed - {"data_from_run"}:
            assert written[key] == stored[key], (file, key)


def another(setting, value):
    if "choices" in setting.metadata:
        return next(each for each in setting.metadata["choices"] if each != value)
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return (*value, 2)
    return "other" if isinstance(value, str) else (value or 0) + 1


def asking(record, phase, name, value):
    changed = {**record.changes[phase], name: as_text(value)}
    return replace(record, changes={**record.changes, phase: changed})


@pytest.mark.parametrize("phase", ["search", "train"])
def test_every_setting_is_compared_and_named(phase):
    recipe = getattr(BUDGETED, phase)
    for setting in (each for each in fields(recipe) if each.name != OWN):
        value = getattr(recipe, setting.name)
        require_same_request(BUDGETED, asking(BUDGETED, phase, setting.name, value))
        changed = asking(BUDGETED, phase, setting.name, another(setting, value))
        if setting.name in FREE_SETTINGS:
            require_same_request(BUDGETED, changed)
            continue
        with pytest.raises(acatool.UserError, match=f" {setting.name}\\b"):
            require_same_request(BUDGETED, changed)


def test_an_option_that_is_added_or_removed_is_named():
    design = replace(STUDY.design, train=STUDY.design.train | {"learning_rate": 0.1})
    for without, with_it, name in [
        (BUDGETED, replace(BUDGETED, options=BUDGETED.options | {"max_macs": 5}), "max_macs"),
        (STUDY, replace(STUDY, design=design), "learning_rate"),
    ]:
        with pytest.raises(acatool.UserError, match=f"without {name}"):
            require_same_request(without, with_it)
        with pytest.raises(acatool.UserError, match=f"with {name}="):
            require_same_request(with_it, without)
    with pytest.raises(acatool.UserError, match=r"momentum=0\.5"):
        require_same_request(asking(BUDGETED, "train", "momentum", 0.5), BUDGETED)
    require_same_request(STUDY, replace(STUDY, design=replace(STUDY.design, title="renamed")))


def test_a_run_resumes_with_its_stored_recipe_and_splits_when_the_rules_have_changed(monkeypatch):
    fill("photos", 300)
    options = BRIEF | {"data": "photos", "epochs": 2, "batch_size": 64}
    whole = acatool.train(SMALL_CELL, **options)
    with jobs.killed_after("history.jsonl", writes=2):
        acatool.train(SMALL_CELL, **options, out="cut")
    assert set(json.loads(Path("cut/splits.json").read_text())) >= {"test", "calibration"}
    recipes = acatool.config.presets.TRAINING_RECIPES["cifar"]
    monkeypatch.setitem(recipes, "quick", replace(recipes["quick"], momentum=0, calibrate=False))
    monkeypatch.setattr("acatool.data.splits.TEST_EVERY", 3)
    monkeypatch.setattr("acatool.training.finishing.CALIBRATION_EVERY", 4)
    resumed = acatool.train(SMALL_CELL, **options, out="cut", resume=True)
    assert resumed.test_loss == whole.test_loss
    assert history("cut")[1]["train_loss"] == history(whole.folder)[1]["train_loss"]


def test_an_image_size_may_be_spelled_otherwise(small_data):
    options = BRIEF | {"data": small_data, "out": "run", "resume": True}
    first, again = (acatool.train(SMALL_CELL, **options, image_size=s) for s in (6, "6x6"))
    assert first == again


def test_damaged_settings_are_named(small_data):
    acatool.train(SMALL_CELL, **BRIEF, data=small_data, out="run")
    stored = json.loads(Path("run/settings.json").read_text())
    del stored["data_fingerprint"]
    Path("run/settings.json").write_text(json.dumps(stored))
    with pytest.raises(acatool.UserError, match="not a run's settings"):
        acatool.train(SMALL_CELL, **BRIEF, data=small_data, out="run", resume=True)
