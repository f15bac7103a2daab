"""Notices and progress bars. All go to standard error, which leaves standard output to results."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from rich.console import Console

from acatool import ranks

UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_KEPT: ContextVar[tuple[list[str], ...]] = ContextVar("warnings", default=())


def printable(text: str) -> str:
    """Escape control characters and stray bytes, which could steer a terminal or break XML."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0]).strip("'"), text)


def say(message: str, style: str | None = None, *, every_rank: bool = False) -> None:
    """Print a notice, by default on the leading rank only."""
    if not (every_rank or ranks.leads()):
        return
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    console.print(printable(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    """Print a warning on the leading rank, unless it is repeated, and keep it for the result."""
    if message not in kept_warnings():
        say(f"Warning: {message}", style="yellow")
    for kept in _KEPT.get():
        if message not in kept:
            kept.append(message)


@contextmanager
def keeping_warnings() -> Iterator[None]:
    """Keep the warnings of a block or of a decorated function, for `kept_warnings` within it."""
    token = _KEPT.set((*_KEPT.get(), []))
    try:
        yield
    finally:
        _KEPT.reset(token)


def kept_warnings() -> list[str]:
    """Return the warnings so far of the innermost block that keeps them."""
    return list(_KEPT.get()[-1]) if _KEPT.get() else []


def percent(share: float | None) -> str:
    """Write a share as a percentage, and None as a dash."""
    return "–" if share is None else f"{share:.1%}"


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 image` or `2,000 images`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def clock(seconds: float) -> str:
    """Write a duration in seconds if it is under a minute, and else as h:mm:ss."""
    if round(seconds) < 60:
        return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show a bar with the time remaining, and yield the function that moves it on."""
    from rich import progress as bars

    console = Console(stderr=True)
    with bars.Progress(
        bars.TextColumn(title, markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("left"),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=not (ranks.leads() and (console.is_terminal or console.is_jupyter)),
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield partial(bar.advance, task)
