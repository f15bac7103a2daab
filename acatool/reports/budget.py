"""A budgeted run's sections: which network was delivered, and all that were tried."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from acatool.budgeted.deliver import LADDER
from acatool.budgeted.race import SEARCHED, Candidate, read_candidates
from acatool.console import clock, percent
from acatool.draw.page import Section, Table
from acatool.draw.plots import Panel, trade_off
from acatool.genotype.sources import RESIDUAL
from acatool.models.comparison import compare_on_images
from acatool.reports.parts import plotted
from acatool.runs.files import CANDIDATES_FILE, ONNX_FILE, Record, read_result, read_test
from acatool.runs.migration import read_run
from acatool.runs.timetable import read_plan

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
        yield trade_off(
            f"Validation, after a training of {_epochs(epochs)}", _grouped(points), most_ms, images
        )


def _epochs(count: int) -> str:
    return f"{count} epoch" + ("" if count == 1 else "s")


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
    candidates = list(filter(None, read_candidates(folder).values()))
    if not candidates:
        return []
    lengths = sorted({one.epochs for each in candidates for one in each.rungs})
    headers = ["network", ">cells", ">channels", ">stem", ">parameters", ">ms"]
    headers += [f">accuracy and loss, {_epochs(epochs)}" for epochs in lengths]
    images = read_result(folder, CANDIDATES_FILE)["validation_images"]
    text = (
        "Each was made as wide as the budget allows, trained briefly from scratch, and scored on "
        f"{images:,} validation images. Those with the lowest loss went on to a longer training."
    )
    budget = read_run(folder).budget
    most_ms = budget.limits.get("latency_ms") if budget else None
    pictures = plotted("Accuracy against latency", _rungs(candidates, lengths, most_ms, images))
    table = Table(
        "In the order of their entry", headers, [_row(each, lengths) for each in candidates]
    )
    return [Section("All candidates", text, pictures, [table])]


def _units(result: Record) -> int:
    """Of the test, that were drawn independently."""
    return int(result.get("test_groups") or result["test_images"])


def _verdict(folder: Path, result: Record) -> str:
    images, pair = result["test_images"], (result["searched"], result["baselines"][0])
    if not all(each["folder"] for each in pair):
        return "Only the chosen one was trained in full. --compare trains the other too."
    searched, residual = (
        read_test(folder / each["folder"], each["test_accuracy"], images) for each in pair
    )
    comparison = compare_on_images(searched, residual)
    gap, is_noise = comparison.difference, comparison.verdict == "within noise"
    return (
        "Then they were trained in the same way. "
        f"On {images:,} {result['test_split']} images the searched net is {100 * abs(gap):.1f} "
        f"points {'above' if gap >= 0 else 'below'} the residual one, which is "
        f"{'within' if is_noise else 'beyond'} the noise of so many images. Seeds differ too."
    )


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
    headers = ["network", ">validation, short training", ">test", ">ms", ">parameters"]
    points = [
        (each["name"], each["latency_ms"], each["test_accuracy"])
        for each in finalists
        if each["folder"]
    ]
    most_ms, images = result["budget"].get("max_latency"), _units(result)
    panel = trade_off("Test, after the whole training", _grouped(points), most_ms, images)
    text = "The choice was made on validation images. "
    text += _verdict(folder, result)
    pictures = plotted("Accuracy against latency", [panel])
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
