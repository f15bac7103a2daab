"""A search on its own: for a genotype, and within a budget for its shape too."""

from dataclasses import dataclass, replace
from typing import Unpack

from acatool.config.budget import single_budget
from acatool.config.merge import merge
from acatool.config.options import FITTED_SEARCH, SEARCH, SearchOptions
from acatool.console import keeping_warnings, kept_warnings
from acatool.genotype.benchmark import BenchmarkScore
from acatool.genotype.model import Genotype
from acatool.jobs.candidates import choose, fit_candidates, proposed_cells
from acatool.jobs.cell_budget import cell_budget
from acatool.jobs.inputs import open_inputs
from acatool.jobs.planning import plan_run
from acatool.jobs.shaping import method_recipe
from acatool.jobs.stages import search_job, search_stage
from acatool.plan.benchmark import standing_of
from acatool.search.methods import DEFAULT_METHOD
from acatool.search.methods.table import declared_settings
from acatool.search.run import Found
from acatool.store.timetable import write_plan


@dataclass(frozen=True)
class Scored(Found):
    """The result of a search, with NAS-Bench-201's figures for a cell of that space."""

    benchmark: BenchmarkScore | None


@dataclass(frozen=True)
class Fitted(Scored):
    """The result of a search within a budget. Its genotypes have their shapes."""

    chosen: str  # `searched`, or the name of a random baseline that has beaten it
    chosen_genotype: Genotype


@keeping_warnings()
def run_search(method: str | None = None, /, **options: Unpack[SearchOptions]) -> Scored:
    """Search for a genotype, by default with `aca`. Within a budget it comes with its shape."""
    call = {"method": method, **options}
    asked = merge(FITTED_SEARCH, call, declared_settings())
    if single_budget(asked) is None:
        asked = merge(SEARCH, call, declared_settings())
        asked.setdefault("method", DEFAULT_METHOD)
        inputs = open_inputs(SEARCH, asked, chooses_on_validation=True)
        found = search_stage(asked, inputs, search_job(asked, inputs))
        return Scored(**vars(found), benchmark=standing_of(found.genotype))

    if "method" in asked and method_recipe(asked, "sampler").samples:
        inputs = open_inputs(FITTED_SEARCH, asked, chooses_on_validation=True)
        job = search_job(asked, inputs)
        limit = cell_budget(asked, inputs, job.recipe)
        found = search_stage(asked, inputs, job, FITTED_SEARCH, limit=limit)
        return Scored(**vars(found), benchmark=standing_of(found.genotype))

    planned = plan_run(FITTED_SEARCH, asked)
    assert planned.search is not None
    assert planned.time_plan is not None
    found = search_stage(planned.options, planned.inputs, planned.search, FITTED_SEARCH)
    write_plan(found.folder, planned.time_plan)
    cells = proposed_cells(planned, found, with_residual=False)
    chosen, finalists = choose(planned, fit_candidates(planned, cells, found, found.folder), found)
    searched, best = (
        replace(each.genotype, origin=found.genotype.origin) for each in (finalists[0], chosen)
    )
    return Fitted(found.folder, searched, found.seconds, kept_warnings(), None, chosen.family, best)
