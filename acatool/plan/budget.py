"""The widest network within a budget."""

import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from math import inf
from typing import Any, Unpack

from acatool.console import warn
from acatool.errors import UserError, brief
from acatool.genotype.sources import Source
from acatool.plan.allocation import fixed_refill
from acatool.plan.layers import Cost
from acatool.plan.network import make_plan, resolve
from acatool.plan.shape import MAX_CHANNELS, ShapeOptions

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}
AMOUNT = re.compile(
    r"((?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{0,30})?(?:e\+?\d\d?)?) ?([kmgbt]?)"
)


def parse_amount(flag: str, value: str | float | None) -> float:
    if value is None:
        return inf
    found = AMOUNT.fullmatch(str(value).strip().lower().replace("_", ""))
    if not found:
        raise UserError(f"{flag} takes a number such as 600M, 3.3M or 250k, not {brief(value)}.")
    return int(Fraction(found[1].replace(",", "")) * UNITS[found[2]])


@dataclass(frozen=True)
class Fit:
    channels: int
    parameters: int
    macs: int
    shape: dict[str, Any]


def fit(
    genotype: Source,
    *,
    max_params: str | float | None = None,
    max_macs: str | float | None = None,
    **shape: Unpack[ShapeOptions],
) -> Fit:
    """The most channels at which a genotype's network keeps within every budget given."""
    if max_params is None and max_macs is None:
        raise UserError("give a budget: --max-params 3.3M, --max-macs 600M, or both.")
    parameters, macs = (
        parse_amount("--max-params", max_params),
        parse_amount("--max-macs", max_macs),
    )
    resolved, base = resolve(genotype, shape)

    @cache
    def cost(channels: int) -> Cost:
        return make_plan(resolved, replace(base, channels=channels)).cost

    def too_dear(channels: int) -> bool:
        return cost(channels).parameters > parameters or cost(channels).macs > macs

    least = min(fixed_refill(resolved.allocation) + 1, MAX_CHANNELS)
    if too_dear(least):
        raise UserError(
            f"even --channels {least} costs {cost(least).parameters:,} parameters and "
            f"{cost(least).macs:,} multiply-adds. Raise the budget, or use fewer --cells."
        )
    widths = range(least, MAX_CHANNELS + 1)
    over = bisect_left(widths, True, key=too_dear)
    # Where an aligned width jumps, its refill shrinks, so a little further on the cost may dip.
    best = next(n for n in reversed(widths[: over + base.align]) if not too_dear(n))
    if best == MAX_CHANNELS:
        warn(f"{MAX_CHANNELS:,} channels is the limit, and the budget may allow more.")
    return Fit(best, cost(best).parameters, cost(best).macs, replace(base, channels=best).to_dict())
