"""Any run's folder as one page."""

from collections.abc import Callable, Iterator
from pathlib import Path

from acatool.console import clock
from acatool.data.sources import DataSource
from acatool.draw.page import Page, Section, Table
from acatool.errors import UserError, choose
from acatool.files import PathLike, write_atomically
from acatool.genotype.native import to_json
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.genotype.stored import SETTINGS_FILE, read_settings
from acatool.reports.budget import candidates_sections, finalists_sections
from acatool.reports.classes import classes_section, mistakes_section
from acatool.reports.command import command
from acatool.reports.network import latency_section
from acatool.reports.parts import diagrams
from acatool.reports.search import search_sections
from acatool.reports.study import study_sections
from acatool.reports.training import training_sections
from acatool.training.runs import (
    DESIGN_FILE,
    REPORT_FILE,
    Record,
    read_history,
    read_result,
)

HEADLINES = {
    "test_accuracy": ("Accuracy", "{:.2%}"),
    "balanced_accuracy": ("Balanced accuracy", "{:.2%}"),
    "onnx_accuracy": ("In onnxruntime", "{:.2%}"),
    "latency_ms": ("Latency", "{:.3g} ms"),
    "file_bytes": ("File size", "{:,} bytes"),
    "calibration_error": ("Calibration error", "{:.4f}"),
    "architectures": ("Architectures", "{:,}"),
    "parameters": ("Parameters", "{:,}"),
    "macs": ("Multiply-adds", "{:,}"),
    "trials": ("Trials", "{:,}"),
}


def _search(folder: Path) -> list[Section]:
    sections = [*candidates_sections(folder), *search_sections(read_history(folder))]
    if (folder / GENOTYPE_FILE).exists():  # a method may choose by more than its strengths
        (pictures,) = diagrams([load(folder / GENOTYPE_FILE)])
        sections.insert(0, Section("The genotype that the search found", pictures=pictures))
    return sections


def _whole_run(folder: Path) -> list[Section]:
    timings = read_result(folder).get("latency")
    latency = [latency_section(timings)] if timings else []
    return [*_search(folder / "search"), *training_sections(folder / "train"), *latency]


KINDS: dict[str, tuple[str, Callable[[Path], list[Section]]]] = {
    "search": ("{method} search", _search),
    "train": ("Training", training_sections),
    "run": ("{method} search and training", _whole_run),
    "nsa": ("{variant} training", training_sections),
    "study": ("{design[title]}", lambda folder: study_sections(read_result(folder))),
}


def _headlines(folder: Path) -> Iterator[tuple[str, str]]:
    result = read_result(folder)
    for key, (name, form) in HEADLINES.items():
        if key in result:
            yield name, form.format(result[key])
    stages = {"Time": folder, "Search": folder / "search", "Training": folder / "train"}
    for name, stage in stages.items():
        if history := read_history(stage):
            seconds = sum(record["seconds"] for record in history)
            seconds = read_result(stage).get("seconds", seconds)  # with all that chose a genotype
            yield f"{name}, {len(history)} epochs", clock(seconds)


def _subtitle(folder: Path, settings: Record) -> str:
    result, parts = read_result(folder), [f"Data: {Path(settings['data']).name}."]
    if "test_images" in result:
        parts.append(f"Accuracy is on {result['test_images']:,} {result['test_split']} images.")
    if not (result or (settings["kind"] == "search" and (folder / GENOTYPE_FILE).exists())):
        parts.append("This run has not finished.")
    return " ".join([settings.get("design", {}).get("note", ""), *parts])


def _reproduction(folder: Path, settings: Record) -> Section:
    """The page holds the file that the command reads, since it may travel without its folder."""
    text, code = "", [command(settings)]
    if settings["kind"] == "train":
        text, code = GENOTYPE_FILE, [*code, to_json(load(folder / GENOTYPE_FILE))]
    elif settings["kind"] == "study":
        text, code = DESIGN_FILE, [*code, (folder / DESIGN_FILE).read_text("utf-8-sig")]
    used = {"device": settings["device"], **settings["versions"]}
    table = Table("It ran with", list(used), [list(used.values())])
    notes = [f"The second box is {text}."] if text else []
    if own := settings.get("registered"):
        notes.append(f"Add --plugin with the file that registers {', '.join(own)}.")
    return Section("Reproduce", " ".join(notes), tables=[table], code=code)


def _test_sections(folder: Path, thumbnails: bool, data: DataSource | None) -> list[Section]:
    result = read_result(folder)
    sections = [classes_section(result)] if "classes" in result else []
    if thumbnails:
        if "test_accuracy" not in result:
            raise UserError(f"--thumbnails shows a model's mistakes, and {folder} has no model.")
        sections.append(mistakes_section(folder, data))
    return sections


def report(
    run: PathLike,
    out: PathLike | None = None,
    *,
    thumbnails: bool = False,
    data: DataSource | None = None,
) -> Path:
    """Write a run's page, by default as report.html in its folder. It need not have finished.

    `thumbnails` puts the worst mistakes into it: images of the `data`, by default of the run's.
    """
    folder = Path(run).expanduser()
    if not (folder / SETTINGS_FILE).is_file():
        raise UserError(f"{run} holds no {SETTINGS_FILE}. Name the folder of a run or a study.")
    file = Path(out or folder / REPORT_FILE)
    if file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"cannot write a report into {file}. End its name in .html.")
    settings = read_settings(folder)
    title, gather = choose("kind of run", str(settings.get("kind")), KINDS)
    sections = [
        *finalists_sections(read_result(folder)),
        *_test_sections(folder, thumbnails, data),
        *gather(folder),
        _reproduction(folder, settings),
    ]
    page = Page(
        title=title.format_map(settings),
        subtitle=_subtitle(folder, settings),
        headlines=dict(_headlines(folder)),
        sections=sections,
        warnings=read_result(folder).get("warnings", ()),
    )
    return write_atomically(file, page.html())
