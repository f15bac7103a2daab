"""Each piece of work twice: as acatool does it by default, and written the plain way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from acatool.data.batches import Batches
from acatool.genotype.sources import load
from acatool.plan.network import make_plan
from acatool.search.architecture import ArchitectureParameters
from acatool.search.methods import METHODS
from acatool.search.progressive import ProgressiveSearch
from acatool.search.run import SEARCH, search_job
from acatool.settings.merge import RunKind, merge
from acatool.settings.options import RunOptions
from acatool.settings.recipe import TrainingRecipe
from acatool.settings.search import SearchRecipe
from acatool.stochastic.recipe import recipes_for
from acatool.stochastic.steps import StochasticStep
from acatool.stochastic.train import NSA, stochastic_net
from acatool.training.loop import Step
from acatool.training.setup import Job, Setup, make_job, make_setup
from acatool.training.train import TRAIN, training_job, training_step
from tests import plain

CLASSES, IMAGE = 10, (3, 32, 32)
NSA_ARCHITECTURES = 5000

Settings = Mapping[str, object]


def _setup(kind: RunKind, call: Mapping[str, object]) -> Setup:
    return make_setup(kind, merge(kind, call))


class Ours(NamedTuple):
    step: Step
    streams: list[Batches]
    epoch: int = 0  # which the schedules are set to


class Plain(NamedTuple):
    net: nn.Module
    forward: Callable[[Tensor], Tensor]
    alphas: list[Tensor]


@dataclass(frozen=True)
class Workload(ABC):
    name: str
    batch_size: int
    steps: int  # in an epoch

    @property
    def title(self) -> str:
        return self.name

    def options(self, device: str, settings: Settings) -> RunOptions:
        """Of a run on random images."""
        count = self.steps * self.batch_size
        images = TensorDataset(torch.rand(count, *IMAGE), torch.arange(count) % CLASSES)
        data = {"train": images, "test": images}
        return {"data": data, "device": device, "batch_size": self.batch_size, "settings": settings}

    @abstractmethod
    def ours(self, device: str, settings: Settings) -> Ours: ...


class Search(Workload):
    @property
    def title(self) -> str:
        return f"{self.name} search"

    def _job(self, device: str, settings: Settings) -> Job[SearchRecipe]:
        doubled = Search(self.name, self.batch_size, 2 * self.steps)  # it is split in two
        options = doubled.options(device, {"weights_only_epochs": 0, **settings})
        return search_job(_setup(SEARCH, {**options, "method": self.name}))

    def ours(self, device: str, settings: Settings) -> Ours:
        job = self._job(device, settings)
        halves = (job.setup.data.train.select(slice(first, None, 2)) for first in (0, 1))
        return Ours(ProgressiveSearch(job, METHODS[self.name]), list(map(job.batches, halves)))

    def plain(self, device: str) -> Plain:
        job = self._job(device, {})
        space, normalises = job.recipe.search_space, job.recipe.edge_normalisation
        net = plain.supernet(job.shape, space, job.recipe.mixed_op).to(device)
        tables = ArchitectureParameters(space, edge_normalisation=normalises).to(device)
        return Plain(net, lambda x: net(x, tables.alpha, tables.beta, 0.5), [*tables.parameters()])


@dataclass(frozen=True)
class Training(Workload):
    """Halfway through the `paper` recipe. The plain net has no drop-path and no auxiliary head."""

    genotype: str
    channels: int
    cells: int

    @property
    def title(self) -> str:
        return f"train {self.cells} cells of {self.channels}"

    def _job(self, device: str, settings: Settings) -> Job[TrainingRecipe]:
        shape: RunOptions = {"channels": self.channels, "cells": self.cells}
        return training_job(_setup(TRAIN, self.options(device, settings) | shape))

    def ours(self, device: str, settings: Settings) -> Ours:
        job = self._job(device, settings)
        step = training_step(job, make_plan(load(self.genotype), job.shape))
        stream = job.batches(job.setup.data.train, job.recipe.cutout)
        return Ours(step, [stream], job.recipe.epochs // 2)

    def plain(self, device: str) -> Plain:
        net = plain.target(self._job(device, {}).shape, load(self.genotype)).to(device)
        return Plain(net, net, [])


class Stochastic(Workload):
    """On a GPU, at the paper's width. The variant is among the settings."""

    def ours(self, device: str, settings: Settings) -> Ours:
        options = self.options(device, {"architectures": NSA_ARCHITECTURES})
        setup = _setup(NSA, options | {"recipe": "quick" if device == "cpu" else "paper"})
        recipes = recipes_for(str(settings["variant"]), setup.layout, few_labels=False)
        job = make_job(setup, "train", recipes, lambda _: len(setup.data.train))
        step = StochasticStep(stochastic_net(job), job.recipe, torch.device(device))
        return Ours(step, [job.batches(setup.data.train)])


def workloads(device: str, genotype: str) -> dict[str, Workload]:
    """On a GPU, the papers' own sizes."""
    works = [
        Search("aca", 64, 2),
        Search("darts", 32, 1),
        Training("train", 64, 4, genotype, channels=16, cells=8),
        Stochastic("nsa", 64, 2),
    ]
    if device != "cpu":
        works = [
            Search("aca", 512, 8),
            Search("darts", 64, 4),
            Training("train", 96, 16, genotype, channels=36, cells=20),
            Stochastic("nsa", 64, 16),
        ]
    return {work.name: work for work in works}
