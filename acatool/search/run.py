"""A search from start to finish."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from acatool import __version__, ranks
from acatool.console import say, warn
from acatool.files import write_atomically, write_json
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_json
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.genotype.structure import collapse_warning
from acatool.nets.custom import OWN_OPERATIONS
from acatool.plan.budget import BudgetOptions
from acatool.plan.supernet import plan_supernet
from acatool.search.eigenvalue import FIRST_TESTED
from acatool.search.methods import DEFAULT_METHOD, METHODS, method_named, own_methods
from acatool.search.progressive import ProgressiveSearch, Strengths, divided
from acatool.search.recipe import SearchRecipe
from acatool.training.devices import device_name
from acatool.training.loop import run_epochs
from acatool.training.runs import RESULT_FILE, RESULT_HEADER, Record, read_result
from acatool.training.settings import Command, recipe_flags
from acatool.training.setup import Job, Setup, make_job

SEARCH = Command(
    {"search": SearchRecipe},
    recipe_flags("search") | {"space": ("search.space",)},
    options=("method", *BudgetOptions.__annotations__),
)

# The last word on the genotype, given the strengths, the method's own choice and the folder.
Decide = Callable[[Strengths, Genotype, Path], Genotype]


@dataclass(frozen=True)
class Found:
    folder: Path
    genotype: Genotype
    seconds: float


def method_of(setup: Setup) -> str:
    name = str(setup.options.get("method", DEFAULT_METHOD))
    method_named(name)
    return name.lower()


def search_job(setup: Setup) -> Job[SearchRecipe]:
    recipes = METHODS[method_of(setup)].recipes(setup.recipe_layout)
    job = make_job(setup, "search", recipes, lambda recipe: len(divided(setup, recipe)[0]))
    job.recipe.check()
    METHODS[method_of(setup)].check(job.recipe)
    plan_supernet(job.shape, job.recipe.search_space, job.recipe.mixed_op)  # tries own operations
    return job


def registered_by_user(job: Job[SearchRecipe]) -> list[str]:
    """What a search needs that acatool does not bring."""
    rows = job.recipe.search_space.normal
    operations = [op for op in OWN_OPERATIONS if any(op in row for row in rows)]
    return [*operations, *({method_of(job.setup)} & own_methods().keys())]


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


def _selected(strengths: Strengths, selected: Genotype, folder: Path) -> Genotype:
    return selected


def _store(folder: Path, genotype: Genotype, seconds: float) -> float:
    """A finished search that is resumed keeps the time that it took."""
    seconds = float(read_result(folder).get("seconds", seconds))
    write_json(folder / RESULT_FILE, RESULT_HEADER | {"seconds": seconds})
    write_atomically(folder / GENOTYPE_FILE, to_json(genotype))
    return seconds


def run_search_job(job: Job[SearchRecipe], decide: Decide = _selected, **details: Any) -> Found:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    for_weights, for_alpha = divided(setup, recipe)
    method = method_of(setup)
    streams = [job.batches(for_weights), job.batches(for_alpha)]
    search = ProgressiveSearch(job, METHODS[method])
    held = {} if data.validation is not None else {"alpha": for_alpha}
    depths = ", then ".join(str(recipe.cells_in(stage)) for stage in range(recipe.stages))
    origin = "held out of train" if held else "the val split"
    with job.open_folder(
        "search", held, method=method, registered=registered_by_user(job), **details
    ) as run:
        say(f"Searching {data} into {run.path}", style="bold")
        say(
            f"  {method} on space {recipe.space}, {depths} cells of {recipe.channels} channels; "
            f"{len(for_weights):,} images for the weights, {len(for_alpha):,} for α ({origin})"
            f"\n  {job}"
        )

        _warn_if_the_rule_cannot_stop(recipe)

        history = run_epochs(
            "search", search, streams, recipe.all_epochs, setup.seed, run, search.after_epoch
        )

        started = time.perf_counter()
        genotype = replace(search.genotype(history), provenance=_provenance(job, history))
        genotype = decide(search.strengths(history), genotype, run.path)
        seconds = time.perf_counter() - started + sum(record["seconds"] for record in history)
        seconds = ranks.on_leader(lambda: _store(run.path, genotype, seconds))
    if not recipe.chain and (warning := collapse_warning(genotype)):
        warn(warning)
    return Found(run.path, genotype, seconds)
