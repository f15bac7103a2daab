"""Teachers and audits. The teacher here has random weights, so no test needs a network."""

import csv
import json
import os
import shutil
import sys
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

import acatool
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.network import make_plan
from acatool.training.distillation import (
    NEIGHBOURS,
    PENALTY,
    _spread,
    fit_head,
    nearest_neighbours,
    semi_supervised_head,
)
from acatool.training.teacher_features import FeatureExtractor, open_extractor
from acatool.training.train import fresh_net, train_briefly, training_step
from tests import standin
from tests.helpers import LAUNCH, fill, finish, history, inputs_of, job_of, same, start, state_of

NET = {"layout": "compact", "stem": 1, "channels": 8, "cells": 1, "epochs": 3, "batch_size": 8}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    import timm

    folder = tmp_path_factory.mktemp("teacher")
    torch.manual_seed(0)
    model = timm.create_model("test_vit")
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_vit", "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def taught(teacher, small_data, monkeypatch):
    monkeypatch.setattr("acatool.training.teacher_features.writable_cache", Path.cwd)
    return NET | {
        "data": small_data,
        "teacher": teacher,
        "device": "cpu",
        "settings": {"teacher_size": 32},
    }


@pytest.fixture
def looks(monkeypatch):
    """The number of images in each of the teacher's batches."""
    counts, call = [], FeatureExtractor.__call__
    monkeypatch.setattr(
        FeatureExtractor, "__call__", lambda *given: (counts.append(len(given[1])), call(*given))[1]
    )
    return counts


@pytest.mark.slow
def test_a_few_labels_teach_a_net_that_keeps_nothing_of_its_teacher(taught, looks):
    trained = acatool.train("resnet", labels=9, **taught | {"epochs": 10})
    assert trained.teacher_accuracy == 1
    assert trained.test_accuracy > 0.9
    assert "no better than its student" in " ".join(trained.warnings)
    assert sum(looks) == 1 + 48 + 21  # the first tries the model out
    weights = safetensors.torch.load_file(trained.folder / "model.safetensors")
    assert weights.keys() == acatool.build(trained.folder).state_dict().keys()
    page = acatool.report(trained.folder).read_text()
    assert "--teacher" in page
    assert f"Its teacher scores {trained.teacher_accuracy:.1%}" in page
    looks.clear()
    again = acatool.train("resnet", labels=9, **taught | {"epochs": 10})
    assert (looks, again.test_loss) == ([1], trained.test_loss)


def test_a_taught_run_resumes_bit_for_bit_and_only_with_its_teacher(taught, monkeypatch):
    whole = acatool.train("resnet", labels=6, **taught)
    with monkeypatch.context() as patch:
        patch.setattr("acatool.training.loop._report", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            acatool.train("resnet", labels=6, out="cut", **taught)
    with pytest.raises(acatool.UserError, match="another teacher"):
        acatool.train("resnet", labels=6, out="cut", resume=True, **taught | {"teacher": None})
    acatool.train("resnet", labels=6, out="cut", resume=True, **taught)
    assert same(state_of("cut"), state_of(whole.folder))


@pytest.mark.slow
def test_two_ranks_are_taught_as_one_process_is(taught, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.cwd()))
    monkeypatch.setenv("ACATOOL_CPU_KERNEL", "0")  # or each would build it into that cache
    options = {name: str(each) if isinstance(each, Path) else each for name, each in taught.items()}
    Path("worker.py").write_text(
        f"import acatool; acatool.train('resnet', labels=6, out='two', **{options})"
    )
    finish(start(*LAUNCH.split(), "worker.py"))
    alone = acatool.train("resnet", labels=6, **taught)
    shared = json.loads(Path("two/result.json").read_text())
    assert shared["teacher_accuracy"] == alone.teacher_accuracy
    assert history("two")[0]["images"] == 48  # the unlabelled ones too
    assert state_of("two")["net"].keys() == state_of(alone.folder)["net"].keys()
    assert shared["test_accuracy"] > 0.6


@pytest.mark.slow
def test_hidden_labels_and_those_that_choose_a_candidate_reach_no_targets(taught, monkeypatch):
    brief = Mock(wraps=train_briefly)
    monkeypatch.setattr("acatool.jobs.candidates.train_briefly", brief)
    settings = taught["settings"] | {"search.epochs": 1}
    options = taught | {"settings": settings, "epochs": 2, "channels": 4}
    acatool.run("chain", **options, labels=15, max_macs="1M")
    *_, images, validation, targets = brief.call_args.args
    assert (len(validation), len(targets.images)) == (3, 45)
    assert targets.labels.tolist() == images.labels.tolist() + [-1] * 33
    assert set(validation.members()).isdisjoint(targets.images.members())


