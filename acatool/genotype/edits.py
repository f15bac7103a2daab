"""How an edge is named, and how a change to it is typed: `normal:3:0=skip_connect@0.4`."""

import re
from typing import NamedTuple

from acatool.errors import UserError

EDIT = re.compile(
    r"(?P<kind>normal|reduce|reduction):(?P<state>\d{1,9}):(?P<source>\d{1,9})"
    r"(?::(?P<twin>\d{1,9}))?=(?P<op>[^@=]*)(?:@(?P<strength>\d*\.?\d+(?:e-?\d+)?))?"
)


class EdgeName(NamedTuple):
    """An edge's place: the kind of cell, the state that it feeds, and the state that it reads."""

    kind: str
    state: int
    source: int
    twin: int | None = None  # counted from 1, where a node has several edges from one source

    def __str__(self) -> str:
        return ":".join(str(part) for part in self if part is not None)


class Edit(NamedTuple):
    """A change to one edge. A part that is None stays as it is."""

    edge: EdgeName
    op: str | None
    strength: float | None


def parse_edit(text: str) -> Edit:
    """Read an edit, whatever its letter case and its spaces."""
    found = EDIT.fullmatch("".join(str(text).lower().split()))
    if not found or not (found["op"] or found["strength"]):
        raise UserError(
            "this is no edit. Write cell:state:source=operation, as in "
            "normal:3:0=skip_connect. =none removes the edge, and @0.4 gives it a strength."
        )
    kind = "normal" if found["kind"] == "normal" else "reduce"
    twin = int(found["twin"]) if found["twin"] else None
    edge = EdgeName(kind, int(found["state"]), int(found["source"]), twin)
    return Edit(edge, found["op"] or None, float(found["strength"]) if found["strength"] else None)
