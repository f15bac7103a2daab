"""Tables for a page, a terminal or LaTeX, and users' text in LaTeX."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

MAX_PHONE_COLUMNS = 4
LATEX = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",  # after a line break, LaTeX would read this or a star as an option
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "†": r"$^\dagger$",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "Λ": r"$\Lambda$",
    "ß": r"\ss{}",
}
ACCENTS = set("\u0300\u0301\u0302\u0303\u0308\u030a\u0327")  # that pdfLaTeX's own fonts have


def _latex_character(character: str) -> str:
    if character in LATEX:
        return LATEX[character]
    base, *accents = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isprintable() and ord(character) < 256 and {*accents} <= ACCENTS:
        return character
    return f"(U+{ord(character):04X})"


def latex_text(text: str) -> str:
    """Escape text for pdfLaTeX. A character that it has no glyph for is written as its code."""
    return "".join(map(_latex_character, text))


@dataclass(frozen=True)
class Heat:
    """A table's value, shaded by its `level` from 0 to 1."""

    text: str
    level: float
    marked: bool


@dataclass(frozen=True)
class Table:
    """A table of texts. A header that starts with `>` aligns its column to the right."""

    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Heat]]
    breaks: Sequence[int] = ()  # the rows that begin a group, in LaTeX
    notes: Sequence[str] = ()  # its lines below it, in LaTeX
    bold: Collection[tuple[int, int]] = ()  # rows and columns, in LaTeX

    @property
    def look(self) -> str:
        """Return how it fits a phone: with upright headers, or with a card for each row."""
        if any(isinstance(cell, Heat) for row in self.rows for cell in row):
            return "upright"
        return "cards" if len(self.headers) > MAX_PHONE_COLUMNS else "plain"

    def _latex_row(self, number: int) -> list[str]:
        texts = enumerate(latex_text(str(cell)) for cell in self.rows[number])
        return [rf"\textbf{{{text}}}" if (number, at) in self.bold else text for at, text in texts]

    def latex(self) -> str:
        """Return a tabular for the booktabs package."""
        columns = "".join("r" if header.startswith(">") else "l" for header in self.headers)
        head = [latex_text(header.removeprefix(">")) for header in self.headers]
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", " & ".join(head) + r" \\"]
        for number in range(len(self.rows)):
            if number in (0, *self.breaks):
                lines.append(r"\midrule")
            lines.append(" & ".join(self._latex_row(number)) + r" \\")
        lines.append(r"\bottomrule")
        for note in map(latex_text, self.notes):
            lines.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{\footnotesize {note}}} \\")
        return "\n".join([*lines, r"\end{tabular}", ""])


def listed(caption: str, records: Iterable[object], columns: Mapping[str, str]) -> Table:
    """Make a table with a row for each record. `columns` has each header's format string.

    A cell whose value is missing is left empty, and a column of empty cells is left out.
    """

    def cell(form: str, record: object) -> str:
        values = record if isinstance(record, dict) else vars(record)
        known = {key: each for key, each in values.items() if each is not None}
        known |= {key: "yes" if each else "no" for key, each in known.items() if type(each) is bool}
        try:
            return form.format_map(known)
        except KeyError:
            return ""

    rows = [{header: cell(form, each) for header, form in columns.items()} for each in records]
    headers = [header for header in columns if any(row[header] for row in rows)]
    return Table(caption, headers, [[row[header] for header in headers] for row in rows])
