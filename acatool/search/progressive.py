"""A search as the loop sees it. Most methods have one stage; P-DARTS starts afresh in each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from acatool.data.batches import Batch
from acatool.data.images import Images, hold_out, share_of
from acatool.genotype.derive import pruned
from acatool.genotype.model import Genotype
from acatool.genotype.native import to_dict
from acatool.genotype.spaces import Space
from acatool.genotype.structure import skip_share
from acatool.nets.supernet import SuperNet
from acatool.plan.supernet import SuperNetPlan, plan_supernet
from acatool.search.bilevel import TRAIN, VALIDATION, BilevelStep
from acatool.search.method import Method, Searched, strongest
from acatool.search.recipe import SearchRecipe
from acatool.seeds import seeded
from acatool.training.initialisation import initialise
from acatool.training.optimiser import Metrics
from acatool.training.runs import Record
from acatool.training.setup import Job, Setup


def divided(setup: Setup, recipe: SearchRecipe) -> tuple[Images, Images]:
    """The images for the weights, and those for α."""
    train = share_of(setup.data.train, recipe.data_share, setup.seed)
    if setup.data.validation is not None:
        return train, setup.data.validation
    return hold_out(train, recipe.alpha_every, setup.seed)


class ProgressiveSearch:
    def __init__(self, job: Job[SearchRecipe], method: Method) -> None:
        self.job, self.recipe, self.method = job, job.recipe, method
        for_weights, for_alpha = divided(job.setup, job.recipe)
        self.log_shares = {
            TRAIN: job.log_shares(for_weights),
            VALIDATION: job.log_shares(for_alpha),
        }
        self._begin(0, self.recipe.search_space)

    def _begin(self, stage: int, space: Space) -> None:
        self.stage, self.space = stage, space
        setup = self.job.setup
        keys = (stage, 0, 0) if stage else ()  # longer than any epoch's, so they never meet
        with seeded(torch.device("cpu"), setup.seed, *keys):
            net = SuperNet(self._plan(stage, space))
            initialise(net, self.recipe)
            net.set_normalisation(*setup.data.statistics)
            self.step = BilevelStep(net, self.method, self.recipe, setup.device)
        self.step.log_shares = self.log_shares

    def _plan(self, stage: int, space: Space) -> SuperNetPlan:
        shape = replace(self.job.shape, cells=self.recipe.cells_in(stage))
        return plan_supernet(shape, space, self.recipe.mixed_op)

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

    def __call__(self, *batches: Batch) -> Metrics:
        return self.step(*batches)

    def _searched(self) -> Searched:
        return Searched(self.step.net, self.step.architecture, self.recipe)

    def genotype(self) -> Genotype:
        return self.method.select(self._searched())

    def summary(self) -> Record:
        searched = self._searched()
        # A limit on skips would hide a collapse.
        unlimited = searched._replace(recipe=replace(self.recipe, skip_limit=None))
        return {
            "stage": self.stage + 1,
            "learning_rate": self.step.optimiser.rate.item(),
            "skip_share": skip_share(strongest(unlimited).normal),
            "operations": self.space.cells,
            "strengths": self.step.architecture.strengths(),
            "genotype": to_dict(strongest(searched)),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "operations": self.space.cells, **self.step.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["stage"] != self.stage:
            self._begin(state["stage"], replace(self.space, **state["operations"]))
        self.step.load_state_dict(state)
