"""A page of HTML that holds all that it shows. Every text in it is escaped."""

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from math import ceil

from acatool.console import printable
from acatool.draw.dot import LEAST_POINTS

MAX_PHONE_COLUMNS = 4
LEAST_PIXELS = 10  # of any text
PAPER_PIXELS = 700  # A4, within its margins
LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$", "†": r"$^\dagger$", "β": r"$\beta$", "Λ": r"$\Lambda$", "×": r"$\times$"}
)


@dataclass(frozen=True)
class Picture:
    """It goes into an <img>, where an SVG can run no script and its ids meet no others."""

    description: str
    svg: bytes
    wide: bool = False  # takes a whole row
    caption: str = ""

    @property
    def least_width(self) -> int:
        """In pixels. Any narrower, its smallest text could not be read, so it scrolls."""
        points = float(re.findall(rb'<svg[^>]*? width="([\d.]+)pt"', self.svg)[0])
        return ceil(points * LEAST_PIXELS / LEAST_POINTS)

    @property
    def address(self) -> str:
        return f"data:image/svg+xml;base64,{b64encode(self.svg).decode()}"


@dataclass(frozen=True)
class Thumbnail:
    caption: str
    name: str
    png: bytes

    @property
    def address(self) -> str:
        return f"data:image/png;base64,{b64encode(self.png).decode()}"


@dataclass(frozen=True)
class Heat:
    """A table's value, shaded by its `level` from 0 to 1."""

    text: str
    level: float
    marked: bool


@dataclass(frozen=True)
class Table:
    """A header that starts with `>` stands over a column aligned to the right."""

    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Heat]]
    breaks: Sequence[int] = ()  # the rows that begin a group, in LaTeX
    notes: Sequence[str] = ()  # its lines below it, in LaTeX

    @property
    def look(self) -> str:
        """How it fits a phone: with upright headers, or with a card for each row."""
        if any(isinstance(cell, Heat) for row in self.rows for cell in row):
            return "upright"
        return "cards" if len(self.headers) > MAX_PHONE_COLUMNS else "plain"

    def latex(self) -> str:
        """A tabular, for the booktabs package."""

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


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    pictures: Sequence[Picture] = ()
    tables: Sequence[Table] = ()
    code: Sequence[str] = ()
    thumbnails: Sequence[Thumbnail] = ()
    frames: Sequence["Section"] = ()  # a slider shows one of these at a time
    folded: bool = False  # it is for specialists, and opens on a click


def _around_flags(text: str) -> list[str]:
    """Every second piece is a flag, which a line must not break."""
    return re.split(r"(?<!\S)(--[a-z][a-z-]*)", text)


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    headlines: Mapping[str, str] = field(default_factory=dict)
    sections: Sequence[Section] = ()
    warnings: Sequence[str] = ()
    lead: str = ""  # the answer, in two or three sentences
    command: str = ""

    @property
    def flags(self) -> list[str]:
        """The command in pieces, since a browser would break a line after any hyphen."""
        return re.split(" (?=--)", self.command)

    def html(self) -> str:
        from jinja2 import Template

        source = files(__package__).joinpath("page.html").read_text("utf-8")
        template = Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        return printable(template.render(page=self, around_flags=_around_flags))
