"""Genotypes as other programs write them. All are read as data; nothing is ever run.

`text` and `alphas` search a file, and return the `FoundGenotypes` that a user picks from.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acatool.console import say
from acatool.errors import UserError
from acatool.genotype.model import Genotype

MAX_NAMES_SHOWN = 30
Ops = str | Sequence[str] | None  # what names the columns of α tables


@dataclass(frozen=True)
class FoundGenotypes:
    """The genotypes in a file. Each is read only when asked for, so a long log opens quickly."""

    readers: Sequence[Callable[[], Genotype]]
    names: dict[str, int] = field(default_factory=dict)
    default: int | None = -1
    remark: str = "the last"  # why that is the default, or why there is none
    shape: Mapping[str, Any] = field(default_factory=dict)  # of a model or an ONNX file
    weights: Path | None = None

    def _index(self, pick: str) -> int | None:
        if pick in self.names:
            return self.names[pick]
        if re.fullmatch(r"-?[0-9]{1,9}", pick) and 0 < abs(int(pick)) <= len(self.readers):
            return int(pick) if pick.startswith("-") else int(pick) - 1
        return {name.lower(): index for name, index in self.names.items()}.get(pick.lower())

    def choose(self, pick: str | int | None, place: str) -> Genotype:
        """Read the genotype that `pick` names. Without one, say which is taken, or refuse."""
        count, names = len(self.readers), list(self.names)
        more = ", ..." if len(names) > MAX_NAMES_SHOWN else ""
        by_name = f", or by name: {', '.join(names[:MAX_NAMES_SHOWN])}{more}" if names else ""
        cure = f"--pick chooses by number, 1 to {count:,} or from the end as -1{by_name}."
        if pick is not None:
            index = self._index(str(pick).strip())
            if index is None:
                raise UserError(f"there is no genotype {pick!s:.60}. {cure}")
        elif count == 1:
            index = 0
        elif self.default is None:
            raise UserError(f"it holds {count:,} genotypes{self.remark}. {cure}")
        else:
            index = self.default % count
            taken = f"taking number {index + 1:,}, {self.remark}"
            say(f"{place} holds {count:,} genotypes; {taken}. {cure}")
        return self.readers[index]()
