import io
import json
from pathlib import Path

import pytest

from acatool import load, sample
from tests.helpers import ROOT, finish, start


def test_the_keys_that_scripts_rely_on(cli):
    assert cli("inspect darts_v2 --json").json["parameters"] == 3_349_342
    fitted = cli("fit darts_v2 --max-macs 528359040 --json").json
    assert (fitted["channels"], fitted["parameters"], fitted["macs"]) == (36, 3349342, 528359040)
    assert cli("diff darts_v1 darts_v2 --json").json["isomorphic"] is False
    counted = cli("diversity --json").json
    assert (counted["cells"], counted["allocations"]["lower_bound"]) == (11_796_480, 36**8)


def test_every_shipped_genotype_is_listed_with_its_source(cli):
    listed = cli("list --json").json
    assert {row["name"] for row in listed} == {p.stem for p in ROOT.glob("genotypes/*.json")}
    assert all(row["source"] for row in listed)


def test_commands_chain_through_standard_input(cli, monkeypatch):
    text = cli("sample --seed 5").out
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert cli("convert - -o g.json").code == 0
    assert load("g.json") == sample(seed=5)
    assert "strengths" in cli("convert g.json --to darts").err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("inspect missing.json", "neither a file"),
        ("inspect darts_v3", "Did you mean darts_v"),
        ("inspect darts_v2 --input 32x32", "3x32x32"),
        ("inspect darts_v2 --allocation adaptive", "strength"),
        ("fit darts_v2 --max-macs lots", "600M"),
        ("convert darts_v2 --to yaml", "json"),
        ("diversity --space s9", "space"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(cli, command, cause):
    answer = cli(command, "--json")
    assert (answer.code, answer.out) == (2, "")
    assert cause in " ".join(answer.err.split())


def test_the_workbench_never_imports_torch():
    commands = [
        "inspect nasnet",
        "diff darts_v1 darts_v2 -o diff.svg",
        "convert pdarts --to nni",
        "fit pdarts --max-macs 600M",
        "diversity darts_v1 darts_v2",
        "render pdarts --network",
        "list",
    ]
    Path("script.py").write_text(
        "import json, sys\nfrom acatool.cli import main\ncodes = []\n"
        f"for command in {commands}:\n"
        "    try: main(command.split())\n"
        "    except SystemExit as stop: codes.append(stop.code)\n"
        "print(json.dumps([codes, 'torch' in sys.modules]))"
    )
    last_line = finish(start("script.py")).splitlines()[-1]
    assert json.loads(last_line) == [[0] * len(commands), False]
