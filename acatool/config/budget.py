"""Budgets: the most that a network may cost, and what one does cost."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypedDict

from acatool.errors import UserError, brief, require_whole, unknown

NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30}|(?=\.\d))(?:\.\d{0,30})?(?:e[+-]?\d\d?)?"
MAX_THREADS, MAX_LADDER = 1024, 10
PRECISIONS = ("fp32", "fp16", "int8")

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_COUNTS = _DECIMAL | {"b": 10**9, "t": 10**12}
_BYTES = _DECIMAL | {f"{prefix}b": factor for prefix, factor in _DECIMAL.items()}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}
_MILLISECONDS = {"": 1, "ms": 1, "s": 1000} | dict.fromkeys(("us", "µs", "μs"), Fraction(1, 1000))


class Limit(NamedTuple):
    """One thing that a budget can limit."""

    option: str
    units: Mapping[str, int | Fraction]
    example: str
    form: str


LIMITS = {
    "latency_ms": Limit(
        "max_latency", _MILLISECONDS, "0.6ms or 600us, or in `run` 0.3ms,1ms,3ms", "{:.3g} ms"
    ),
    "macs": Limit("max_macs", _COUNTS, "600M or 250k", "{:,.0f} multiply-adds"),
    "parameters": Limit("max_params", _COUNTS, "3.3M or 250k", "{:,.0f} parameters"),
    "file_bytes": Limit("max_size", _BYTES, "500kB or 2MiB", "{:,.0f} bytes"),
}


class BudgetOptions(TypedDict, total=False):
    """The keyword arguments that set a budget. See docs/budgets.md."""

    max_latency: str | float | Sequence[str | float] | None
    max_macs: str | float | None
    max_params: str | float | None
    max_size: str | float | None
    provider: str | None
    threads: int | None
    export_precision: str | None
    measure_with: str | None


@dataclass(frozen=True)
class Footprint:
    """What a network costs. The last two are measured on its ONNX file, if at all."""

    parameters: int
    macs: int
    latency_ms: float | None = None
    file_bytes: int | None = None


@dataclass(frozen=True)
class Budget:
    limits: Mapping[str, float]  # by the names in a footprint
    provider: str  # onnxruntime's, by its short name
    threads: int
    precision: str
    command: str | None = None  # the user's own way to time a file

    @property
    def needs_file(self) -> bool:
        return "latency_ms" in self.limits or "file_bytes" in self.limits

    @property
    def limits_counts(self) -> bool:
        return "macs" in self.limits or "parameters" in self.limits

    def load(self, footprint: Footprint) -> float:
        """The share that it takes of the tightest limit, among those measured. Up to 1 it fits."""
        costs = vars(footprint)
        taken = [costs[name] / most for name, most in self.limits.items() if costs[name]]
        return float(max(taken, default=0))

    def describe(self, costs: Mapping[str, Any]) -> str:
        """Those costs that it limits."""
        return " and ".join(LIMITS[name].form.format(costs[name]) for name in self.limits)

    def options(self) -> dict[str, Any]:
        """Those that would give it again."""
        limits = {LIMITS[name].option: most for name, most in self.limits.items()}
        runtime = {"provider": self.provider, "threads": self.threads}
        own = {"measure_with": self.command} if self.command else {}
        return limits | runtime | {"export_precision": self.precision} | own

    def __str__(self) -> str:
        runtime = f" ({self.precision} on {self.provider}, threads: {self.threads})"
        if self.command:
            runtime = f" ({self.precision}, timed by {self.command})"
        return self.describe(self.limits) + (runtime if self.needs_file else "") or "no budget"


def _amount(limit: Limit, value: object) -> float:
    text = str(value).strip().lower().replace("_", "")
    found = re.fullmatch(f"({NUMBER}) ?(\\D{{0,3}})", text)
    flag = f"--{limit.option.replace('_', '-')}"
    if not found or found[2] not in limit.units or text.startswith("0,"):
        raise UserError(f"{flag} takes a number such as {limit.example}, not {brief(value)}.")
    exact = Fraction(found[1].replace(",", "")) * limit.units[found[2]]
    amount = float(exact) if limit.units is _MILLISECONDS else int(exact)
    if not amount:
        raise UserError(f"{flag} {value} leaves nothing. Give a number such as {limit.example}.")
    return amount


def _latencies(value: Any) -> list[Any]:
    """A comma after a unit parts two. One between digits may be a thousand's, or a decimal."""
    if isinstance(value, str):
        return re.split(r"(?<=[sS]) ?, ?(?=[\d.])", value)
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) else [value]


def read_budget(options: Mapping[str, Any]) -> Budget | None:
    """None if the options limit nothing."""
    given = {name: value for name, value in options.items() if value is not None}
    if len(latencies := _latencies(given.get("max_latency"))) > 1:
        raise UserError("only `run` takes several latencies. Give one.")
    if latencies:
        (given["max_latency"],) = latencies
    elif "measure_with" in given:
        raise UserError("--measure-with times a file for --max-latency. Give that too.")
    limits = {
        name: _amount(limit, given[limit.option])
        for name, limit in LIMITS.items()
        if limit.option in given
    }
    if not limits:
        if given.keys() & BudgetOptions.__annotations__:
            raise UserError(
                "--provider, --threads and --precision say how a budget is measured. "
                "Give one too, as in --max-latency 0.6ms."
            )
        return None
    threads, precision = given.get("threads", 1), str(given.get("export_precision", "fp32")).lower()
    require_whole("--threads", threads, 1, MAX_THREADS)
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    provider = str(given.get("provider", "cpu")).lower().removesuffix("executionprovider")
    return Budget(limits, provider, threads, precision, given.get("measure_with"))


NO_BUDGET = Budget({}, "cpu", 1, "fp32")


def read_ladder(options: Mapping[str, Any]) -> list[Budget | None]:
    """A budget for each of the latencies, rising."""
    latencies = _latencies(options.get("max_latency"))
    if len(latencies) < 2:
        return [read_budget(options)]
    if len(latencies) > MAX_LADDER:
        raise UserError(f"--max-latency takes at most {MAX_LADDER} latencies.")
    amounts = {_amount(LIMITS["latency_ms"], each) for each in latencies}
    return [read_budget({**options, "max_latency": each}) for each in sorted(amounts)]
