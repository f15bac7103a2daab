"""A search's strengths over its epochs: for its page, and as a file for a paper."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from statistics import fmean

from acatool.draw.cells import colours_for, title_of
from acatool.draw.plots import KINDS, Panel, Plot, lines
from acatool.draw.tables import Heat, Table
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically
from acatool.genotype.formats import from_dict
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.genotype.spaces import links
from acatool.genotype.stored import require_expendable
from acatool.reports.figures import csv_text, diagrams
from acatool.search.opening import search_folder
from acatool.store.files import Record, read_history

MAX_FRAMES = 60
Place = tuple[int, int, str]  # source, state and operation
Samples = dict[str, dict[int, list[float]]]  # by a line's name, and by epoch


def _strengths_in(record: Record, kind: str) -> dict[Place, float]:
    genotype = from_dict(record["genotype"])
    edges = links(len(genotype.normal.nodes), first=int(genotype.is_nb201))
    rows = zip(edges, record["operations"][kind], record["strengths"][kind], strict=True)
    return {
        (*edge, op): strength
        for edge, ops, row in rows
        for op, strength in zip(ops, row, strict=True)
    }


def _kept(genotype: Genotype, kind: str) -> list[Place]:
    return [(edge.source, state, edge.op) for state, edge in genotype.cells[kind].edges()]


def _heat_map(record: Record, kind: str, genotype: Genotype, highest: float) -> Table:
    kept = _kept(genotype, kind)
    heats = {
        place: Heat(f"{value:.3f}", value / highest, place in kept)
        for place, value in _strengths_in(record, kind).items()
    }
    ops = dict.fromkeys(op for _, _, op in heats)
    rows: list[list[str | Heat]] = [
        [f"{source} → {state}", *(heats.get((source, state, op), "") for op in ops)]
        for source, state in dict.fromkeys(place[:2] for place in heats)
    ]
    return Table(title_of(kind, genotype), ["edge", *(f">{op}" for op in ops)], rows)


def frames(history: Sequence[Record], result: Genotype | None) -> list[Record]:
    """Return a title, diagrams and heat maps for evenly spaced epochs, the last among them.

    A `result` that is not the last epoch's cell follows them, with that epoch's strengths.
    """
    stride = ceil(len(history) / MAX_FRAMES)
    shown = history[(len(history) - 1) % stride :: stride]
    genotypes = [from_dict(record["genotype"]) for record in shown]
    titles = [f"Epoch {record['epoch']} of {len(history)}" for record in shown]
    if result and result != genotypes[-1]:
        shown = [*shown, history[-1]]
        genotypes.append(result)
        titles.append("The genotype that was kept")
    kinds = list(history[-1]["strengths"])
    highest = max(max(_strengths_in(each, kind).values()) for each in shown for kind in kinds)
    found = []
    for record, genotype, title in zip(shown, genotypes, titles, strict=True):
        maps = [_heat_map(record, kind, genotype, highest) for kind in kinds]
        found.append(
            {"title": title, "pictures": diagrams(genotype, genotype.used_cells), "tables": maps}
        )
    return found


def curves(history: Sequence[Record], result: Genotype | None) -> list[Panel]:
    """Plot the strengths of the `result`'s edges, and each operation's mean, for each kind of cell.

    An unfinished search has kept nothing yet, so its strongest edges are plotted, under that name.
    """
    last, panels = result or from_dict(history[-1]["genotype"]), []
    edges = "the kept edges" if result else "the strongest so far"
    for kind in history[-1]["strengths"]:
        kept, cell = _kept(last, kind), title_of(kind, last)
        by_edge: Samples = defaultdict(lambda: defaultdict(list))
        by_operation: Samples = defaultdict(lambda: defaultdict(list))
        for record in history:
            for (source, state, op), strength in _strengths_in(record, kind).items():
                by_operation[op][record["epoch"]].append(strength)
                if (source, state, op) in kept:
                    by_edge[f"{source} → {state} {op}"][record["epoch"]].append(strength)
        colours = colours_for(by_operation.keys())
        for title, groups in ((edges, by_edge), ("each operation's mean", by_operation)):
            means = {name: (list(at), list(map(fmean, at.values()))) for name, at in groups.items()}
            panel = lines(f"{cell}: {title}", "epoch", means, y_label="strength", colours=colours)
            panels.append(panel)
    return panels


def strengths(run: PathLike, out: PathLike = "strengths.svg") -> Path:
    """Write a figure, or with the suffix .csv a row for each epoch and candidate."""
    suffix = Path(out).suffix.lower().removeprefix(".")
    if suffix not in (*KINDS, "csv"):
        raise UserError(f"cannot write {out}. End its name in .svg, .png, .pdf or .csv.")
    folder = search_folder(run)
    history = read_history(folder)
    if not history:
        raise UserError(f"the search in {run} has had no epoch, so it has no strengths over time.")
    require_expendable(out)
    if suffix != "csv":
        result = load(folder / GENOTYPE_FILE) if (folder / GENOTYPE_FILE).exists() else None
        return Plot(curves(history, result), columns=2, inches=(4.2, 3.6)).write(out)
    rows = [
        [record["epoch"], kind, *place, strength]
        for record in history
        for kind in record["strengths"]
        for place, strength in _strengths_in(record, kind).items()
    ]
    header = ["epoch", "cell", "from", "to", "operation", "strength"]
    return write_atomically(out, csv_text(header, rows))
