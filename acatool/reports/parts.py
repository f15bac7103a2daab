"""What the sections of every kind of report are made of."""

from collections.abc import Iterable, Sequence
from typing import Any

from acatool.console import warn
from acatool.draw.cells import cells_graph
from acatool.draw.dot import picture
from acatool.draw.page import PAPER_PIXELS, Picture, Section
from acatool.draw.plots import Panel, Plot, learning_curves
from acatool.errors import UserError
from acatool.genotype.model import Genotype
from acatool.plan.shape import Shape
from acatool.runs.files import Record
from acatool.settings.recipe import Recipe, SupervisedRecipe


def explain_cells(genotype: Genotype) -> str:
    """How to read its diagram."""
    parts = ["A node sums its edges."]
    if genotype.has_strengths and genotype.allocation == "direct":
        parts.append("A number in bold is the share of the channels that an operation was allowed.")
    elif genotype.has_strengths:
        parts.append("A number in bold is an operation's strength: its weight in the search.")
    if genotype.allocation != "none":
        parts.append("An operation may get only some channels, and a skip refills the rest.")
    return " ".join(parts)


def plotted(description: str, panels: Iterable[Panel]) -> list[Picture]:
    """A picture for each panel, so that they wrap on a narrow screen."""
    return [Picture(description, Plot([panel]).picture()) for panel in panels]


def _drawn(genotype: Genotype, kinds: Sequence[str], **look: Any) -> Picture:
    graph = cells_graph(genotype, kinds, strengths=True, **look)
    return Picture("A diagram of the genotype", picture(graph, "svg"), wide=True)


def diagrams(
    genotypes: Sequence[Genotype], kinds: Sequence[str] = (), shape: Shape | None = None
) -> list[list[Picture]]:
    """Cells that are too long for a sheet of paper run down the page, one after the other.

    Where no diagram can be drawn, as without graphviz, the tables still name every edge.
    """
    kinds = kinds or list(genotypes[-1].used_cells)
    try:
        lying = [_drawn(each, kinds, shape=shape) for each in genotypes]
        if max(each.least_width for each in lying) <= PAPER_PIXELS:
            return [[each] for each in lying]
        return [
            [_drawn(each, [kind], shape=shape, upright=True) for kind in kinds]
            for each in genotypes
        ]
    except UserError as error:
        warn(f"the report has no diagram: {error}")
        return [[] for _ in genotypes]


def _augments(recipe: Recipe) -> bool:
    blanks = isinstance(recipe, SupervisedRecipe) and recipe.cutout
    moves = recipe.crop_padding or recipe.flip or recipe.resized_crop or recipe.warp
    return bool(moves or recipe.jitter or blanks)


def learning(title: str, history: Sequence[Record], recipe: Recipe | None) -> list[Section]:
    if not history:
        return []
    text = "Means over each epoch, while the weights changed, so they do not compare with a test."
    if recipe and _augments(recipe):
        text += " The images are augmented."
    pictures = plotted("A learning curve", learning_curves(history))
    return [Section(title, text, pictures, folded=True)]
