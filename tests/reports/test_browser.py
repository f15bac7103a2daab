"""Pages as a browser lays them out."""

import json
import re
import shutil
from base64 import b64decode

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

import acatool
from tests.helpers import BRIEF, TINY, cell, visit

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
  .filter(each => !(scrolls && each.closest(".scrolls")))
  .filter(each => each.getBoundingClientRect().right > edge
    || each.scrollWidth > each.clientWidth + 1 && each.clientWidth)
  .map(each => each.outerHTML.slice(0, 80));
"""
FONT_SIZES = """
return [...document.querySelectorAll("body *")].map(e => parseFloat(getComputedStyle(e).fontSize));
"""
PICTURES = 'return [...document.querySelectorAll(".pictures img")].map(i => [i.src, i.width]);'


def smallest_text(address, pixels):
    """Graphviz writes text as text, and matplotlib as outlines of 100 points that it scales."""
    svg = b64decode(address.split(",")[1]).decode()
    points = [float(size) for size in re.findall(r'font-size="([\d.]+)"', svg)]
    points += [100 * float(scale) for scale in re.findall(r"scale\((0\.\d+) -\1\)", svg)]
    return min(points) * pixels / float(re.search(r'viewBox="\S+ \S+ (\S+)', svg)[1])


def diagnosed(small_data):
    trained = acatool.nsa_train(**BRIEF, data=small_data)
    acatool.nsa_diagnose(trained.folder, architectures=2)
    return trained


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["run", "deep", "search", "study", "nsa", "ladder", "nb201", "scored"]
)
def test_all_can_be_read_on_a_phone_and_on_paper(browser, kind, whole_run, small_data, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    (tmp_path / "scored.toml").write_text(SCORED)
    makers = {
        "run": lambda: whole_run,
        "search": lambda: acatool.run_search("darts", **BRIEF, data=small_data),
        "study": lambda: acatool.study("study.toml", data=small_data, device="cpu"),
        "ladder": lambda: acatool.run(
            data=small_data, device="cpu", epochs=1, max_latency=[0.2, 1], max_time="3min"
        ),
        "nb201": lambda: acatool.run_search(
            "darts", space="nb201", **TINY | {"epochs": 3}, data=small_data
        ),
        "scored": lambda: acatool.study("scored.toml", data=small_data, device="cpu"),
        "nsa": lambda: diagnosed(small_data),
        "deep": lambda: acatool.train(acatool.Genotype(DEEP, DEEP), **BRIEF, data=small_data),
    }
    page = acatool.report(makers[kind]().folder, "page.html")
    for width, media in ((PHONE, "screen"), (PAPER, "print"), (DESK, "screen")):
        visit(browser, page, width, media)
        browser.execute_script("dispatchEvent(new Event('beforeprint'))")  # it unfolds all
        assert browser.execute_script(CLIPPED) == [], width
        sizes = [smallest_text(*each) for each in browser.execute_script(PICTURES)]
        assert min(sizes) >= 10, (width, sizes)
        assert min(browser.execute_script(FONT_SIZES)) >= 10
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth)")
    for section in browser.find_elements(By.TAG_NAME, "section"):
        assert section.find_element(By.TAG_NAME, "p").text.endswith(".")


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
