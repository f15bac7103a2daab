"""DOT graphs: their common look, users' text in them, and their layout into pictures."""

import html
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acatool.draw.tikz import tikz
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically, write_signed

FORMATS = {".svg": "svg", ".png": "png", ".pdf": "pdf", ".dot": "dot", ".gv": "dot", ".tex": "tex"}
FONT, INK, MUTED, PALE = "Helvetica,Arial,sans-serif", "#1a1a1a", "#5f6368", "#b8bcc2"
PNG_DPI, POINTS_PER_INCH, PAD_POINTS = 144, 72, 9
LEAST_POINTS = 9  # of any text, in diagrams and plots
MISSING = "drawing needs the graphviz and pygraphviz packages. Run `pip install {}`."


def new_graph(direction: str, **attributes: str) -> Any:
    """Start a directed graph in the common look."""
    try:
        import graphviz
    except ImportError as error:
        raise UserError(MISSING.format("graphviz")) from error
    text = {"fontname": FONT, "fontcolor": INK}
    layout = {
        "rankdir": direction,
        "pad": str(PAD_POINTS / POINTS_PER_INCH),
        "nodesep": "0.22",
        "fontsize": "11",
    }
    layout["remincross"] = "false"  # a second pass would swap a cell's inputs
    return graphviz.Digraph(
        "genotype",
        graph_attr=layout | text | attributes,
        node_attr={"shape": "box", "style": "rounded,filled", "color": MUTED, **text},
        edge_attr={"fontsize": "11", "arrowsize": "0.7", "color": PALE, **text},
    )


def escaped(text: str) -> str:
    """Escape text for an HTML-like label, in which Graphviz also expands backslash codes."""
    return html.escape(text).replace("\\", "\\\\")


def small(markup: str) -> str:
    """Set a part of a label in small, grey type."""
    return f'<font point-size="{LEAST_POINTS}" color="{MUTED}">{markup}</font>'


def rows(*markup: str) -> str:
    """Make an HTML-like label with one centred row for each item."""
    body = "".join(f"<tr><td>{row}</td></tr>" for row in markup)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{body}</table>>'


def legend(colours: Mapping[str, str], columns: int = 4, title: str = "") -> str:
    """Make a label that names each colour."""
    swatch = '<td bgcolor="{}" width="16" height="9" fixedsize="true"></td>'
    keys = [
        f'{swatch.format(colour)}<td align="left">{escaped(name)}</td>'
        for name, colour in colours.items()
    ]
    lines = ("".join(keys[start : start + columns]) for start in range(0, len(keys), columns))
    head = [f'<td colspan="{2 * min(columns, len(keys))}">{escaped(title)}</td>'] if title else []
    body = "".join(f"<tr>{line}</tr>" for line in (*head, *lines))
    return f'<<table border="0" cellspacing="4" cellpadding="1">{body}</table>>'


def picture(graph: Any, kind: str) -> bytes:
    """Lay a graph out as `svg`, `png`, `pdf` or `json`, or return its source for `dot`."""
    if kind == "dot":
        return str(graph.source).encode()
    try:
        import pygraphviz
    except ImportError as error:
        raise UserError(MISSING.format("pygraphviz")) from error
    laid_out = pygraphviz.AGraph(string=graph.source)
    if kind == "png":
        laid_out.graph_attr["dpi"] = PNG_DPI
    return bytes(laid_out.draw(format=kind, prog="dot"))


def layout(graph: Any) -> dict[str, Any]:
    """Return the place of every part of a graph, and how to draw it."""
    return dict(json.loads(picture(graph, "json")))


def format_of(out: PathLike) -> str:
    """Return the format that a file's suffix picks, and refuse any other suffix."""
    suffix = Path(out).suffix.lower()
    if suffix not in FORMATS:
        raise UserError(f"cannot draw into {out}. End its name in {', '.join(FORMATS)}.")
    return FORMATS[suffix]


def write_picture(graph: Any, out: PathLike, overwrite: bool = False) -> Path:
    """Draw a graph into a file. Without `overwrite`, it replaces no LaTeX that a person wrote."""
    kind = format_of(out)
    if kind == "tex":
        return write_signed(out, tikz(layout(graph)), overwrite)
    return write_atomically(out, picture(graph, kind))
