import re
import runpy
import shlex
from pathlib import Path

import pytest
from PIL import Image

import acatool
from tests.helpers import ROOT, blobs, cell

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_examples_run():
    exec("\n".join(blocks("python.md", "python")), {})
    names = runpy.run_path(ROOT / "examples/classify.py")
    Image.fromarray(blobs(1, (37, 53, 4))[0][0] * 4).save("photo.png")
    for model in ("model.onnx", "mine.onnx"):
        (predicted,) = acatool.predict(model, "photo.png", top=100)
        assert names["classify"](model, "photo.png") == pytest.approx(
            predicted.probabilities, abs=1e-6
        )
    (predicted,) = acatool.predict("model.onnx", "photo.png", top=10)
    found = names["classify"]("classifier.onnx", "photo.png")
    assert found == pytest.approx(predicted.probabilities, abs=0.01)
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in acatool.__all__ if f"{name}`" not in page] == []


def test_the_examples_of_extending_run():
    exec("\n".join(blocks("extending.md", "python")), {})
    assert Path("strengths.pdf").exists()


@pytest.fixture
def photos(monkeypatch):
    monkeypatch.setattr("acatool.budget.shapes.MOST_CHANNELS", 16)  # fewer widths to time
    for number, (pixels, label) in enumerate(zip(*blobs(20, classes=2), strict=True)):
        folder = Path("photos", ("cat", "dog")[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")


@pytest.mark.slow
def test_the_readme_runs_with_other_data_and_sizes(cli, photos):
    tiny = "--data photos --image-size 8 --limit 16 --epochs 1"
    smaller = {"run": "--epochs 1", "search": f"{tiny} --cells 3", "train": tiny}
    smaller |= {"study": "--data photos --estimate", "nsa": f"{tiny} --channels 4"}
    commands = re.findall("^acatool ([^#\n]*)", "".join(blocks("../README.md", "sh")), re.MULTILINE)
    assert commands
    for command in commands:
        answer = cli(command, smaller.get(command.split()[0], ""))
        assert answer.code == 0, (command, answer.err)


@pytest.mark.slow
def test_the_tutorial_runs_as_typed(cli, photos):
    for line in "".join(blocks("tutorial.md", "sh")).splitlines():
        brief = f"{line} --epochs 2" if "--out" in line else line
        answer = cli(*shlex.split(brief)[1:])
        assert answer.code == 0, (line, answer.err)


def test_the_tutorials_width_fits_its_budget_with_the_dearest_cell():
    dearest = cell("s5:0:1 s5:1:1; s5:0:1 s5:1:1; s5:0:1 s5:1:1; s5:0:1 s5:1:1")
    fitted = acatool.fit(acatool.Genotype(dearest, dearest), max_macs="30M", cells=5, classes=2)
    assert f"--channels {fitted.channels} " in (ROOT / "docs/tutorial.md").read_text()


@pytest.mark.slow
def test_the_example_files_open(cli):
    genotype, wiring = blocks("formats.md", "json")
    files = {"g.json": genotype, "w.json": wiring, "s.toml": blocks("studies.md", "toml")[0]}
    for name, text in files.items():
        Path(name).write_text(text)
    for command in ("inspect g.json", "nsa render w.json", "study s.toml --estimate"):
        assert cli(command).code == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if heading:
            titles = re.findall("^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
