"""Notebooks, modules with code, and the forms of further programs."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from acatool import Genotype, UserError, inspect, load
from tests.genotype.test_dialects import EXPECTED, FLAT, OTHER, SAVED_AS, opened
from tests.helpers import cell

LINKS = {
    kind: [(edge.op, edge.source, state) for state, edge in each.edges()]
    for kind, each in EXPECTED.cells.items()
}


def notebook(*cells):
    def stored(source, printed="", kind="code"):
        outputs = [{"output_type": "stream", "text": printed.splitlines(True)}]
        return {"cell_type": kind, "source": source.splitlines(True), "outputs": outputs}

    return json.dumps({"cells": [stored(*each) for each in cells], "nbformat": 4}, indent=1)


def archai(*cells):
    lines = ["!!python/object:archai.ModelDesc", "_cell_descs:"]
    for kind, each in cells:
        lines += ["- !!python/object:archai.CellDesc", "  _nodes:"]
        for node in each.nodes:
            edges = [{"input_ids": [e.source], "op_desc": {"name": e.op}} for e in node]
            lines.append(f"  - {json.dumps({'edges': edges})}")
        lines.append(f"  cell_type: !!python/object/apply:os.system [{kind}]")
    return "\n".join(lines)


def mmrazor():
    choices = {}
    for kind, links in LINKS.items():
        for op, source, state in links:
            name = f"{kind}_n{state}_p{source}"
            choices.setdefault(f"{kind}_n{state}", {"chosen": []})["chosen"].append(name)
            choices[name] = {"chosen": op}
    return choices


def vega():
    cells = {
        kind: {
            "type": f"{kind.title()}Cell",
            "genotype": [[op, to, source] for op, source, to in links],
            "concat": [2, 3],
        }
        for kind, links in LINKS.items()
    }
    return {"super_network": {"cells": cells}}


BUILDER = """
def derive(a, b):
    found = Genotype(
        normal=a, reduce=b)
    return Genotype(*found)
"""
REGULAR, REDUCTION = ("regular", EXPECTED.normal), ("reduction", EXPECTED.reduce)
FORMS = {
    "notebook with comments": notebook(
        [f"MINE = {FLAT} #{OTHER}\n# OLD = {OTHER}"], [f"Or {OTHER}", "", "markdown"]
    ),
    "notebook over lines": notebook(
        [f"MINE = {FLAT}".replace("), ", "),\n    ").replace("'", '"')]
    ),
    "notebook that printed it": notebook([BUILDER, f"epoch 1 {OTHER}\nepoch 2 {FLAT}\n"]),
    "notebook that echoes it": notebook([f"MINE = {FLAT}\nMINE", FLAT]),
    "module with code": f"MINE = {FLAT}\n\n{BUILDER}",
    "nat": f"Genotype(normal={LINKS['normal']}, normal_concat=[2, 3], reduce={LINKS['reduce']})",
    "aw_nas": f"- CNNGenotype(normal_0={LINKS['normal']},\n  "
    f"reduce_1={LINKS['reduce']}, normal_2={LINKS['normal']})",
    "archai": archai(REGULAR, REDUCTION, REGULAR),
    "mmrazor": yaml.safe_dump(mmrazor()),
    "mmrazor as json": json.dumps(mmrazor()),
    "vega": json.dumps(vega(), indent=1),
    "vega, sorted": json.dumps(vega(), sort_keys=True),
    "vega as yaml": f"```yaml\n{yaml.safe_dump(vega())}```",
    "katib": FLAT.replace("sep_conv", "separable_convolution")
    .replace("dil_conv", "dilated_convolution")
    .replace("pool", "pooling")
    .replace("connect", "connection"),
}


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_opens_however_it_was_saved(form, saved):
    assert opened(SAVED_AS[saved](FORMS[form])) == EXPECTED


def test_a_notebook_of_several_needs_a_pick():
    named, searched = (
        notebook([f"MINE = {FLAT}"], [f"OTHER = {OTHER}"]),
        notebook([f"BASE = {OTHER}", FLAT]),
    )
    for text, pick in ((named, "mine"), (searched, "printed")):
        with pytest.raises(UserError, match="2 genotypes"):
            opened(text)
        assert opened(text, pick=pick) == EXPECTED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FORMS["notebook with comments"][:-40], "notebook is damaged"),
        (archai(REGULAR, REDUCTION, ("regular", EXPECTED.reduce)), "differ from each other"),
        (FORMS["vega"][:-40], "malformed or cut short"),
        ("_cell_descs: " + "[" * 5000, "malformed"),
        (BUILDER, "values written out"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(UserError, match=cause):
        opened(text)


def test_pt_darts_has_a_table_for_each_node():
    alpha = torch.randn(2, 5, 8).softmax(2).round(decimals=4)
    torch.save({"alphas_normal": alpha[0], "alphas_reduce": alpha[1]}, "whole.pt")
    by_node = {
        kind: table.split([2, 3]) for kind, table in zip(("normal", "reduce"), alpha, strict=True)
    }
    state = {f"alpha_{kind}.{n}": each for kind in by_node for n, each in enumerate(by_node[kind])}
    torch.save(state, "nodes.pt")
    epoch = "".join(
        f"# Alpha - {kind}\n{first}\n{second}\n\n" for kind, (first, second) in by_node.items()
    )
    Path("search.log").write_text(f"####### ALPHA #######\n{epoch}#####################\n")
    expected = load("whole.pt", ops="pt.darts")
    assert load("nodes.pt", ops="pt.darts") == load("search.log", ops="pt.darts") == expected


def test_an_unknown_operation_leaves_only_the_costs_unknown():
    found = inspect(Genotype(*[cell("mine:0:.2 s3:1:.4")] * 2), channels=8)
    assert (found.parameters, found.macs, found.stages) == (None, None, [])
    first = found.cells["normal"].edges[0]
    assert (first.op, first.op_channels) == ("mine", [4, 8, 16])
    assert "'mine'" in found.warnings[0]
