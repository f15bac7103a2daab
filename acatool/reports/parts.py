"""What the sections of every kind of report are made of."""

from collections.abc import Iterable, Sequence
from typing import Any

from acatool.console import warn
from acatool.draw.cells import cells_graph
from acatool.draw.dot import picture
from acatool.draw.page import Picture, Section
from acatool.draw.plots import Panel, Plot, learning_curves
from acatool.errors import UserError
from acatool.genotype.model import Genotype
from acatool.runs.files import Record

CELLS = (
    "The network stacks these two cells. Each may read the two cells before it, and a node sums "
    "its edges. A number in bold is an operation's strength, and a bar its share of the channels."
)


NB201_CELL = (
    "The network stacks this cell, between fixed residual reductions. A node sums its edges, and a "
    "number in bold is an operation's strength."
)


def plotted(description: str, panels: Iterable[Panel]) -> list[Picture]:
    """A picture for each panel, so that they wrap on a narrow screen."""
    return [Picture(description, Plot([panel]).picture()) for panel in panels]


def diagrams(genotypes: Sequence[Genotype], **look: Any) -> list[list[Picture]]:
    """Where no diagram can be drawn, as without graphviz, the tables still name every edge."""
    try:
        drawn = [picture(cells_graph(each, strengths=True, **look), "svg") for each in genotypes]
    except UserError as error:
        warn(f"the report has no diagram: {error}")
        return [[] for _ in genotypes]
    return [[Picture("The genotype's cells", svg, wide=True)] for svg in drawn]


def learning(title: str, history: Sequence[Record]) -> list[Section]:
    if not history:
        return []
    text = (
        f"Means over each epoch's {history[0]['images']:,} images, while the weights changed. "
        "The images are augmented, so these do not compare with a test."
    )
    return [Section(title, text, plotted("A learning curve", learning_curves(history)))]
