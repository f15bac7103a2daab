import re
from pathlib import Path
from xml.etree import ElementTree

import pygraphviz
import pytest

from acatool import Cell, Edge, Genotype, UserError, render
from acatool.draw.cells import ADDED, REMOVED
from acatool.draw.dot import PALE
from acatool.genotype.formats import to_json
from tests.helpers import cell, finish, start

ALLOCATED = Genotype(*[cell("s3:0:.36 d5:1:.27")] * 2)


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_partial_concat_and_parallel_edges_are_drawn_truthfully():
    graph = pygraphviz.AGraph(str(render("nasnet", "cells.dot")))
    assert sorted(graph.predecessors("reduce_out")) == ["reduce_4", "reduce_5", "reduce_6"]
    assert [graph.predecessors(box) for box in graph.predecessors("normal_5")] == [["normal_0"]] * 2


def test_edges_show_strength_share_and_channels():
    shown = texts(render(ALLOCATED, strengths=True).read_text())
    assert {"0.27", "75% + skip 25%", "refilled skip"} <= set(shown)
    counted = texts(render(ALLOCATED, channels=36).read_text())
    assert {"27 ch + skip 9 ch", "54 ch + skip 18 ch"} <= set(counted)
    assert texts(ALLOCATED._repr_svg_()) == shown


def test_a_notebook_gets_a_diagram_after_load_alone_and_without_torch():
    code = (
        "import sys, acatool; genotype = acatool.load('darts_v2')\n"
        "print('acatool.draw' in sys.modules, '<svg' in genotype._repr_svg_())\n"
        "print('torch' in sys.modules)"
    )
    assert finish(start("-c", code)).split()[-3:] == ["False", "True", "False"]


def test_a_refilled_edges_line_is_divided_by_its_share():
    graph = pygraphviz.AGraph(str(render(ALLOCATED, "cells.dot")))
    assert {"#0072b2", "#b8bcc2;0.250:#e69f00"} <= {edge.attr["color"] for edge in graph.edges()}


@pytest.mark.parametrize("name", ["darts_v1", "darts_v2", "nasnet", "pdarts", "aca_cifar10_quick"])
def test_the_older_input_is_on_top_in_both_cells(name):
    svg = ElementTree.parse(render(name))
    inputs = [each for each in svg.findall(".//{*}text") if each.text.startswith("cell k−")]
    inputs.sort(key=lambda each: float(each.get("y")))
    assert [each.text for each in inputs] == ["cell k−2", "cell k−1"] * 2


def test_a_difference_names_both_and_colours_what_only_one_has(cli):
    cli("diff darts_v1 pdarts -o far.svg")
    shown = set(texts(Path("far.svg").read_text()))
    assert {"only in darts_v1", "only in pdarts", " of darts_v1", " of pdarts"} <= {
        text.replace("\xa0", " ") for text in shown
    }
    for name, other in {"a.json": "d5", "b.json": "s5"}.items():
        Path(name).write_text(to_json(Genotype(*[cell(f"s3:0 {other}:1")] * 2)))
    cli("diff a.json b.json -o near.dot")
    boxes = re.findall(r'<td>(\w+_conv_\w+)</td>.*? color="(#\w+)"', Path("near.dot").read_text())
    assert set(boxes) == {
        ("sep_conv_3x3", PALE),
        ("dil_conv_5x5", REMOVED),
        ("sep_conv_5x5", ADDED),
    }


def test_one_cell_alone():
    shown = texts(render(ALLOCATED, cell="reduce").read_text())
    assert ("Reduction cell" in shown, "Normal cell" in shown) == (True, False)


@pytest.mark.parametrize("name", ['a"b', "<script>x</script>", "a&amp;b\\N", "x'>]; y [z"])
def test_a_name_stays_text(name, cli):
    odd = Cell([[Edge(name, 0)]], [2])
    assert name in texts(render(Genotype(odd, odd)).read_text())
    Path("g.txt").write_text(f"Genotype(normal=[[({name!r}, 0)]], reduce=[[({name!r}, 0)]])")
    assert name in cli("diff darts_v2 g.txt -o diff.svg").out
    assert name in texts(Path("diff.svg").read_text())


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize(("out", "head"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_the_suffix_picks_the_format(out, head, network):
    assert render(ALLOCATED, out, network=network).read_bytes().startswith(head)


def test_an_unknown_suffix_is_refused():
    with pytest.raises(UserError, match="svg"):
        render(ALLOCATED, "cells.docx")
