"""The net in which a sampling search holds each cell against a budget."""

from dataclasses import replace
from random import Random

from acatool.budget.fitting import Fitter, measuring_fitter
from acatool.config.budget import single_budget
from acatool.config.options import Options, asked_shape
from acatool.config.search import SearchRecipe
from acatool.errors import UserError
from acatool.genotype.derive import drawn_from
from acatool.genotype.model import NB201
from acatool.jobs.inputs import Inputs
from acatool.jobs.stages import training_job
from acatool.plan.network import make_plan
from acatool.plan.shape import LAYOUTS, Shape
from acatool.search.sampling import CellBudget

DRAWN_CELLS = 21  # whose median cost sets the width


def _widest_for_most(fitter: Fitter, recipe: SearchRecipe, shape: Shape) -> Shape:
    """Return the widest shape in which the median cell fits, so that there is a real choice."""
    random, space = Random(0), recipe.search_space
    cells = [drawn_from(space, random, recipe.allocation) for _ in range(DRAWN_CELLS)]
    median = sorted(cells, key=lambda cell: make_plan(cell, shape).cost.macs)[DRAWN_CELLS // 2]
    widest = fitter.widest(median, shape)
    if widest is None:
        raise fitter.refusal(
            fitter.narrowest(median, shape), "Raise the budget, or lower train.cells."
        )
    return widest.shape


def cell_budget(options: Options, inputs: Inputs, recipe: SearchRecipe) -> CellBudget | None:
    """Return a sampling search's budget, if it has one.

    In NAS-Bench-201's space it limits the benchmark's own net. Elsewhere it limits the net that
    `train` would build, at the `train.channels` that are given, or else at a width that suits it.
    """
    budget = single_budget(options)
    if budget is None:
        return None
    fitter = measuring_fitter(budget, options["device"]) if budget.needs_file else Fitter(budget)
    if recipe.search_space.is_nb201:
        if asked_shape(options).keys() - {"layout"}:
            raise UserError("a budget limits NAS-Bench-201's own net, whose shape is fixed.")
        shape = replace(LAYOUTS[NB201], padded=False)
    else:
        shape = replace(training_job(options, inputs).shape, padded=False)
        if "channels" not in asked_shape(options):
            shape = _widest_for_most(fitter, recipe, shape)
    return CellBudget(budget, shape, lambda cell, shape: fitter.fits(make_plan(cell, shape)))
