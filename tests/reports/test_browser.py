"""Pages as a browser lays them out."""

import json
import re
import shutil
import subprocess
from base64 import b64decode
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

import acatool
from acatool.console import clock
from acatool.draw import plots
from tests.backbones.conftest import save_random
from tests.helpers import BRIEF, TINY, cell, fill, history, visit

PHONE, DESK, PAPER = 390, 1280, 700  # pixels; A4 within its margins
DEEP = cell("s3:0:.3 d5:1:.2; s5:2:.3 d3:1:.2; s3:3:.4 d5:0:.2; s5:4:.3 s3:1:.1")
STUDY = """
recipe = "quick"
methods = ["aca", "darts-minus"]
genotypes = ["resnet"]
search = { channels = 4, cells = 3, epochs = 1, batch_size = 8, nodes = 1 }
train = { channels = 4, cells = 3, epochs = 1, batch_size = 8 }
"""
SCORED = """
recipe = "quick"
methods = ["darts", "aca"]
spaces = ["nb201"]
search = { channels = 4, cells = 3, epochs = 3, batch_size = 8 }
"""
CLIPPED = """
const edge = document.documentElement.clientWidth, scrolls = matchMedia("screen").matches;
return [...document.querySelectorAll("body *")]
  .filter(each => !["SCRIPT", "INPUT"].includes(each.tagName))
  .filter(each => !(scrolls && each.closest(".table")))
  .filter(each => each.getBoundingClientRect().right > edge
    || each.scrollWidth > each.clientWidth + 1 && each.clientWidth)
  .map(each => each.outerHTML.slice(0, 80));
"""
TABLES = """
return Object.fromEntries([...document.querySelectorAll("table")].map(table => [
  table.caption.textContent,
  [...table.tBodies[0].rows].map(row => [...row.cells].map(cell => cell.textContent)),
]));
"""
FONT_SIZES = """
return [...document.querySelectorAll("body *")].map(e => parseFloat(getComputedStyle(e).fontSize));
"""
PICTURES = (
    'return [...document.querySelectorAll(".pictures img")].map(i => [i.currentSrc, i.width]);'
)


def smallest_text(address, pixels):
    """Graphviz writes text as text, and matplotlib as outlines of 100 points that it scales."""
    svg = b64decode(address.split(",")[1]).decode()
    points = [float(size) for size in re.findall(r'font-size="([\d.]+)"', svg)]
    points += [100 * float(scale) for scale in re.findall(r"scale\((0\.\d+) -\1\)", svg)]
    return min(points) * pixels / float(re.search(r'viewBox="\S+ \S+ (\S+)', svg)[1])


def diagnosed(small_data, out):
    trained = acatool.nsa_train(**BRIEF, data=small_data, out=out)
    acatool.nsa_diagnose(trained.folder, architectures=2)
    return trained


@pytest.fixture(scope="module")
def page_of(whole_run, small_data, tmp_path_factory):
    """Each kind of run is made once. Its page lies in its folder."""
    root, data = tmp_path_factory.mktemp("pages"), {"data": small_data}
    (root / "study.toml").write_text(STUDY)
    (root / "scored.toml").write_text(SCORED)
    ladder = {"device": "cpu", "epochs": 1, "max_latency": [0.2, 1], "max_time": "3min"}
    late_alpha = TINY | {"settings": {"weights_only_epochs": 1}}
    makers = {
        "run": lambda out: whole_run,
        "search": lambda out: acatool.run_search("darts", **BRIEF, **data, out=out),
        "study": lambda out: acatool.study(root / "study.toml", **data, device="cpu", out=out),
        "ladder": lambda out: acatool.run(**data, **ladder, out=out),
        "nb201": lambda out: acatool.run_search(
            "darts", space="nb201", **late_alpha, **data, out=out
        ),
        "scored": lambda out: acatool.study(root / "scored.toml", **data, device="cpu", out=out),
        "nsa": lambda out: diagnosed(small_data, out),
        "deep": lambda out: acatool.train(acatool.Genotype(DEEP, DEEP), **BRIEF, **data, out=out),
    }
    return cache(lambda kind: acatool.report(makers[kind](root / kind).folder))


def text_and_tables(browser, page):
    visit(browser, page, DESK)
    browser.execute_script("dispatchEvent(new Event('beforeprint'))")
    return browser.find_element(By.TAG_NAME, "body").text, browser.execute_script(TABLES)


def result_beside(page):
    return json.loads(page.with_name("result.json").read_text())


