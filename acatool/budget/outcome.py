"""What a run within a budget or a time limit returns."""

from dataclasses import dataclass
from typing import Any

from acatool.deploy.delivery import Outcome
from acatool.store.timetable import TimePlan


@dataclass(frozen=True)
class Finalist:
    """Under a time limit there may be no race, and only the chosen one need be trained in full."""

    name: str
    validation_accuracy: float | None  # in the last rung of the race
    test_accuracy: float | None
    latency_ms: float | None
    parameters: int
    macs: int
    file_bytes: int | None
    folder: str | None  # within the run's


@dataclass(frozen=True)
class DeliveredFile:
    budget: float | None  # of latency, in milliseconds
    path: str
    latency_ms: float
    latency_range_ms: tuple[float, float]  # of nine in ten timings
    test_accuracy: float
    within_budget: bool
    file_bytes: int


@dataclass(frozen=True)
class BudgetedOutcome(Outcome):
    budget: dict[str, Any]  # the options that set it
    within_budget: bool
    latency_ms: float | None  # this and the size are of the final file
    file_bytes: int | None
    chosen: str  # `searched`, or a baseline's name
    searched: Finalist | None  # None if a time limit left the search out
    baselines: list[Finalist]
    latency_range_ms: tuple[float, float] | None = None
    ladder: list[DeliveredFile] | None = None  # in rising order of budget
    plan: TimePlan | None = None
    seconds: float | None = None  # under a time limit, up to the report
