"""The widest network of a genotype within a budget."""

from dataclasses import dataclass, replace
from typing import Any, Unpack, cast

from acatool.budget.fitting import Fitter, counted, measuring_fitter
from acatool.config.budget import BudgetOptions, Footprint, single_budget
from acatool.config.merge import parse_options
from acatool.console import warn
from acatool.deploy.padding import is_padded_by_default
from acatool.errors import UserError
from acatool.genotype.model import Genotype
from acatool.genotype.sources import Source
from acatool.option import declared
from acatool.plan.network import Plan, make_plan, resolve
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


def _widest_compact(fitter: Fitter, genotype: Genotype, shape: Shape) -> Plan | None:
    """Return the widest compact network that fits with any zero channels of its usual file."""
    from acatool.deploy.latency import counted_in_file
    from acatool.nets.cells.target import CellArchitecture

    def count(plan: Plan) -> Footprint:
        if not fitter.budget.limits_counts or fitter.budget.share(counted(plan)) > 1:
            return counted(plan)  # then it need not be built
        return counted_in_file(CellArchitecture(plan))

    plan = replace(fitter, count=count).widest(genotype, shape)
    return plan and make_plan(
        genotype, replace(plan.shape, padded=is_padded_by_default(plan.shape))
    )


def _widest(fitter: Fitter, genotype: Genotype, shape: Shape) -> Plan:
    """Return the widest network that fits as `export` writes it by default, or refuse."""
    if shape.layout == COMPACT and shape.padded:
        plan = _widest_compact(fitter, genotype, shape)
    else:  # at a width that is named, it gets no zero channels
        shape = replace(shape, padded=False)
        plan = fitter.widest(genotype, shape)
    if plan:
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
    if plan.shape.channels == MAX_CHANNELS:
        warn(f"{MAX_CHANNELS:,} channels is the limit, and the budget may allow more.")
    footprint = fitter.footprint(plan)
    return Fit(channels=plan.shape.channels, shape=plan.shape.to_dict(), **vars(footprint))
