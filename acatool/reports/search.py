"""A search's sections: its cells epoch by epoch, and its strengths over time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from acatool.config.search import SearchRecipe
from acatool.draw.cells import colours_for, title_of
from acatool.draw.page import Heat, Section, Table
from acatool.draw.plots import Panel, lines
from acatool.genotype.model import Genotype
from acatool.genotype.native import from_dict
from acatool.genotype.spaces import links
from acatool.reports.benchmark import truth_sections
from acatool.reports.parts import diagrams, learning, plotted
from acatool.search.progressive import RETURNED_TO
from acatool.store.files import Record

MAX_FRAMES = 60
Place = tuple[int, int, str]  # source, state and operation


def strengths_in(record: Record, kind: str) -> dict[Place, float]:
    """The states are numbered as people see them."""
    genotype = from_dict(record["genotype"])
    own = links(len(genotype.normal.nodes), first=int(genotype.is_nb201))
    edges = [(genotype.shown(source), genotype.shown(state)) for source, state in own]
    rows = zip(edges, record["operations"][kind], record["strengths"][kind], strict=True)
    return {
        (*edge, op): strength
        for edge, ops, row in rows
        for op, strength in zip(ops, row, strict=True)
    }


def _kept(genotype: Genotype, kind: str) -> list[Place]:
    edges, shown = genotype.cells[kind].edges(), genotype.shown
    return [(shown(edge.source), shown(state), edge.op) for state, edge in edges]


def _heat_map(record: Record, kind: str, kept: Sequence[Place], highest: float) -> Table:
    strengths = strengths_in(record, kind)
    ops = dict.fromkeys(op for _, _, op in strengths)

    def shaded(candidate: Place) -> Heat | str:
        if (value := strengths.get(candidate)) is None:
            return ""
        return Heat(f"{value:.3f}", value / highest, candidate in kept)

    rows = [
        [f"{source} → {state}", *(shaded((source, state, op)) for op in ops)]
        for source, state in dict.fromkeys(candidate[:2] for candidate in strengths)
    ]
    title = title_of(kind, from_dict(record["genotype"]))
    return Table(title, ["edge", *(f">{op}" for op in ops)], rows)


def _frames(history: Sequence[Record], epochs: int) -> Iterator[Section]:
    stride = -(-len(history) // MAX_FRAMES)
    shown = history[::-stride][::-1]  # counted back, so that the last epoch is among them
    genotypes = [from_dict(record["genotype"]) for record in shown]
    kinds = list(history[-1]["strengths"])
    highest = max(max(strengths_in(each, kind).values()) for each in shown for kind in kinds)
    for record, genotype, pictures in zip(shown, genotypes, diagrams(genotypes), strict=True):
        maps = [_heat_map(record, kind, _kept(genotype, kind), highest) for kind in kinds]
        yield Section(f"Epoch {record['epoch']} of {epochs}", "", pictures, maps)


def strength_curves(history: Sequence[Record], kind: str) -> Iterator[Panel]:
    """A candidate's line ends where a progressive search drops it."""
    last = from_dict(history[-1]["genotype"])
    kept, cell = _kept(last, kind), title_of(kind, last)
    by_edge: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    by_operation: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in history:
        for (source, state, op), strength in strengths_in(record, kind).items():
            by_operation[op][record["epoch"]].append(strength)
            if (source, state, op) in kept:
                by_edge[f"{source} → {state} {op}"][record["epoch"]].append(strength)
    for title, groups in (("the kept edges", by_edge), ("each operation's mean", by_operation)):
        series = {name: (list(at), list(map(fmean, at.values()))) for name, at in groups.items()}
        colours = colours_for(by_operation.keys())
        yield lines(f"{cell}: {title}", "epoch", series, y_label="strength", colours=colours)


def _eigenvalues(history: Sequence[Record]) -> list[Section]:
    measured = [each for each in history if "eigenvalue" in each]
    if not measured:
        return []
    curve = [each["epoch"] for each in measured], [each["eigenvalue"] for each in measured]
    text = (
        "The largest eigenvalue of the validation loss's Hessian in α, on one batch each time. "
        "RobustDARTS found that it grows as a search collapses."
    )
    if earlier := history[-1].get(RETURNED_TO):
        text += f" Here it grew fast, so the search stopped with the genotype of epoch {earlier}."
    pictures = plotted(
        "A curve over the epochs",
        [lines("Dominant eigenvalue", "epoch", {"": curve}, y_label="eigenvalue")],
    )
    return [Section("The warning sign", text, pictures)]


def search_sections(history: Sequence[Record], recipe: SearchRecipe, raced: bool) -> list[Section]:
    kept = "The framed ones are each epoch's cell."
    if raced:
        kept += " The last was only one proposal in the race, and need not be in the chosen net."
    skips = [each["epoch"] for each in history], [each["skip_share"] for each in history]
    share = lines(
        "Share of skips in the normal cell", "epoch", {"": skips}, y_label="share", limits=(0, 1)
    )
    curves = [
        panel for kind in history[-1]["strengths"] for panel in strength_curves(history, kind)
    ]
    return [
        *truth_sections(history),
        Section(
            "The search, epoch by epoch",
            "The cells as each epoch left them, and below them the strength of every candidate. "
            + kept,
            frames=list(_frames(history, recipe.all_epochs)),
            folded=raced,
        ),
        Section(
            "Strengths",
            "The method's mix at the end of each epoch, in which α learnt from "
            f"{history[-1]['images']:,} images. Lines that stay together show no preference.",
            plotted("A curve over the epochs", [*curves, share]),
            folded=raced,
        ),
        *_eigenvalues(history),
        *learning("The super-net's learning", history, recipe),
    ]
