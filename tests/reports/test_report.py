import html
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import acatool
from acatool.reports import strengths
from tests.helpers import TINY_FLAGS, history, same, state_of


def page_of(folder):
    return acatool.report(folder, "page.html").read_text()


def boxes(page):
    found = re.findall("<pre>(.*?)</pre>", page, re.DOTALL)
    return [html.unescape(re.sub("</?span>", "", box)) for box in found]


def test_a_run_writes_a_page_that_stands_alone(whole_run):
    page = (whole_run.folder / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="([^:"]*)', page)) == {"data"}
    for figure in (f"{whole_run.test_accuracy:.2%}", f"{whole_run.macs:,}", "p99 ms"):
        assert figure in page
    kept = [edge for cell in whole_run.genotype.cells.values() for _, edge in cell.edges()]
    marked = re.findall(r'heat marked"[^>]*>([\d.]+)<', page.split('class="frame shown"')[-1])
    assert sorted(marked) == sorted(f"{edge.strength:.3f}" for edge in kept)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        f"search --method p-darts --epochs 1 --set flip=off --seed 3 {TINY_FLAGS}",
        f"train darts_v2 --epochs 1 --se --limit 30 {TINY_FLAGS}",
        f"run --space s2 --search-epochs 1 --epochs 2 --set train.cutout=2 {TINY_FLAGS}",
        "nsa train --recipe quick --variant nsa-id --architectures 3 --nodes 2 --epochs 1",
    ],
    ids=lambda command: command.split()[0],
)
def test_the_page_gives_the_command_that_repeats_the_run(cli, small_data, command):
    assert cli(command, "--data", small_data, "--out first").code == 0
    typed, *files = boxes(page_of("first"))
    Path("genotype.json").write_text("".join(files))
    assert cli(*map(Path, shlex.split(typed)[1:]), "--out second").code == 0
    first, second = (json.loads(Path(f, "settings.json").read_text()) for f in ("first", "second"))
    assert first | {"changes": None} == second | {"changes": None}
    checkpoints = [
        file.parent.relative_to("first") for file in Path("first").rglob("checkpoint.pt")
    ]
    assert checkpoints
    for stage in checkpoints:
        assert same(state_of("first" / stage), state_of("second" / stage))


def test_a_long_search_keeps_its_last_epoch_among_the_frames(whole_run, monkeypatch):
    monkeypatch.setattr(strengths, "MAX_FRAMES", 2)
    frames = strengths.frames(history(whole_run.folder / "search"), whole_run.genotype)
    assert [frame["title"] for frame in frames] == ["Epoch 1 of 3", "Epoch 3 of 3"]


@pytest.mark.slow
def test_the_kept_edges_are_the_genotypes_however_it_was_selected(tiny):
    acatool.register_method(
        "weakest",
        settings={"nodes": 1, "space": "sep_conv_3x3,max_pool_3x3"},
        select=lambda searched: searched.derive(1 - searched.strengths()),
    )
    found = acatool.run_search("weakest", **tiny | {"epochs": 1})
    edges = [pair for cell in found.genotype.cells.values() for pair in cell.edges()]
    kept = sorted(f"{edge.source} → {state} {edge.op}" for state, edge in edges)

    def plotted():
        return sorted(re.findall(r"\d → \d \w+", acatool.strengths(found.folder).read_text()))

    assert plotted() == kept
    last_frame = page_of(found.folder).split('class="frame shown"')[-1]
    marked = re.findall(r'heat marked"[^>]*>([\d.]+)<', last_frame)
    expected = sorted(1 - edge.strength for _, edge in edges)
    assert sorted(map(float, marked)) == pytest.approx(expected, abs=6e-4)
    (found.folder / "genotype.json").unlink()
    assert plotted() != kept
    assert "kept" not in Path("strengths.svg").read_text()


def test_an_unfinished_run_has_a_page(whole_run):
    Path("run").mkdir()
    shutil.copy(whole_run.folder / "settings.json", "run")
    assert "not finished" in page_of("run")
    shutil.copytree(whole_run.folder / "search", "run/search")
    Path("run/search/genotype.json").unlink()
    lines = Path("run/search/history.jsonl").read_text().splitlines()
    Path("run/search/history.jsonl").write_text("\n".join(lines[:2]))
    page = page_of("run")
    assert "epoch 2." in page
    assert "heat marked" in page
    assert "the search found" not in page


def test_users_text_stays_text(whole_run):
    settings = json.loads((whole_run.folder / "settings.json").read_text())
    Path("settings.json").write_text(json.dumps(settings | {"data": "<img src=x> {0} & co"}))
    page = page_of(".")
    assert "&lt;img src=x&gt; {0} &amp; co" in page
    assert "<img" not in page


def test_a_report_overwrites_only_pages(cli, whole_run):
    assert "settings.json" in cli("report .").err
    assert ".html" in cli("report", whole_run.folder, "--out model.onnx").err
    assert not Path("model.onnx").exists()
