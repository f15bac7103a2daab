"""How an option is declared: once, as a key of a TypedDict that is annotated with an `Option`.

    threads: Annotated[int, Option("The threads for the latency.", 1, within=(1, MAX_THREADS))]

The keyword argument, the flag, the key in a TOML file and the entry in settings.json all follow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints


@dataclass(frozen=True)
class Option:
    """An option's help, default and range, and how it is parsed and stored."""

    help: str
    default: Any = None
    within: tuple[int, int] | None = None  # the least and the most of a whole number
    parse: Callable[[Any], Any] | None = None  # gives the one form in which a value is stored
    flag: str | None = None  # where that does not follow from the name
    sets: str | None = None  # the setting of a recipe that it is short for
    may_change: bool = False  # when a run resumes, since the result does not depend on it
    stored: bool = True  # else it only concerns one call, as the folder to write into does


def declared(group: Any) -> dict[str, tuple[Any, Option]]:
    """Return the type and the declaration of each option in a TypedDict, by name."""
    hints = get_type_hints(group, include_extras=True)
    return {name: get_args(hint)[:2] for name, hint in hints.items()}


def flag_of(name: str) -> str:
    """Spell an option's name as on the command line."""
    return f"--{name.replace('_', '-')}"
