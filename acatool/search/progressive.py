"""A search as the loop sees it. Most methods have one stage; P-DARTS starts afresh in each."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

import torch

from acatool import ranks
from acatool.config.search import SearchRecipe
from acatool.console import say
from acatool.data.batches import Batch
from acatool.data.images import Images, share_of
from acatool.errors import UserError, brief
from acatool.genotype.derive import derive, pruned, skip_share
from acatool.genotype.formats import from_dict, to_dict
from acatool.genotype.model import Genotype
from acatool.genotype.spaces import Space
from acatool.kernels.backends import recycled_memory
from acatool.nets.cells.supernet import SuperNet
from acatool.plan.network import plan_supernet
from acatool.search.bilevel import TRAIN, VALIDATION, BilevelStep
from acatool.search.eigenvalue import dominant_eigenvalue, epoch_to_return_to
from acatool.search.methods.table import Method
from acatool.search.model import Searched, by_kind
from acatool.seeds import seeded
from acatool.store.files import Record
from acatool.training.initialisation import initialise
from acatool.training.job import Job
from acatool.training.loop import STOP
from acatool.training.optimiser import Metrics

RETURNED_TO = "returned_to_epoch"
T = TypeVar("T")


def divided(job: Job[SearchRecipe]) -> tuple[Images, Images]:
    """Return the images for the weights, and those for α."""
    train = share_of(job.data.train, job.recipe.data_share, job.seed)
    if job.data.validation is not None:
        return train, job.data.validation
    return job.hold_out("alpha", train, job.recipe.alpha_every)


class ProgressiveSearch:
    """The step that a search hands the loop. It builds a new super-net for each stage."""

    def __init__(self, job: Job[SearchRecipe], method: Method) -> None:
        self.job, self.recipe, self.method = job, job.recipe, method
        for_weights, for_alpha = divided(job)
        self.log_shares = {
            TRAIN: job.log_shares(for_weights),
            VALIDATION: job.log_shares(for_alpha),
        }
        self.alpha_images = job.batches(for_alpha, shared=False)
        self._begin(0, self.recipe.search_space)

    def _begin(self, stage: int, space: Space) -> None:
        self.stage, self.space = stage, space
        job = self.job
        shape = replace(job.shape, cells=self.recipe.cells_in(stage))
        keys = (stage, 0, 0) if stage else ()  # longer than any epoch's, so they never meet
        with seeded(torch.device("cpu"), job.seed, *keys):
            net = SuperNet(plan_supernet(shape, space, self.recipe.mixed_op))
            initialise(net, self.recipe, job.data)
            net.set_normalisation(*job.data.statistics)
            self.step = BilevelStep(net, self.method, self.recipe, job.device)
        self.step.log_shares = self.log_shares

    def schedule(self, position: float) -> None:
        """Set the schedules `position` epochs into the search, and begin a stage that is due."""
        stage = min(int(position // self.recipe.epochs), self.recipe.stages - 1)
        if stage > self.stage:
            self.step.schedule(self.stage, self.recipe.epochs - 1)  # as a resumed one has not yet
            strengths = by_kind(self.step.strengths())
            self._begin(stage, pruned(self.space, strengths, self.recipe.prune_to[stage - 1]))
        self.step.schedule(stage, position - stage * self.recipe.epochs)

    @property
    def variant(self) -> tuple[int, bool] | None:
        # A graph can neither rewind the random numbers, nor read a sparse net's weights back.
        recipe = self.recipe
        rewinds = recipe.order == 2 or (self.method.weight_step and recipe.draws_in_a_pass)
        capturable = recipe.cuda_graph and not (rewinds or recipe.sparse)
        return (self.stage, self.step.learns_alpha) if capturable else None

    def __call__(self, *batches: Batch) -> Metrics:
        return self.step(*batches)

    def _on_leader(self, work: Callable[[Searched], T], epoch: int) -> T:
        """Do a method's own work on one rank, so that it needs to know nothing of the others."""
        job = self.job
        with seeded(job.device, job.seed, epoch, 0, 0, 0), recycled_memory():
            result = ranks.on_leader(lambda: work(Searched(self.step, epoch, self.alpha_images)))
        for table in self.step.architecture.buffers():
            ranks.follow_leader(table)
        return result

    def genotype(self, history: list[Record]) -> Genotype:
        """Return the genotype that the method chooses at the end of the search."""
        if history and RETURNED_TO in history[-1]:
            return from_dict(history[history[-1][RETURNED_TO] - 1]["genotype"])
        if history:  # a search that is resumed at its end has not set its schedules yet
            self.schedule(len(history) - 1)
        genotype = self._on_leader(self.method.select, len(history))
        if not isinstance(genotype, Genotype):
            raise UserError(f"the method's select must give a Genotype, not {brief(genotype)}.")
        return genotype

    def summary(self) -> Record:
        """Return the strengths and the genotype so far, for the history."""
        strengths, recipe = by_kind(self.step.strengths()), self.recipe
        unlimited = derive(strengths, self.space, recipe.allocation)  # a limit hides a collapse
        genotype = derive(strengths, self.space, recipe.allocation, recipe.skip_limit)
        return {
            "stage": self.stage + 1,
            "learning_rate": self.step.optimiser.rate.item(),
            "skip_share": skip_share(unlimited.normal),
            "operations": self.space.cells,
            "strengths": strengths,
            "genotype": to_dict(genotype),
        }

    def _eigenvalue(self, searched: Searched) -> float:
        return dominant_eigenvalue(self.step, next(searched.batches()))

    def after_epoch(self, history: list[Record]) -> Record:
        """Measure the eigenvalue, call the user's `on_epoch`, and let the method prune."""
        epoch, recipe, method = len(history), self.recipe, self.method
        self.step.take_logged()  # the summary has called the mix, and that is no step
        added: Record = {}
        if recipe.eigenvalue_interval and (epoch - 1) % recipe.eigenvalue_interval == 0:
            added["eigenvalue"] = self._on_leader(self._eigenvalue, epoch)
        record = history[-1] | added
        may_stop = recipe.eigenvalue_stop and epoch < recipe.all_epochs
        earlier = epoch_to_return_to([*history[:-1], record]) if may_stop else None
        if earlier:
            say(f"The eigenvalue is growing fast, so the genotype is that of epoch {earlier}.")
            added |= {STOP: True, RETURNED_TO: earlier}
        callback = method.on_epoch
        if callback and ranks.on_leader(lambda: bool(callback(deepcopy(record | added)))):
            added[STOP] = True
        if method.prune:
            self._on_leader(method.prune, epoch)
        return added | {name: value.item() for name, value in self.step.take_logged().items()}

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "operations": self.space.cells, **self.step.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["stage"] != self.stage:
            self._begin(state["stage"], replace(self.space, **state["operations"]))
        self.step.load_state_dict(state)