def filled_shares(browser):
    """How far down each A4 page the ink reaches."""
    printed = browser.execute_cdp_cmd("Page.printToPDF", {"paperWidth": 8.27, "paperHeight": 11.69})
    Path("page.pdf").write_bytes(b64decode(printed["data"]))
    subprocess.run(["pdftoppm", "-r", "12", "-gray", "page.pdf", "page"], check=True)
    pages = (np.asarray(Image.open(file)) for file in sorted(Path().glob("page-*")))
    return [np.flatnonzero(page.min(1) < 250)[-1] / len(page) for page in pages]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["run", "deep", "search", "study", "nsa", "ladder", "nb201", "scored"]
)
def test_all_is_whole_and_can_be_read_on_a_phone_and_on_paper(browser, kind, page_of):
    views = (PHONE, "screen", "dark"), (PAPER, "print", "light"), (DESK, "screen", "light")
    for width, media, scheme in views:
        visit(browser, page_of(kind), width, media, scheme)
        browser.execute_script("dispatchEvent(new Event('beforeprint'))")  # it unfolds all
        assert browser.execute_script(CLIPPED) == [], width
        sizes = [smallest_text(*each) for each in browser.execute_script(PICTURES) if each[1]]
        assert min(sizes) >= {DESK: 10, PHONE: 7.5, PAPER: 6}[width], (width, sizes)
        assert min(browser.execute_script(FONT_SIZES)) >= 10
        if media == "print" and shutil.which("pdftoppm"):
            assert min(filled_shares(browser)[:-1], default=1) > 0.45
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
    for section in browser.find_elements(By.TAG_NAME, "section"):
        assert section.find_element(By.TAG_NAME, "p").text.endswith(".")
    text, tables = text_and_tables(browser, page_of(kind))
    assert "0:00:0" not in text
    assert not re.search(r"[a-z]\.[A-Z]", text)  # two sentences without a space
    assert all(any(column) for rows in tables.values() for column in zip(*rows, strict=True))


def test_the_thresholds_are_those_that_eval_prints(browser, whole_run, cli):
    _, tables = text_and_tables(browser, whole_run.folder / "report.html")
    rows = cli("eval --json", whole_run.folder / "train").json["coverage"]
    assert tables["If it answers only from a probability up"] == [
        [f"{row['threshold']:.3f}", f"{row['share']:.0%}", f"{row['accuracy']:.1%}"] for row in rows
    ]


@pytest.mark.slow
def test_a_ladder_has_its_stored_intervals_all_its_files_and_its_real_times(browser, page_of):
    page = page_of("ladder")
    (_, tables), result = text_and_tables(browser, page), result_beside(page)
    lead = browser.find_element(By.CLASS_NAME, "lead").text
    for row, stored in zip(tables["The files"], result["ladder"], strict=True):
        assert row[-1] == "{:.1%} to {:.1%}".format(*stored["test_interval"])
        assert Path(stored["path"]) == page.parent / row[0]
        assert row[0] in lead
        assert Path(stored["path"]).with_name("classifier.onnx").exists()
    trained = clock(history(page.parent / "train")[0]["seconds"])
    assert [trained, "1 epoch of training, in train/"] in tables["As measured"]
    assert tables["As measured"][-1] == [clock(result["seconds"]), "in all"]


def test_a_ladders_axes_hide_noise_and_end_at_100():
    nets = [{"latency_ms": ms, "test_accuracy": 1, "test_interval": (0.9, 1)} for ms in (1, 1.0003)]
    plots.trade_off(nets)(axes := Figure().add_subplot())
    assert (axes.get_xlim()[0], axes.get_ylim()[1]) == (0, 100)
    assert [list(line.get_ydata()) for line in axes.lines[1:]] == [[90, 100]] * 2


@pytest.mark.slow
def test_a_searchs_captions_are_true(browser, page_of):
    text, _ = text_and_tables(browser, page_of("nb201"))
    assert "α learnt in 1 of 2 epochs" in text
    assert "is not on those images" in text
    assert re.search(r"CIFAR-10: rank [\d,]+ of 15,625", text)
    for kind, has_skips in (("search", True), ("run", False)):
        text, _ = text_and_tables(browser, page_of(kind))
        plotted = browser.find_elements(By.CSS_SELECTOR, "img[alt^=Skips]")
        assert bool(plotted) == has_skips != ("no skip to choose" in text)


@pytest.mark.slow
def test_nsa_is_explained_and_each_figure_has_its_finding(browser, page_of):
    assert "is one set of weights" in text_and_tables(browser, page_of("nsa"))[0]
    findings = [each.text for each in browser.find_elements(By.CSS_SELECTOR, "figcaption b")]
    assert len(findings) == 4
    assert all("noise" in each for each in findings[2:])  # two architectures can show nothing


