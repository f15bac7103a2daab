"""Users' own operations and methods."""

import csv
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import acatool
from acatool.genotype.spaces import make_space
from acatool.plan.network import MixedOpSettings
from acatool.plan.shape import make_shape
from tests.helpers import TINY_FLAGS, cell, forget_registrations, history, logits_of
from tests.twins import supernet_gap

PLUGIN = """
import acatool
from torch import nn

class Gated(nn.Module):
    def __init__(self, width, stride):
        super().__init__()
        self.branches = nn.Conv2d(width, 2 * width, 3, stride, 1)
        self.norm = nn.GroupNorm(1, width)

    def forward(self, x):
        x = x.view(x.shape[0], -1).view(x.shape)
        values, gates = self.branches(x).chunk(2, 1)
        return self.norm(values * nn.functional.gelu(gates))

acatool.register_operation("Gated", Gated)
acatool.register_method(
    "mine", "aca", settings={"space": "gated", "nodes": 1, "partial": 2},
    penalty=lambda alpha, progress: alpha.square().sum(),
)
"""


@pytest.fixture
def _gated():
    exec(PLUGIN, {})


@pytest.mark.slow
def test_an_operation_goes_through_run_and_only_the_flag_brings_it(cli, small_data):
    Path("mine.py").write_text(PLUGIN)
    line = f"run --method mine {TINY_FLAGS} --epochs 3 --set search.channels=4"
    line += f" --data {small_data} --out run"
    result = cli(line, "--plugin mine.py --json").json
    net = acatool.load_model("run")
    with FlopCounterMode(display=False) as counter:
        net(torch.zeros(1, 3, 8, 8))
    assert result["macs"] == counter.get_total_flops() // 2
    assert result["parameters"] == sum(weight.numel() for weight in net.parameters())
    assert result["onnx_accuracy"] == result["test_accuracy"]
    assert "#ee3377" in Path("run/cells.svg").read_text()
    assert cli(line, "--plugin mine.py --resume --json").json["test_loss"] == result["test_loss"]

    forget_registrations()
    Path("named.toml").write_text('plugin = "mine.py"')
    for command in (
        "eval run",
        "export run",
        "train run",
        f"{line} --resume",
        "run --config named.toml",
    ):
        answer = cli(command)
        assert answer.code == 2
        assert "--plugin" in answer.err, command
    assert "'gated'" in cli("eval run").err
    tested = cli("eval run/model.onnx --json --data", small_data).json
    assert tested["accuracy"] == result["test_accuracy"]
    assert f"--plugin {Path.cwd()}" in acatool.report("run").read_text()


@pytest.mark.usefixtures("_gated", "either_path")
def test_it_equals_the_plain_super_net_beside_the_fused_operations():
    shape = make_shape({"channels": 4, "cells": 3, "input": "3x9x8"})
    space = make_space("gated,sep_conv_3x3,skip_connect", 2)
    assert supernet_gap(shape, space, MixedOpSettings(2, shuffle=True), True) < 1e-8


@pytest.mark.slow
@pytest.mark.usefixtures("_gated")
@pytest.mark.parametrize(
    "options", [{}, {"padded": False}, {"precision": "fp16"}, {"layout": "compact", "channels": 32}]
)
def test_it_exports_with_allocated_channels(options):
    genotype = acatool.Genotype(*[cell("gated:0:.2 s3:1:.4; gated:2:.5")] * 2)
    file = {key: options[key] for key in ("padded", "precision") if key in options}
    shape = {"channels": 6, "cells": 3, "input": "3x9x7"} | options
    net = acatool.build(genotype, **{key: shape[key] for key in shape.keys() - file.keys()}).eval()
    pixels = torch.rand(5, 3, 9, 7)
    found = logits_of(acatool.export(net, **file).path, pixels)
    torch.testing.assert_close(
        found, net(pixels), atol=2e-3 if "precision" in file else 1e-5, rtol=0
    )


@pytest.mark.slow
@pytest.mark.usefixtures("_gated")
def test_it_races_within_a_budget(tiny):
    options = tiny | {
        "epochs": 1,
        "channels": 8,
        "cells": 3,
        "settings": {"candidates": 1, "nodes": 1},
    }
    found = acatool.run_search(space="gated", max_macs="50k", stem=1, **options)
    assert 25_000 < acatool.inspect(found.folder).macs <= 50_000


