"""The widest network of a genotype within a budget."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

from acatool.budget.fitting import LATENCY_MARGIN, Fitter, counted
from acatool.config.budget import Budget, Footprint, read_budget
from acatool.console import warn
from acatool.errors import UserError
from acatool.genotype.model import Genotype
from acatool.genotype.sources import Source
from acatool.plan.network import Plan, resolve
from acatool.plan.shape import COMPACT, MAX_CHANNELS, Shape, ShapeOptions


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
    from acatool.budget.profiler import FileProfiler  # only a file needs torch

    return Fitter(budget, FileProfiler(budget), LATENCY_MARGIN)


def _widest_padded(fitter: Fitter, genotype: Genotype, shape: Shape) -> Plan | None:
    """The widest whose usual, padded file keeps within the counts."""
    from acatool.budget.profiler import counted_in_file

    def count(plan: Plan) -> Footprint:
        is_too_dear = fitter.budget.load(counted(plan)) > 1  # then it need not be built
        return counted(plan) if is_too_dear else counted_in_file(plan)

    return replace(fitter, count=count).widest(genotype, shape)


def _widest(fitter: Fitter, genotype: Genotype, shape: Shape) -> Plan:
    """Padding adds to the counts. A compact net takes widths that allow for it, if any do. Others
    would lose too much, and are exported unpadded."""
    if fitter.budget.limits_counts and shape.padded:
        if shape.layout == COMPACT and (plan := _widest_padded(fitter, genotype, shape)):
            return plan
        shape = replace(shape, padded=False)
    if plan := fitter.widest(genotype, shape):
        return plan
    least = fitter.narrowest(genotype, shape)
    raise fitter.refusal(least, "Raise the budget, or use fewer --cells.")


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
    measure_with: str | None = None,
    **shape: Unpack[ShapeOptions],
) -> Fit:
    """The most channels at which a genotype's network keeps within every budget given."""
    counts = {"max_params": max_params, "max_macs": max_macs}
    of_file = {"max_latency": max_latency, "max_size": max_size}
    runtime = {"provider": provider, "threads": threads, "export_precision": export_precision}
    budget = read_budget(counts | of_file | runtime | {"measure_with": measure_with})
    if budget is None:
        raise UserError(
            "give a budget: --max-latency 0.6ms, --max-macs 600M, --max-params 3.3M or "
            "--max-size 500kB."
        )
    resolved, base = resolve(genotype, shape)
    fitter = _fitter(budget)
    plan = _widest(fitter, resolved, base)
    if not plan.shape.padded:
        warn("export it with --unpadded. The usual zero channels would add to these counts.")
    if plan.shape.channels == MAX_CHANNELS:
        warn(f"{MAX_CHANNELS:,} channels is the limit, and the budget may allow more.")
    if "file_bytes" in budget.limits:
        warn("leave room: a trained file also records its training images, in 7 to 14 bytes each.")
    footprint = fitter.footprint(plan)
    return Fit(channels=plan.shape.channels, shape=plan.shape.to_dict(), **vars(footprint))
