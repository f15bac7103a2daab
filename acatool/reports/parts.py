"""What the sections of every kind of report are made of."""

from collections.abc import Iterable, Sequence

from acatool.config.recipe import Recipe, SupervisedRecipe
from acatool.console import warn
from acatool.draw.cells import cells_graph
from acatool.draw.dot import picture
from acatool.draw.page import PAPER_PIXELS, Picture, Section
from acatool.draw.plots import Panel, Plot, learning_curves
from acatool.errors import UserError
from acatool.genotype.model import Genotype
from acatool.plan.inspection import inspect
from acatool.plan.shape import Shape
from acatool.store.files import Record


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
    """With a `shape`, only of the kinds of cell that its net has.

    Where no diagram can be drawn, as without graphviz, the tables still name every edge.
    """
    kinds = list(genotypes[-1].used_cells)
    if shape:
        cells = inspect(genotypes[-1], **shape.to_dict()).cells
        kinds = [kind for kind in kinds if cells[kind].channels]
    try:
        by_kind = [_drawn(genotypes, kind, shape) for kind in kinds]
        return [[each[place] for each in by_kind] for place in range(len(genotypes))]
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