@pytest.mark.slow
def test_a_studys_workers_get_both_and_it_writes_tables_for_a_paper(cli, small_data):
    Path("mine.py").write_text(PLUGIN)
    sizes = "epochs = 1\nchannels = 4\ncells = 3\n"
    design = (
        f'methods = ["my_twin"]\nseeds = [3]\nrecipe = "quick"\n[search]\n{sizes}[train]\n{sizes}'
    )
    Path("study.toml").write_text(design + '[variants.my_twin]\nmethod = "mine"')
    command = f"study study.toml --data {small_data} --device cpu,cpu --out study --json"
    assert "--plugin" in cli(command).err
    rows = cli(command, "--plugin mine.py").json["rows"]
    with Path("study/seeds.csv").open() as file:
        found = [
            (each["method"], each["seed"], float(each["accuracy"])) for each in csv.DictReader(file)
        ]
    assert found == [(row["method"], "3", row["accuracy"]) for row in rows]
    assert [name for name, *_ in found] == ["my_twin", "random"]
    table = Path("study/result.tex").read_text()
    assert r"my\_twin & " in table
    assert f"{100 - 100 * rows[0]['accuracy']:.2f}" in table
    assert "%" not in table.replace(r"\%", "")


SHARED = nn.Conv2d(96, 96, 1)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda width, stride: nn.Conv2d(width, width, 3, stride), r"gives \[2, 96, 6, 6\]"),
        (lambda width, stride: nn.Conv2d(width, width, 1), "stride 2"),
        (lambda width, stride: nn.Conv2d(width, 1, 1, stride), r"gives \[2, 1,"),
        (lambda width, stride: nn.ReLU(inplace=True), "overwrites its input"),
        (lambda width, stride: SHARED, "new weights"),
        (lambda width, stride: None, "no torch module"),
        (lambda width: nn.Identity(), "positional argument"),
    ],
)
def test_a_wrong_operation_is_refused_by_name(factory, cause):
    with pytest.raises(acatool.UserError, match=f"operation bad fails.*{cause}"):
        acatool.register_operation("bad", factory)


def test_faults_at_other_sizes_show_before_any_work(tiny):
    acatool.register_operation("even", lambda _, stride: nn.AvgPool2d(stride))
    acatool.register_operation(
        "grouped", lambda width, stride: nn.Conv2d(width, width, 1, stride, groups=4)
    )
    with pytest.raises(acatool.UserError, match="operation even fails"):
        acatool.run("darts", space="even", **tiny, image_size=7)
    with pytest.raises(acatool.UserError, match=r"grouped fails at width 1.*--align"):
        acatool.run("aca", space="grouped", **tiny)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("register", "cause"),
    [
        (lambda: acatool.register_operation("sep_conv_3x3", nn.Identity), "taken"),
        (lambda: acatool.register_operation("=sum(a)", nn.Identity), "letters"),
        (lambda: acatool.register_method("random"), "taken"),
        (lambda: acatool.register_method("x", "nowhere"), "unknown method"),
        (lambda: acatool.register_method("x", settings={"speed": 1}), "unknown setting"),
        (lambda: acatool.register_method("x", penalty=0.5), "is a function"),
    ],
)
def test_wrong_registrations(register, cause):
    with pytest.raises(acatool.UserError, match=cause):
        register()


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        ({"penalty": lambda alpha, _: alpha}, "penalty must give"),
        ({"mix": lambda alpha, _: alpha.detach()}, "no gradient"),
        ({"select": lambda _: "darts_v2"}, "must give a Genotype"),
    ],
)
def test_wrong_functions(functions, cause, tiny):
    acatool.register_method("mine", settings={"nodes": 1}, **functions)
    with pytest.raises(acatool.UserError, match=cause):
        acatool.run_search("mine", **tiny)


def test_a_plugins_fault_names_its_line(cli):
    Path("bad.py").write_text("import acatool\n1 / 0\n")
    assert "bad.py, line 2: ZeroDivisionError" in cli("methods --plugin bad.py").err
    assert cli("methods --plugin nowhere.py").code == 2


@pytest.mark.slow
def test_a_callback_stops_a_search_whose_net_and_strengths_then_open(tiny, cli):
    seen = []

    def watch(record):
        seen.append(record["validation_loss"])
        return record["epoch"] == 2

    acatool.register_method(
        "mine", "pc-darts", settings={"nodes": 1, "alpha_learning_rate": 0.5}, on_epoch=watch
    )
    folder = acatool.run_search("mine", **tiny | {"epochs": 3}).folder
    records = history(folder)
    assert seen == [each["validation_loss"] for each in records]
    assert len(records) == 2
    assert json.loads((folder / "settings.json").read_text())["alpha_learning_rate"] > 0.03
    forget_registrations()
    searched = acatool.load_search(folder)
    assert searched.derive() == acatool.load(folder)
    assert searched.logits(torch.rand(2, 3, 8, 8)).shape == (2, 3)
    assert (
        cli("strengths", folder, "-o s.csv").code == cli("strengths", folder, "-o s.pdf").code == 0
    )
    with Path("s.csv").open() as file:
        last = [float(row["strength"]) for row in csv.DictReader(file) if row["epoch"] == "2"]
    assert last == pytest.approx(searched.strengths().flatten().tolist(), rel=1e-5)
    assert Path("s.pdf").read_bytes().startswith(b"%PDF")
