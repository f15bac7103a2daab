import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import acatool
from acatool.deploy.export import to_onnx
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.network import plan_source
from acatool.store.opening import random_model
from tests.helpers import cell, finish, genotypes, logits_of, start

SMALL = {"channels": 6, "cells": 3, "input": "3x9x9"}
ALLOCATED = acatool.Genotype(*[cell("s3:0:.5 d5:1:.2; s5:2:.3 d3:0:.4")] * 2)


@pytest.mark.slow
@settings(max_examples=60)
@given(
    genotypes(most=3).filter(lambda genotype: "noise" not in str(genotype)),
    st.sampled_from(["adaptive", "none", "fixed:1", "fixed:3"]),
    st.sampled_from(["3x33x33", "3x30x30", "3x17x40", "1x8x8"]),
    st.sampled_from(["cifar", "imagenet"]),
    st.integers(4, 19),
    st.booleans(),
    st.booleans(),
)
def test_onnxruntime_agrees_with_torch(genotype, allocation, size, layout, channels, se, padded):
    shape = {"input": size, "layout": layout, "channels": channels, "se": se, "classes": 5}
    plan = plan_source(genotype, {**shape, "cells": 4, "allocation": allocation})
    model, pixels = random_model(CellArchitecture(plan), 0), torch.rand(3, *plan.shape.input)
    found = logits_of(to_onnx(model, "fp32", padded=padded).SerializeToString(), pixels)
    torch.testing.assert_close(found, model.net(pixels), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_net_with_drop_path_and_auxiliary_head_exports_in_a_new_process(tiny):
    folder = acatool.train(ALLOCATED, **tiny | {"recipe": "paper"}).folder
    finish(start("-m", "acatool", "export", folder / "model.safetensors", "net.onnx"))
    for pixels in (torch.rand(1, 3, 8, 8), torch.rand(3, 3, 8, 8)):
        expected = acatool.load_model(folder)(pixels)
        torch.testing.assert_close(logits_of("net.onnx", pixels), expected, atol=1e-4, rtol=1e-4)
    assert acatool.load("net.onnx") == ALLOCATED
    assert acatool.inspect("net.onnx").shape["input"] == [3, 8, 8]


def test_half_precision_reports_its_error_and_unpadded_is_smallest(capsys):
    shape = SMALL | {"channels": 20}
    full, half, tight = (
        acatool.export(ALLOCATED, f"{number}.onnx", **shape, **options)
        for number, options in enumerate([{"padded": True}, {"precision": "fp16"}, {}])
    )
    assert full.max_error < 1e-4 < half.max_error < 5e-2
    assert max(half.file_bytes, tight.file_bytes) < full.file_bytes
    assert "random" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edges", "width"), [("s3:0 d3:1", 36), ("s3:0 mp:1", 48)], ids=["convolutions", "a pool"]
)
def test_only_pools_need_whole_blocks(edges, width):
    plan = plan_source(acatool.Genotype(*[cell(edges)] * 2), {"channels": 34})
    model = random_model(CellArchitecture(plan), 0)
    convs = (
        node for node in to_onnx(model, "fp32", padded=True).graph.node if node.op_type == "Conv"
    )
    groups = (each.i for conv in convs for each in conv.attribute if each.name == "group")
    assert next(groups) == width


def test_noise_stays_noise():
    noisy = acatool.Genotype(*[cell("noise:0 s3:1")] * 2)
    path, pixels = acatool.export(noisy, **SMALL).path, torch.rand(1, 3, 9, 9).repeat(2, 1, 1, 1)
    assert not torch.equal(*logits_of(path, pixels))


def test_a_graph_that_disagrees_is_not_written(monkeypatch):
    other = random_model(CellArchitecture(plan_source(ALLOCATED, SMALL)), 1)
    monkeypatch.setattr(
        "acatool.deploy.export.to_onnx", lambda *_, **__: to_onnx(other, "fp32", padded=True)
    )
    with pytest.raises(acatool.UserError, match="differ"):
        acatool.export(ALLOCATED, **SMALL)
    assert not Path("model.onnx").exists()


def test_bench_compares_files_and_torch(whole_run, cli):
    model = whole_run.folder / "model.onnx"
    flags = "--batch-size 1,3 --seconds 0 --provider cpu --provider torch --json"
    results = cli("bench", model, model, flags).json["results"]
    engines = ["CPUExecutionProvider", "torch cuda" if torch.cuda.is_available() else "torch cpu"]
    expected = [(engine, size) for engine in engines for size in (1, 3)] * 2
    assert [(each["provider"], each["batch_size"]) for each in results] == expected
    assert all(0 < each["median_ms"] <= each["p99_ms"] for each in results)


def test_a_provider_that_does_not_load_is_never_reported(whole_run, cli, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    model = whole_run.folder / "model.onnx"
    results = cli("bench", model, "--seconds 0 --json").json["results"]
    assert {each["provider"] for each in results} == {"CPUExecutionProvider"}
    assert cli("bench", model, "--device cuda").code == 2


def test_a_whole_run(whole_run, cli):
    names = {path.name for path in whole_run.folder.iterdir()}
    assert {"search", "train", "cells.svg", "model.onnx"} <= names
    stored = json.loads((whole_run.folder / "result.json").read_text())
    assert stored["test_accuracy"] == stored["onnx_accuracy"] > 0.9
    for model in ("", "train/model.safetensors", "model.onnx"):
        assert (
            cli("eval", whole_run.folder / model, "--json").json["accuracy"]
            == stored["test_accuracy"]
        )
        assert acatool.load(whole_run.folder / model) == whole_run.genotype
