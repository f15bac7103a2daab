"""A search in its folder, from the first epoch to the genotype, and what that will cost."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from acatool import ranks
from acatool.config.search import SearchRecipe
from acatool.console import kept_warnings, say, warn
from acatool.devices import device_name
from acatool.files import write_atomically, write_json
from acatool.genotype.derive import collapse_warning
from acatool.genotype.formats import to_json
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.search.eigenvalue import FIRST_TESTED
from acatool.search.methods import METHODS
from acatool.search.progressive import ProgressiveSearch, divided
from acatool.search.sampling import CellBudget, sample_cells, seconds_to_sample
from acatool.store.files import RESULT_FILE, RESULT_HEADER, SEEN_FILE, Record, read_result
from acatool.store.folder import RunFolder
from acatool.training.job import Job
from acatool.training.loop import run_epochs
from acatool.training.timing import endless, seconds_per_step
from acatool.version import __version__

WEIGHTS_ONLY_SHARE = 0.55  # of a whole search step


@dataclass(frozen=True)
class Found:
    """The result of a search."""

    folder: Path
    genotype: Genotype
    seconds: float
    warnings: list[str]


def _warn_if_the_rule_cannot_stop(recipe: SearchRecipe) -> None:
    needed = FIRST_TESTED * recipe.eigenvalue_interval + 2
    epochs = min(recipe.epochs + recipe.tuning_epochs, recipe.all_epochs)
    if recipe.eigenvalue_stop and epochs < needed:
        warn(f"eigenvalue_stop cannot stop a search of under {needed} epochs.")


def _provenance(job: Job[SearchRecipe], method: str, history: list[Record]) -> dict[str, object]:
    work: dict[str, object] = {"epochs": min(job.recipe.epochs, len(history))}
    if job.recipe.samples:
        work = {"score": job.recipe.score, "candidates": history[-1]["candidates"]}
    return {
        "tool": f"acatool {__version__}",
        "method": method,
        "space": job.recipe.space,
        "data": Path(job.data.name).name,
        "images": len(job.data.train),
        "recipe": job.recipe_name,
        **work,
        "batch_size": job.recipe.batch_size,
        "seed": job.seed,
        "device": device_name(job.device),
    }


def _store(folder: Path, genotype: Genotype, seconds: float) -> Found:
    """A finished search that is resumed keeps its genotype, and the time that it took."""
    seconds, warnings = float(read_result(folder).get("seconds", seconds)), kept_warnings()
    write_json(folder / RESULT_FILE, RESULT_HEADER | {"seconds": seconds, "warnings": warnings})
    if (folder / GENOTYPE_FILE).exists():
        genotype = load(folder / GENOTYPE_FILE)
    else:
        write_atomically(folder / GENOTYPE_FILE, to_json(genotype))
    return Found(folder, replace(genotype, origin=folder.resolve()), seconds, warnings)


def _train_supernet(
    folder: RunFolder, job: Job[SearchRecipe], method: str
) -> tuple[Genotype, list[Record], float]:
    """Return the method's genotype, the history, and the seconds that choosing it has taken."""
    recipe, (for_weights, for_alpha) = job.recipe, divided(job)
    streams = [job.batches(for_weights), job.batches(for_alpha)]
    search = ProgressiveSearch(job, METHODS[method])
    depths = ", then ".join(str(recipe.cells_in(stage)) for stage in range(recipe.stages))
    origin = "held out of train" if job.data.validation is None else "the val split"
    say(f"  {method} on space {recipe.space}, {depths} cells of {recipe.channels} channels")
    say(f"  {len(for_weights):,} images for the weights, {len(for_alpha):,} for α ({origin})")
    say(f"  {job}")
    _warn_if_the_rule_cannot_stop(recipe)
    epochs = recipe.all_epochs
    history = run_epochs("search", search, streams, epochs, job.seed, folder, search.after_epoch)
    started = time.perf_counter()
    return search.genotype(history), history, time.perf_counter() - started


def search_in(
    folder: RunFolder, job: Job[SearchRecipe], method: str, limit: CellBudget | None = None
) -> Found:
    """Let the method find a genotype, and store it. Only a sampling search takes a `limit`."""
    recipe, data = job.recipe, job.data
    say(f"Searching {data} into {folder.path}", style="bold")
    seen = data.seen.with_held_out(*data.held_out.values())
    ranks.on_leader(lambda: write_json(folder.path / SEEN_FILE, RESULT_HEADER | seen.to_dict()))
    if recipe.samples:
        say(f"  {method} on space {recipe.space}: {recipe.candidates:,} cells, by {recipe.score}")
        if limit:
            say(f"  within {limit.budget}, with {limit.shape}")
        (genotype, history), seconds = sample_cells(folder, job, limit), 0.0
    else:
        genotype, history, seconds = _train_supernet(folder, job, method)
    provenance = _provenance(job, method, history)
    if limit:
        provenance["limits"] = dict(limit.budget.limits)
    genotype = replace(genotype, provenance=provenance)
    seconds += sum(record["seconds"] for record in history)
    if not (recipe.chain or recipe.samples) and (warning := collapse_warning(genotype)):
        warn(warning)
    return ranks.on_leader(lambda: _store(folder.path, genotype, seconds))


def first_stage_epochs(recipe: SearchRecipe) -> float:
    """Return a whole search's work, in epochs of its first stage. A sampler's counts as one."""
    if recipe.samples:
        return 1
    operations = len(recipe.search_space.normal[0])
    kept = [min(count, operations) for count in (operations, *recipe.prune_to)]
    stages = sum(recipe.cells_in(stage) * count for stage, count in enumerate(kept))
    epochs = recipe.epochs - (1 - WEIGHTS_ONLY_SHARE) * recipe.weights_only_epochs
    trained = epochs * stages / (recipe.cells * operations) + recipe.tuning_epochs
    return trained if recipe.trains else 0


def seconds_per_epoch(job: Job[SearchRecipe], method: str) -> float:
    """Estimate an epoch of a search's first stage, from timing a few steps."""
    if job.recipe.samples:
        return seconds_to_sample(job)
    streams = list(map(job.batches, divided(job)))
    draws = zip(*map(endless, streams), strict=True)
    step = ProgressiveSearch(job, METHODS[method])
    return len(streams[0]) * seconds_per_step(step, draws, job.device)
