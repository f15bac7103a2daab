"""The page of any run's folder, and that of an audit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from acatool.config.merge import parse_options
from acatool.config.options import DataOptions
from acatool.data.images import Images
from acatool.deploy.evaluate import score_test
from acatool.deploy.predictors import open_predictor
from acatool.errors import UserError
from acatool.evaluation.by_class import mistakes
from acatool.evaluation.diagnosis import DIAGNOSIS_FILE
from acatool.files import PathLike, write_atomically
from acatool.genotype.benchmark import DATA_SETS
from acatool.genotype.native import to_json
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.genotype.stored import SETTINGS_FILE
from acatool.reports import figures, strengths, study
from acatool.reports.page import Page
from acatool.reports.summary import Summary, read_summary
from acatool.search.progressive import RETURNED_TO
from acatool.store.files import DESIGN_FILE, REPORT_FILE, Record, read_result
from acatool.store.opening import ModelOptions
from acatool.store.reopen import open_test
from acatool.store.timetable import read_plan

MISTAKES_SHOWN = 24
AUDITED_SHOWN = 96  # images in a section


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
    """The page holds the file that its command reads, since it may travel without its folder."""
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
    summary = read_summary(folder)
    plan, _ = read_plan(folder)
    values = {
        "run": summary,
        "plan": plan,
        "mistakes": _mistakes(summary, given) if thumbnails else {},
        "diagnosis": read_result(folder, DIAGNOSIS_FILE),
        "inputs": _inputs(summary),
        "data_sets": DATA_SETS,
        "returned_to": RETURNED_TO,
        "figures": figures,
        "strengths": strengths,
        "study": study,
    }
    template = "study.html" if summary.kind == "study" else "run.html"
    return write_atomically(file, Page(template, values).html())


def audit_page(
    found: Record,
    name: str,
    images: Images,
    suspects: Sequence[int],
    pairs: Sequence[tuple[int, int]],
) -> Page:
    """Return an audit's page. `suspects` and `pairs` place what was `found` among the images."""
    doubted = figures.thumbnails(images, suspects[:AUDITED_SHOWN])
    copies = [place for pair in pairs for place in pair]
    values = {
        "found": found,
        "name": name,
        "shown": AUDITED_SHOWN,
        "suspects": zip(found["suspects"], doubted, strict=False),
        "copies": figures.thumbnails(images, copies[:AUDITED_SHOWN]),
    }
    return Page("audit.html", values)