def test_held_out_images_among_the_unlabelled_are_not_taught_on(taught):
    rng = np.random.default_rng(0)
    for number in range(40):
        folder = (
            Path("set", "test" if number < 6 else "train", "ab"[number % 2])
            if number < 30
            else Path("more")
        )
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), "uint8")).resize((16, 16)).save(
            folder / f"{number}.png"
        )
    shutil.copytree("set/test/a", "more/copies")
    Image.open("set/test/b/1.png").resize((24, 24)).save("more/larger.jpg", quality=95)
    setup = inputs_of(taught | {"data": "set", "unlabelled": "more"})
    assert setup.data.unlabelled.members() == [f"{number}.png" for number in range(30, 40)]
    targets = setup.teacher.targets(setup.data.train)
    assert len(targets.images) == len(targets.components) == 34
    assert setup.data.seen.has_trained_on(setup.data.unlabelled).all()


def test_the_loss_is_hintons(taught):
    job = job_of(taught | {"labels": 6})
    targets = inputs_of(taught | {"labels": 6}).teacher.targets(job.data.train)
    architecture = CellArchitecture(make_plan(acatool.load("resnet"), job.shape))
    step = training_step(job, fresh_net(job, architecture), targets)
    images, rows = torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 10, 11])
    loss, _ = step.measure((images, rows))
    ours, components = step.net(images), targets.components[rows].float()
    theirs = (targets.head(components) / 2).softmax(1)
    by_teacher = (theirs * (theirs.log() - (ours / 2).log_softmax(1))).sum(1).mean()
    by_labels = F.cross_entropy(ours[:2], targets.labels[:2]) / 2
    by_hint = components[:, :128].square().sum(1).mean()  # it starts at 0
    torch.testing.assert_close(loss, by_labels / 2 + 4 * by_teacher / 2 + 4 * by_hint)


