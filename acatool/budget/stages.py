"""How a budgeted run decides, from top to bottom.

1. The budget sets the defaults, and the frames that the nets may take.
2. The residual net finds its best frame.
3. The super-net's proposals race in that frame, by successive halving.
4. The finalist that does best on the validation images is chosen.

Nothing here trains, times or sees an image. The race brings the trainer and the profiler.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from acatool.budget.fitting import LATENCY_MARGIN, Fitter, Profiler, counted
from acatool.budget.proposals import cheapest, macs_of
from acatool.budget.race import SEARCHED, Candidate, Race
from acatool.config.budget import Budget
from acatool.config.options import Options
from acatool.config.presets import TIMED
from acatool.deploy.emit_cells import BLOCK
from acatool.errors import UserError
from acatool.genotype.model import Genotype
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.genotype.spaces import Space
from acatool.plan.network import Plan, make_plan
from acatool.plan.shape import COMPACT, Shape, stems_for
from acatool.search.methods import BUDGET_METHOD

MOST_CHANNELS = 96  # unless the user allows more. A loose budget should not take days to fill.
SPARE_BYTES = 2048  # a trained file has its calibration, and may need a few more nodes
DEPTHS = (2, 3, 6)
FIRST_RUNG, LAST_RUNG = 0.1, 0.3  # as shares of the whole training
LEAST_STEPS = 100  # fewer tell nets apart by luck
SURVIVORS = 1 / 4
LIGHT = 0.75  # of a residual block's cost
# A stem that halves the image once more affords a wider net, which leads at first and then stalls.
HEAD_START = 0.03  # in accuracy
WIDENING = 1.1  # of the winner's frame, which allocation then has to pay for


# 1. Before anything is trained


def with_defaults(options: Options, budget: Budget) -> Options:
    if options.allocation is not None:
        raise UserError(
            "a budget or a time limit allocates the channels itself. Leave --allocation out."
        )
    wants_blocks = budget.needs_file or not budget.limits  # blocks train fastest too
    return replace(
        options,
        budget=budget,
        layout=options.layout or COMPACT,
        method=options.method or BUDGET_METHOD,
        recipe=options.recipe or (TIMED if options.max_time else "modern"),
        align=BLOCK if options.align is None and wants_blocks else options.align,
    )


def without_padding(shape: Shape, options: Options, budget: Budget) -> dict[str, Any]:
    """Zero channels would add to a count, so the file gets none. Its widths are whole blocks,
    which are as fast, if the budget has room for a net of two of them."""
    if not budget.limits_counts:
        return {}
    in_blocks = replace(shape, align=BLOCK, channels=2 * BLOCK, cells=DEPTHS[0])
    has_room = budget.load(counted(make_plan(load_shipped(RESIDUAL), in_blocks))) <= 1
    is_free = options.align is None and shape.layout == COMPACT
    return {"padded": False, "align": BLOCK} if is_free and has_room else {"padded": False}


def make_fitter(options: Options, budget: Budget, shape: Shape, profiler: Profiler) -> Fitter:
    """Each net is made as wide as the budget allows, less what a measurement may be off by."""
    most_channels = shape.channels if "channels" in options.shape() else MOST_CHANNELS
    return Fitter(budget, profiler, LATENCY_MARGIN, SPARE_BYTES, most_channels)


@dataclass(frozen=True)
class Frames:
    """The shapes that a budget may choose among. The first of each list is the likeliest."""

    base: Shape
    stems: tuple[int | None, ...]
    depths: tuple[int, ...]

    @property
    def has_free_depth(self) -> bool:
        return len(self.depths) > 1

    def shape(self, stem: int | None, cells: int) -> Shape:
        return replace(self.base, stem=stem, cells=cells)

    def smallest(self) -> Shape:
        stem = max(self.stems, key=lambda stride: stride or 0)
        return self.shape(stem, 1 if self.has_free_depth else self.depths[0])


def choose_frames(options: Options, shape: Shape) -> Frames:
    """What the user has fixed stays fixed."""
    has_free_stem = shape.layout == COMPACT and options.stem is None
    stems = tuple(stems_for(shape.input)) if has_free_stem else (shape.stem,)
    return Frames(shape, stems, (shape.cells,) if "cells" in options.shape() else DEPTHS)


def require_feasible(fitter: Fitter, frames: Frames, space: Space) -> None:
    """The residual net must fit, and some cell of the space."""
    genotypes = (load_shipped(RESIDUAL), cheapest(space))
    least = max((fitter.narrowest(each, frames.smallest()) for each in genotypes), key=fitter.load)
    if not fitter.fits(least):
        raise fitter.refusal(least, "Raise the budget, or lower --image-size.")


@dataclass(frozen=True)
class Rungs:
    """The epochs of the race's two short trainings."""

    first: int
    last: int


def plan_rungs(epochs: int, steps_in_an_epoch: int) -> Rungs:
    """For a whole training of so many epochs."""

    def length(share: float) -> int:
        wanted = max(round(share * epochs), math.ceil(LEAST_STEPS / steps_in_an_epoch))
        return min(wanted, epochs)

    return Rungs(length(FIRST_RUNG), length(LAST_RUNG))


# 2. The baseline


def _widest(
    race: Race, name: str, family: str, genotype: Genotype, shape: Shape
) -> Candidate | None:
    shaped = replace(genotype, shape=shape.to_dict())  # each plan then notes its own there
    return race.enter(name, family, partial(race.fitter.widest, shaped, shape))


