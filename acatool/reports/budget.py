"""A budgeted run's sections: which network was delivered, and all that were tried."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from acatool.budget.deliver import LADDER
from acatool.budget.race import SEARCHED, Candidate, read_candidates
from acatool.console import clock, percent, plural
from acatool.draw.page import Picture, Section, Table
from acatool.draw.plots import Panel, differences, trade_off
from acatool.evaluation.comparison import Comparison, compare_on_images
from acatool.genotype.sources import RESIDUAL
from acatool.reports.parts import plotted
from acatool.store.files import CANDIDATES_FILE, ONNX_FILE, Record, read_result, read_test
from acatool.store.migration import read_run
from acatool.store.timetable import read_plan

GROUPS = (SEARCHED, RESIDUAL, "random")

Points = dict[str, list[tuple[float, float]]]


def _grouped(points: Sequence[tuple[str, float | None, float]]) -> Points:
    """From each network's family, latency and accuracy."""
    return {
        group: [(ms or 0, accuracy) for family, ms, accuracy in points if family.startswith(group)]
        for group in GROUPS
    }


def _rungs(
    candidates: Sequence[Candidate], lengths: Sequence[int], most_ms: float | None, images: int
) -> Iterator[Panel]:
    for epochs in lengths:
        points = [
            (each.family, each.footprint.latency_ms, one.accuracy)
            for each in candidates
            for one in each.rungs
            if one.epochs == epochs
        ]
        title = f"Validation, after {plural(epochs, 'epoch')}"
        yield trade_off(title, _grouped(points), most_ms, images)


def _row(candidate: Candidate, lengths: Sequence[int]) -> list[str]:
    shape, scores = candidate.shape, {one.epochs: one for one in candidate.rungs}
    results = (
        f"{percent(scores[epochs].accuracy)}, {scores[epochs].loss or float('nan'):.3f}"
        if epochs in scores
        else ""
        for epochs in lengths
    )
    sizes = (shape.cells, shape.channels, shape.stem or "", f"{candidate.footprint.parameters:,}")
    return [candidate.name, *map(str, sizes), f"{candidate.footprint.latency_ms:.3g}", *results]


def candidates_sections(folder: Path) -> list[Section]:
    """Of a search's folder."""
    entered = read_candidates(folder)
    candidates = list(filter(None, entered.values()))
    if not candidates:
        return []
    stored = read_result(folder, CANDIDATES_FILE)
    images, outcomes = stored["validation_images"], stored.get("outcomes", {})
    lengths = sorted({one.epochs for each in candidates for one in each.rungs})
    headers = ["network", ">cells", ">channels", ">stem", ">parameters", ">ms in the race"]
    headers += [f">accuracy and loss, {plural(epochs, 'epoch')}" for epochs in lengths]
    rows = [
        [*_row(each, lengths), outcomes.get(name, "")]
        if each
        else [name, *[""] * (len(headers) - 1), "did not fit the budget"]
        for name, each in entered.items()
    ]
    text = (
        "Each was made as wide as the budget allows, trained briefly from scratch, and scored on "
        f"{images:,} validation images."
    )
    budget = read_run(folder).budget
    most_ms = budget.limits.get("latency_ms") if budget else None
    pictures = plotted("Accuracy against latency", _rungs(candidates, lengths, most_ms, images))
    table = Table("In the order of their entry", [*headers, "outcome"], rows)
    return [Section("All candidates", text, pictures, [table], folded=True)]


def _units(result: Record) -> int:
    """Of the test, that were drawn independently."""
    return int(result.get("test_groups") or result["test_images"])


def search_gain(folder: Path, result: Record) -> Comparison | None:
    """The searched net against the residual one, if both were trained in full."""
    pair = result["searched"], result["baselines"][0]
    if not all(each["folder"] for each in pair):
        return None
    searched, residual = (
        read_test(folder / each["folder"], each["test_accuracy"], result["test_images"])
        for each in pair
    )
    return compare_on_images(searched, residual)


def finalists_sections(folder: Path) -> list[Section]:
    result = read_result(folder)
    if not result.get("searched"):
        return []
    finalists = [result["searched"], *result["baselines"]]
    rows = [
        [
            each["name"] + (" (delivered)" if each["name"] == result["chosen"] else ""),
            percent(each["validation_accuracy"]),
            percent(each["test_accuracy"]),
            f"{each['latency_ms']:.3g}",
            f"{each['parameters']:,}",
        ]
        for each in finalists
    ]
    headers = ["network", ">validation, short training", ">test", ">ms in the race", ">parameters"]
    text, pictures = "The choice was made on validation images, after a short training. ", []
    if (gain := search_gain(folder, result)) and gain.interval:
        text += (
            "Then the finalists were trained in the same way, and tested. The interval counts "
            "the luck of the test images, and not that of the seed."
        )
        plot = differences("Above the residual net", {SEARCHED: (gain.difference, gain.interval)})
        pictures = [Picture("The searched net's gain, and its interval", plot.picture())]
    else:
        text += "--compare trains both the searched and the residual net in full."
    return [Section("Did the search pay?", text, pictures, [Table("The finalists", headers, rows)])]


def budget_warnings(result: Record) -> list[str]:
    if result.get("within_budget", True):
        return []
    return ["A delivered file missed its budget when it was measured."]


def ladder_sections(result: Record) -> list[Section]:
    ladder = result.get("ladder")
    if not ladder:
        return []
    rows = [
        [
            f"{each['budget']:g}",
            f"{each['latency_ms']:.3g}" + ("" if each["within_budget"] else " (missed)"),
            "{:.3g} to {:.3g}".format(*each["latency_range_ms"]),
            percent(each["test_accuracy"]),
            f"{LADDER}/{Path(each['path']).parent.name}/{ONNX_FILE}"
            if each is not ladder[-1]
            else ONNX_FILE,
        ]
        for each in ladder
    ]
    headers = [">budget, ms", ">ms", ">nine in ten timings", ">accuracy", "file"]
    points = [(each["latency_ms"], each["test_accuracy"]) for each in ladder]
    panel = trade_off(
        "Accuracy against latency", {"delivered": points}, None, _units(result), joined=True
    )
    text = "Each budget has a net of its own. The rest of this page is about the largest budget's."
    pictures = plotted("Accuracy against latency", [panel])
    return [Section("A file for each budget", text, pictures, [Table("The files", headers, rows)])]


def plan_sections(folder: Path) -> list[Section]:
    plan, _ = read_plan(folder)
    if plan is None:
        return []
    text = (
        f"The run was given {clock(plan.seconds)}. A training follows the clock, "
        "so its epochs may differ from the plan's."
    )
    table = Table(
        "The plan", [">time", "for"], [[clock(seconds), work] for seconds, work in plan.steps()]
    )
    return [Section("How the time was spent", " ".join([text, *plan.reasons]), tables=[table])]
