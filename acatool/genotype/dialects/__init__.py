"""Genotypes as other programs write them. All are read as data; nothing is ever run.

`text` and `alphas` search a file, and return the `FoundGenotypes` that a user picks from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from acatool.console import say
from acatool.errors import UserError, brief, unknown
from acatool.genotype.model import Genotype

MAX_NAMES_SHOWN = 30
Ops = str | Sequence[str] | None  # what names the columns of α tables


@dataclass(frozen=True)
class FoundGenotypes:
    """The genotypes in a file. Each is read only when asked for, so a long log opens quickly."""

    count: int
    read: Callable[[int], Genotype]
    names: dict[str, int] = field(default_factory=dict)
    default: int | None = -1
    remark: str = "the last"  # why that is the default, or why there is none

    @staticmethod
    def of(genotype: Genotype) -> "FoundGenotypes":
        """Wrap a file's only genotype."""
        return FoundGenotypes(1, lambda _: genotype)

    def _ways_to_pick(self) -> str:
        names = list(self.names)
        more = ", ..." if len(names) > MAX_NAMES_SHOWN else ""
        by_name = f", or by name: {', '.join(names[:MAX_NAMES_SHOWN])}{more}" if names else ""
        return f"--pick chooses by number, 1 to {self.count:,} or from the end as -1{by_name}."

    def _index(self, pick: str) -> int:
        if pick in self.names:
            return self.names[pick]
        if pick.removeprefix("-").isdecimal() and len(pick) < 20:
            number = int(pick)
            if not 0 < abs(number) <= self.count:
                raise UserError(f"there is no genotype {number}. {self._ways_to_pick()}")
            return number - 1 if number > 0 else self.count + number
        lowered = {name.lower(): index for name, index in self.names.items()}
        if pick.lower() in lowered:
            return lowered[pick.lower()]
        if lowered:
            raise unknown("genotype", pick, lowered)
        raise UserError(f"no genotype here is named {brief(pick)}. {self._ways_to_pick()}")

    def choose(self, pick: str | int | None, place: str) -> Genotype:
        """Read the genotype that `pick` names. Without one, say which is taken, or refuse."""
        if pick is not None:
            return self.read(self._index(str(pick).strip()))
        if self.count == 1:
            return self.read(0)
        if self.default is None:
            raise UserError(
                f"it holds {self.count:,} genotypes{self.remark}. {self._ways_to_pick()}"
            )
        index = self.default % self.count
        say(
            f"{place} holds {self.count:,} genotypes; taking number {index + 1:,}, {self.remark}. "
            f"{self._ways_to_pick()}"
        )
        return self.read(index)
