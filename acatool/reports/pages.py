"""Filling a template of this package. Every text is escaped."""

import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from jinja2 import Environment, PackageLoader, StrictUndefined

from acatool.console import clock, plural, printable
from acatool.draw import tables
from acatool.version import __version__

JINJA = Environment(
    loader=PackageLoader("acatool.reports", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
JINJA.filters |= {"clock": clock, "plural": plural, "mean": fmean, "base64": b64encode}
JINJA.globals |= {"split": re.split, "version": __version__, "tables": tables}


@dataclass(frozen=True)
class Page:
    """A template, with the values that it shows."""

    template: str
    values: Mapping[str, object]

    def html(self) -> str:
        """Return the page, which needs no other file."""
        return printable(JINJA.get_template(self.template).render(self.values))
