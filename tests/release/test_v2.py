"""What the second release stored, computed and offered still opens, holds and works."""

import json
from pathlib import Path

import pytest
from torch import nn

import acatool
from tests.helpers import history
from tests.release import jobs, jobs_v2

STORED = Path(__file__).with_name("v2")
EXPECTED = json.loads((STORED / "expected.json").read_text())
ROUNDING = 2e-3  # other processors add float32 numbers in other orders


@pytest.fixture(autouse=True)
def _stored_things_here(_own_folder_and_seed):
    jobs.copy_here(STORED)


def stored(*path):
    return json.loads(Path(*path).read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs_v2.SEEDED)
def test_seeded_losses(name):
    found = jobs.losses(jobs_v2.SEEDED[name]().folder)
    assert found == pytest.approx(EXPECTED["losses"][name], rel=ROUNDING)


@pytest.mark.parametrize("name", jobs_v2.CUT_AFTER_AN_EPOCH)
def test_an_interrupted_run_ends_as_the_release_would_have_ended_it(name):
    before = history(name)
    jobs_v2.CUT_AFTER_AN_EPOCH[name](out=name, resume=True)
    assert history(name)[:1] == before
    assert jobs.losses(name) == pytest.approx(EXPECTED["losses"][name], rel=ROUNDING)


@pytest.mark.slow
def test_a_run_killed_in_its_race_keeps_its_search_and_delivers_a_net_within_its_budget():
    searched = history("cut-race/search")
    result = jobs_v2.CUT_IN_THE_RACE["cut-race"](out="cut-race", resume=True)
    assert history("cut-race/search") == searched
    assert result.within_budget
    assert acatool.inspect("cut-race/model.onnx").macs == result.macs <= 40_000


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs_v2.FINISHED)
def test_a_finished_run_resumes_to_the_same_result_and_has_a_page(name):
    def figures():
        result = stored(name, "result.json")
        rows = [row["accuracy"] for row in result.get("rows", [])]
        return rows or [result.get("test_loss") or result["seconds"]]

    before = figures()
    jobs_v2.register()
    assert "acatool " in acatool.report(name).read_text()
    jobs_v2.FINISHED[name](out=name, resume=True)
    assert figures() == pytest.approx(before, rel=1e-5)


@pytest.mark.parametrize("name", EXPECTED["test_loss"])
def test_models_are_tested_on_the_images_that_the_release_held_out(name):
    jobs_v2.register()
    assert acatool.evaluate(name).loss == pytest.approx(EXPECTED["test_loss"][name], rel=1e-5)


def test_a_run_of_a_users_own_beta_darts_never_resumes_with_ours():
    acatool.register_operation("leaky", lambda width, stride: nn.Conv2d(width, width, 1, stride))
    settings = {"search.channels": 4, "search.cells": 3, "nodes": 1, "space": "leaky,skip_connect"}
    with pytest.raises(acatool.UserError, match="with your own beta-darts"):
        acatool.run("beta-darts", **jobs.DIGITS, settings=settings, out="plugin", resume=True)


def test_an_int8_file_scores_alike():
    found = acatool.evaluate("int8.onnx", data="digits")
    assert found.loss == pytest.approx(EXPECTED["int8_loss"], rel=0.02)  # kernels round apart


@pytest.mark.slow
@pytest.mark.parametrize("command", jobs_v2.JSON_COMMANDS)
def test_every_command_keeps_its_json_keys(command):
    kept = {key for key in EXPECTED["json_keys"][command] if not key.endswith(".triton")}
    assert kept <= set(jobs.json_keys(command))


@pytest.mark.slow
def test_a_study_that_has_grown_keeps_its_budget_and_resumes_again():
    Path("more.toml").write_text(Path("study/design.toml").read_text().replace("[0]", "[0, 1]"))
    grown, again = (acatool.study("more.toml", out="study", resume=True) for _ in range(2))
    assert grown.rows == again.rows
    assert again.finished == again.trials
