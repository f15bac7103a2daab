"""A run knows what it is, and resumes as nothing else."""

import json
from dataclasses import fields, replace
from pathlib import Path

import pytest
from acatool.store.description import description_from, require_same

import acatool
from acatool.config.recipe import FREE_SETTINGS
from acatool.store.migration import read_run
from tests.helpers import BRIEF, ROOT, SMALL_CELL

STORED = sorted((ROOT / "tests/release").glob("v*/**/settings.json"))
BUDGETED = read_run(ROOT / "tests/release/v2/budgeted")
STUDY = read_run(ROOT / "tests/release/v2/study")


def test_every_released_folder_is_read_and_written_without_loss():
    assert len(STORED) > 30
    for file in STORED:
        description = read_run(file.parent)
        written = json.loads(json.dumps(description.to_dict()))
        assert description_from(written).entries() == description.entries()
        stored = json.loads(file.read_text())
        scalars = {key for key, value in stored.items() if not isinstance(value, dict)}
        for key in scalars - {"version", "image_size", "registered"}:
            assert written[key] == stored[key], (file, key)


def another(value):
    if isinstance(value, dict):
        return value | {"own_settings": 1}
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return (*value, 2)
    return "other" if isinstance(value, str) else (value or 0) + 1


@pytest.mark.parametrize("phase", ["search", "train"])
def test_every_setting_is_compared_and_named(phase):
    for setting in fields(getattr(BUDGETED, phase)):
        recipe = replace(getattr(BUDGETED, phase))
        vars(recipe)[setting.name] = another(getattr(recipe, setting.name))
        if setting.name in FREE_SETTINGS:
            require_same(BUDGETED, replace(BUDGETED, **{phase: recipe}))
            continue
        with pytest.raises(acatool.UserError, match=f" {setting.name}\\b"):
            require_same(BUDGETED, replace(BUDGETED, **{phase: recipe}))


def test_a_setting_that_is_added_or_removed_is_named():
    budget = replace(BUDGETED.budget, limits={**BUDGETED.budget.limits, "macs": 5})
    design = replace(STUDY.design, train=STUDY.design.train | {"learning_rate": 0.1})
    for without, with_it, name in [
        (BUDGETED, replace(BUDGETED, budget=budget), "max_macs"),
        (replace(BUDGETED, budget=None), BUDGETED, "max_params"),
        (STUDY, replace(STUDY, design=design), "learning_rate"),
    ]:
        with pytest.raises(acatool.UserError, match=f"ran without {name}"):
            require_same(without, with_it)
        with pytest.raises(acatool.UserError, match=f"ran with {name}="):
            require_same(with_it, without)
    require_same(STUDY, replace(STUDY, design=replace(STUDY.design, title="renamed")))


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
