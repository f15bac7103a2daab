"""The time that a user gives a run."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from acatool.errors import UserError, brief

UNITS = {
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}
PART = r"(\d{1,9}(?:\.\d{1,20})?) ?([a-z]*) ?"
MOST_DAYS = 100


@dataclass(frozen=True)
class TimeLimit:
    seconds: float
    started: float  # on the clock
    clock: Callable[[], float]

    def elapsed(self) -> float:
        return self.clock() - self.started


def now() -> float:
    return time.monotonic()


def start_clock(limit: "str | float | TimeLimit") -> TimeLimit:
    """From `10min`, `1h30min` or a number of seconds. A clock that already runs is left alone."""
    if isinstance(limit, TimeLimit):
        return limit
    text = str(limit).strip().lower()
    parts = re.findall(PART, text)
    is_clear = len(parts) == 1 or all(unit for _, unit in parts)
    is_known = re.fullmatch(f"(?:{PART}){{1,3}}", text) and all(unit in UNITS for _, unit in parts)
    if not (is_known and is_clear):
        raise UserError(
            f"--max-time takes a time such as 90s, 10min or 1h30min, not {brief(limit)}."
        )
    seconds = sum(float(amount) * UNITS[unit] for amount, unit in parts)
    if seconds > MOST_DAYS * 24 * 3600:
        raise UserError(f"--max-time is at most {MOST_DAYS} days.")
    return TimeLimit(seconds, now(), now)


def spelled_time(seconds: float) -> str:
    """As --max-time takes it."""
    return f"{seconds / 60:g}min" if seconds >= 60 and seconds % 30 == 0 else f"{seconds:.10g}s"
