"""Editing a genotype, going on from its weights, and comparing it with others."""

import csv
from pathlib import Path

import pytest
import torch

import acatool
from acatool import Edge, Genotype, UserError
from tests.helpers import BRIEF, cell, compiled

BASE = Genotype(cell("s3:0:.5 d3:1:.25; s3:2:.3 s5:0:.4"), cell("d5:0:.3 s3:1:.6; s3:1:.2 s3:2:.2"))


@pytest.mark.parametrize(
    ("edits", "node"),
    [
        (["normal:3:0=skip_connect"], "s3:2:.3 id:0:.4"),
        ([" Normal : 3 : 0 = SKIP_CONNECT @ 0.1"], "s3:2:.3 id:0:.1"),
        (["normal:3:0=@1e-2"], "s3:2:.3 s5:0:.01"),
        (["normal:3:2=none"], "s5:0:.4"),
        (["normal:3:1=max_pool_3x3@1"], "s3:2:.3 s5:0:.4 mp:1:1"),
        (["normal:3:2=none", "normal:3:0=none", "normal:3:1=sep_conv_3x3@.5"], "s3:1:.5"),
    ],
)
def test_an_edit_changes_one_node(edits, node):
    edited = BASE.edit(*edits)
    assert edited == Genotype(cell(f"s3:0:.5 d3:1:.25; {node}"), BASE.reduce)
    assert edited.provenance["edits"] == edits


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ("normal:3:1=none", "no such edge"),
        ("normal:3:1=@0.2", "no such edge"),
        ("normal:9:1=skip_connect@1", "no such node"),
        ("normal:3:3=skip_connect@1", "not earlier"),
        ("normal:3:1=skip_connect", "needs a strength"),
        ("normal:3:0=@1.5", "a strength is"),
        ("normal:3:0=none normal:3:2=none", "state 3 has 0 edges"),
        ("normal:3=skip_connect", "no edit"),
    ],
)
def test_a_bad_edit_is_refused_with_the_edges_that_are_there(edits, cause, cli):
    acatool.save(BASE, "g.json")
    answer = cli("edit g.json -o out.json", edits)
    assert answer.code == 2
    assert cause in answer.err
    assert "normal:3:2=sep_conv_3x3, normal:3:0=sep_conv_5x5" in answer.err
    assert not Path("out.json").exists()


def test_twin_edges_and_benchmark_cells_and_typing_errors():
    nasnet = acatool.load("nasnet")
    with pytest.raises(UserError, match="as in normal:5:0:1"):
        nasnet.edit("normal:5:0=none")
    assert nasnet.edit("normal:5:0:2=noise").normal.nodes[3] == (
        Edge("avg_pool_3x3", 0),
        Edge("noise", 0),
    )
    skips = "|skip_connect~0|+|skip_connect~0|skip_connect~1|+|skip_connect~0|none~1|none~2|"
    edited = acatool.load(skips).edit("normal:2:1=none")
    assert edited == acatool.load(skips.replace("skip_connect", "none", 1))
    with pytest.raises(UserError, match="mean 'skip_connect'"):
        acatool.edit("darts_v2", "normal:3:0=skip_conect")


def test_edit_and_diff_tell_the_change_in_cost(cli):
    edited = cli("edit darts_v2 normal:3:0=skip_connect -o e.json --cells 8 --json").json
    before, after = (acatool.inspect(each, cells=8) for each in ("darts_v2", "e.json"))
    assert edited["macs"] == {"before": before.macs, "after": after.macs}
    assert cli("diff darts_v2 e.json --cells 8 --json").json["macs"] == edited["macs"]
    assert (
        f"({after.parameters - before.parameters:+,}," in cli("diff darts_v2 e.json --cells 8").out
    )


@pytest.mark.slow
def test_training_an_edit_carries_over_what_fits_and_names_the_rest(small_data, cli):
    old = acatool.train(BASE, **BRIEF, data=small_data, out="old").folder
    # The first moves an edge to another place in its node, and the others change layers.
    cli("edit old normal:3:2=none reduce:2:0=sep_conv_5x5 normal:2:1=@0.37 -o e.json")
    assert acatool.inspect("e.json").shape == acatool.inspect(old).shape
    answer = cli("train e.json --weights old --out new --epochs 1 --batch-size 8 --freeze cells")
    fresh = "normal:2:1 (dil_conv_3x3), reduce:2:0 (sep_conv_5x5)."
    assert f"start afresh: {fresh}" in answer.err
    assert acatool.load("new") == acatool.load("e.json")
    before, after = (acatool.load_model(each).cells for each in ("old", "new"))
    torch.testing.assert_close(
        after[0].nodes[1][0].state_dict(), before[0].nodes[1][1].state_dict()
    )
    torch.testing.assert_close(
        after[1].nodes[0][0].refill.state_dict(), before[1].nodes[0][0].refill.state_dict()
    )
    assert after[1].nodes[0][0].op[3].bias.any()  # it has learnt, in a cell that is frozen


def test_compare_has_one_shape_and_knows_a_published_cell_by_its_graph(cli):
    Path("pasted.py").write_text(f"MINE = {acatool.convert('darts_v2', 'darts').text}")
    rows = cli("compare pasted.py --published --json -o t.csv").json["rows"]
    by_name = {row["name"]: row for row in rows}
    assert rows[0] == by_name["darts_v2"] | {"name": "pasted.py"}
    assert (rows[0]["parameters"], rows[0]["published_accuracy"]) == (3349342, 97.24)
    assert [rows[0][key] for key in ("depth", "width", "skips")] == [3, 3.5, 2]
    assert by_name["pdarts"]["distance"] == acatool.diff("darts_v2", "pdarts").edit_distance
    assert by_name["resnet"]["macs"] == acatool.inspect("resnet", layout="cifar").macs
    with Path("t.csv").open() as file:
        assert [row["macs"] for row in csv.DictReader(file)] == [str(row["macs"]) for row in rows]
    allocated = acatool.compare("darts_v2", allocation="fixed:8")
    assert allocated.rows[0].published_accuracy is None


def test_compare_and_diversity_name_the_cells_of_a_study_and_of_a_file(cli):
    for seed in (0, 1):
        acatool.save(
            acatool.sample(seed=seed), f"study/trials/aca_s6/seed-{seed}/search/genotype.json"
        )
    texts = (
        f"{name.upper()} = {acatool.convert(name, 'darts').text}" for name in ("pdarts", "nasnet")
    )
    Path("genotypes.py").write_text("".join(texts))
    names = ["aca_s6/seed-0", "aca_s6/seed-1", "PDARTS", "NASNET"]
    assert [row["name"] for row in cli("compare study genotypes.py --json").json["rows"]] == names
    assert cli("diversity study genotypes.py --json").json["population"]["names"] == names
    assert "#4   NASNET" in cli("diversity study genotypes.py").out


def test_a_comparison_compiles_with_any_name_and_spares_a_paper(cli):
    name = Path("[1]_50%_$x^2$_{a}_\\b_é猫<|>.json")
    acatool.save(BASE, name)
    assert cli("compare darts_v2", name, "-o table.tex").code == 0
    text = compiled("table.tex")
    assert "3,349,342" in text
    assert "(U+732B)<|>.json" in text
    assert cli("compare pdarts -o table.tex").code == 0
    Path("table.tex").write_text(Path("table.tex").read_text() + "% my own remark")
    assert "has been edited" in cli("compare pdarts -o table.tex").err
    assert cli("compare pdarts -o table.tex --overwrite").code == 0
