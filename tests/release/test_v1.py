"""What the first release stored, computed and offered still opens, holds and works."""

import json
from pathlib import Path

import pytest
import torch

import acatool
from tests.helpers import fill, history, logits_of
from tests.release import jobs

STORED = Path(__file__).with_name("v1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
ROUNDING = 2e-3  # other processors add float32 numbers in other orders


@pytest.fixture(autouse=True)
def _stored_things_here(_own_folder_and_seed):
    jobs.copy_here(STORED)


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs.SEEDED)
def test_seeded_losses(name):
    found = jobs.losses(jobs.SEEDED[name]().folder)
    assert found == pytest.approx(EXPECTED["losses"][name], rel=ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs.INTERRUPTED)
def test_an_interrupted_run_ends_as_the_release_would_have_ended_it(name):
    before = history(name)
    jobs.INTERRUPTED[name](out=name, resume=True)
    assert history(name)[:1] == before
    assert jobs.losses(name) == pytest.approx(EXPECTED["losses"][name], rel=ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs.FINISHED)
def test_a_finished_run_resumes_to_the_same_result_and_has_a_page(name):
    def figures():
        result = json.loads(Path(name, "result.json").read_text())
        return [row["accuracy"] for row in result.get("rows", [])] or [result["test_loss"]]

    before = figures()
    assert "have changed since" in acatool.report(name).read_text()
    jobs.FINISHED[name](out=name, resume=True)
    assert figures() == pytest.approx(before, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "load", "file"),
    [("run", "load_model", "run/model.onnx"), ("nsa", "nsa_load", "nsa.onnx")],
)
def test_models_give_their_logits_in_torch_and_in_old_and_new_files(name, load, file):
    size, expected = torch.Size([1, 8, 8]), pytest.approx(EXPECTED["logits"][name], abs=1e-5)
    assert jobs.logits(getattr(acatool, load)(name), size) == expected
    for path in (file, acatool.export(name, "new.onnx").path):
        assert jobs.logits(lambda pixels, path=path: logits_of(path, pixels), size) == expected


@pytest.mark.parametrize(
    ("name", "file", "data"),
    [
        ("run", "run/model.onnx", "digits"),
        ("nsa", "nsa.onnx", "digits"),
        ("on-folder", "on-folder.onnx", "photos"),
        ("on-arrays", "on-arrays.onnx", "arrays.npz"),
    ],
)
def test_models_are_tested_on_the_images_that_the_release_held_out(name, file, data):
    expected = pytest.approx(EXPECTED["test_loss"][name], rel=1e-5)
    assert acatool.evaluate(name).loss == expected
    assert acatool.evaluate(file, data=data).loss == expected


def test_a_changed_folder_is_tested_on_the_recorded_names_or_with_a_warning(capsys):
    held_out = json.loads(Path("on-folder/splits.json").read_text())["test"]
    fill("photos", 1, (6, 6, 3), classes=("dog",))
    found = acatool.evaluate("on-folder")
    assert (found.images, found.split) == (len(held_out), "held-out")
    assert found.loss == pytest.approx(EXPECTED["test_loss"]["on-folder"], rel=1e-5)
    capsys.readouterr()
    assert acatool.evaluate("on-folder.onnx", data="photos").split == "all"
    assert "cannot be known" in capsys.readouterr().err


def test_fine_tuning_keeps_the_releases_images_held_out():
    tuned = acatool.train(weights="on-folder", data="photos", epochs=1, device="cpu").folder
    before, after = (
        json.loads(Path(each, "splits.json").read_text()) for each in ("on-folder", tuned)
    )
    assert before["test"] == after["test"]


def test_a_resumed_run_keeps_its_stored_recipe():
    options = jobs.SMALL | {"data": "photos", "epochs": 2, "channels": 2, "resume": True}
    with pytest.raises(acatool.UserError, match="balance=false, not true"):
        acatool.train(jobs.ONE_EDGE, **options, out="cut-on-folder", settings={"balance": True})


def test_weights_keep_their_names_and_order():
    net = acatool.build("amoebanet", cells=3, layout="imagenet")
    assert list(net.state_dict()) == EXPECTED["weights"]


@pytest.mark.slow
@pytest.mark.parametrize("command", jobs.JSON_COMMANDS)
def test_every_command_keeps_its_json_keys(command):
    assert set(EXPECTED["json_keys"][command]) <= set(jobs.json_keys(command))


@pytest.mark.parametrize("name", ["cut-search", "cut-training", "cut-nsa"])
def test_every_stored_setting_can_still_be_set(name):
    """Given back as `--set`, a run's own settings must describe the same run."""
    stored = json.loads(Path(name, "settings.json").read_text())
    keys = list(stored)
    settings = {key: stored[key] for key in keys[keys.index("channels") : keys.index("shape")]}
    options = jobs.DIGITS | {"settings": settings, "out": name, "resume": True}
    start = {
        "cut-search": lambda: acatool.run_search("pc-darts", **options),
        "cut-training": lambda: acatool.train(jobs.GENOTYPE, se=True, **options),
        "cut-nsa": lambda: acatool.nsa_train(labels=16, **options),
    }
    assert len(history(start[name]().folder)) == 2
