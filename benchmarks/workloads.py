"""Each piece of work twice: as acatool does it, and written the plain way."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from acatool.genotype.sources import load
from acatool.plan.network import make_plan
from acatool.search.architecture import ArchitectureParameters
from acatool.search.methods import METHODS
from acatool.search.progressive import ProgressiveSearch
from acatool.search.recipe import SearchRecipe
from acatool.search.run import SEARCH, search_job
from acatool.training.capture import launcher
from acatool.training.loop import Step, endless
from acatool.training.settings import RunOptions
from acatool.training.setup import Job, prepare
from acatool.training.train import TRAIN as TRAINING
from acatool.training.train import training_job, training_step
from tests import plain

CLASSES, IMAGE = 10, (3, 32, 32)
TRAIN = "train"


def noise(batch_size: int, device: str) -> RunOptions:
    """The options of a run on random images."""
    count = 4 * max(batch_size, CLASSES)
    images = TensorDataset(torch.rand(count, *IMAGE), torch.arange(count) % CLASSES)
    return {"data": {"train": images, "test": images}, "device": device, "batch_size": batch_size}


@dataclass(frozen=True)
class Workload:
    name: str  # a search method, or `train`
    batch_size: int
    genotype: str
    channels: int | None = None
    cells: int | None = None

    @property
    def forward_passes(self) -> int:
        """A step's least arithmetic: a gradient for inputs or weights costs one forward pass."""
        return 3 if self.name == TRAIN else 5

    def _options(self, device: str) -> RunOptions:
        return noise(self.batch_size, device) | {"channels": self.channels, "cells": self.cells}

    def _search(self, device: str) -> Job[SearchRecipe]:
        own = {"method": self.name, "settings": {"weights_only_epochs": 0}}
        return search_job(prepare(SEARCH, {**self._options(device), **own}))

    def fast(self, device: str) -> Callable[[], object]:
        """One step as the loop takes it, augmentation and schedules included."""
        step: Step
        if self.name == TRAIN:
            # `quick` has no auxiliary head and no drop-path, and nor has the plain net.
            job = training_job(prepare(TRAINING, self._options(device) | {"recipe": "quick"}))
            step = training_step(job, make_plan(load(self.genotype), job.shape))
            stream, splits = job.batches(job.setup.data.train), 1
        else:
            search = self._search(device)
            step = ProgressiveSearch(search, METHODS[self.name])
            stream, splits = search.batches(search.setup.data.train), 2
        take, batches = launcher(step, stream.device), endless(stream)

        def run() -> object:
            step.schedule(0.5)
            return take(*(next(batches) for _ in range(splits)))

        return run

    def plain_parts(
        self, device: str
    ) -> tuple[Callable[[Tensor], Tensor], list[Tensor], list[Tensor]]:
        """The plain forward pass, its weights, and its α."""
        if self.name == TRAIN:
            shape = training_job(prepare(TRAINING, self._options(device))).shape
            net = plain.target(shape, load(self.genotype)).to(device)
            return net, list(net.parameters()), []
        job = self._search(device)
        space, normalises = job.recipe.search_space, job.recipe.edge_normalisation
        net = plain.supernet(job.shape, space, job.recipe.mixed_op).to(device)
        tables = ArchitectureParameters(space, edge_normalisation=normalises).to(device)
        learnt: list[Tensor] = list(tables.parameters())
        return lambda x: net(x, tables.alpha, tables.beta, 0.5), list(net.parameters()), learnt

    def plain(self, device: str) -> Callable[[], object]:
        forward, weights, alphas = self.plain_parts(device)
        descent = torch.optim.SGD(weights, 0.025, 0.9, weight_decay=3e-4, foreach=True)
        optimisers = [torch.optim.Adam(alphas), descent] if alphas else [descent]
        images = torch.rand(self.batch_size, *IMAGE, device=device)
        labels = torch.randint(CLASSES, (self.batch_size,), device=device)

        def run() -> None:
            for optimiser in optimisers:
                optimiser.zero_grad()
                F.cross_entropy(forward(images), labels).backward()
                if optimiser is descent:
                    nn.utils.clip_grad_norm_(weights, 5)
                optimiser.step()

        return run


def workloads(device: str, genotype: str) -> list[Workload]:
    """On a GPU, the papers' own sizes."""
    if device == "cpu":
        searches = [Workload(method, 64, genotype) for method in ("aca", "pc-darts", "darts")]
        return [*searches, Workload(TRAIN, 64, genotype, channels=16, cells=8)]
    sizes = {"aca": 512, "pc-darts": 256, "darts": 64}
    searches = [Workload(method, size, genotype) for method, size in sizes.items()]
    return [*searches, Workload(TRAIN, 96, genotype, channels=36, cells=20)]
