"""Results on standard output: as JSON for programs, or as lines and tables for people."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import is_dataclass
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from acatool.console import percent, printable, say
from acatool.files import as_json
from acatool.genotype.benchmark import score_of
from acatool.genotype.model import Edge, Genotype
from acatool.genotype.native import to_dict
from acatool.plugins import PLUGIN_FILES

if TYPE_CHECKING:
    from acatool.evaluation.by_class import ClassResult

MAX_CLASSES_SHOWN = 25


def _plain(value: object) -> object:
    if isinstance(value, Genotype):
        return to_dict(value)
    return vars(value) if is_dataclass(value) else str(value)


def print_json(value: object) -> None:
    print(as_json(value, default=_plain))


def _console() -> Console:
    """In a pipe or a file nothing needs to fit a window."""
    console = Console(markup=False, highlight=False, emoji=False)
    return console if console.is_terminal else Console(markup=False, emoji=False, width=10_000)


def show(line: str = "", style: str | None = None) -> None:
    _console().print(printable(line), style=style, soft_wrap=True)


def _text(value: object) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}")
    return Text("" if value is None else printable(str(value)))


def show_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """A header that starts with `>` stands over a column aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        title = header.removeprefix(">")
        table.add_column(title, justify="left" if title == header else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    _console().print(table)


def edge_text(edge: Edge, genotype: Genotype) -> str:
    strength = "" if edge.strength is None else f" ({edge.strength:.3g})"
    return f"{edge.op} from {genotype.shown(edge.source)}{strength}"


def show_genotype(genotype: Genotype) -> None:
    show_table(
        ("cell", ">state", "edges"),
        (
            (kind, genotype.shown(state), " + ".join(edge_text(edge, genotype) for edge in node))
            for kind, cell in genotype.used_cells.items()
            for state, node in zip(cell.states, cell.nodes, strict=True)
        ),
    )
    show()
    if score := score_of(genotype):
        show(f"{score}\n")


def show_classes(classes: Sequence["ClassResult"], balanced_accuracy: float) -> None:
    """Of very many classes, those that are found least often."""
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
    return "(95% interval: {:.1%} to {:.1%})".format(*interval)


def suggest(*arguments: object) -> None:
    plugins = [word for file in PLUGIN_FILES for word in ("--plugin", file)]
    say(f"Next: {shlex.join(['acatool', *map(str, (*arguments, *plugins))])}", style="cyan")
