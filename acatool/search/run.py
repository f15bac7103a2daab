"""A search from start to finish."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from acatool import __version__, ranks
from acatool.config.budget import BudgetOptions
from acatool.config.merge import RunKind, recipe_flags
from acatool.config.presets import TIMED
from acatool.config.recipe import TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.config.values import as_text
from acatool.console import say, warn
from acatool.devices import device_name
from acatool.errors import UserError
from acatool.files import write_atomically, write_json
from acatool.genotype.derive import Table
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.native import to_json
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.genotype.spaces import Space, names_nb201
from acatool.genotype.structure import collapse_warning
from acatool.nets.stack import require_buildable
from acatool.plan.supernet import plan_supernet
from acatool.search.eigenvalue import FIRST_TESTED
from acatool.search.methods import DEFAULT_METHOD, METHODS, method_named
from acatool.search.methods.table import behaviours_in, declared_settings
from acatool.search.progressive import ProgressiveSearch, divided
from acatool.store.description import Description
from acatool.store.files import RESULT_FILE, RESULT_HEADER, SEEN_FILE, Record, read_result
from acatool.store.folder import RunFolder
from acatool.training.loop import run_epochs
from acatool.training.setup import Job, Setup, make_job
from acatool.training.train import training_job

if TYPE_CHECKING:
    from acatool.genotype.benchmark import BenchmarkScore

SEARCH = RunKind(
    {"search": SearchRecipe},
    recipe_flags("search") | {"space": ("search.space",)},
    options=("method", *BudgetOptions.__annotations__),
    chooses_on_validation=True,
    declared=declared_settings,
)


@dataclass(frozen=True)
class Found:
    folder: Path
    genotype: Genotype
    seconds: float
    benchmark: "BenchmarkScore | None" = field(default=None, kw_only=True)  # of the cell found


@dataclass(frozen=True)
class Learnt:
    """What a super-net has learnt."""

    genotype: Genotype  # the method's own choice
    space: Space  # of the last stage
    strengths: Mapping[str, Table]
    seconds: float


def method_of(setup: Setup) -> str:
    name = str(setup.options.method or DEFAULT_METHOD)
    method_named(name)
    return name.lower()


def _in_its_layout(setup: Setup) -> Setup:
    """NAS-Bench-201's space and its layout imply each other."""
    options = setup.options
    asked = options.changes["search"].get("space")
    space = as_text(asked or METHODS[method_of(setup)].recipe.space)
    is_nb201 = names_nb201(space) or (asked is None and setup.layout == NB201)
    if options.budget and is_nb201:
        raise UserError("a budget races cells in frames of its own, and NAS-Bench-201's is fixed.")
    if options.layout and is_nb201 != (setup.layout == NB201):
        raise UserError("the space nb201 and the layout nb201 go together. Leave --layout out.")
    return setup.with_options(layout=NB201) if is_nb201 else setup


def search_job(setup: Setup) -> Job[SearchRecipe]:
    setup = _in_its_layout(setup)
    recipes = METHODS[method_of(setup)].recipes(setup.recipe_layout)
    recipes[TIMED] = recipes["modern"]  # a search's length is its own
    job = make_job(setup, "search", recipes, lambda recipe: len(divided(setup, recipe)[0]))
    job.recipe.check()
    METHODS[method_of(setup)].check(job.recipe)
    plan = plan_supernet(job.shape, job.recipe.search_space, job.recipe.mixed_op)
    require_buildable(plan.cost.parameters)  # planning has tried the user's operations too
    return job


def make_jobs(setup: Setup) -> tuple[Job[SearchRecipe], Job[TrainingRecipe]]:
    """A search and the training after it. `paper` trains the net as the method's paper does."""
    search = search_job(setup.with_options(align=None, se=None, padded=None))
    if search.setup.layout == NB201:
        setup = setup.with_options(layout=NB201)
    elif setup.recipe_name == "paper":
        setup = replace(setup, recipe_name=METHODS[method_of(setup)].evaluation)
    return search, training_job(setup)


def _warn_if_the_rule_cannot_stop(recipe: SearchRecipe) -> None:
    needed = FIRST_TESTED * recipe.eigenvalue_interval + 2
    if (
        recipe.eigenvalue_stop
        and min(recipe.epochs + recipe.tuning_epochs, recipe.all_epochs) < needed
    ):
        warn(f"eigenvalue_stop cannot stop a search of under {needed} epochs.")


def _provenance(job: Job[SearchRecipe], history: list[Record]) -> dict[str, object]:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    return {
        "tool": f"acatool {__version__}",
        "method": method_of(setup),
        "space": recipe.space,
        "data": Path(data.name).name,
        "images": len(data.train),
        "recipe": setup.recipe_name,
        "epochs": min(recipe.epochs, len(history)),
        "batch_size": recipe.batch_size,
        "seed": setup.seed,
        "device": device_name(setup.device),
    }


def describe_search(job: Job[SearchRecipe]) -> Description:
    method = method_of(job.setup)
    behaviours = behaviours_in(job.recipe, method)
    return replace(job.describe("search"), method=method, behaviours=behaviours)


def open_search(job: Job[SearchRecipe], description: Description) -> RunFolder:
    _, for_alpha = divided(job.setup, job.recipe)
    has_own_split = job.setup.data.validation is not None
    return job.open_folder(description, {} if has_own_split else {"alpha": for_alpha})


def learn(job: Job[SearchRecipe], run: RunFolder) -> Learnt:
    """Train the super-net and α, and let the method choose."""
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    for_weights, for_alpha = divided(setup, recipe)
    method = method_of(setup)
    streams = [job.batches(for_weights), job.batches(for_alpha)]
    search = ProgressiveSearch(job, METHODS[method])
    depths = ", then ".join(str(recipe.cells_in(stage)) for stage in range(recipe.stages))
    origin = "held out of train" if data.validation is None else "the val split"
    say(f"Searching {data} into {run.path}", style="bold")
    say(
        f"  {method} on space {recipe.space}, {depths} cells of {recipe.channels} channels; "
        f"{len(for_weights):,} images for the weights, {len(for_alpha):,} for α ({origin})"
        f"\n  {job}"
    )
    _warn_if_the_rule_cannot_stop(recipe)
    seen = data.seen.with_held_out(*data.held_out.values())
    ranks.on_leader(lambda: write_json(run.path / SEEN_FILE, RESULT_HEADER | seen.to_dict()))
    history = run_epochs(
        "search", search, streams, recipe.all_epochs, setup.seed, run, search.after_epoch
    )
    started = time.perf_counter()
    genotype = replace(search.genotype(history), provenance=_provenance(job, history))
    seconds = time.perf_counter() - started + sum(record["seconds"] for record in history)
    return Learnt(genotype, *search.strengths(history), seconds)


def store_search(folder: Path, genotype: Genotype, seconds: float) -> Found:
    """A finished search that is resumed keeps the time that it took."""
    seconds = float(read_result(folder).get("seconds", seconds))
    write_json(folder / RESULT_FILE, RESULT_HEADER | {"seconds": seconds})
    write_atomically(folder / GENOTYPE_FILE, to_json(genotype))
    return Found(folder, replace(genotype, origin=folder.resolve()), seconds)


def run_search_job(job: Job[SearchRecipe]) -> Found:
    with open_search(job, describe_search(job)) as run:
        learnt = learn(job, run)
        found = ranks.on_leader(lambda: store_search(run.path, learnt.genotype, learnt.seconds))
    if not job.recipe.chain and (warning := collapse_warning(found.genotype)):
        warn(warning)
    return found