def test_the_head_is_scikit_learns():
    features, labels = torch.randn(90, 5), torch.arange(90) % 3
    ours = fit_head(features, labels, 3)(features).softmax(1)
    theirs = LogisticRegression(C=1 / PENALTY, tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(ours, theirs.predict_proba(features), atol=2e-3)


def test_neighbours_are_scikit_learns(monkeypatch):
    monkeypatch.setattr("acatool.training.distillation.COMPARED_AT_ONCE", 7)
    points = torch.randn(40, 5)
    theirs = NearestNeighbors(n_neighbors=NEIGHBOURS, metric="cosine").fit(points)
    assert nearest_neighbours(points).tolist() == theirs.kneighbors()[1].tolist()


def test_neighbours_mend_the_guesses_of_a_head_with_few_labels():
    # Two arcs with a gap between them. The first one's label is at its far end.
    angles = torch.cat([torch.linspace(0, 1, 30), torch.linspace(1.5, 1.8, 30)])
    points, truth = torch.stack([angles.cos(), angles.sin()], 1), torch.arange(60) // 30
    known = [0, 30]
    alone = fit_head(points[known], truth[known], 2)
    mended = semi_supervised_head(points[known], truth[known], points, 2)
    before, after = ((each(points).argmax(1) != truth).sum() for each in (alone, mended))
    assert after < before


def test_spreading_ends_at_the_solution_of_its_equations(monkeypatch):
    monkeypatch.setattr("acatool.training.distillation.SPREADING_ROUNDS", 100)
    guesses, labels = torch.randn(30, 3).softmax(1), torch.tensor([2, 0, 1, 1])
    neighbours = nearest_neighbours(torch.randn(30, 4))
    # spread = 0.8 · its mean over the neighbours + 0.2 · guesses, but for the labelled images
    means, given = 0.8 * torch.zeros(30, 30).scatter(1, neighbours, 0.1), 0.2 * guesses
    means[:4], given[:4] = 0, F.one_hot(labels, 3)
    expected = torch.linalg.solve(torch.eye(30) - means, given)
    torch.testing.assert_close(_spread(guesses, labels, neighbours), expected)


def test_the_plan_counts_the_teacher_before_it_starts(taught, looks):
    plan = acatool.plan_time("resnet", max_time="10min", **taught)
    assert "showing the teacher" in str(plan)
    assert sum(looks) == 1 + 48 + 21  # it only times them


def test_a_cold_batch_does_not_spoil_the_plan(taught, monkeypatch):
    monkeypatch.setattr("acatool.training.teacher_features.BATCH_SIZE", 4)
    now, costs, call = [0], chain([400], repeat(4)), FeatureExtractor.__call__

    def timed(*given):
        now[0] += next(costs)
        return call(*given)

    teacher = inputs_of(taught).teacher
    monkeypatch.setattr(FeatureExtractor, "__call__", timed)
    monkeypatch.setattr("acatool.training.teacher_features.time", Mock(perf_counter=lambda: now[0]))
    assert teacher.seconds() == 48 + 21


def test_its_step_is_captured_on_a_gpu(taught, monkeypatch):
    with standin.install(monkeypatch) as gpu:
        acatool.train("resnet", labels=6, **taught | {"device": "cuda", "epochs": 1})
    assert gpu.tapes
    assert all(tape.replays for tape in gpu.tapes)


def test_what_cannot_teach_is_refused(taught, monkeypatch):
    Path("empty").mkdir()
    for change, cause in [
        ({"teacher": "no_such_net"}, "no pretrained model of timm's"),
        ({"teacher": "empty"}, "has no config"),
        ({"teacher": None, "unlabelled": "empty"}, "only a teacher"),
        ({"unlabelled": "empty"}, "no folder with images"),
        ({"labels": 49}, "more than the 48"),
    ]:
        with pytest.raises(acatool.UserError, match=cause):
            inputs_of(taught | change)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(acatool.UserError, match="pip install timm"):
        inputs_of(taught)


def test_a_downloaded_teacher_gives_timms_own_features(monkeypatch):
    import timm

    # The hub's client reads this once, perhaps while another test had set it.
    is_offline = bool(os.environ.get("HF_HUB_OFFLINE"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
    try:
        extractor = open_extractor("resnet18.a1_in1k", 64)
    except acatool.UserError as error:
        if is_offline and "cannot download" in str(error):
            pytest.skip("HF_HUB_OFFLINE is set, and the teacher is not in the cache")
        raise
    pixels, theirs = (
        torch.rand(2, 3, 64, 64),
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0),
    )
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = theirs.eval()((pixels - mean) / std)
    torch.testing.assert_close(
        extractor(pixels, torch.device("cpu")), expected, atol=1e-4, rtol=1e-3
    )


def test_an_audit_finds_what_was_planted_and_changes_nothing(taught, cli):
    fill("set/train", 40)
    fill("set/test", 6, seed=1)
    Path("set/train/cat/0.png").rename("set/train/dog/=wrong.png")
    shutil.copy("set/train/dog/1.png", "set/test/dog/leak.png")
    Path("set/train/cat/cut.png").write_bytes(Path("set/train/dog/1.png").read_bytes()[:60])
    before = {file: file.read_bytes() for file in Path("set").rglob("*.*")}
    found = cli("audit set --csv found.csv --json --teacher", taught["teacher"]).json
    worst = found["suspects"][0]
    assert (worst["image"], worst["label"], worst["suggested"]) == (
        "train/dog/=wrong.png",
        "dog",
        "cat",
    )
    assert len(found["suspects"]) == 5
    (pair,) = found["duplicates"]
    assert (pair["second"]["image"], pair["across_splits"], pair["across_classes"]) == (
        "test/dog/leak.png",
        True,
        False,
    )
    assert list(found["unreadable"]) == ["train/cat/cut.png"]
    rows = list(csv.DictReader(Path("found.csv").read_text().splitlines()))
    assert [row["finding"] for row in rows] == [*["suspect"] * 5, "copy", "unreadable"]
    assert Path(found["page"]).read_text().count("image/jpeg;base64") == 7
    assert before == {file: file.read_bytes() for file in Path("set").rglob("*.*")}


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {f"extractor.{name}": each for name, each in weights.items()},
        lambda weights: {name: each for name, each in weights.items() if "blocks.1." not in name},
        lambda weights: {name: each for name, each in weights.items() if name != "norm.weight"},
    ],
)
def test_a_teacher_that_would_keep_random_layers_is_refused(change, teacher):
    file = Path(shutil.copytree(teacher, "own"), "model.safetensors")
    safetensors.torch.save_file(change(safetensors.torch.load(file.read_bytes())), file)
    with pytest.raises(acatool.UserError, match="has no weights for"):
        open_extractor("own", 32)


def test_a_teachers_model_args_are_honoured_but_open_no_file(teacher):
    file = Path(shutil.copytree(teacher, "own"), "config.json")
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"model_args": {"act_layer": "relu", "num_classes": 7}}))
    assert isinstance(open_extractor("own", 32).model.blocks[0].mlp.act, torch.nn.ReLU)
    file.write_text(json.dumps(config | {"model_args": {"checkpoint_path": "other.pt"}}))
    with pytest.raises(acatool.UserError, match="model_args"):
        open_extractor("own", 32)
