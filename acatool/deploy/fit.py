"""The widest network of a genotype within a budget."""

from dataclasses import dataclass
from typing import Any, Unpack

from acatool.console import warn
from acatool.errors import UserError
from acatool.genotype.sources import Source
from acatool.plan.budget import Budget, read_budget
from acatool.plan.fitting import Fitter
from acatool.plan.network import resolve
from acatool.plan.shape import MAX_CHANNELS, ShapeOptions


@dataclass(frozen=True)
class Fit:
    channels: int
    parameters: int
    macs: int
    shape: dict[str, Any]
    latency_ms: float | None  # these two are measured if the budget limits either
    file_bytes: int | None


def _fitter(budget: Budget) -> Fitter:
    if not budget.needs_file:
        return Fitter(budget)
    from acatool.deploy.gauge import MARGIN, FileGauge  # only a file needs torch

    return Fitter(budget, FileGauge(budget), MARGIN)


def fit(
    genotype: Source,
    *,
    max_params: str | float | None = None,
    max_macs: str | float | None = None,
    max_latency: str | float | None = None,
    max_size: str | float | None = None,
    provider: str | None = None,
    threads: int | None = None,
    export_precision: str | None = None,
    **shape: Unpack[ShapeOptions],
) -> Fit:
    """The most channels at which a genotype's network keeps within every budget given."""
    counts = {"max_params": max_params, "max_macs": max_macs}
    of_file = {"max_latency": max_latency, "max_size": max_size}
    runtime = {"provider": provider, "threads": threads, "export_precision": export_precision}
    budget = read_budget(counts | of_file | runtime)
    if budget is None:
        raise UserError(
            "give a budget: --max-latency 0.6ms, --max-macs 600M, --max-params 3.3M or "
            "--max-size 500kB."
        )
    resolved, base = resolve(genotype, shape)
    fitter = _fitter(budget)
    plan = fitter.widest(resolved, base)
    if plan is None:
        least = fitter.narrowest(resolved, base)
        raise fitter.refusal(least, "Raise the budget, or use fewer --cells.")
    if plan.shape.channels == MAX_CHANNELS:
        warn(f"{MAX_CHANNELS:,} channels is the limit, and the budget may allow more.")
    if "file_bytes" in budget.limits:
        warn("a trained file also records its training images, in 7 bytes each. Leave room for it.")
    footprint = fitter.footprint(plan)
    return Fit(channels=plan.shape.channels, shape=plan.shape.to_dict(), **vars(footprint))
