"""What an architecture for each example costs, beside one for the whole batch."""

import torch

from acatool.kernels.tuning import recycled_memory, tuned_kernels
from acatool.stochastic.recipe import recipes_for
from acatool.stochastic.steps import StochasticStep
from acatool.stochastic.train import NSA, stochastic_net
from acatool.training.capture import launcher
from acatool.training.loop import endless
from acatool.training.setup import make_job, prepare
from benchmarks.measures import median_seconds
from benchmarks.workloads import noise

BATCH_SIZE, ARCHITECTURES = 64, 5000


def step_milliseconds(variant: str, device: str, seconds: float) -> float:
    """For each image; on a GPU, at the paper's width."""
    recipe, settings = "quick" if device == "cpu" else "paper", {"architectures": ARCHITECTURES}
    setup = prepare(NSA, noise(BATCH_SIZE, device) | {"recipe": recipe, "settings": settings})
    recipes = recipes_for(variant, setup.layout, few_labels=False)
    job = make_job(setup, "train", recipes, lambda _: len(setup.data.train))
    step = StochasticStep(stochastic_net(job), job.recipe, torch.device(device))
    take, batches = launcher(step, setup.device), endless(job.batches(setup.data.train))
    with tuned_kernels(), recycled_memory():
        return 1000 * median_seconds(lambda: take(next(batches)), device, seconds) / BATCH_SIZE
