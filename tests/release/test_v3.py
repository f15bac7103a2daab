"""What the third release stored, computed and offered still opens, holds and works."""

import json
from pathlib import Path

import pytest
import torch

import acatool
from tests.helpers import history, logits_of
from tests.release import jobs, jobs_v3

STORED = Path(__file__).with_name("v3")
EXPECTED = json.loads((STORED / "expected.json").read_text())
ROUNDING = 2e-3  # other processors add float32 numbers in other orders
ONNX_FILES = {
    "timed/model.onnx": "timed/train",
    "raced/model.onnx": "raced/train",
    "ladder/model.onnx": "ladder/train",
    "ladder/ladder/40ms/model.onnx": "ladder/ladder/40ms",
    "taught.onnx": "taught",
    "grouped.onnx": "grouped",
}


@pytest.fixture(autouse=True)
def _stored_things_here(_own_folder_and_seed, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    jobs.copy_here(STORED)


def result_of(folder):
    return json.loads(Path(folder, "result.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs_v3.SEEDED)
def test_seeded_losses(name, monkeypatch):
    monkeypatch.setattr("acatool.jobs.stages.BRIGHTNESS", 0)  # a default that came later
    found = jobs.losses(jobs_v3.SEEDED[name]().folder)
    assert found == pytest.approx(EXPECTED["losses"][name], rel=ROUNDING)


def test_every_model_gives_its_logits():
    for file, pinned in EXPECTED["logits"].items():
        found = jobs.logits(acatool.load_model(file), torch.Size(pinned["size"]))
        assert found == pytest.approx(pinned["logits"], abs=1e-4), file


@pytest.mark.parametrize(("file", "training"), ONNX_FILES.items())
def test_old_and_new_onnx_files_give_the_models_logits(file, training):
    pinned = EXPECTED["logits"][f"{training}/model.safetensors"]
    assert acatool.load(file) == acatool.load(training)
    for path in (file, acatool.export(training, "new.onnx").path):
        found = jobs.logits(
            lambda pixels, path=path: logits_of(path, pixels), torch.Size(pinned["size"])
        )
        assert found == pytest.approx(pinned["logits"], abs=1e-4)


@pytest.mark.parametrize("name", EXPECTED["test_loss"])
def test_models_are_tested_on_the_images_that_the_release_held_out(name):
    assert acatool.evaluate(name).loss == pytest.approx(EXPECTED["test_loss"][name], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs_v3.FINISHED)
def test_a_finished_run_resumes_to_the_same_result_and_has_a_page(name):
    def figures():
        result = result_of(name)
        trained = [
            result.get("searched"),
            *result.get("baselines", ()),
            *(result.get("ladder") or ()),
        ]
        accuracies = [each["test_accuracy"] for each in trained if each]
        rows = [row["accuracy"] for row in result.get("rows", ())]
        return rows or [result["test_loss"], *accuracies]

    before = figures()
    assert "acatool " in acatool.report(name).read_text()
    jobs_v3.FINISHED[name](out=name, resume=True)
    assert figures() == pytest.approx(before, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs_v3.UNFINISHED)
def test_an_unfinished_run_has_a_page_and_finishes_from_where_it_was(name):
    stages = [file.parent for file in Path(name).rglob("history.jsonl")]
    before = {stage: history(stage) for stage in stages}
    assert "acatool " in acatool.report(name).read_text()
    job, *_ = jobs_v3.UNFINISHED[name]
    job(out=name, resume=True)
    result = result_of(name)
    assert "test_accuracy" in result or result["finished"] == result["trials"]
    for stage, epochs in before.items():
        assert history(stage)[: len(epochs)] == epochs
        if (expected := EXPECTED["resumed_losses"].get(stage.as_posix())) is not None:
            assert jobs.losses(stage) == pytest.approx(expected, rel=ROUNDING)


@pytest.mark.slow
def test_a_raced_run_keeps_its_finalist_over_a_rival_with_a_lower_loss():
    file = Path("raced/search/candidates.json")
    stored = json.loads(file.read_text())
    for finalist in stored["candidates"][:2]:
        rival = json.loads(json.dumps(finalist))
        rival["genotype"]["shape"]["stem"], rival["rounds"][-1]["loss"] = 2, 0.1
        stored["candidates"].append(rival | {"name": f"{rival['name']}, stem 2"})
    file.write_text(json.dumps(stored))
    before = result_of("raced")
    for _ in range(2):
        resumed = jobs_v3.FINISHED["raced"](out="raced", resume=True)
        assert resumed.test_loss == pytest.approx(before["test_loss"], rel=1e-5)
        assert resumed.baselines[0].macs == before["baselines"][0]["macs"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["python", "extending"])
def test_the_examples_of_its_docs_run_unchanged(page):
    names = {}
    exec(Path(f"{page}.txt").read_text(), names)
    assert acatool.load(names["found"].folder) == names["found"].genotype


def test_every_function_keeps_its_arguments():
    for name, arguments in EXPECTED["arguments"].items():
        assert set(arguments) <= set(jobs.arguments(name)), name


def test_every_command_keeps_its_flags():
    now = jobs.flags()
    for command, flags in EXPECTED["flags"].items():
        assert set(flags) - {"--export-precision"} <= set(now[command]), command


@pytest.mark.slow
@pytest.mark.parametrize("command", jobs_v3.JSON_COMMANDS)
def test_every_command_keeps_its_json_keys(command):
    typed = command.removesuffix(" --min-precision 0.9")  # refused, as the model is not calibrated
    assert set(EXPECTED["json_keys"][command]) <= set(jobs.json_keys(typed))
