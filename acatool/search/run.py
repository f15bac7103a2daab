"""A search from start to finish."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from acatool import __version__
from acatool.console import say, warn
from acatool.data.splits import hold_out
from acatool.errors import choose
from acatool.genotype.model import Genotype
from acatool.genotype.native import save
from acatool.genotype.sources import GENOTYPE_FILE
from acatool.genotype.spaces import space_name
from acatool.genotype.structure import collapse_warning
from acatool.nets.supernet import SuperNet
from acatool.search.bilevel import BilevelStep
from acatool.search.methods import METHODS, SearchRecipe, recipes_of
from acatool.training.devices import device_name, seeded
from acatool.training.loop import fit
from acatool.training.setup import Job, RunOptions, Setup, make_job, prepare


@dataclass(frozen=True)
class Found:
    folder: Path
    genotype: Genotype
    seconds: float


def search_job(setup: Setup, method: str, space: str | None) -> Job[SearchRecipe]:
    paper = choose("method", method, METHODS)
    recipes = recipes_of(replace(paper, space=space_name(space or paper.space)))
    job = make_job(setup, recipes, len(setup.data.train) // 2)
    job.recipe.check()
    return job


def run_search_job(job: Job[SearchRecipe], method: str) -> Found:
    setup, recipe, data = job.setup, job.recipe, job.setup.data
    with seeded(setup.device, setup.seed):
        net = SuperNet(job.shape, recipe.search_space, recipe.wiring)
        net.set_normalisation(*data.statistics)
        step = BilevelStep(net, recipe, setup.device)
    for_weights, for_alpha = hold_out(data.train, every=2, seed=setup.seed)
    run = job.open_folder("search", method=method.lower())
    say(f"Searching {data} into {run.path}", style="bold")
    say(
        f"  {method} on space {recipe.space}, {recipe.cells} cells of {recipe.channels} channels; "
        f"{len(for_weights):,} images for the weights, {len(for_alpha):,} for α\n  {job}"
    )

    streams = [job.batches(for_weights), job.batches(for_alpha)]
    history = fit("search", step, streams, recipe.epochs, setup.seed, run)

    provenance = {
        "tool": f"acatool {__version__}",
        "method": method.lower(),
        "space": recipe.space,
        "data": Path(data.name).name,
        "images": len(data.train),
        "recipe": setup.recipe_name,
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "seed": setup.seed,
        "device": device_name(setup.device),
    }
    genotype = replace(step.genotype(), provenance=provenance)
    save(genotype, run.path / GENOTYPE_FILE)
    if warning := collapse_warning(genotype):
        warn(warning)
    return Found(run.path, genotype, sum(record["seconds"] for record in history))


def run_search(
    method: str = "aca", *, space: str | None = None, **options: Unpack[RunOptions]
) -> Found:
    """Search for a genotype."""
    return run_search_job(search_job(prepare(options), method, space), method)
