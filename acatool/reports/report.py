"""Any run's folder as one page."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from acatool.console import clock, plural
from acatool.data.hints import HintOptions, take_hints
from acatool.data.sources import DataSource
from acatool.draw.page import Page, Section, Table
from acatool.errors import UserError, choose
from acatool.files import PathLike, write_atomically
from acatool.genotype.benchmark import score_of
from acatool.genotype.native import to_json
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.genotype.stored import SETTINGS_FILE
from acatool.plan.shape import make_shape
from acatool.reports.answer import answer, chosen_net
from acatool.reports.benchmark import true_headlines
from acatool.reports.budget import (
    budget_warnings,
    candidates_sections,
    finalists_sections,
    ladder_sections,
    plan_sections,
)
from acatool.reports.classes import classes_section, mistakes_section
from acatool.reports.command import command
from acatool.reports.network import latency_section
from acatool.reports.parts import diagrams, explain_cells
from acatool.reports.search import search_sections
from acatool.reports.study import finding, next_step, study_sections
from acatool.reports.training import training_sections
from acatool.store.description import Description
from acatool.store.files import (
    CANDIDATES_FILE,
    DESIGN_FILE,
    ONNX_FILE,
    REPORT_FILE,
    RESULT_FILE,
    SEEN_FILE,
    Record,
    read_history,
    read_result,
)
from acatool.store.migration import CURRENT, read_run, read_study, release_of
from acatool.store.reopen import AskedData

HEADLINES = {
    "test_accuracy": ("Accuracy", "{:.2%}"),
    "teacher_accuracy": ("The teacher's accuracy", "{:.2%}"),
    "latency_ms": ("Latency", "{:.3g} ms"),
    "file_kilobytes": ("ONNX file", "{:,.0f} kB"),
    "balanced_accuracy": ("Balanced accuracy", "{:.2%}"),
    "onnx_accuracy": ("In onnxruntime", "{:.2%}"),
    "calibration_error": ("Calibration error", "{:.4f}"),
    "architectures": ("Architectures", "{:,}"),
    "parameters": ("Parameters", "{:,}"),
    "macs": ("Multiply-adds", "{:,}"),
    "trials": ("Trials", "{:,}"),
}


def _planned_epochs(folder: Path) -> int:
    run = read_run(folder)
    if run.search:
        return run.search.all_epochs
    return run.train.epochs if run.train else 0


def _search(folder: Path) -> list[Section]:
    sections, raced = candidates_sections(folder), (folder / CANDIDATES_FILE).exists()
    if (history := read_history(folder)) and (recipe := read_run(folder).search):
        sections += search_sections(history, recipe, raced)
    if (folder / GENOTYPE_FILE).exists():  # a method may choose by more than its strengths
        genotype = load(folder / GENOTYPE_FILE)
        shape = make_shape(genotype.shape) if raced else None
        (pictures,), score = diagrams([genotype], shape), score_of(genotype)
        text = f"{explain_cells(genotype)} {score.note or '' if score else ''}".strip()
        title = "The searched finalist" if raced else "The genotype that the search found"
        code = [score.cell] if score else []
        sections.insert(0, Section(title, text, pictures, code=code, folded=raced))
    return sections


def _whole_run(folder: Path) -> list[Section]:
    """The net comes first, and how it was found is folded away."""
    result = read_result(folder)
    searching = [replace(each, folded=bool(result)) for each in _search(folder / "search")]
    timings = result.get("latency")
    latency = [latency_section(timings, "chosen" in result)] if timings else []
    return [*training_sections(folder / "train"), *latency, *searching]


def _study(folder: Path) -> list[Section]:
    trainings = folder.glob(f"trials/*/*/train-*/{RESULT_FILE}")
    images = (read_result(result.parent)["test_images"] for result in trainings)
    return study_sections(read_study(folder), next(images, None))


KINDS: dict[str, tuple[str, Callable[[Path], list[Section]]]] = {
    "search": ("{run.method} search", _search),
    "train": ("Training", training_sections),
    "run": ("{run.method} search and training", _whole_run),
    "nsa": ("{run.variant} training", training_sections),
    "study": ("{run.design.title}", _study),
}


def _of_file(folder: Path, result: Record) -> Record:
    """A budgeted run has measured these itself."""
    alone = (each["median_ms"] for each in result.get("latency", ()) if each["batch_size"] == 1)
    file = folder / ONNX_FILE
    size = result.get("file_bytes") or (file.stat().st_size if result and file.is_file() else None)
    return {
        "latency_ms": result.get("latency_ms") or next(alone, None),
        "file_kilobytes": size and size / 1000,
    }


def _headlines(folder: Path) -> Iterator[tuple[str, str]]:
    result = read_result(folder)
    result |= _of_file(folder, result)
    for key, (name, form) in HEADLINES.items():
        if result.get(key) is not None:
            yield name, form.format(result[key])
    for search in (folder, folder / "search"):
        if (search / SEEN_FILE).exists() and (search / GENOTYPE_FILE).exists():
            yield from true_headlines(load(search / GENOTYPE_FILE))
    for stage, work in {"": "", "search": " of search", "train": " of training"}.items():
        if history := read_history(folder / stage):
            seconds = sum(record["seconds"] for record in history)
            seconds = read_result(folder / stage).get("seconds", seconds)  # with all that chose
            race = ", and the race" if (folder / stage / CANDIDATES_FILE).exists() else ""
            yield plural(len(history), "epoch") + work + race, clock(seconds)


def _progress(folder: Path, kind: str) -> str:
    """Empty once the run has finished."""
    if read_result(folder) or (kind == "search" and (folder / GENOTYPE_FILE).exists()):
        return ""
    stages = {"the training": folder / "train", "the search": folder / "search", "it": folder}
    for name, stage in stages.items():
        if done := len(read_history(stage)):
            planned = f"{'about ' if read_run(stage).max_time else ''}{_planned_epochs(stage)}"
            return f"This run has not finished: {name} has ended epoch {done} of {planned}."
    return "This run has not finished its first epoch."


def _subtitle(run: Description, result: Record) -> str:
    notes = [run.design.note if run.design else "", f"Data: {Path(run.circumstances.data).name}."]
    if (taught_by := result.get("teacher_accuracy")) is not None:
        notes.append(f"Its teacher scores {taught_by:.1%}, and is no part of the net.")
    return " ".join(notes).strip()


def _lead(folder: Path, run: Description) -> str:
    if run.kind == "study":
        result = read_study(folder)
        return f"{finding(result)} {next_step(result)}"
    return _progress(folder, run.kind) or answer(folder, run, read_result(folder))


def _reproduction(folder: Path, run: Description) -> Section:
    """The page holds the file that the command reads, since it may travel without its folder."""
    file, code = "", []
    if run.kind == "train":
        file, code = GENOTYPE_FILE, [to_json(load(folder / GENOTYPE_FILE))]
    elif run.kind == "study":
        file, code = DESIGN_FILE, [(folder / DESIGN_FILE).read_text("utf-8-sig")]
    used = {"device": run.circumstances.device, **run.circumstances.versions}
    table = Table("It ran with", list(used), [list(used.values())])
    notes = ["The command at the top of the page repeats this run."]
    if release_of(run) is not CURRENT:
        notes.append("That holds for the version below. Splits and recipes have changed since.")
    if file:
        notes.append(f"The box holds the {file} that it reads.")
    if (own := run.behaviours) and not run.circumstances.plugins:
        notes.append(f"Add --plugin with the file that registers {', '.join(own)}.")
    return Section("Reproduce", " ".join(notes), tables=[table], code=code, folded=True)


def _test_sections(folder: Path, thumbnails: bool, data: AskedData) -> list[Section]:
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
    **hints: Unpack[HintOptions],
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
    description = read_run(folder)
    kind = description.kind
    title, gather = choose("kind of run", kind, KINDS)
    if chosen := read_result(folder).get("chosen"):
        title = f"{chosen_net(chosen).capitalize()}, as {ONNX_FILE}"
    elif kind == "run" and (description.max_time or description.budget):
        title = "A run within a budget"
    sections = [
        *ladder_sections(read_result(folder)),
        *finalists_sections(folder),
        *plan_sections(folder),
        *_test_sections(folder, thumbnails, AskedData(data, None, take_hints(hints))),
        *gather(folder),
        _reproduction(folder, description),
    ]
    page = Page(
        title=title.format(run=description),
        subtitle=_subtitle(description, read_result(folder)),
        lead=_lead(folder, description),
        command=command(description),
        headlines=dict(_headlines(folder)),
        sections=sections,
        warnings=[*budget_warnings(read_result(folder)), *read_result(folder).get("warnings", ())],
    )
    return write_atomically(file, page.html())
