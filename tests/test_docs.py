import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

import acatool
from tests.helpers import ROOT, blobs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_examples_run(capsys):
    exec("\n".join(blocks("python.md", "python")), {})
    assert capsys.readouterr().out.strip().isdigit()
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in acatool.__all__ if f"{name}`" not in page] == []


def test_the_tutorial_runs_as_typed(cli):
    for number, (pixels, label) in enumerate(zip(*blobs(20, classes=2), strict=True)):
        folder = Path("photos", ("cat", "dog")[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    for line in "".join(blocks("tutorial.md", "sh")).splitlines():
        answer = cli(*shlex.split(line)[1:])
        assert answer.code == 0, (line, answer.err)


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
