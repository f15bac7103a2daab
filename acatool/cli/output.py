"""Results on standard output: as JSON for programs, or as lines and tables for people."""

import json
import shlex
from collections.abc import Iterable
from dataclasses import is_dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from acatool.console import say
from acatool.genotype.model import Edge, Genotype
from acatool.genotype.native import to_dict


def _plain(value: object) -> object:
    if isinstance(value, Genotype):
        return to_dict(value)
    return vars(value) if is_dataclass(value) else str(value)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=_plain))


def _console() -> Console:
    """In a pipe or a file nothing needs to fit a window."""
    console = Console(markup=False, highlight=False, emoji=False)
    return console if console.is_terminal else Console(markup=False, emoji=False, width=10_000)


def show(line: str = "", style: str | None = None) -> None:
    _console().print(line, style=style, soft_wrap=True)


def _text(value: object) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}")
    return Text("" if value is None else str(value))


def show_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """A header that starts with `>` stands over a column aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        title = header.removeprefix(">")
        table.add_column(title, justify="left" if title == header else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    _console().print(table)


def edge_text(edge: Edge) -> str:
    strength = "" if edge.strength is None else f" ({edge.strength:.3g})"
    return f"{edge.op} from {edge.source}{strength}"


def show_genotype(genotype: Genotype) -> None:
    show_table(
        ("cell", ">state", "edges"),
        (
            (kind, state, " + ".join(map(edge_text, node)))
            for kind, cell in genotype.cells.items()
            for state, node in zip(cell.states, cell.nodes, strict=True)
        ),
    )
    show()


def suggest(*arguments: object) -> None:
    say(f"Next: {shlex.join(['acatool', *map(str, arguments)])}", style="cyan")
