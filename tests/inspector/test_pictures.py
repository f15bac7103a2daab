"""Diagrams that show a figure, diagrams in TikZ, and the page for exploring a genotype."""

import re
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

import acatool
from acatool import Edge, Genotype
from acatool.genotype.model import joining_all
from tests.helpers import compiled, visit

SEARCHED = "aca_cifar10_quick"
OVERFLOWING = """
const clipped = [...document.querySelectorAll(".edge span")]
  .filter(e => e.scrollWidth > e.clientWidth);
return clipped.length + document.documentElement.scrollWidth - document.documentElement.clientWidth;
"""


@pytest.mark.parametrize("by", ["strength", "macs", "parameters"])
def test_thickness_and_darkness_follow_the_figure(by):
    source = acatool.render(SEARCHED, "cells.dot", by=by).read_text()
    looks = {}
    for kind, number, colour, width in re.findall(
        r'(\w+)_edge_(\d+) -> .*color="#(\w+)" penwidth=([\d.]+)', source
    ):
        looks[kind, int(number)] = float(width), -sum(bytes.fromhex(colour))
    cells = acatool.inspect(SEARCHED).cells
    ranked = sorted(looks, key=lambda place: getattr(cells[place[0]].edges[place[1]], by))
    assert len(ranked) == 16
    for look in zip(*map(looks.get, ranked), strict=True):
        assert list(look) == sorted(look)
        assert look[0] < look[-1]
    assert "Colour and thickness" in source


def test_a_figure_that_is_not_there_is_refused(cli):
    assert "no known strength" in cli("render darts_v2 --by strength").err
    assert "mean 'macs'" in cli("render darts_v2 --by mac").err
    assert "has no weights" in cli("render darts_v2 --by importance").err


@pytest.mark.slow
def test_tikz_compiles_alone_and_in_a_paper_and_keeps_text(cli):
    odd = joining_all([[Edge(r"\input{x} 50% & $y_1$ WIDTH", 0, 0.5), Edge("noise", 1, 0.25)]])
    acatool.render(Genotype(odd, odd), "cells.tex", strengths=True)
    assert re.search(r"\\input\{x\} 50% & \$y.1\$ WIDTH", compiled("cells.tex"))
    assert cli("render darts_v2 net.tex --network --cells 2").code == 0
    start = r"\documentclass{article}\usepackage{tikz}\begin{document}"
    Path("paper.tex").write_text(start + r"\input{net}\par After.\end{document}")
    assert {"Classifier", "After."} <= set(compiled("paper.tex").split())
    assert "no file of acatool's" in cli("render darts_v2 paper.tex").err


def facts(browser):
    rows = browser.find_elements(By.CSS_SELECTOR, "aside tr")
    return dict([cell.text for cell in row.find_elements(By.CSS_SELECTOR, "*")] for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_shows_the_plans_figures_by_mouse_touch_and_keyboard(browser, width):
    visit(browser, acatool.render(SEARCHED, "cell.html"), width)
    assert browser.execute_script(OVERFLOWING) == 0
    edges = browser.find_elements(By.CLASS_NAME, "edge")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", edges[1])
    ActionChains(browser, duration=0).move_to_element(edges[1]).perform()
    for allocation, channels in (("adaptive", 36), ("fixed:8", 16), ("none", 64)):
        for value in (allocation, channels):
            browser.find_element(By.CSS_SELECTOR, f'[value="{value}"]').send_keys(Keys.SPACE)
        edges[0].send_keys(Keys.TAB)
        found = acatool.inspect(SEARCHED, allocation=allocation, channels=channels)
        edge, shown = found.cells["normal"].edges[1], facts(browser)
        assert browser.find_element(By.ID, "macs").text == f"{found.macs:,}"
        assert shown["Parameters"].startswith(f"{edge.parameters:,} (")
        split = f"{edge.op_channels[2]} + skip {edge.skip_channels[2]}"
        assert shown[f"Of {4 * channels} channels"] == ("all" if allocation == "none" else split)
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", edges[-1])
    box = browser.execute_script("return arguments[0].getBoundingClientRect()", edges[-1])
    tap = {"x": box["x"] + 20, "y": box["y"] + 10}
    for kind, points in (("touchStart", [tap]), ("touchEnd", [])):
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert facts(browser)["Edge"] == "state 0 → 5"
    assert browser.get_log("browser") == []


def test_the_page_keeps_a_name_as_text():
    acatool.save(acatool.load("darts_v2"), "<b>x.json")
    page = acatool.render("<b>x.json", "cell.html").read_text()
    assert "<h1>&lt;b&gt;x.json</h1>" in page
    assert "Adaptive" not in page
