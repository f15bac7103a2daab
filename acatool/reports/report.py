"""Filling the templates: the page of any run or study, and an audit's. Every text is escaped."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Unpack

from acatool.config.merge import parse_options
from acatool.config.options import DataOptions
from acatool.console import clock
from acatool.deploy.evaluate import score_test
from acatool.deploy.predict import open_predictor
from acatool.draw import plots, wirings
from acatool.errors import UserError
from acatool.evaluation.diagnosis import DIAGNOSIS_FILE, diagnosis_panels, noise_in
from acatool.evaluation.results import mistakes
from acatool.files import PathLike, write_atomically
from acatool.genotype.benchmark import DATA_SETS
from acatool.genotype.formats import to_json
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.genotype.stored import SETTINGS_FILE
from acatool.genotype.wiring import WIRINGS_FILE
from acatool.plan.inspection import inspect
from acatool.reports import figures, strengths, study
from acatool.reports.pages import JINJA, Page
from acatool.reports.summary import Summary, command
from acatool.search.progressive import RETURNED_TO
from acatool.store.files import DESIGN_FILE, REPORT_FILE, Record, read_result
from acatool.store.opening import ModelOptions
from acatool.store.reopen import open_test
from acatool.store.timetable import read_plan

MISTAKES_SHOWN = 24
AUDITED_SHOWN = 96  # images in a section

JINJA.globals |= {"figures": figures, "plots": plots, "strengths": strengths, "study": study}
JINJA.globals |= {"inspect": inspect}


def _mistakes(run: Summary, data: Record) -> Record:
    """Test the model again for thumbnails of its mistakes, since a run stores no images."""
    if "test_accuracy" not in run.result:
        raise UserError(f"--thumbnails shows a model's mistakes, and {run.folder} has no model.")
    predictor = open_predictor(run.folder, "auto", ModelOptions())
    _, test = open_test(predictor, data)
    found = mistakes(score_test(predictor, test.images), test.images, predictor.card.classes)
    files = figures.thumbnails(test.images, [each.position for each in found[:MISTAKES_SHOWN]])
    worst = zip(found, files, strict=False)
    return {"wrong": len(found), "images": len(test.images), "split": test.name, "worst": worst}


def _inputs(run: Summary) -> dict[str, str]:
    """Return the file that the command reads, since a page may travel without its folder."""
    if run.kind == "train" and run.genotype:
        return {GENOTYPE_FILE: to_json(run.genotype)}
    if run.kind == "study":
        return {DESIGN_FILE: (run.folder / DESIGN_FILE).read_text("utf-8-sig")}
    return {}


def report(
    run: PathLike,
    out: PathLike | None = None,
    *,
    thumbnails: bool = False,
    **data: Unpack[DataOptions],
) -> Path:
    """Write a run's page, by default as report.html in its folder. It need not have finished.

    `thumbnails` puts the worst mistakes into it: images of the `data`, by default of the run's.
    """
    folder, given = Path(run).expanduser(), parse_options(DataOptions, data)
    if not (folder / SETTINGS_FILE).is_file():
        raise UserError(f"{run} holds no {SETTINGS_FILE}. Name the folder of a run or a study.")
    file = Path(out or folder / REPORT_FILE)
    if file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"cannot write a report into {file}. End its name in .html.")
    summary, diagnosis = Summary(folder), read_result(folder, DIAGNOSIS_FILE)
    plan, _ = read_plan(folder)
    architectures = wirings.wirings_of_run(folder) if (folder / WIRINGS_FILE).exists() else []
    values = {
        "run": summary,
        "command": command(summary.record),
        "inputs": _inputs(summary),
        "plan": plan,
        "spent": [(clock(time), work) for time, work in summary.time_spent(plan)] if plan else [],
        "mistakes": _mistakes(summary, given) if thumbnails else {},
        "diagnosis": diagnosis,
        "diagnosis_panels": diagnosis_panels(diagnosis) if diagnosis else [],
        "noise": noise_in(diagnosis) if diagnosis else None,
        "wirings": [wirings.wirings_plot([each]) for each in architectures],
        "data_sets": DATA_SETS,
        "returned_to": RETURNED_TO,
    }
    template = "study.html" if summary.kind == "study" else "run.html"
    return write_atomically(file, Page(template, values).html())


def audit_page(
    found: Record,
    name: str,
    picture_of: Callable[[int], bytes],
    suspects: Sequence[int],
    pairs: Sequence[tuple[int, int]],
) -> Page:
    """Return an audit's page. `suspects` and `pairs` place what was `found` among the images."""
    copies = [place for pair in pairs for place in pair]
    values = {
        "found": found,
        "name": name,
        "shown": AUDITED_SHOWN,
        "suspects": zip(found["suspects"], map(picture_of, suspects[:AUDITED_SHOWN]), strict=False),
        "copies": list(map(picture_of, copies[:AUDITED_SHOWN])),
    }
    return Page("audit.html", values)
