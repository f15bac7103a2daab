"""The widest network of a genotype within a budget."""

from dataclasses import dataclass, replace
from typing import Any, Unpack, cast

from acatool.budget.fitting import Fitter, counted, measuring_fitter
from acatool.config.budget import BudgetOptions, Footprint, single_budget
from acatool.config.merge import parse_options
from acatool.console import warn
from acatool.errors import UserError
from acatool.genotype.model import Genotype
from acatool.genotype.sources import Source
from acatool.option import declared
from acatool.plan.network import Plan, resolve
from acatool.plan.shape import COMPACT, MAX_CHANNELS, Shape, ShapeOptions


@dataclass(frozen=True)
class Fit:
    """The widest network that fits, and what it costs."""

    channels: int
    parameters: int
    macs: int
    shape: dict[str, Any]
    latency_ms: float | None  # these two are measured if the budget limits either
    file_bytes: int | None


class FitOptions(BudgetOptions, ShapeOptions):
    """The keyword arguments of `fit`."""


def _widest_padded(fitter: Fitter, genotype: Genotype, shape: Shape) -> Plan | None:
    """Return the widest network whose usual, padded file keeps within the counts."""
    from acatool.deploy.latency import counted_in_file
    from acatool.nets.cells.target import CellArchitecture

    def count(plan: Plan) -> Footprint:
        if fitter.budget.share(counted(plan)) > 1:  # then it need not be built
            return counted(plan)
        return counted_in_file(CellArchitecture(plan))

    return replace(fitter, count=count).widest(genotype, shape)


def _widest(fitter: Fitter, genotype: Genotype, shape: Shape) -> Plan:
    """Return the widest network that fits, or refuse.

    Padding adds to the counts. A compact net takes widths that allow for it, if any do. Others
    would lose too much, and are exported unpadded.
    """
    if fitter.budget.limits_counts and shape.padded:
        if shape.layout == COMPACT and (plan := _widest_padded(fitter, genotype, shape)):
            return plan
        shape = replace(shape, padded=False)
    if plan := fitter.widest(genotype, shape):
        return plan
    least = fitter.narrowest(genotype, shape)
    raise fitter.refusal(least, "Raise the budget, or use fewer --cells.")


def fit(genotype: Source, **options: Unpack[FitOptions]) -> Fit:
    """Find the most channels at which a genotype's network keeps within every budget given."""
    given = parse_options(FitOptions, options)
    budget = single_budget(given)
    if budget is None:
        raise UserError(
            "give a budget: --max-latency 0.6ms, --max-macs 600M, --max-params 3.3M or "
            "--max-size 500kB."
        )
    shape = {name: given[name] for name in declared(ShapeOptions) if name in given}
    resolved, base = resolve(genotype, cast(ShapeOptions, shape))
    fitter = measuring_fitter(budget) if budget.needs_file else Fitter(budget)
    plan = _widest(fitter, resolved, base)
    if not plan.shape.padded:
        warn("export it with --unpadded. The usual zero channels would add to these counts.")
    if plan.shape.channels == MAX_CHANNELS:
        warn(f"{MAX_CHANNELS:,} channels is the limit, and the budget may allow more.")
    if "file_bytes" in budget.limits:
        warn("leave room: a trained file also records its training images, in 7 to 14 bytes each.")
    footprint = fitter.footprint(plan)
    return Fit(channels=plan.shape.channels, shape=plan.shape.to_dict(), **vars(footprint))
