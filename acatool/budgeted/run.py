"""A run within a budget: it hands the stages a real trainer, a real profiler and a folder."""

import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.budgeted.profiler import FileProfiler, measure_file
from acatool.budgeted.proposals import cheapest, proposals
from acatool.budgeted.race import Candidate, Race, read_candidates, write_candidates
from acatool.budgeted.stages import (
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
from acatool.budgeted.trainer import ShortTrainer
from acatool.console import say, warn
from acatool.deploy.delivery import Outcome, deliver, draw_cells, export_and_test
from acatool.files import write_atomically
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_json
from acatool.genotype.sampling import sample
from acatool.plan.budget import Budget, Footprint
from acatool.plan.fitting import Fitter
from acatool.runs.files import CHOSEN_FILE, ONNX_FILE
from acatool.runs.migration import stored_description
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
from acatool.settings.recipe import TrainingRecipe
from acatool.settings.search import SearchRecipe
from acatool.training.setup import Job, Setup
from acatool.training.testing import Trained, card_of
from acatool.training.train import train_job, training_job

OTHERS = "others"  # the folder of the finalists that were not chosen


@dataclass(frozen=True)
class Budgeted:
    search: Job[SearchRecipe]
    training: Job[TrainingRecipe]
    budget: Budget
    frames: Frames
    fitter: Fitter


@dataclass(frozen=True)
class BudgetedFound(Found):
    """Its genotype is the searched finalist's, whichever won."""

    chosen: str  # `searched`, or a baseline's name
    chosen_genotype: Genotype


@dataclass(frozen=True)
class Finalist:
    name: str
    validation_accuracy: float  # in the last rung of the race
    test_accuracy: float
    latency_ms: float | None
    parameters: int
    macs: int
    file_bytes: int | None
    folder: str  # within the run's


@dataclass(frozen=True)
class BudgetedOutcome(Outcome):
    budget: dict[str, Any]  # the options that set it
    within_budget: bool
    latency_ms: float | None  # this and the size are of the final file
    file_bytes: int | None
    chosen: str  # `searched`, or a baseline's name
    searched: Finalist
    baselines: list[Finalist]


def prepare_budgeted(setup: Setup, budget: Budget) -> Budgeted:
    """It refuses a budget that nothing can meet, and writes nothing."""
    search, training = make_jobs(setup)
    if not setup.release.pads_within_counts:
        frame = without_padding(training.shape, setup.options, budget)
        training = training_job(training.setup.with_shape(frame))
    options, shape = training.setup.options, training.shape
    profiler = FileProfiler(budget, card_of(setup), str(setup.device))
    frames, fitter = choose_frames(options, shape), make_fitter(options, budget, shape, profiler)
    try_own_operations(search.recipe, shape, "direct")
    require_exportable(search.recipe)
    if not stored_description(options.out):  # a resumed run has passed this
        ranks.on_leader(lambda: require_feasible(fitter, frames, search.recipe.search_space))
    return Budgeted(search, training, budget, frames, fitter)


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
    selection = select(Race(budgeted.fitter, trainer, known, save), budgeted.frames, rungs, entries)
    say(f"On the validation images, {selection.chosen.family} is the best.", style="bold")
    return selection


def _search_and_race(budgeted: Budgeted, job: Job[SearchRecipe]) -> tuple[Found, Selection]:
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
    found, selection = _search_and_race(budgeted, budgeted.search)
    chosen = replace(selection.chosen.genotype, origin=found.genotype.origin)
    return BudgetedFound(**vars(found), chosen=selection.chosen.family, chosen_genotype=chosen)


def _train_in_full(candidate: Candidate, setup: Setup, out: Path) -> Trained:
    """As if the user had asked `train` for this network."""
    job = training_job(setup.with_shape(candidate.shape.to_dict()))
    return train_job(job.into(out), candidate.genotype)


def _train_other(budgeted: Budgeted, candidate: Candidate, out: Path) -> float:
    """A finalist that was not chosen. Its test accuracy is in the bits of the chosen one's."""
    setup = budgeted.training.setup.with_options(errors=None, confusion=None)
    trained = _train_in_full(candidate, setup, out)
    if budgeted.budget.precision == "fp32":
        return trained.test_accuracy
    _, accuracy = ranks.on_leader(lambda: export_and_test(setup, trained, out / ONNX_FILE))
    return accuracy


def _finalist(candidate: Candidate, test_accuracy: float, folder: str) -> Finalist:
    return Finalist(
        name=candidate.family,
        validation_accuracy=candidate.rungs[-1].accuracy,
        test_accuracy=test_accuracy,
        folder=folder,
        **vars(candidate.footprint),
    )


def _measure(budgeted: Budgeted, chosen: Candidate, file: Path) -> Footprint:
    budget = budgeted.budget
    final = measure_file(file, chosen.plan, budget, str(budgeted.training.setup.device))
    if budget.load(final) > 1:
        warn(
            f"{file} misses the budget of {budget}: it takes {budget.describe(vars(final))}, "
            f"and took {budget.describe(vars(chosen.footprint))} when it was chosen. If the "
            "machine is busy now, repeat the command with --resume later to time it again."
        )
    return final


def run_within(budgeted: Budgeted, folder: Path) -> BudgetedOutcome:
    """All finalists are trained in the same way. The choice is made before any is tested."""
    setup, budget = budgeted.training.setup, budgeted.budget
    _, selection = _search_and_race(budgeted, budgeted.search.into(folder / "search"))
    chosen = selection.chosen
    ranks.on_leader(lambda: draw_cells(chosen.genotype, chosen.shape, folder))
    trained = _train_in_full(chosen, setup, folder / "train")
    outcome = ranks.on_leader(lambda: deliver(setup, folder, chosen.genotype, trained))
    finalists = []
    for candidate in selection.finalists:
        place, accuracy = "train", outcome.test_accuracy
        if candidate is not chosen:
            place = f"{OTHERS}/{candidate.family}"
            accuracy = _train_other(budgeted, candidate, folder / place)
        finalists.append(_finalist(candidate, accuracy, place))
    final = ranks.on_leader(lambda: _measure(budgeted, chosen, folder / ONNX_FILE))
    return BudgetedOutcome(
        **vars(outcome),
        budget=budget.options(),
        within_budget=budget.load(final) <= 1,
        latency_ms=final.latency_ms,
        file_bytes=final.file_bytes,
        chosen=chosen.family,
        searched=finalists[0],
        baselines=finalists[1:],
    )
