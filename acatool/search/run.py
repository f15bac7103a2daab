"""A search from start to finish."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from acatool import __version__, ranks
from acatool.console import say, warn
from acatool.errors import choose
from acatool.files import write_atomically
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_json
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.genotype.structure import collapse_warning
from acatool.plan.budget import BudgetOptions
from acatool.search.methods import DEFAULT_METHOD, METHODS
from acatool.search.progressive import ProgressiveSearch, divided
from acatool.search.recipe import SearchRecipe
from acatool.seeds import seeded
from acatool.training.devices import device_name
from acatool.training.loop import run_epochs
from acatool.training.settings import Command, recipe_flags
from acatool.training.setup import Job, Setup, make_job

SEARCH = Command(
    {"search": SearchRecipe},
    recipe_flags("search") | {"space": ("search.space",)},
    options=("method", *BudgetOptions.__annotations__),
)

# The last word on the genotype, given the finished search, its own choice and its folder.
Decide = Callable[[ProgressiveSearch, Genotype, Path], Genotype]


@dataclass(frozen=True)
class Found:
    folder: Path
    genotype: Genotype
    seconds: float


def method_of(setup: Setup) -> str:
    name = str(setup.options.get("method", DEFAULT_METHOD))
    choose("method", name, METHODS)
    return name.lower()


def search_job(setup: Setup) -> Job[SearchRecipe]:
    recipes = METHODS[method_of(setup)].recipes(setup.recipe_layout)
    job = make_job(setup, "search", recipes, lambda recipe: len(divided(setup, recipe)[0]))
    job.recipe.check()
    return job


def _provenance(job: Job[SearchRecipe]) -> dict[str, object]:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    return {
        "tool": f"acatool {__version__}",
        "method": method_of(setup),
        "space": recipe.space,
        "data": Path(data.name).name,
        "images": len(data.train),
        "recipe": setup.recipe_name,
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "seed": setup.seed,
        "device": device_name(setup.device),
    }


def _selected(search: ProgressiveSearch, selected: Genotype, folder: Path) -> Genotype:
    return selected


def run_search_job(job: Job[SearchRecipe], decide: Decide = _selected, **details: Any) -> Found:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    for_weights, for_alpha = divided(setup, recipe)
    method = method_of(setup)
    streams = [job.batches(for_weights), job.batches(for_alpha)]
    search = ProgressiveSearch(job, METHODS[method])
    held = {} if data.validation is not None else {"alpha": for_alpha}
    depths = ", then ".join(str(recipe.cells_in(stage)) for stage in range(recipe.stages))
    origin = "held out of train" if held else "the val split"
    with job.open_folder("search", held, method=method, **details) as run:
        say(f"Searching {data} into {run.path}", style="bold")
        say(
            f"  {method} on space {recipe.space}, {depths} cells of {recipe.channels} channels; "
            f"{len(for_weights):,} images for the weights, {len(for_alpha):,} for α ({origin})"
            f"\n  {job}"
        )

        history = run_epochs(
            "search", search, streams, recipe.stages * recipe.epochs, setup.seed, run
        )

        with seeded(setup.device, setup.seed):
            genotype = replace(search.genotype(), provenance=_provenance(job))
        genotype = decide(search, genotype, run.path)
        ranks.on_leader(lambda: write_atomically(run.path / GENOTYPE_FILE, to_json(genotype)))
    if not recipe.chain and (warning := collapse_warning(genotype)):
        warn(warning)
    return Found(run.path, genotype, sum(record["seconds"] for record in history))
