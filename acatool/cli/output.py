"""Results on standard output: as JSON for programs, or as lines and tables for people."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from acatool import ranks
from acatool.console import kept_warnings, percent, printable, say
from acatool.files import as_json
from acatool.genotype.formats import to_dict
from acatool.genotype.model import Edge, Genotype
from acatool.plan.benchmark import standing_of
from acatool.plugins import PLUGIN_FILES

if TYPE_CHECKING:
    from acatool.evaluation.results import ClassResult

MISSED_LIMIT = 3  # the exit status
MAX_CLASSES_SHOWN = 25
LADDER_LINE = "For {budget:g} ms: {file} takes {latency_ms:.3g} ms, and scores {test_accuracy:.1%}."
FILES_TO_OPEN = {
    "Genotype": "genotype.json",
    "To train": "chosen.json",
    "Weights": "model.safetensors",
    "To ship": "classifier.onnx",
    "Model": "model.onnx",
    "Diagram": "cells.svg",
    "Report": "report.html",
}


def _plain(value: object) -> Any:
    if isinstance(value, Genotype):
        return to_dict(value)
    return vars(value) if is_dataclass(value) else str(value)


def print_json(value: object) -> None:
    """Print a result as one JSON value, with any warnings of its command."""
    is_record = isinstance(value, dict) or is_dataclass(value)
    if is_record and kept_warnings():
        entries = value if isinstance(value, dict) else _plain(value)
        value = {"warnings": kept_warnings(), **entries}
    print(as_json(value, default=_plain))


def exit_if_missed(result: object) -> None:
    """Exit with status 3 if a result has missed a limit. Its files are kept."""
    missed = getattr(result, "missed_limits", [])
    for message in missed:
        say(f"Missed: {message}", style="red")
    if missed:
        sys.exit(MISSED_LIMIT)


def _console() -> Console:
    """Return a console, which in a pipe or a file need not fit a window."""
    console = Console(markup=False, highlight=False, emoji=False)
    return console if console.is_terminal else Console(markup=False, emoji=False, width=10_000)


def show(line: str = "", style: str | None = None) -> None:
    """Print a line, with any control characters escaped."""
    _console().print(printable(line), style=style, soft_wrap=True)


def _text(value: object) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}")
    return Text("" if value is None else printable(str(value)))


def show_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table. A header that starts with `>` aligns its column to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        title = header.removeprefix(">")
        table.add_column(title, justify="left" if title == header else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    _console().print(table)


def edge_text(edge: Edge) -> str:
    """Return an edge's operation, source and strength."""
    strength = "" if edge.strength is None else f" ({edge.strength:.3g})"
    return f"{edge.op} from {edge.source}{strength}"


def show_genotype(genotype: Genotype) -> None:
    """Print a genotype's edges, and its score in NAS-Bench-201 if it has one."""
    rows = (
        (kind, state, " + ".join(map(edge_text, node)))
        for kind, cell in genotype.used_cells.items()
        for state, node in zip(cell.states, cell.nodes, strict=True)
    )
    show_table(("cell", ">state", "edges"), rows)
    show()
    score = standing_of(genotype)
    if score:
        show(f"{score}\n")


def show_classes(classes: Sequence["ClassResult"], balanced_accuracy: float) -> None:
    """Print the results by class; of very many classes, those with the lowest recall."""
    shown = [each for each in classes if each.images or each.precision is not None]
    hidden = max(len(shown) - MAX_CLASSES_SHOWN, 0)
    if hidden:
        shown = sorted(shown, key=lambda each: each.recall or 0)[:MAX_CLASSES_SHOWN]
    rows = (
        (each.name, each.images, percent(each.recall), percent(each.precision)) for each in shown
    )
    show_table(("class", ">images", ">recall", ">precision"), rows)
    if hidden:
        show(f"These have the lowest recall. --json has the other {hidden:,} classes too.")
    show(f"\nBalanced accuracy: {balanced_accuracy:.2%}")


def with_interval(interval: tuple[float, float]) -> str:
    """Return an accuracy's 95% interval, in brackets."""
    return "(95% interval: {:.1%} to {:.1%})".format(*interval)


def show_result(folder: Path) -> None:
    """Print what came out of a finished run, search or training, and which files to open."""
    from acatool.reports.summary import Summary

    if not ranks.leads():
        return
    run = Summary(folder)
    show()
    if run.kind == "search" and run.genotype:
        show_genotype(run.genotype)
    for each in run.ladder:
        show(LADDER_LINE.format_map(each))
    show("\n".join(run.answer()), style="bold")
    for label, name in FILES_TO_OPEN.items():
        if (folder / name).exists():
            show(f"  {label + ':':9} {folder / name}")


def suggest(*arguments: object) -> None:
    """Say which command to run next, with this one's plugins."""
    plugins = [word for file in PLUGIN_FILES for word in ("--plugin", file)]
    say(f"Next: {shlex.join(['acatool', *map(str, (*arguments, *plugins))])}", style="cyan")
