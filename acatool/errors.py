"""The one exception that acatool raises on purpose, and help with wording it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from textwrap import shorten
from typing import TypeVar

T = TypeVar("T")
# How torch, oneDNN, onnxruntime and protobuf say it.
NO_MEMORY = re.compile(
    r"(?i)allocate memory|out of memory|bad_alloc|failed to allocate|MemoryError|alloc failed"
    r"|could not (create|execute) a primitive$"
)


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the cure."""


def brief(value: object, limit: int = 60) -> str:
    """Quote a user's value in a message without letting it flood the screen."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


@contextmanager
def within(place: object) -> Iterator[None]:
    """Put `place` before the message of a UserError raised in the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


@contextmanager
def parsing(complaint: str = "it is malformed or cut short") -> Iterator[None]:
    """Turn whatever bad input makes a parser raise into a UserError, with this complaint."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error) or repr(error)
        raise UserError(f"{complaint} ({shorten(cause, 300)}).") from error


@contextmanager
def explaining_memory(message: str) -> Iterator[None]:
    """Turn any library's way of running out of memory into a UserError."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if NO_MEMORY.search(f"{type(error).__name__}: {error}"):
            raise UserError(message) from error
        raise


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """Make the error for a name that is not among `known`, suggesting the nearest one."""
    choices = list(known)
    nearest = get_close_matches(str(name)[:100].lower(), choices, n=1)
    cure = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return UserError(f"unknown {kind} {brief(name)}. {cure}")


def how_to_supply(kind: str) -> str:
    """Say how to supply a user's own `operation`, `method` or `score`, which no file holds."""
    return f"If it is your own, give --plugin FILE.py, or call acatool.register_{kind} first."


def choose(kind: str, name: str, table: Mapping[str, T]) -> T:
    """Look a typed name up in a table whose keys are lower case."""
    if name.lower() not in table:
        raise unknown(kind, name, table)
    return table[name.lower()]


def require_whole(name: str, value: object, least: int, most: int) -> None:
    """Refuse a value that is not a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise UserError(
            f"{name} must be a whole number from {least:,} to {most:,}, not {brief(value)}."
        )


def require_seed(seed: object) -> None:
    """Refuse a seed that torch or NumPy would not take."""
    require_whole("--seed", seed, 0, 2**63 - 1)
