"""A budgeted run's sections: which network was handed over, and all that were tried."""

from collections.abc import Iterator, Sequence
from math import sqrt
from pathlib import Path

from acatool.console import percent
from acatool.draw.page import Section, Table
from acatool.draw.plots import Panel, trade_off
from acatool.genotype.sources import RESIDUAL
from acatool.genotype.stored import read_settings
from acatool.reports.parts import plotted
from acatool.search.race import SEARCHED, Entrant, read_entrants
from acatool.training.runs import CANDIDATES_FILE, Record, read_result

GROUPS = (SEARCHED, RESIDUAL, "random")

Points = dict[str, list[tuple[float, float]]]


def _grouped(points: Sequence[tuple[str, float | None, float]]) -> Points:
    """From each network's family, latency and accuracy."""
    return {
        group: [(ms or 0, accuracy) for family, ms, accuracy in points if family.startswith(group)]
        for group in GROUPS
    }


def _rounds(
    entrants: Sequence[Entrant], lengths: Sequence[int], most_ms: float | None, images: int
) -> Iterator[Panel]:
    for epochs in lengths:
        points = [
            (each.family, each.footprint.latency_ms, one.accuracy)
            for each in entrants
            for one in each.rounds
            if one.epochs == epochs
        ]
        yield trade_off(
            f"Validation, after a training of {_epochs(epochs)}", _grouped(points), most_ms, images
        )


def _epochs(count: int) -> str:
    return f"{count} epoch" + ("" if count == 1 else "s")


def _row(entrant: Entrant, lengths: Sequence[int]) -> list[str]:
    shape, scores = entrant.shape, {one.epochs: one for one in entrant.rounds}
    results = (
        f"{percent(scores[epochs].accuracy)}, {scores[epochs].loss or float('nan'):.3f}"
        if epochs in scores
        else ""
        for epochs in lengths
    )
    sizes = (shape.cells, shape.channels, shape.stem or "", f"{entrant.footprint.parameters:,}")
    return [entrant.name, *map(str, sizes), f"{entrant.footprint.latency_ms:.3g}", *results]


def candidates_sections(folder: Path) -> list[Section]:
    """Of a search's folder."""
    entrants = list(filter(None, read_entrants(folder).values()))
    if not entrants:
        return []
    lengths = sorted({one.epochs for each in entrants for one in each.rounds})
    headers = ["network", ">cells", ">channels", ">stem", ">parameters", ">ms"]
    headers += [f">accuracy and loss, {_epochs(epochs)}" for epochs in lengths]
    images = read_result(folder, CANDIDATES_FILE)["validation_images"]
    text = (
        "Each was made as wide as the budget allows, trained briefly from scratch, and scored on "
        f"{images:,} validation images. Those with the lowest loss went on to a longer training."
    )
    most_ms = read_settings(folder)["budget"].get("max_latency")
    pictures = plotted("Accuracy against latency", _rounds(entrants, lengths, most_ms, images))
    table = Table(
        "In the order of their entry", headers, [_row(each, lengths) for each in entrants]
    )
    return [Section("All candidates", text, pictures, [table])]


def _verdict(result: Record) -> str:
    """The noise is that of two independent tests of this size, which errs on the careful side."""
    searched, images = result["searched"]["test_accuracy"], result["test_images"]
    residual = result["baselines"][0]["test_accuracy"]
    noise = 1.96 * sqrt((searched * (1 - searched) + residual * (1 - residual)) / images)
    gap = searched - residual
    return (
        f"On {images:,} {result['test_split']} images the searched net is {100 * abs(gap):.1f} "
        f"points {'above' if gap >= 0 else 'below'} the residual one, which is "
        f"{'beyond' if abs(gap) > noise else 'within'} the noise of so many images."
    )


def finalists_sections(result: Record) -> list[Section]:
    if "chosen" not in result:
        return []
    finalists = [result["searched"], *result["baselines"]]
    rows = [
        [
            each["name"] + (" (handed over)" if each["name"] == result["chosen"] else ""),
            percent(each["validation_accuracy"]),
            percent(each["test_accuracy"]),
            f"{each['latency_ms']:.3g}",
            f"{each['parameters']:,}",
        ]
        for each in finalists
    ]
    headers = ["network", ">validation, short training", ">test", ">ms", ">parameters"]
    points = [(each["name"], each["latency_ms"], each["test_accuracy"]) for each in finalists]
    most_ms, images = result["budget"].get("max_latency"), result["test_images"]
    panel = trade_off("Test, after the whole training", _grouped(points), most_ms, images)
    text = "The choice was made on validation images. Then all were trained in the same way. "
    text += _verdict(result)
    if not result["within_budget"]:
        text += " Warning: the final file missed the budget when it was measured."
    pictures = plotted("Accuracy against latency", [panel])
    return [Section("Did the search pay?", text, pictures, [Table("The finalists", headers, rows)])]
