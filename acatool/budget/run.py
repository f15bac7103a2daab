"""A search within a budget: it hands the stages a real trainer, a real profiler and a folder."""

import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.budget.fitting import Fitter
from acatool.budget.profiler import FileProfiler
from acatool.budget.proposals import cheapest, proposals
from acatool.budget.race import Race, read_candidates, write_candidates
from acatool.budget.stages import (
    Entries,
    Frames,
    Selection,
    choose_frames,
    make_fitter,
    plan_rungs,
    require_feasible,
    select,
    without_padding,
)
from acatool.budget.trainer import ShortTrainer
from acatool.config.budget import Budget
from acatool.config.recipe import TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.console import say
from acatool.files import write_atomically
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_json
from acatool.genotype.sampling import sample
from acatool.search.preflight import require_exportable, try_own_operations
from acatool.search.run import (
    Found,
    Learnt,
    describe_search,
    learn,
    make_jobs,
    open_search,
    store_search,
)
from acatool.store.files import CHOSEN_FILE
from acatool.store.migration import stored_description
from acatool.store.timetable import Timetable
from acatool.training.setup import Job, Setup
from acatool.training.testing import card_of
from acatool.training.train import training_job


@dataclass(frozen=True)
class Budgeted:
    search: Job[SearchRecipe]
    training: Job[TrainingRecipe]
    budget: Budget
    frames: Frames
    fitter: Fitter
    timetable: Timetable | None = None


@dataclass(frozen=True)
class BudgetedFound(Found):
    """Its genotype is the searched finalist's, whichever won."""

    chosen: str  # `searched`, or a baseline's name
    chosen_genotype: Genotype


def budgeted_in(setup: Setup, budget: Budget) -> Budgeted:
    search, training = make_jobs(setup)
    if not setup.release.pads_within_counts:
        frame = without_padding(training.shape, setup.options, budget)
        training = training_job(training.setup.with_shape(frame))
    options, shape = training.setup.options, training.shape
    profiler = FileProfiler(budget, card_of(setup), str(setup.device))
    frames, fitter = choose_frames(options, shape), make_fitter(options, budget, shape, profiler)
    if options.max_time:  # which has chosen the frame
        frames = Frames(shape, (shape.stem,), (shape.cells,))
    try_own_operations(search.recipe, shape, "direct")
    require_exportable(search.recipe)
    return Budgeted(search, training, budget, frames, fitter)


def prepare_budgeted(setup: Setup, budget: Budget) -> Budgeted:
    """It refuses a budget that nothing can meet, and writes nothing."""
    budgeted = budgeted_in(setup, budget)
    if not stored_description(setup.options.out):  # a resumed run has passed this
        lowest, *_ = *setup.options.lower_budgets, budget
        fitter, space = replace(budgeted.fitter, budget=lowest), budgeted.search.recipe.search_space
        ranks.on_leader(lambda: require_feasible(fitter, budgeted.frames, space))
    return budgeted


def _entries(learnt: Learnt, job: Job[SearchRecipe], budget: Budget) -> Entries:
    recipe, seed = job.recipe, job.setup.seed
    origin = {**learnt.genotype.provenance, "budget": str(budget)}
    proposed = proposals(learnt.genotype, learnt.strengths, learnt.space, seed)
    seeds = ((seed * 1000 + number) % 2**63 for number in range(1, recipe.random_baselines + 1))
    return Entries(
        proposals=[replace(one, provenance=origin) for one in islice(proposed, recipe.candidates)],
        last_resort=replace(cheapest(recipe.search_space), provenance=origin),
        random=[
            sample(recipe.space, seed=s, nodes=recipe.nodes, chain=recipe.chain) for s in seeds
        ],
    )


def _race(budgeted: Budgeted, entries: Entries, folder: Path) -> Selection:
    trainer = ShortTrainer(budgeted.training)
    known = ranks.on_leader(lambda: read_candidates(folder))
    save = partial(write_candidates, folder, len(trainer.validation))
    rungs = plan_rungs(budgeted.training.recipe.epochs, trainer.steps_in_an_epoch)
    say(f"Racing networks within {budgeted.budget}", style="bold")
    race = Race(budgeted.fitter, trainer, known, save)
    selection = select(race, budgeted.frames, rungs, entries)
    save(race.candidates, race.outcomes)
    outcome = race.outcomes[selection.chosen.name]
    say(f"On the validation images, {selection.chosen.family} is {outcome}.", style="bold")
    return selection


def search_and_race(budgeted: Budgeted, job: Job[SearchRecipe]) -> tuple[Found, Selection]:
    training, budget = budgeted.training, budgeted.budget
    racing: dict[str, Any] = {"budget": budget, "train": training.recipe, "frame": training.shape}
    with open_search(job, replace(describe_search(job), **racing)) as run:
        learnt = learn(job, run)
        started = time.perf_counter()
        selection = _race(budgeted, _entries(learnt, job, budget), run.path)
        seconds = learnt.seconds + time.perf_counter() - started
        searched, chosen = selection.finalists[0].genotype, selection.chosen.genotype
        ranks.on_leader(lambda: write_atomically(run.path / CHOSEN_FILE, to_json(chosen)))
        return ranks.on_leader(lambda: store_search(run.path, searched, seconds)), selection


def search_within(budgeted: Budgeted) -> BudgetedFound:
    found, selection = search_and_race(budgeted, budgeted.search)
    chosen = replace(selection.chosen.genotype, origin=found.genotype.origin)
    return BudgetedFound(**vars(found), chosen=selection.chosen.family, chosen_genotype=chosen)
