"""Budgets: the most that a network may cost, and what one does cost."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, TypedDict

from acatool.errors import UserError, brief, unknown
from acatool.option import Option, declared, flag_of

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

    def parse(self, value: object) -> float:
        """Return the amount that a number with its unit stands for."""
        text = str(value).strip().lower().replace("_", "")
        found = re.fullmatch(f"({NUMBER}) ?(\\D{{0,3}})", text)
        flag, cure = flag_of(self.option), f"a number such as {self.example}"
        if not found or found[2] not in self.units or text.startswith("0,"):
            raise UserError(f"{flag} takes {cure}, not {brief(value)}.")
        exact = Fraction(found[1].replace(",", "")) * self.units[found[2]]
        amount = float(exact) if self.units is _MILLISECONDS else int(exact)
        if not amount:
            raise UserError(f"{flag} {value} leaves nothing. Give {cure}.")
        return amount


LATENCY = Limit("max_latency", _MILLISECONDS, "0.6ms or 600us, or in `run` 0.3ms,1ms", "{:.3g} ms")
MACS = Limit("max_macs", _COUNTS, "600M or 250k", "{:,.0f} multiply-adds")
PARAMETERS = Limit("max_params", _COUNTS, "3.3M or 250k", "{:,.0f} parameters")
SIZE = Limit("max_size", _BYTES, "500kB or 2MiB", "{:,.0f} bytes")
LIMITS = {"latency_ms": LATENCY, "macs": MACS, "parameters": PARAMETERS, "file_bytes": SIZE}


def _parse_latencies(value: Any) -> list[float]:
    """Return one latency or a ladder's, rising. Only a comma after a unit parts two."""
    if isinstance(value, str):
        value = re.split(r"(?<=[sS]) ?, ?(?=[\d.])", value)
    latencies = value if isinstance(value, Sequence) else [value]
    if len(latencies) > MAX_LADDER:
        raise UserError(f"--max-latency takes at most {MAX_LADDER} latencies.")
    return sorted(set(map(LATENCY.parse, latencies)))


def _parse_provider(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def _parse_precision(name: str) -> str:
    if name.lower() not in PRECISIONS:
        raise unknown("precision", name, PRECISIONS)
    return name.lower()


class CountOptions(TypedDict, total=False):
    """The limits that can be counted, with no file to measure."""

    max_macs: Annotated[str | float, Option("Multiply-adds, as in 600M.", parse=MACS.parse)]
    max_params: Annotated[str | float, Option("Parameters, as in 3.3M.", parse=PARAMETERS.parse)]


class BudgetOptions(CountOptions, total=False):
    """All limits on a network, and how its ONNX file is measured."""

    max_latency: Annotated[
        str | float | Sequence[str | float],
        Option(
            "For one image, as in 0.6ms. `run` takes several: 0.3ms,1ms.", parse=_parse_latencies
        ),
    ]
    max_size: Annotated[str | float, Option("Of the ONNX file, as in 500kB.", parse=SIZE.parse)]
    provider: Annotated[
        str, Option("onnxruntime's, for the latency.", "cpu", parse=_parse_provider)
    ]
    threads: Annotated[int, Option("The threads for the latency.", 1, within=(1, MAX_THREADS))]
    measure_with: Annotated[str, Option("A command that prints an ONNX file's milliseconds.")]
    export_precision: Annotated[
        str,
        Option(
            "The file's: fp32, fp16 or int8.", "fp32", parse=_parse_precision, flag="--precision"
        ),
    ]


@dataclass(frozen=True)
class Footprint:
    """What a network costs. The last two are measured on its ONNX file, if at all."""

    parameters: int
    macs: int
    latency_ms: float | None = None
    file_bytes: int | None = None


@dataclass(frozen=True)
class Budget:
    """Limits on a network's footprint, and the runtime in which it is measured."""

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

    @property
    def name(self) -> str:
        """The name of its rung of a ladder, and of that net's folder."""
        return f"{self.limits.get('latency_ms', 0):.10g}ms"

    def share(self, footprint: Footprint) -> float:
        """Return the share of the tightest measured limit that a net takes. Up to 1 it fits."""
        costs = vars(footprint)
        taken = [costs[name] / most for name, most in self.limits.items() if costs[name]]
        return float(max(taken, default=0))

    def describe(self, costs: Mapping[str, Any]) -> str:
        """Put into words those of the costs that it limits."""
        return " and ".join(LIMITS[name].form.format(costs[name]) for name in self.limits)

    def options(self) -> dict[str, Any]:
        """Return the options that would give it again."""
        limits = {LIMITS[name].option: most for name, most in self.limits.items()}
        runtime = {"provider": self.provider, "threads": self.threads}
        own = {"measure_with": self.command} if self.command else {}
        return limits | runtime | {"export_precision": self.precision} | own

    def __str__(self) -> str:
        runtime = f" ({self.precision} on {self.provider}, threads: {self.threads})"
        if self.command:
            runtime = f" ({self.precision}, timed by {self.command})"
        return self.describe(self.limits) + (runtime if self.needs_file else "") or "no budget"


_DEFAULTS = {name: option.default for name, (_, option) in declared(BudgetOptions).items()}
_RUNTIME = ("provider", "threads", "export_precision", "measure_with")
NO_BUDGET = Budget({}, *(_DEFAULTS[name] for name in _RUNTIME))


def budgets_in(options: Mapping[str, Any]) -> list[Budget]:
    """Return the budget that parsed options set, or a ladder's in rising order, or none."""
    given = _DEFAULTS | dict(options)
    if given["measure_with"] and not given["max_latency"]:
        raise UserError("--measure-with times a file for --max-latency. Give that too.")
    budgets = []
    for latency in given["max_latency"] or [None]:
        amounts = given | {"max_latency": latency}
        limits = {
            name: amounts[each.option] for name, each in LIMITS.items() if amounts[each.option]
        }
        budgets.append(Budget(limits, *(given[name] for name in _RUNTIME)))
    if budgets == [NO_BUDGET]:
        return []
    if not budgets[0].limits:
        raise UserError(
            "--provider, --threads and --precision say how a budget is measured. "
            "Give one too, as in --max-latency 0.6ms."
        )
    return budgets


def single_budget(options: Mapping[str, Any]) -> Budget | None:
    """Return the budget of a command that takes no ladder, if the options set one."""
    budgets = budgets_in(options)
    if len(budgets) > 1:
        raise UserError("only `run` takes several latencies. Give one.")
    return budgets[0] if budgets else None
