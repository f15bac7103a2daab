"""What a search will cost, from timing a few steps."""

from acatool.config.search import SearchRecipe
from acatool.search.methods import METHODS
from acatool.search.progressive import ProgressiveSearch, divided
from acatool.search.run import method_of
from acatool.training.loop import epoch_seconds
from acatool.training.setup import Job

WEIGHTS_ONLY_SHARE = 0.55  # of a whole search step


def first_stage_epochs(recipe: SearchRecipe) -> float:
    """A whole search's work, in such epochs. It grows with the cells and the operations."""
    operations = len(recipe.search_space.normal[0])
    kept = [min(count, operations) for count in (operations, *recipe.prune_to)]
    stages = sum(recipe.cells_in(stage) * count for stage, count in enumerate(kept))
    epochs = recipe.epochs - (1 - WEIGHTS_ONLY_SHARE) * recipe.weights_only_epochs
    trained = epochs * stages / (recipe.cells * operations) + recipe.tuning_epochs
    return trained if recipe.trains else 0


def search_epoch_seconds(job: Job[SearchRecipe]) -> float:
    streams = list(map(job.batches, divided(job.setup, job.recipe)))
    return epoch_seconds(ProgressiveSearch(job, METHODS[method_of(job.setup)]), streams)


def search_seconds(job: Job[SearchRecipe]) -> float:
    return search_epoch_seconds(job) * first_stage_epochs(job.recipe)
