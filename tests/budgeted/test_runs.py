"""Runs within a budget. Time is made up from multiply-adds here, so no test depends on a clock."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import acatool
from acatool.deploy import latency
from acatool.deploy.graph import cost_of_file
from acatool.genotype.formats import to_dict
from acatool.reports.summary import command
from acatool.store.migration import read_run
from acatool.training.train import Trial
from tests.helpers import LAUNCH, counted_by_onnxruntime, finish, history, start

SMALL = {"epochs": 2, "batch_size": 8, "device": "cpu", "limit": 30}
SETTINGS = {"candidates": 3, "search.channels": 4, "search.epochs": 1}


@pytest.fixture
def options(small_data, monkeypatch):
    measure = latency.Profiler.__call__

    def made_up(self, plan):
        return replace(measure(self, plan), latency_ms=0.1 + plan.cost.macs / 1e6)

    monkeypatch.setattr(latency.Stopwatch, "burst", lambda _: 0.25)
    monkeypatch.setattr(latency.Profiler, "__call__", made_up)
    return SMALL | {"data": small_data, "settings": SETTINGS}


def candidates(folder):
    return json.loads(Path(folder, "search/candidates.json").read_text())["candidates"]


@pytest.mark.slow
def test_all_budgets_hold_and_the_best_on_validation_is_delivered(options, cli):
    options["settings"] = SETTINGS | {"random_baselines": 1}
    outcome = acatool.run(**options, max_latency="0.9ms", max_size="300kB", max_params="60k")
    result = json.loads((outcome.folder / "result.json").read_text())
    finalists = {each["name"]: each for each in (result["searched"], *result["baselines"])}
    assert list(finalists) == ["searched", "resnet", "random-1"]
    chosen = finalists[result["chosen"]]
    assert chosen["validation_accuracy"] == max(
        e["validation_accuracy"] for e in finalists.values()
    )
    assert chosen["test_accuracy"] == result["test_accuracy"] == result["onnx_accuracy"]
    assert (outcome.folder / "model.onnx").stat().st_size == result["file_bytes"] <= 300_000
    assert result["within_budget"]
    for each in finalists.values():
        assert acatool.evaluate(outcome.folder / each["folder"]).accuracy == each["test_accuracy"]
    assert {each["family"] for each in candidates(outcome.folder)} == finalists.keys()
    for each in candidates(outcome.folder):
        assert each["footprint"]["latency_ms"] <= 0.9
        assert each["footprint"]["parameters"] <= 60_000
    for source in (outcome.folder, outcome.folder / "model.onnx", outcome.genotype):
        assert acatool.inspect(source).parameters == chosen["parameters"]
    assert acatool.inspect(outcome.folder / "search").macs == finalists["searched"]["macs"]
    page = (outcome.folder / "report.html").read_text()
    assert f"{result['chosen']} (delivered)" in page
    again = command(read_run(outcome.folder))
    resumed = cli(*shlex.split(again)[1:], "--device cpu --resume --json --out", outcome.folder)
    assert resumed.json["test_loss"] == result["test_loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("searched", "residual", "chosen"),
    [
        ((0.8, 1), (0.9, 2), "resnet"),
        ((0.9, 2), (0.9, 1), "resnet"),
        ((0.9, 1), (0.9, 1), "searched"),
    ],
)
def test_accuracy_chooses_and_then_the_loss(options, monkeypatch, searched, residual, chosen):
    def scored(job, architecture, epochs, *_):
        is_residual = architecture.plan.genotype == acatool.load("resnet")
        return Trial(epochs, *(residual if is_residual else searched))

    monkeypatch.setattr("acatool.jobs.candidates.train_briefly", scored)
    outcome = acatool.run(**options | {"epochs": 1}, max_macs="200k")
    assert outcome.chosen == chosen
    is_residual = acatool.load(outcome.folder / "model.onnx") == acatool.load("resnet")
    assert is_residual == (chosen == "resnet")
    assert acatool.load(outcome.folder / "search/chosen.json") == outcome.genotype
    assert not (outcome.folder / "others").exists()


def test_a_search_fits_its_own_cell_and_trains_no_candidate(options, monkeypatch):
    monkeypatch.setattr("acatool.jobs.candidates.train_briefly", lambda *_: 1 / 0)
    options["settings"] = {"search.channels": 4, "train.cells": 2}
    found = acatool.run_search(**options, max_macs="200k")
    assert found.chosen == "searched"
    assert found.genotype == found.chosen_genotype == acatool.load(found.folder / "chosen.json")
    assert 150_000 < acatool.inspect(found.folder).macs <= 200_000
    assert found.genotype.shape["cells"] == 2
    assert acatool.run_search(**options, max_macs="200k", out=found.folder, resume=True) == found


@pytest.mark.slow
@pytest.mark.parametrize(("epochs", "searches"), [(2, False), (3, True)])
def test_a_budget_alone_searches_only_in_a_long_run(options, monkeypatch, epochs, searches):
    monkeypatch.setattr("acatool.budget.planning.SATURATED_EPOCHS", 3)
    options |= {"settings": {}, "epochs": epochs, "limit": 12}
    outcome = acatool.run(**options, max_macs="100k", cells=2, stem=1)
    assert (outcome.searched is not None) == (outcome.folder / "search").exists() == searches
    assert (outcome.plan, outcome.seconds) == (None, None)
    assert len(history(outcome.folder / "train")) == epochs
    assert ("--method" in command(read_run(outcome.folder))) == searches


def test_each_further_candidate_is_another_cell_of_the_search(options):
    options["settings"] = {"candidates": 3, "search.channels": 4, "search.epochs": 6}
    found = acatool.run_search(**options, max_macs="200k")
    tried = json.loads((found.folder / "candidates.json").read_text())["candidates"]
    assert [each["name"] for each in tried] == ["searched", "searched-2", "searched-3"]
    best = min(tried, key=lambda each: each["rounds"][0]["loss"])
    assert to_dict(found.genotype) == best["genotype"]


@pytest.mark.slow
def test_a_resumed_run_chooses_as_it_began_though_the_machine_has_changed(options, monkeypatch):
    whole = acatool.run(**options, max_latency=0.9)
    with monkeypatch.context() as patch:
        patch.setattr("acatool.jobs.run.train_net", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            acatool.run(**options, max_latency=0.9, out="cut")
    file = Path("cut/search/candidates.json")
    stored = json.loads(file.read_text())
    for each in stored["candidates"][1:]:
        each["rounds"] = []
    file.write_text(json.dumps(stored))
    monkeypatch.setattr(latency.Profiler, "__call__", lambda *_: 1 / 0)
    assert (
        acatool.run(**options, max_latency=0.9, out="cut", resume=True).test_loss == whole.test_loss
    )
    assert candidates("cut") == candidates(whole.folder)
    with pytest.raises(acatool.UserError, match="max_latency"):
        acatool.run(**options, max_latency=2, out="cut", resume=True)


@pytest.mark.slow
def test_the_test_images_choose_nothing(options):
    arrays = dict(np.load(options["data"]))
    np.savez("other.npz", **arrays | {"y_test": arrays["y_test"][::-1]})
    runs = [
        acatool.run(**options | {"data": data}, max_macs="200k")
        for data in (options["data"], "other.npz")
    ]
    assert runs[0].genotype == runs[1].genotype
    assert runs[0].searched.validation_accuracy == runs[1].searched.validation_accuracy
    assert runs[0].test_loss != runs[1].test_loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "unit"), [("max_latency", "ms"), ("max_size", "bytes"), ("max_params", "parameters")]
)
def test_an_impossible_budget_is_refused_at_once_with_one_that_works(options, option, unit):
    with pytest.raises(acatool.UserError, match="nothing fits") as refusal:
        acatool.run(**options, **{option: 0.01 if unit == "ms" else 10})
    assert not Path("runs").exists()
    least = re.search(f"can be met is (\\S+) {unit}", str(refusal.value))[1]
    outcome = acatool.run(**options | {"settings": {}}, **{option: least})
    assert outcome.within_budget or unit == "ms"  # its last timing here is made up otherwise


@pytest.mark.slow
def test_a_size_leaves_room_for_the_record_of_the_training_images():
    outcome = acatool.run(data="digits", max_size="62kB", epochs=1, device="cpu")
    assert (outcome.folder / "model.onnx").stat().st_size <= 62_000


@pytest.mark.slow
def test_a_search_whose_cell_fits_at_no_width_is_refused_and_keeps_its_genotype(options):
    options["settings"] = {
        "search.channels": 4,
        "random_baselines": 1,
        "space": "none,conv_7x1_1x7",
    }
    least = acatool.inspect(
        "resnet", channels=1, cells=1, stem=1, classes=3, input="3x8x8", align=1
    )
    with pytest.raises(acatool.UserError, match="nothing fits"):
        acatool.run_search(**options, max_params=least.parameters, out="found")
    assert acatool.load("found").operations == {"conv_7x1_1x7"}


@pytest.mark.slow
def test_a_final_file_that_misses_is_not_called_within_the_budget(options, monkeypatch, cli):
    monkeypatch.setattr(latency.Stopwatch, "burst", lambda _: 5)
    assert not acatool.run(**options, max_latency=0.5, cells=2, stem=1).within_budget
    flags = "--epochs 1 --cells 2 --stem 1 --limit 30 --max-latency 0.5 --out slow --data"
    assert cli("run", flags, options["data"]).code == 3
    assert Path("slow/model.onnx").exists()


@pytest.mark.slow
def test_int8_and_a_published_frame(options):
    published = {"method": "aca", "layout": "cifar", "cells": 3, "channels": 16}
    options["settings"] = SETTINGS | {"candidates": 1, "nodes": 1}
    outcome = acatool.run(**options, **published, max_size="200kB", export_precision="int8")
    assert outcome.genotype.shape.items() >= {"layout": "cifar", "cells": 3}.items()
    assert {each["genotype"]["shape"]["cells"] for each in candidates(outcome.folder)} == {3}
    assert b"QuantizeLinear" in (outcome.folder / "model.onnx").read_bytes()
    assert outcome.file_bytes <= 200_000


@pytest.mark.slow
def test_two_ranks_with_real_timings(small_data):
    flags = "--max-macs 100k --epochs 1 --batch-size 8 --cells 2 --stem 1 --device cpu --out run"
    settings = "--max-time 1h --compare --set candidates=1 --set search.channels=4 --data"
    finish(start(*f"{LAUNCH} -m acatool run {flags} {settings}".split(), small_data))
    result = json.loads(Path("run/result.json").read_text())
    assert result["macs"] <= 100_000
    assert result["latency_ms"] > 0
    assert result["onnx_accuracy"] == result["test_accuracy"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --threads 2", "Give one too"),
        ("run --max-latency 1ms --provider nowhere", "unknown provider"),
        ("run --max-macs 1M --allocation none", "allocates the channels itself"),
        ("fit resnet", "give a budget"),
        ("bench resnet --threads 0", "--threads must be"),
    ],
)
def test_refusals(cli, line, cause):
    answer = cli(line)
    assert answer.code == 2
    assert cause in answer.err
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "most", "frame"),
    [
        ("max_macs", 50_000, {}),
        ("max_macs", 6_000_000, {"stem": 1}),
        ("max_params", 3000, {"layout": "cifar", "cells": 3}),
    ],
)
def test_a_count_holds_for_the_delivered_file_and_for_a_later_export(options, limit, most, frame):
    options["settings"] = SETTINGS | {"candidates": 1}
    outcome = acatool.run(**options | {"epochs": 1}, **{limit: most}, **frame)
    for file in (outcome.folder / "model.onnx", acatool.export(outcome.folder, "again.onnx").path):
        parameters, macs = counted_by_onnxruntime(file)
        assert macs == outcome.macs
        assert {"max_macs": macs, "max_params": parameters}[limit] <= most
    assert outcome.within_budget
    assert outcome.genotype.shape["align"] == (16 if most > 1e6 else 1)


@pytest.mark.slow
def test_a_padded_file_is_counted_as_it_is_and_called_a_miss(options, monkeypatch):
    monkeypatch.setattr(
        "acatool.jobs.delivery.export", lambda *given, **_: acatool.export(*given, padded=True)
    )
    options["settings"] = SETTINGS | {"candidates": 1}
    outcome = acatool.run(**options, max_macs="50k", cells=2, stem=1)
    file = outcome.folder / "model.onnx"
    cost = cost_of_file(onnx.load(file))
    assert (cost.parameters, cost.macs) == counted_by_onnxruntime(file)
    assert not outcome.within_budget


@pytest.mark.parametrize(
    ("genotype", "most"), [("resnet", 10**7), ("resnet", 10**5), ("darts_v2", 10**7)]
)
def test_what_fit_gives_keeps_its_count_as_a_file(genotype, most):
    fitted = acatool.fit(genotype, max_macs=most, cells=3)
    _, macs = counted_by_onnxruntime(acatool.export(genotype, **fitted.shape).path)
    assert fitted.macs <= macs <= most
    assert fitted.shape["padded"] == ((genotype, most) == ("resnet", 10**7))


@pytest.mark.slow
def test_every_figure_of_an_int8_run_is_the_files(options, monkeypatch):
    def one_class(self, pixels):
        return torch.eye(3)[0].expand(len(pixels), 1, 3)

    monkeypatch.setattr("acatool.deploy.runtime.Session.members", one_class)
    options |= {"settings": SETTINGS | {"candidates": 1}, "cells": 2, "stem": 1, "epochs": 4}
    options["compare"] = True
    outcome = acatool.run(**options, max_macs="200k", export_precision="int8", errors="wrong.csv")
    assert outcome.torch_accuracy > outcome.test_accuracy == outcome.onnx_accuracy == 1 / 3
    assert [each.recall for each in outcome.classes] == [1, 0, 0]
    assert {each.test_accuracy for each in (outcome.searched, *outcome.baselines)} == {1 / 3}
    assert len(Path("wrong.csv").read_text().splitlines()) == 1 + 14


def test_no_stage_before_the_choice_opens_the_test_images(options, monkeypatch):
    arrays = dict(np.load(options["data"]))
    np.savez("broken.npz", **arrays | {"y_test": arrays["y_test"][:1]})
    assert acatool.run_search(**options | {"data": "broken.npz"}, max_macs="200k").chosen


def test_larger_images_for_a_budgeted_genotype_are_named(options, capsys):
    found = acatool.run_search(**options, max_macs="100k", stem=1)
    acatool.train(found.folder, **SMALL, data=options["data"], image_size=16)
    assert "--image-size 8x8 keeps" in capsys.readouterr().err