def _last_resort(race: Race, family: str, genotype: Genotype, frames: Frames) -> Candidate:
    """The narrowest is taken as it is: it was found to fit before the search began."""
    shape = frames.smallest()
    genotype = replace(genotype, shape=shape.to_dict())

    def fit() -> Plan:
        return race.fitter.widest(genotype, shape) or race.fitter.narrowest(genotype, shape)

    candidate = race.enter(f"{family}, smallest", family, fit)
    assert candidate is not None
    return candidate


def ranked(race: Race, candidates: Iterable[Candidate | None], epochs: int) -> list[Candidate]:
    """Those that fit, the best first: by validation loss, which is steadier than the accuracy."""

    def loss(candidate: Candidate) -> float:
        found = race.result(candidate, epochs).loss
        return math.inf if found is None else found

    return sorted(filter(None, candidates), key=loss)


def race_baseline(race: Race, frames: Frames, rungs: Rungs) -> Candidate:
    """The residual net in its best frame: first the stem, then the depth."""
    genotype = load_shipped(RESIDUAL)

    def enter(stem: int | None, cells: int) -> Candidate | None:
        name = f"{RESIDUAL}, {cells} cells" + (f", stem {stem}" if stem else "")
        return _widest(race, name, RESIDUAL, genotype, frames.shape(stem, cells))

    def merit(candidate: Candidate) -> float:
        halvings = math.log2(candidate.shape.stem or 1)
        return race.result(candidate, rungs.first).accuracy - HEAD_START * halvings

    stems = [enter(stem, frames.depths[0]) for stem in frames.stems]
    race.note(stems, f"lost on its stem: each halving must gain {100 * HEAD_START:.0f} points")
    best = max(filter(None, stems), key=merit, default=None)
    if best is None:
        return _last_resort(race, RESIDUAL, genotype, frames)
    depths = [enter(best.shape.stem, cells) for cells in frames.depths]
    race.note(depths, "another depth had a loss as low or lower")
    return ranked(race, depths, rungs.first)[0]


# 3. The proposals


def _frame_for(genotype: Genotype, frames: Frames, baseline: Shape) -> Shape:
    """The residual net's, with more cells if each is much lighter."""
    is_light = macs_of(genotype) < LIGHT * macs_of(load_shipped(RESIDUAL))
    if is_light and frames.has_free_depth:
        return replace(baseline, cells=baseline.cells + max(baseline.cells // 2, 1))
    return baseline


def _reallocated(fitter: Fitter, plan: Plan) -> Plan | None:
    """The next wider frame, with channels taken from the weak and the dear operations."""
    for channels in range(plan.shape.channels + 1, fitter.most_channels + 1):
        wider = replace(plan.shape, channels=channels)
        if wider.width(2) >= WIDENING * plan.shape.width(2):
            return fitter.allocated(plan.genotype, wider)
    return None


@dataclass(frozen=True)
class Entries:
    """What the search sends into the race."""

    proposals: Sequence[Genotype]
    last_resort: Genotype  # for a budget into which no proposal fits
    random: Sequence[Genotype] = ()  # baselines from the same space


def race_proposals(
    race: Race, frames: Frames, rungs: Rungs, entries: Entries, baseline: Shape
) -> Candidate:
    """All run the first rung, and the best quarter the last. Its winner meets a wider self."""
    candidates = [
        _widest(race, f"proposal {number}", SEARCHED, each, _frame_for(each, frames, baseline))
        for number, each in enumerate(entries.proposals, 1)
    ]
    order = ranked(race, candidates, rungs.first)
    race.note(order, "not among the quarter of the proposals with the lowest loss")
    if not order:
        order = [_last_resort(race, SEARCHED, entries.last_resort, frames)]
    survivors = order[: max(round(SURVIVORS * len(order)), 1)]
    best = ranked(race, survivors, rungs.last)[0]
    reallocate = partial(_reallocated, race.fitter, best.plan)
    wider = race.enter(f"{best.name}, allocated", SEARCHED, reallocate)
    race.note([*survivors, wider], "went on, but another proposal had a loss as low or lower")
    return ranked(race, [best, wider], rungs.last)[0]


def enter_random(race: Race, frames: Frames, entries: Entries, baseline: Shape) -> list[Candidate]:
    """They are framed as a proposal is, and no choice is made among them."""
    candidates = []
    for number, genotype in enumerate(entries.random, 1):
        name, shape = f"random-{number}", _frame_for(genotype, frames, baseline)
        candidates.append(_widest(race, name, name, genotype, shape))
    return list(filter(None, candidates))


# 4. The choice


@dataclass(frozen=True)
class Selection:
    finalists: list[Candidate]  # the searched network, and then the baselines
    chosen: Candidate


def select(race: Race, frames: Frames, rungs: Rungs, entries: Entries) -> Selection:
    """By accuracy in the last rung, and then by loss. A full tie goes to the searched net."""
    baseline = race_baseline(race, frames, rungs)
    searched = race_proposals(race, frames, rungs, entries, baseline.shape)
    finalists = [searched, baseline, *enter_random(race, frames, entries, baseline.shape)]

    def merit(candidate: Candidate) -> tuple[float, float]:
        last = race.result(candidate, rungs.last)
        return last.accuracy, -math.inf if last.loss is None else -last.loss

    chosen = max(finalists, key=merit)
    tied = [each for each in finalists if merit(each)[0] == merit(chosen)[0]]
    race.note(finalists, "finalist, with a lower accuracy")
    race.note(tied, "finalist, tied on accuracy")
    race.note([chosen], "chosen by its loss, after a tie" if len(tied) > 1 else "chosen")
    return Selection(finalists, chosen)
