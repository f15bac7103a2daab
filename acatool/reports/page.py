"""Pictures and tables, and filling a page's template with them. Every text is escaped."""

import csv
import io
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean

from jinja2 import Environment, PackageLoader, StrictUndefined

from acatool.console import clock, plural, printable
from acatool.draw.dot import LEAST_POINTS

MAX_PHONE_COLUMNS = 4
LEAST_PIXELS = 10  # of any text
LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$", "†": r"$^\dagger$", "β": r"$\beta$", "Λ": r"$\Lambda$", "×": r"$\times$"}
)


@dataclass(frozen=True)
class Picture:
    """An SVG for an <img>, where it can run no script and its ids meet no others."""

    description: str
    svg: bytes
    wide: bool = False  # takes a whole row

    @property
    def least_width(self) -> int:
        """Return the pixels below which its smallest text could not be read, so that it scrolls."""
        points = float(re.findall(rb'<svg[^>]*? width="([\d.]+)pt"', self.svg)[0])
        return ceil(points * LEAST_PIXELS / LEAST_POINTS)


@dataclass(frozen=True)
class Heat:
    """A table's value, shaded by its `level` from 0 to 1."""

    text: str
    level: float
    marked: bool


@dataclass(frozen=True)
class Table:
    """A table for a page, a terminal or LaTeX. A header that starts with `>` aligns right."""

    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Heat]]
    breaks: Sequence[int] = ()  # the rows that begin a group, in LaTeX
    notes: Sequence[str] = ()  # its lines below it, in LaTeX

    @property
    def look(self) -> str:
        """Return how it fits a phone: with upright headers, or with a card for each row."""
        if any(isinstance(cell, Heat) for row in self.rows for cell in row):
            return "upright"
        return "cards" if len(self.headers) > MAX_PHONE_COLUMNS else "plain"

    def latex(self) -> str:
        """Return a tabular for the booktabs package."""

        def line(cells: Iterable[str | Heat]) -> str:
            texts = (cell if isinstance(cell, str) else cell.text for cell in cells)
            return " & ".join(text.translate(LATEX) for text in texts) + r" \\"

        columns = "".join("r" if header.startswith(">") else "l" for header in self.headers)
        head = line(header.removeprefix(">") for header in self.headers)
        body = [r"\toprule", head]
        for number, row in enumerate(self.rows):
            body += [r"\midrule", line(row)] if number in (0, *self.breaks) else [line(row)]
        body.append(r"\bottomrule")
        for note in self.notes:
            text = note.translate(LATEX)
            body.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{\footnotesize {text}}} \\")
        return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])


def csv_text(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    """Return CSV of numbers and checked names, which no spreadsheet takes for formulas."""
    text = io.StringIO()
    csv.writer(text).writerows([header, *lines])
    return text.getvalue()


JINJA = Environment(
    loader=PackageLoader("acatool.reports", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
JINJA.filters |= {"clock": clock, "plural": plural, "mean": fmean, "base64": b64encode}
JINJA.globals |= {"Table": Table, "split": re.split}


@dataclass(frozen=True)
class Page:
    """A template of this package, with the values that it shows."""

    template: str
    values: Mapping[str, object]

    def html(self) -> str:
        """Return the page, which needs no other file."""
        return printable(JINJA.get_template(self.template).render(self.values))