@pytest.mark.slow
def test_an_audit_has_one_count_and_whole_images_that_enlarge(browser):
    fill("photos", 30, (20, 60, 3))
    found = acatool.audit("photos", teacher=save_random(Path("teacher"), "test_efficientnet"))
    visit(browser, found.page, PHONE)
    images = browser.find_elements(By.CSS_SELECTOR, "section:first-of-type img")
    assert len(images) == len(found.suspects)
    assert f"these {len(images)} of 30 images" in browser.find_element(By.CLASS_NAME, "lead").text
    assert {each.get_property("naturalWidth") for each in images} == {60}
    assert browser.execute_script(CLIPPED) == []
    images[0].click()
    large = browser.find_element(By.CSS_SELECTOR, "dialog img").rect
    assert large["width"] == pytest.approx(3 * large["height"], rel=0.05)
    assert large["width"] > 2 * images[0].rect["width"]


@pytest.mark.filterwarnings("error")
def test_a_name_that_the_font_lacks_is_left_to_the_viewer(monkeypatch, capsys):
    monkeypatch.setattr(plots, "FALLBACK_FONTS", ())
    plot = plots.confusion_plot(["猫", "dog"], [[3, 1], [0, 4]])
    assert ">猫</text>" in plot.picture("svg").decode()
    assert capsys.readouterr().err == ""
    plot.picture("png")
    assert "Draw it as .svg" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("width", [DESK, PHONE])
def test_the_first_screen_has_what_a_user_gets(browser, whole_run, width):
    visit(browser, whole_run.folder / "report.html", width)
    parts = browser.find_elements(By.CSS_SELECTOR, "dd, pre")
    seen = " | ".join(each.text for each in parts if each.rect["y"] + each.rect["height"] < 800)
    kilobytes = (whole_run.folder / "model.onnx").stat().st_size / 1000
    latency = f"{whole_run.latency[0].median_ms:.3g} ms"
    for text in (f"{whole_run.test_accuracy:.2%}", latency, f"{kilobytes:,.0f} kB", "acatool run"):
        assert text in seen


def test_no_line_ends_inside_a_flag(browser, whole_run, tmp_path):
    warnings = ["i " * words + "<b> --group-column keeps them" for words in range(60)]
    shutil.copy(whole_run.folder / "settings.json", tmp_path)
    result = json.loads((whole_run.folder / "result.json").read_text())
    (tmp_path / "result.json").write_text(json.dumps(result | {"warnings": warnings}))
    visit(browser, acatool.report(tmp_path), PHONE)
    flags = browser.find_elements(By.TAG_NAME, "code")
    assert [flag.text for flag in flags] == ["--group-column"] * 60
    assert len({flag.rect["height"] for flag in flags}) == 1
    assert browser.find_element(By.CLASS_NAME, "warning").text == f"Warning: {warnings[0]}"


@pytest.mark.slow
@pytest.mark.parametrize("width", [DESK, PHONE])
def test_the_slider_changes_the_diagram_and_moves_nothing(browser, whole_run, width):
    visit(browser, whole_run.folder / "report.html", width)
    browser.find_element(By.CSS_SELECTOR, "details:has(input) summary").click()
    slider = browser.find_element(By.TAG_NAME, "input")

    def shown():
        image = browser.find_element(By.CSS_SELECTOR, ".shown img")
        below = browser.find_elements(By.CSS_SELECTOR, ".shown table, h2")
        tops = [each.rect["y"] for each in below], slider.rect["width"]
        return browser.find_element(By.TAG_NAME, "output").text, image.screenshot_as_png, tops

    last = shown()
    slider.send_keys(Keys.HOME)
    first = shown()
    assert (first[0], last[0]) == ("Epoch 1 of 3", "Epoch 3 of 3")
    assert first[1] != last[1]
    assert first[2] == last[2]
    assert (slider.accessible_name, slider.get_attribute("aria-valuetext")) == ("Epoch", first[0])
    assert browser.get_log("browser") == []


@pytest.mark.parametrize(
    ("media", "scheme", "grey"),
    [("screen", "dark", 26), ("screen", "light", 255), ("print", "dark", 255)],
)
def test_a_page_follows_dark_mode_but_prints_on_white(browser, whole_run, media, scheme, grey):
    visit(browser, whole_run.folder / "report.html", DESK, media, scheme)
    paper = browser.find_element(By.TAG_NAME, "body").value_of_css_property("background-color")
    assert paper == f"rgba({grey}, {grey}, {grey}, 1)"
