"""A search's strengths over its epochs, as a file for a paper."""

import csv
import io
from pathlib import Path

from acatool.draw.plots import KINDS, Plot
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically
from acatool.genotype.stored import require_expendable
from acatool.reports.search import strength_curves, strengths_in
from acatool.search.opening import search_folder
from acatool.store.files import Record, read_history


def _as_csv(history: list[Record]) -> str:
    """Every text in it is a checked name, which no spreadsheet takes for a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["epoch", "cell", "from", "to", "operation", "strength"])
    for record in history:
        for kind in record["strengths"]:
            for candidate, strength in strengths_in(record, kind).items():
                writer.writerow([record["epoch"], kind, *candidate, strength])
    return text.getvalue()


def strengths(run: PathLike, out: PathLike = "strengths.svg") -> Path:
    """Write a figure, or with the suffix .csv a row for each epoch and candidate."""
    kind = Path(out).suffix.lower().removeprefix(".")
    if kind not in (*KINDS, "csv"):
        raise UserError(
            f"cannot write strengths into {out}. End its name in .svg, .png, .pdf or .csv."
        )
    history = read_history(search_folder(run))
    if not history:
        raise UserError(f"the search in {run} has had no epoch, so it has no strengths over time.")
    require_expendable(out)
    if kind == "csv":
        return write_atomically(out, _as_csv(history))
    panels = [
        panel for cell in history[-1]["strengths"] for panel in strength_curves(history, cell)
    ]
    return Plot(panels, columns=2, inches=(4.2, 3.6)).write(out)
