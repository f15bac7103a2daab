"""The pictures and tables that only a page shows. Its template calls these."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image

from acatool.config.time_limit import TimePlan
from acatool.console import clock, percent, warn
from acatool.data.images import Images
from acatool.draw import plots
from acatool.draw.cells import cells_graph, title_of
from acatool.draw.dot import picture
from acatool.draw.plots import Panel, Plot, Series
from acatool.draw.wirings import wirings_of_run, wirings_plot
from acatool.errors import UserError
from acatool.evaluation.comparison import Comparison
from acatool.evaluation.diagnosis import diagnosis_panels
from acatool.genotype.benchmark import landmarks, score_of
from acatool.genotype.model import Genotype
from acatool.genotype.native import from_dict
from acatool.genotype.wiring import WIRINGS_FILE
from acatool.plan.inspection import InspectedCell, Inspection, inspect
from acatool.plan.shape import Shape
from acatool.reports.page import Picture, Table
from acatool.store.files import Record

PAPER_PIXELS = 700  # A4, within its margins
THUMBNAIL_SIDE = 128
CURVES = {"skip_share": "Share of skips in the normal cell", "eigenvalue": "Dominant eigenvalue"}


def plotted(description: str, panels: Iterable[Panel]) -> list[Picture]:
    """Return a picture for each panel, so that they wrap on a narrow screen."""
    return [Picture(description, Plot([panel]).picture()) for panel in panels]


def learning(history: Sequence[Record]) -> list[Picture]:
    """Plot the loss and the accuracy over the epochs."""
    return plotted("A learning curve", plots.learning_curves(history))


def search_curve(history: Sequence[Record], figure: str) -> list[Picture]:
    """Plot one of a search's `CURVES`, if it was measured."""
    values = {each["epoch"]: each[figure] for each in history if figure in each}
    if not values:
        return []
    panel = curve_panel(figure, {"": (list(values), list(values.values()))})
    return plotted("A curve over the epochs", [panel])


def curve_panel(figure: str, series: Series, colours: Mapping[str, str] | None = None) -> Panel:
    """Plot one of the `CURVES` for each search."""
    title, name = CURVES[figure], next(iter(series))
    if name and len(series) == 1:  # a lone line gets no legend
        title += f": {name}"
    if figure == "skip_share":
        return plots.lines(title, "epoch", series, y_label="share", colours=colours, limits=(0, 1))
    # The eigenvalues of a study's methods lie orders of magnitude apart.
    log = colours is not None and all(min(values) > 0 for _, values in series.values())
    return plots.lines(title, "epoch", series, y_label=figure, colours=colours, log=log)


def true_accuracy(record: Record) -> float | None:
    """Return NAS-Bench-201's accuracy on CIFAR-10 for the cell that an epoch left."""
    score = score_of(from_dict(record["genotype"]))
    return score.cifar10 if score else None


def truth_panel(series: Series) -> Panel:
    """Plot true accuracies over the epochs, among NAS-Bench-201's landmarks."""
    marks = dict(reversed(landmarks("cifar10").items()))
    return plots.true_accuracies("The cell's accuracy on CIFAR-10", series, marks)


def truth(history: Sequence[Record]) -> list[Picture]:
    """Plot a search's true accuracy, if NAS-Bench-201 has its cells."""
    accuracies = {each["epoch"]: true_accuracy(each) for each in history}
    known = {epoch: accuracy for epoch, accuracy in accuracies.items() if accuracy}
    if not known:
        return []
    panel = truth_panel({"this search": (list(known), list(known.values()))})
    return plotted("True accuracy over the epochs", [panel])


def ladder(result: Record) -> list[Picture]:
    """Plot the accuracy of each budget's file against its latency."""
    title, units = "Accuracy against latency", result.get("test_groups") or result["test_images"]
    points = [(each["latency_ms"], each["test_accuracy"]) for each in result["ladder"]]
    return plotted(title, [plots.trade_off(title, {"delivered": points}, None, units, joined=True)])


def gains(title: str, comparisons: Mapping[str, Comparison | None]) -> list[Picture]:
    """Plot the differences that have an interval."""
    gaps = {
        name: (each.difference, each.interval)
        for name, each in comparisons.items()
        if each and each.interval
    }
    if not gaps:
        return []
    return [Picture("Each gain, and its interval", plots.differences(title, gaps).picture())]


def confusion(result: Record) -> list[Picture]:
    """Plot the confusion matrix, which a test of very many classes lacks."""
    if not result["confusion"]:
        return []
    names = [each["name"] for each in result["classes"]]
    plot = plots.confusion_plot(names, result["confusion"])
    return [Picture("The confusion matrix", plot.picture(), wide=len(names) > 6)]


def calibration(result: Record) -> list[Picture]:
    """Plot the reliability diagram."""
    panel = plots.reliability(result["reliability"], result["calibration_error"])
    return plotted("Reliability", [panel])


