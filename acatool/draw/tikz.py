"""A diagram as TikZ: the shapes and texts that Graphviz has laid out, one command for each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from acatool.draw.tables import latex_text

# In a document that has loaded TikZ the file is just a picture. Alone, it is a whole document.
DOCUMENT = r"""% Compile this file alone, or \input it after \usepackage{tikz}.
\ifdefined\tikz\let\endofpicture\relax\else
  \documentclass{article}
  \usepackage[paperwidth=WIDTHbp, paperheight=HEIGHTbp, margin=MARGINbp]{geometry}
  \usepackage{tikz}
  \begin{document}\pagestyle{empty}\noindent\def\endofpicture{\end{document}}%
\fi
\begin{tikzpicture}[x=1bp, y=1bp, every node/.style={inner sep=0}]
\useasboundingbox (0,0) rectangle (CORNER);
COMMANDS
\end{tikzpicture}%
\endofpicture
"""
MARGIN = 10  # points
PARTS = ("_draw_", "_hdraw_", "_ldraw_")  # of an object: its outline, its arrowhead and its label
ANCHORS = {"l": "base west", "c": "base", "r": "base east"}
BOLD = 1  # a flag in Graphviz's font characteristics
Operation = Mapping[str, Any]  # of Graphviz's xdot language


def _colour(code: str) -> str | None:
    """Turn #rrggbb into xcolor's form. A transparent colour gives None."""
    red, green, blue, *opacity = bytes.fromhex(code.removeprefix("#"))
    return None if opacity == [0] else f"{{rgb,255:red,{red};green,{green};blue,{blue}}}"


def _point(point: Sequence[float]) -> str:
    return f"({point[0]:.1f},{point[1]:.1f})"


def _path(operation: Operation) -> str:
    """Return an ellipse, a polygon, a line or a Bézier curve as a TikZ path."""
    kind = operation["op"].lower()
    if kind == "e":
        *centre, width, height = operation["rect"]
        return f"{_point(centre)} ellipse ({width:.1f} and {height:.1f})"
    start, *points = map(_point, operation["points"])
    if kind == "b":
        segments = (points[at : at + 3] for at in range(0, len(points), 3))
        return start + "".join(" .. controls {} and {} .. {}".format(*each) for each in segments)
    return " -- ".join([start, *points, "cycle"] if kind == "p" else [start, *points])


def _commands(operations: Sequence[Operation]) -> Iterator[str]:
    """Yield a TikZ command for each operation that draws. The others set the pen or the font."""
    pen, fill, line_width, dashes, size, weight = None, None, "1", "solid", 11.0, ""
    for operation in operations:
        match operation["op"]:
            case "c":
                pen = _colour(operation["color"])
            case "C":
                fill = _colour(operation["color"])
            case "S" if found := re.fullmatch(r"setlinewidth\(([\d.]+)\)", operation["style"]):
                line_width = found[1]
            case "S" if operation["style"] in ("solid", "dashed"):
                dashes = operation["style"]
            case "F":
                size = operation["size"]
            case "t":
                weight = r"\bfseries" if operation["fontchar"] & BOLD else ""
            case "T":
                font = rf"\sffamily\fontsize{{{size:g}}}{{{size:g}}}\selectfont{weight}"
                look = f"anchor={ANCHORS[operation['align']]}, text={pen}, font={font}"
                text = latex_text(operation["text"])
                yield rf"\node[{look}] at {_point(operation['pt'])} {{{text}}};"
            case "e" | "E" | "p" | "P" | "b" | "B" | "L":
                is_filled = operation["op"] in "EPB" and fill
                look = f"draw={pen or 'none'}, fill={fill if is_filled else 'none'}"
                yield rf"\path[{look}, line width={line_width}bp, {dashes}] {_path(operation)};"


def tikz(layout: Mapping[str, Any]) -> str:
    """Turn Graphviz's JSON output into a LaTeX file."""
    *_, width, height = map(float, layout["bb"].split(","))
    commands = list(_commands(layout.get("_ldraw_", ())))  # the key below the diagram
    for each in (*layout.get("edges", ()), *layout["objects"]):
        commands += _commands([operation for part in PARTS for operation in each.get(part, ())])
    values = {
        "WIDTH": f"{width + 2 * MARGIN + 1:.0f}",
        "HEIGHT": f"{height + 2 * MARGIN + 1:.0f}",
        "MARGIN": str(MARGIN),
        "CORNER": f"{width:.1f},{height:.1f}",
        "COMMANDS": "\n".join(commands),
    }
    return re.sub("|".join(values), lambda found: values[found[0]], DOCUMENT)
