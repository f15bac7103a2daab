# ADAPTER
# The whole file goes: `data_options` in data/sources.py replaces `take_hints(...).given()`.
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from acatool.errors import UserError
from acatool.files import PathLike


class HintOptions(TypedDict, total=False):
    """The keyword arguments that go with `data`. See docs/data.md."""

    images: PathLike | None
    file_column: str | None
    label_column: str | None
    group_column: str | None
    group_by: str | None


@dataclass(frozen=True)
class Hints:
    images: str | None = None  # the folder of a table's files
    file_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    group_by: str | None = None  # a regular expression, searched in each path

    def given(self) -> dict[str, str]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name in self.given()]

    @property
    def needs_table(self) -> bool:
        return bool(self.given().keys() - {"group_by"})


def take_hints(options: Any) -> Hints:
    """Out of a dictionary of keyword arguments."""
    found = {name: options.pop(name, None) for name in HintOptions.__annotations__}
    if found["images"] is not None:
        found["images"] = Path(found["images"]).expanduser().resolve()
    hints = Hints(**{name: None if each is None else str(each) for name, each in found.items()})
    if hints.group_by is not None and hints.group_column is not None:
        raise UserError("give --group-column or --group-by, and not both.")
    return hints


# END ADAPTER
