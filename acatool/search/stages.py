"""A search as the loop sees it. Most methods have one stage; P-DARTS starts afresh in each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from acatool.data.batches import Batch
from acatool.genotype.derive import derive, pruned
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_dict
from acatool.genotype.spaces import Space
from acatool.genotype.structure import skip_share
from acatool.nets.supernet import SuperNet
from acatool.search.bilevel import BilevelStep
from acatool.search.recipe import SearchRecipe
from acatool.training.descent import Figures
from acatool.training.devices import seeded
from acatool.training.runs import Record
from acatool.training.setup import Job


class Stages:
    def __init__(self, job: Job[SearchRecipe]) -> None:
        self.job, self.recipe = job, job.recipe
        self._begin(0, self.recipe.search_space)

    def _begin(self, stage: int, space: Space) -> None:
        setup, shape = self.job.setup, replace(self.job.shape, cells=self.recipe.cells_in(stage))
        self.stage, self.space = stage, space
        with seeded(torch.device("cpu"), setup.seed, *([stage, 0, 0] if stage else [])):
            net = SuperNet(shape, space, self.recipe.wiring)
            net.set_normalisation(*setup.data.statistics)
            self.step = BilevelStep(net, self.recipe, setup.device)

    def schedule(self, position: float) -> None:
        stage = int(position // self.recipe.epochs)
        if stage > self.stage:
            strengths = self.step.architecture.strengths()
            self._begin(stage, pruned(self.space, strengths, self.recipe.prune_to[stage - 1]))
        self.step.schedule(stage, position - stage * self.recipe.epochs)

    @property
    def variant(self) -> tuple[int, bool] | None:
        # The second order rewinds the random numbers, which a graph cannot do.
        capturable = self.recipe.cuda_graph and self.recipe.order == 1
        return (self.stage, self.step.learns_alpha) if capturable else None

    def __call__(self, *batches: Batch) -> Figures:
        return self.step(*batches)

    def genotype(self, *, limited: bool = True) -> Genotype:
        limit = self.recipe.skip_limit if limited else None
        return derive(self.step.architecture.strengths(), self.space, self.recipe.allocation, limit)

    def summary(self) -> Record:
        return {
            "stage": self.stage + 1,
            "learning_rate": self.step.descent.rate.item(),
            # Before any limit on skips, which would hide a collapse.
            "skip_share": skip_share(self.genotype(limited=False).normal),
            "operations": self.space.cells,
            "strengths": self.step.architecture.strengths(),
            "genotype": to_dict(self.genotype()),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "operations": self.space.cells, **self.step.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["stage"] != self.stage:
            self._begin(state["stage"], Space(self.space.nodes, **state["operations"]))
        self.step.load_state_dict(state)