def diagnosis(found: Record) -> list[Picture]:
    """Plot NSA's batch-norm gap, its ensemble, and then any unseen architectures."""
    return plotted("A plot of the diagnosis", diagnosis_panels(found))


def wirings(folder: Path) -> list[Picture]:
    """Draw the first architectures of an NSA run, or nothing for another."""
    found = wirings_of_run(folder) if (folder / WIRINGS_FILE).exists() else []
    return [Picture(f"The wiring of {one.title}", wirings_plot([one]).picture()) for one in found]


def thumbnails(images: Images, places: Sequence[int]) -> list[bytes]:
    """Return a small PNG of each image. Of one that is not in colour, the first channel shows."""
    if not places:
        return []
    (stored,) = images.fetch([torch.tensor(places)])
    files = []
    for pixels in images.pixels(stored):
        planes = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
        values = (255 * planes.clamp(0, 1)).round().byte().permute(1, 2, 0)
        image, file = Image.fromarray(values.contiguous().numpy()), io.BytesIO()
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.save(file, "PNG")
        files.append(file.getvalue())
    return files


def inspected(genotype: Genotype, shape: Shape) -> Inspection:
    """Return the widths and the costs of a genotype's net."""
    return inspect(genotype, **shape.to_dict())


def _drawn(genotypes: Sequence[Genotype], kind: str, shape: Shape | None) -> list[Picture]:
    """A cell that is too long for a sheet of paper runs down the page, if that is narrower."""

    def draw(upright: bool) -> list[Picture]:
        look = {"strengths": True, "upright": upright}
        graphs = (cells_graph(each, [kind], shape=shape, **look) for each in genotypes)
        return [Picture("A diagram of the cell", picture(one, "svg"), wide=True) for one in graphs]

    def width(pictures: Sequence[Picture]) -> int:
        return max(each.least_width for each in pictures)

    lying = draw(upright=False)
    return lying if width(lying) <= PAPER_PIXELS else min(lying, draw(upright=True), key=width)


def diagrams(genotypes: Sequence[Genotype], shape: Shape | None = None) -> list[list[Picture]]:
    """Draw each genotype's cells; with a `shape`, only the kinds that its net has."""
    kinds = list(genotypes[-1].used_cells)
    if shape:
        cells = inspected(genotypes[-1], shape).cells
        kinds = [kind for kind in kinds if cells[kind].channels]
    try:
        by_kind = [_drawn(genotypes, kind, shape) for kind in kinds]
    except UserError as error:  # as without graphviz. The tables still name every edge.
        warn(f"the report has no diagram: {error}")
        by_kind = []
    return [[each[place] for each in by_kind] for place in range(len(genotypes))]


def _allocation_table(kind: str, cell: InspectedCell, genotype: Genotype) -> Table:
    rows = [
        [
            f"{genotype.shown(edge.source)} → {genotype.shown(edge.state)}",
            edge.op,
            "" if edge.strength is None else f"{edge.strength:.3f}",
            *map("{} + {}".format, edge.op_channels, edge.skip_channels),
        ]
        for edge in cell.edges
    ]
    headers = ["edge", "operation", ">share" if genotype.allocation == "direct" else ">strength"]
    headers += [f">of {width}" for width in cell.channels]
    caption = f"{title_of(kind, genotype)}: channels for the operation + the skip"
    return Table(caption, headers, rows)


def network_tables(genotype: Genotype, found: Inspection) -> list[Table]:
    """List the channels of each kind of cell that the net has, and the cost of each stage."""
    cells = {kind: cell for kind, cell in found.cells.items() if cell.channels}
    tables = [_allocation_table(kind, cell, genotype) for kind, cell in cells.items()]
    if not found.stages:  # it has an operation that is not registered
        return tables
    rows = [
        [one.kind, str(one.cells or ""), str(one.output), f"{one.parameters:,}", f"{one.macs:,}"]
        for one in found.stages
    ]
    rows.append(["total", "", "", f"{found.parameters:,}", f"{found.macs:,}"])
    headers = ["stage", ">cells", ">output", ">parameters", ">multiply-adds"]
    return [*tables, Table("Cost for one image, without the auxiliary head", headers, rows)]


def classes_table(result: Record) -> Table:
    """List each class's recall and precision."""
    rows = [
        [each["name"], f"{each['images']:,}", percent(each["recall"]), percent(each["precision"])]
        for each in result["classes"]
    ]
    return Table("Each class", ["class", ">images", ">recall", ">precision"], rows)


def plan_table(plan: TimePlan) -> Table:
    """List the steps that a time limit was divided into."""
    rows = [[clock(seconds), work] for seconds, work in plan.steps()]
    return Table("The plan", [">time", "for"], rows)
