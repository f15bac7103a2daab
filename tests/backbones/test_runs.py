"""Training a backbone, and choosing one in a run. All but one test use tiny random weights."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import acatool
from acatool.budget import backbones as choosing
from acatool.budget.backbones import Gauge, Scored, best_of, cuts_of, work_of
from acatool.config.budget import Footprint
from acatool.data.probes import Probe
from acatool.deploy import latency
from acatool.nets.backbone.weights import open_weights
from acatool.plan.layers import Size
from acatool.reports.summary import command
from acatool.store.migration import read_run
from acatool.training.backbones import Backbone
from acatool.training.step import ClassifierStep
from tests import standin
from tests.helpers import DEVICES, blobs, fill, same

SHORT = {"epochs": 2, "batch_size": 8, "device": "cpu"}


@pytest.fixture
def photos():
    fill("photos", 90, (40, 40, 3))
    return "photos"


@pytest.fixture
def timed_by_work(monkeypatch):
    """A net takes a millisecond for each ten million of its work, or of its multiply-adds."""

    def made_up(_, net):
        work = work_of(net) if net.kind == "backbone" else net.cost.macs
        return Footprint(net.cost.parameters, net.cost.macs, work / 1e7, 1000)

    monkeypatch.setattr(latency.Profiler, "__call__", made_up)
    monkeypatch.setattr(latency.Stopwatch, "burst", lambda _: 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_tuned_backbone_does_all_that_a_net_of_cells_does(backbone, photos, device, cli):
    own = shutil.copytree(backbone, "own")
    options = SHORT | {"device": device}
    trained = acatool.train(backbone=own, data=photos, cells=4, **options)
    assert trained.test_accuracy == 1
    assert (
        trained.architecture.items()
        >= {"kind": "backbone", "blocks": 4, "licence": "made-up"}.items()
    )
    again = cli(f"train {trained.folder} --epochs 1 --json").json
    assert again["architecture"] == trained.architecture

    shutil.rmtree(own)  # a stored model needs neither them nor a network
    for precision in ("fp32", "fp16", "int8"):
        file = acatool.export(trained.folder, f"{precision}.onnx", precision=precision).path
        assert acatool.evaluate(file, data=photos).accuracy == 1
    assert str(Path.cwd()).encode() not in file.read_bytes()
    fill(photos, 12, (40, 40, 3), classes=("a new one",), seed=1)
    updated = acatool.train(weights=trained.folder, freeze="blocks", **options)
    assert [each.name for each in updated.classes] == ["cat", "dog", "a new one"]
    before, after = (acatool.load_model(each.folder).blocks for each in (trained, updated))
    assert same(before.state_dict(), after.state_dict())
    assert "has blocks, not a genotype" in cli("inspect", trained.folder).err


def test_a_resumed_training_equals_an_unbroken_one(backbone, small_data, monkeypatch):
    options = SHORT | {"backbone": backbone, "data": small_data}
    unbroken, step, calls = acatool.train(**options), ClassifierStep.__call__, iter(range(100))

    def stopping(*given):
        if next(calls) == 8:
            raise KeyboardInterrupt
        return step(*given)

    monkeypatch.setattr(ClassifierStep, "__call__", stopping)
    with pytest.raises(KeyboardInterrupt):
        acatool.train(**options, out="cut")
    acatool.train(**options, out="cut", resume=True)
    assert same(*(acatool.load_model(each).state_dict() for each in ("cut", unbroken.folder)))


def test_a_teacher_teaches_a_backbone_from_few_labels(
    backbone, weights_of, small_data, monkeypatch
):
    monkeypatch.setattr("acatool.training.teacher_features.writable_cache", Path.cwd)
    taught = {"teacher": weights_of("test_vit"), "labels": 9, "settings": {"teacher_size": 32}}
    assert acatool.train(backbone=backbone, data=small_data, **taught, **SHORT).test_accuracy > 0.9


def test_a_training_that_does_harm_keeps_its_frozen_start(backbone):
    images, labels = blobs(300, classes=2)
    np.savez("set.npz", x=images, y=labels)
    settings = {"learning_rate": 0.5, "freeze": "off"}
    trained = acatool.train(backbone=backbone, data="set.npz", epochs=1, settings=settings)
    assert trained.test_accuracy == 1
    assert "keeps the weights that it began with" in " ".join(trained.warnings)


@pytest.mark.slow
def test_a_run_delivers_a_backbone_for_each_budget_and_shows_its_search(
    backbone, photos, timed_by_work, monkeypatch
):
    monkeypatch.setattr(choosing, "SHORTLIST", [backbone])
    monkeypatch.setattr(choosing, "pretraining_pays", lambda *_: True)
    options = SHORT | {"data": photos, "max_latency": "0.5ms,3ms", "backbone": backbone}
    outcome = acatool.run(**options)
    assert (outcome.chosen, outcome.genotype, outcome.within_budget) == ("backbone", None, True)
    lower = json.loads((outcome.folder / "ladder/0.5ms/result.json").read_text())["architecture"]
    assert lower["blocks"] < outcome.architecture["blocks"]
    page = (outcome.folder / "report.html").read_text()
    assert "The search among pretrained nets" in page
    assert "made-up" in page
    assert f"--backbone {backbone}" in command(read_run(outcome.folder))
    resumed = acatool.run(**options, out=outcome.folder, resume=True)
    assert resumed.test_loss == outcome.test_loss


@pytest.fixture
def shortlisted(backbone, timed_by_work, monkeypatch):
    monkeypatch.setattr(choosing, "SHORTLIST", [backbone])
    monkeypatch.setattr("acatool.budget.shapes.MOST_CHANNELS", 16)


@pytest.mark.parametrize(("scratch", "kind"), [(0.9, "genotype"), (0.5, "backbone")])
def test_a_race_decides_where_pretraining_has_not_clearly_paid(
    shortlisted, small_data, monkeypatch, scratch, kind
):
    accuracies = iter([scratch, 0.8])
    trial = lambda *_: SimpleNamespace(accuracy=next(accuracies))  # noqa: E731
    monkeypatch.setattr("acatool.jobs.race.train_briefly", trial)
    outcome = acatool.run(data=small_data, max_latency=5, **SHORT)
    assert outcome.architecture["kind"] == kind
    assert f"from scratch scored {scratch:.1%}" in (outcome.folder / "report.html").read_text()


@pytest.mark.parametrize(
    "options",
    [{"backbone": "none"}, {"cells": 2}, {"max_latency": 0.05}, {"data": "bands.npz"}],
    ids=str,
)
def test_a_genotype_is_planned_where_a_backbone_is_unwanted_or_cannot_serve(
    shortlisted, small_data, options
):
    images, labels = blobs(48, (8, 8, 4))
    np.savez("bands.npz", x=images, y=labels)
    plan = acatool.plan_time(**{"data": small_data, "max_latency": 5, "max_time": 600} | options)
    assert (plan.nets[0].backbone, plan.backbones) == (None, [])


def test_without_a_network_a_run_says_so_and_trains_from_scratch(small_data, monkeypatch, capsys):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(choosing, "SHORTLIST", ["mobilenetv3_small_100.lamb_in1k"])
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    assert acatool.plan_time(data=small_data, max_time=60).nets[0].backbone is None
    assert "goes on from scratch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"method": "darts"}, "Leave one of them out"), ({"max_latency": 0.01}, "no cut of")],
)
def test_a_named_backbone_is_never_dropped_unsaid(
    backbone, timed_by_work, small_data, options, cause
):
    with pytest.raises(acatool.UserError, match=cause):
        acatool.run(backbone=backbone, data=small_data, **options)


@pytest.fixture
def cuts(backbone):
    return cuts_of(Backbone(open_weights(backbone)).whole(Size(3, 64, 64), (64, 64), 2))


def test_the_gauge_finds_the_cut_that_trying_all_does(cuts):
    for most in (0.5 * work_of(cuts[0]), *(1.01 * work_of(each) for each in cuts)):
        fitting = [each for each in cuts if work_of(each) <= most]
        found = Gauge(lambda net, most=most: work_of(net) / most).largest(cuts)
        assert found == (fitting[-1] if fitting else None)


@pytest.mark.parametrize(("lead", "winner"), [(0.01, -1), (0.5, 0)])
def test_a_shallower_cut_must_win_by_more_than_luck(cuts, lead, winner):
    noise = torch.tensor([1.0, -1]).repeat(50)
    probes = [Probe(None, None, None, None, each) for each in (2 - lead + noise, 2 + 0 * noise)]
    scored = [
        Scored(net, probe, 1, True) for net, probe in zip((cuts[0], cuts[-1]), probes, strict=True)
    ]
    assert best_of(scored).architecture == cuts[winner]


def test_predict_marks_an_image_that_is_unlike_the_training_images(backbone, photos):
    trained = acatool.train(backbone=backbone, data=photos, **SHORT)
    stripes = np.zeros((40, 40, 3), "uint8")
    stripes[::4, :, 0] = 255
    Image.fromarray(stripes).save("stripes.png")
    fill("new", 20, (40, 40, 3), seed=1)
    for model in (trained.folder, acatool.export(trained.folder).path):
        foreign, *own = acatool.predict(model, "stripes.png", "new")
        assert (foreign.foreign, foreign.unsure) == (True, True)
        assert sum(each.unsure for each in own) <= 1


@pytest.mark.slow
def test_a_real_download_learns_the_digits():
    name = "mobilenetv3_small_100.lamb_in1k"
    trained = acatool.train(backbone=name, limit=400, epochs=1, cells=5)
    assert trained.architecture["licence"] == "apache-2.0"
    assert trained.test_accuracy > 0.7
    assert acatool.export(trained.folder).max_error < 1e-3


@pytest.mark.slow
def test_tuning_keeps_to_one_device_and_replays_its_graph(backbone, small_data, monkeypatch):
    with standin.install(monkeypatch) as gpu:
        trained = acatool.train(backbone=backbone, data=small_data, **SHORT | {"device": "cuda"})
    assert "without a CUDA graph" not in " ".join(trained.warnings)
    assert [tape.replays > 0 for tape in gpu.tapes] == [True]


def test_one_label_a_class_needs_no_race(shortlisted, small_data):
    assert acatool.run(data=small_data, max_latency=5, labels=3, **SHORT).chosen == "backbone"


def test_a_limit_on_the_parameters_leaves_the_image_size_free(
    backbone, cuts, photos, timed_by_work
):
    most = cuts[-1].cost.parameters
    plan = acatool.plan_time(backbone=backbone, data=photos, max_params=most, max_time=600)
    assert plan.backbones[-1]["sides"] == [160, 160]
