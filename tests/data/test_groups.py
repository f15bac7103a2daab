"""Images that belong together stay on one side. Each burst here has a label drawn at random."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

import acatool
from acatool.config.merge import merge
from acatool.config.options import RUN
from acatool.data.seen import SeenImages
from acatool.data.sources import open_unlabelled
from acatool.data.splits import with_unlabelled
from acatool.evaluation import comparison
from acatool.evaluation.results import accuracy_interval
from acatool.genotype.stored import read_description
from acatool.jobs.planning import plan_run
from acatool.search.progressive import divided
from acatool.training.finishing import calibration_split
from tests.helpers import BRIEF, SMALL_CELL, TINY, blobs, inputs_of

SPECIMENS, SHOTS = 100, 4
SHORT = {"layout": "compact", "stem": 1, "channels": 8, "cells": 1, "epochs": 12, "batch_size": 32}
SHORT |= {"settings": {"flip": False, "crop_padding": 0, "calibrate": False}, "device": "cpu"}


@pytest.fixture(scope="module")
def bursts(tmp_path_factory):
    folder, rng, rows = (
        tmp_path_factory.mktemp("bursts"),
        np.random.default_rng(0),
        ["file,label,who"],
    )
    for specimen in range(SPECIMENS):
        pattern, label = rng.uniform(20, 235, (4, 4, 3)).repeat(2, 0).repeat(2, 1), rng.integers(2)
        for shot in range(SHOTS):
            Image.fromarray(rng.normal(pattern, 3).astype("uint8")).save(
                folder / f"s{specimen}_{shot}.png"
            )
            rows.append(f"s{specimen}_{shot}.png,{'ab'[label]},s{specimen}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def specimens(split):
    return {name.partition("_")[0] for name in split.members()}


@pytest.mark.slow
def test_a_grouped_run_scores_at_chance(bursts):
    honest = acatool.train("resnet", data=bursts, group_column="who", **SHORT)
    low, high = honest.test_interval
    assert low < 0.5 < high
    assert high - low > 0.3  # of some 20 groups, and not of 80 images
    assert honest.test_images == SHOTS * honest.test_groups
    assert "near copies" not in " ".join(honest.warnings)
    again = acatool.evaluate(honest.folder)
    assert (again.images, again.interval) == (honest.test_images, honest.test_interval)
    with pytest.raises(acatool.UserError, match="group_column"):
        acatool.train(
            "resnet", data=bursts, group_column="none", out=honest.folder, resume=True, **SHORT
        )


@pytest.mark.parametrize(
    "grouping", [{"group_column": "who"}, {"group_by": r"(s\d+)_"}, {"group_column": "none"}]
)
def test_no_split_parts_a_group_or_a_burst(bursts, grouping):
    planned = plan_run(RUN, merge(RUN, {"data": bursts, "recipe": "quick", **grouping}))
    job = planned.training
    for first, second in (
        (job.data.train, job.data.open_test().images),
        divided(planned.search),
        job.hold_out("validation", job.data.train, 5),
        calibration_split(job, SeenImages()),
    ):
        assert len(second) >= SHOTS
        assert specimens(first).isdisjoint(specimens(second))


def test_a_given_split_loses_the_images_of_groups_that_train(bursts, capsys):
    header, *rows = bursts.read_text().splitlines()
    splits = ["train"] * 202 + ["val"] * 100 + ["test"] * 98
    lines = [f"{bursts.parent}/{row},{split}" for row, split in zip(rows, splits, strict=True)]
    Path("split.csv").write_text("\n".join([f"{header},split", *lines]))
    data = plan_run(
        RUN, merge(RUN, {"data": "split.csv", "group_column": "who", **TINY})
    ).inputs.data
    assert (len(data.validation), len(data.open_test().images)) == (98, 96)
    assert "share their groups" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group_by": "("}, "no regular expression"),
        ({"group_by": "patient"}, "finds no group in"),
        ({"group_by": "s", "group_column": "who"}, "not both"),
        ({"group_by": "s"}, "second, new group"),
        ({"group_by": "s", "data": "digits"}, "holds arrays"),
    ],
)
def test_groups_that_cannot_be_are_refused(bursts, options, cause):
    with pytest.raises(acatool.UserError, match=cause):
        inputs_of({"data": bursts, **options})


def test_intervals_count_groups():
    right = torch.arange(40) % 4 > 0
    wilson = tuple(binomtest(30, 40).proportion_ci(method="wilson"))
    assert accuracy_interval(right, None) == pytest.approx(wilson)
    groups = torch.arange(40).repeat(10)
    assert accuracy_interval(right.repeat(10), groups) == pytest.approx(wilson)
    worse = (right & (torch.arange(40) > 2)).repeat(10).numpy()

    def verdict(groups):
        first = comparison.Tested(0.75, 400, right.repeat(10).numpy(), groups)
        return comparison.compare_on_images(
            first, comparison.Tested(worse.mean(), 400, worse, groups)
        ).verdict

    assert (verdict(None), verdict(groups.numpy())) == ("better", "within noise")


def test_a_model_file_keeps_its_rule_for_groups_and_its_onnx_file_keeps_no_secrets(bursts):
    trained = acatool.train(SMALL_CELL, data=bursts, group_by=r"(s\d+)_", **BRIEF)
    shutil.copy(trained.folder / "model.safetensors", "copy.safetensors")
    again = acatool.evaluate("copy.safetensors", data=bursts)
    assert (again.images, again.interval) == (trained.test_images, trained.test_interval)

    shipped = read_description(acatool.export(trained.folder, "far/away.onnx").path)
    assert not any(shipped["seen"].values())
    assert "group_by" not in shipped
    assert acatool.evaluate("far/away.onnx", data=bursts).images == trained.test_images


@pytest.mark.parametrize("grouping", [{"group_column": "who"}, {"group_by": r"(s\d+)_"}])
def test_unlabelled_images_of_held_out_groups_do_not_train(bursts, grouping):
    data = inputs_of({"data": bursts, **grouping}).data
    held, trains = min(specimens(data.open_test().images)), min(specimens(data.train))
    Path("more").mkdir()
    for name, pixels in zip((held, trains, "other"), blobs(3)[0], strict=True):
        Image.fromarray(pixels).save(f"more/{name}_9.png")
    Image.open(bursts.parent / f"{trains}_0.png").resize((24, 24)).save("more/enlarged.png")
    added = with_unlabelled(data, open_unlabelled("more", data.preprocessing)).unlabelled
    assert set(added.members()) == {f"{trains}_9.png", "other_9.png"}
