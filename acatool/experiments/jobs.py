"""A search and the training that follows it, from one set of options."""

from dataclasses import replace
from typing import Unpack

from acatool.experiments.budgeted import BudgetedSearch, with_defaults
from acatool.plan.budget import read_budget
from acatool.search.methods import METHODS
from acatool.search.recipe import SearchRecipe
from acatool.search.run import SEARCH, Found, method_of, run_search_job, search_job
from acatool.training.recipe import TrainingRecipe
from acatool.training.settings import BudgetedRunOptions, merge
from acatool.training.setup import Job, Setup, set_up
from acatool.training.train import training_job

# Its candidates are trained, so it takes `train.` settings too.
BUDGETED_SEARCH = replace(SEARCH, phases={"search": SearchRecipe, "train": TrainingRecipe})


def make_jobs(setup: Setup) -> tuple[Job[SearchRecipe], Job[TrainingRecipe]]:
    """`paper` trains the net as the method's paper does."""
    search = search_job(setup.with_options(align=None, se=None))
    if setup.recipe_name == "paper":
        setup = replace(setup, recipe_name=METHODS[method_of(setup)].evaluation)
    return search, training_job(setup)


def run_search(
    method: str | None = None, *, space: str | None = None, **options: Unpack[BudgetedRunOptions]
) -> Found:
    """Search for a genotype, by default with `aca`. Within a budget it comes with its shape."""
    call = {**options, "method": method, "space": space}
    merged, changes = merge(BUDGETED_SEARCH, call)
    if budget := read_budget(merged):
        setup = set_up(BUDGETED_SEARCH, with_defaults(merged, budget), changes)
        return BudgetedSearch(*make_jobs(setup), budget).run()
    return run_search_job(search_job(set_up(SEARCH, *merge(SEARCH, call))))
