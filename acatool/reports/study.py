"""A study's stored rows as a table, a plot and a section."""

from collections.abc import Sequence

from acatool.console import clock
from acatool.draw.page import Picture, Section, Table
from acatool.draw.plots import Plot, spreads
from acatool.training.runs import Record

AXES = {"space": "{}", "depth": "{} cells", "search_epochs": "{} epochs", "allocation": "{}"}
NOISE = (
    "A difference is within noise where Welch's t-test gives p ≥ 0.05. With few seeds that "
    "does not show the two to be equal, and no correction is made for comparing many rows."
)


def _names(rows: Sequence[Record]) -> list[str]:
    """The method, and whatever else differs among the rows."""
    varied = [axis for axis in AXES if len({row[axis] for row in rows} - {None}) > 1]
    if len({row["nodes"] for row in rows}) > 1:
        varied.append("nodes")
    forms = AXES | {"nodes": "{} nodes"}
    return [
        ", ".join([row["method"], *(forms[axis].format(row[axis]) for axis in varied if row[axis])])
        for row in rows
    ]


def _verdict(comparison: Record | None) -> str:
    return f"{100 * comparison['difference']:+.2f} {comparison['verdict']}" if comparison else ""


def study_table(rows: Sequence[Record]) -> Table:
    headers = ["", ">seeds", ">accuracy %", ">parameters", ">multiply-adds", ">skips", ">search"]
    lines = [
        [
            name,
            str(len(row["seeds"])),
            f"{100 * row['accuracy']:.2f}"
            + ("" if row["deviation"] is None else f" ± {100 * row['deviation']:.2f}"),
            f"{row['parameters']:,.0f}",
            f"{row['macs']:,.0f}",
            f"{row['skip_share']:.0%}",
            clock(row["search_seconds"]) if row["search_epochs"] else "",
            _verdict(row["against_random"]),
            _verdict(row["against_best"]) or "the best",
        ]
        for name, row in zip(_names(rows), rows, strict=True)
    ]
    return Table("Means over the seeds", [*headers, "against random", "against the best"], lines)


def study_plot(rows: Sequence[Record]) -> Plot:
    percents = ([100 * each for each in row["accuracies"]] for row in rows)
    samples = dict(zip(_names(rows), percents, strict=True))
    panel = spreads("Each seed, and the mean ± deviation", "test accuracy, %", samples)
    return Plot([panel], inches=(6.5, 1 + 0.32 * len(rows)))


def study_sections(result: Record) -> list[Section]:
    sections = []
    if rows := result.get("rows"):
        picture = Picture("The accuracy of every trial", study_plot(rows).picture(), wide=True)
        sections.append(Section("Results", NOISE, [picture], [study_table(rows)]))
    if failures := result.get("failures"):
        table = Table(
            "Resuming the study tries them again", ["trial", "cause"], [*failures.items()]
        )
        sections.append(Section("Failed trials", tables=[table]))
    return sections
