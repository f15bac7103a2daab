"""The pictures and tables that pages are made of. The templates call these."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from PIL import Image

from acatool.console import warn
from acatool.data.images import Images
from acatool.draw import dot, plots
from acatool.draw.cells import cells_graph, title_of
from acatool.draw.plots import Panel, Plot, Series
from acatool.draw.tables import Table, listed
from acatool.errors import UserError
from acatool.genotype.benchmark import DATA_SETS, BenchmarkScore, score_of
from acatool.genotype.formats import from_dict
from acatool.genotype.model import Genotype
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.plan.benchmark import landmarks
from acatool.plan.inspection import InspectedCell
from acatool.plan.shape import Shape
from acatool.search.model import RECORDED
from acatool.store.files import Record

MOST_POINTS_ACROSS = 780  # of a diagram, whose smallest text is then still 8 pixels on A4
THUMBNAIL_SIDE = 128
TRUTH = "cifar10"  # the figure that is a cell's accuracy in NAS-Bench-201
CURVES = {
    "skip_share": "Skips among the normal cell's operations",
    "eigenvalue": "Dominant eigenvalue",
    TRUTH: "CIFAR-10 accuracy, % (stretched)",
}


@dataclass(frozen=True)
class Picture:
    """An SVG for an <img>, where it can run no script and its ids meet no others."""

    description: str
    svg: bytes
    wide: bool = False  # takes a whole row
    tall: bool = False  # then two stand side by side on paper
    for_phone: bytes | None = None  # a narrower drawing of the same


def csv_text(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    """Return CSV of numbers and checked names, which no spreadsheet takes for formulas."""
    text = io.StringIO()
    csv.writer(text).writerows([header, *lines])
    return text.getvalue()


def plotted(description: str, panels: Iterable[Panel]) -> list[Picture]:
    """Return a picture for each panel, so that they wrap on a narrow screen."""
    return [Picture(description, Plot([panel]).picture()) for panel in panels]


def curve_in(history: Sequence[Record], figure: str) -> dict[int, float]:
    """Return one of a search's `CURVES` by epoch, wherever it is known."""
    if figure != TRUTH:
        return {each["epoch"]: each[figure] for each in history if each.get(figure) is not None}
    scores = {each["epoch"]: score_of(from_dict(each["genotype"])) for each in history}
    return {epoch: score.cifar10 for epoch, score in scores.items() if score}


def curve_panel(figure: str, series: Series, colours: Mapping[str, str] | None = None) -> Panel:
    """Plot one of the `CURVES` for each search."""
    limits = (0, 1) if figure == "skip_share" else None
    marks = dict(reversed(landmarks(TRUTH).items())) if figure == TRUTH else None
    # The eigenvalues of a study's methods lie orders of magnitude apart.
    log = figure == "eigenvalue" and all(min(values) > 0 for _, values in series.values())
    title = CURVES[figure]
    return plots.lines(title, "epoch", series, colours=colours, limits=limits, log=log, marks=marks)


def search_curve(history: Sequence[Record], figure: str) -> list[Picture]:
    """Plot one of a search's `CURVES`, if it is known."""
    values = curve_in(history, figure)
    series = {"this search": (list(values), list(values.values()))}
    return plotted(CURVES[figure], [curve_panel(figure, series)]) if values else []


def logged_curves(history: Sequence[Record]) -> list[Picture]:
    """Plot each figure that a method has logged."""
    names = dict.fromkeys(name for record in history for name in record if name not in RECORDED)
    curves = {name: curve_in(history, name) for name in names}
    panels = (
        plots.lines(name, "epoch", {name: (list(curve), list(curve.values()))})
        for name, curve in curves.items()
    )
    return plotted("A logged figure over the epochs", panels)


def references_table(score: BenchmarkScore) -> Table:
    """List a cell's true accuracies above those that it should be held against."""
    own = {"this cell": {name: getattr(score, name) for name in DATA_SETS}}
    rows = [
        [name, *(f"{each[data_set]:.2f}" for data_set in DATA_SETS)]
        for name, each in (own | score.references).items()
    ]
    within = f" The random cell, the rule and the optimum keep within {score.budget}."
    caption = f"{score.source}, in per cent.{within if score.budget else ''}"
    return Table(caption, ["cell", *(f">{title}" for title in DATA_SETS.values())], rows)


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


def _points_across(svg: bytes) -> float:
    return float(re.findall(rb'<svg[^>]*? width="([\d.]+)pt"', svg)[0])


def _diagram(genotype: Genotype, kind: str, shape: Shape | None) -> Picture:
    graphs = (
        cells_graph(genotype, [kind], strengths=True, shape=shape, upright=upright)
        for upright in (False, True)
    )
    across, downwards = (dot.picture(graph, "svg") for graph in graphs)
    if _points_across(across) > MOST_POINTS_ACROSS:
        return Picture(title_of(kind, genotype), downwards, wide=True, tall=True)
    return Picture(title_of(kind, genotype), across, wide=True, for_phone=downwards)


def diagrams(genotype: Genotype, kinds: Iterable[str], shape: Shape | None = None) -> list[Picture]:
    """Draw these cells. They run downwards on a phone, or if they are too long for paper."""
    try:
        return [_diagram(genotype, kind, shape) for kind in kinds]
    except UserError as error:  # as without graphviz. The tables still name every edge.
        warn(f"the report has no diagram: {error}")
        return []


def allocation_table(kind: str, cell: InspectedCell, genotype: Genotype) -> Table:
    """List a cell's edges, with their channels at each of the cell's widths."""
    strength = ">share" if genotype.allocation == "direct" else ">strength"
    columns = {"edge": "{source} → {state}", "operation": "{op}", strength: "{strength:.3f}"}
    for stage, width in enumerate(cell.channels):
        columns[f">of {width}"] = f"{{op_channels[{stage}]}} + {{skip_channels[{stage}]}}"
    caption = f"{title_of(kind, genotype)}: channels for the operation + the skip"
    return listed(caption, cell.edges, columns)


def blocks_plot(net: BackboneArchitecture) -> Plot:
    """Draw the blocks of a backbone that are kept, and those that are cut off."""
    outputs, macs = zip(*((each.output, each.cost.macs) for each in net.all_blocks), strict=True)
    return plots.kept_blocks(net.name, outputs, macs, net.blocks)
