"""A trial: one genotype, searched, given or drawn at random, and trained under each allocation."""

import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from acatool.budget.fitting import Fitter
from acatool.config.budget import single_budget
from acatool.config.design import RANDOM, Design
from acatool.config.merge import by_phase
from acatool.config.options import STUDY, Options, with_settings, with_shape
from acatool.console import warn
from acatool.errors import UserError, within
from acatool.files import write_atomically
from acatool.genotype.derive import sample
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.jobs.inputs import Inputs, open_inputs
from acatool.jobs.stages import search_job, search_stage, training_job, training_stage
from acatool.nets.behaviour import Behaviour
from acatool.nets.cells.custom import behaviours_of, require_saved_whole
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.network import Plan, make_plan
from acatool.search.methods.table import behaviours_in, declared_settings
from acatool.search.preflight import try_own_operations
from acatool.search.run import first_stage_epochs, seconds_per_epoch
from acatool.store.files import RESULT_FILE
from acatool.training.timing import seconds_per_image

ERROR_FILE = "error.txt"


def _with_settings(options: Options, phase: str, settings: Mapping[str, Any]) -> Options:
    """Add a table of a study's file to the options."""
    alone = replace(STUDY, phases={phase: STUDY.phases[phase]})
    return with_settings(options, phase, by_phase(alone, settings, declared_settings())[phase])


@dataclass(frozen=True)
class Arm:
    """One way to come by a genotype. With no `method` and no `genotype` it is drawn at random."""

    name: str
    space: str
    nodes: int
    allocations: tuple[str, ...]  # none if a table scores its cells, so that nothing is trained
    method: str | None = None
    depth: int | None = None
    search_epochs: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    chain: bool = False
    genotype: Genotype | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.genotype:
            return self.name
        searched = f"{self.depth}-cells_{self.search_epochs}-epochs"
        drawn = f"{self.nodes}-nodes" + ("_chain" if self.chain else "")
        return "_".join([self.name, self.space, searched if self.method else drawn])

    def searching(self, options: Options) -> Options:
        """Return the options of its search."""
        return _with_settings(options | {"method": str(self.method)}, "search", self.settings)

    def unsearched(self, seed: int, allocation: str) -> Genotype:
        """Return the fixed genotype, or one that is drawn from the space."""
        if self.genotype:
            return replace(self.genotype, allocation=allocation)
        return sample(
            self.space, seed=seed, nodes=self.nodes, allocation=allocation, chain=self.chain
        )


def _training(design: Design, options: Options, inputs: Inputs, genotype: Genotype) -> Options:
    """Return the options that train a genotype. One recipe serves all, so that they compare."""
    budget = single_budget(options)
    if genotype.shape and (genotype.is_nb201 or "layout" not in options):
        options = with_shape(options, genotype.shape)
    with within("train"):  # a study compares accuracies, so all images may train
        options = _with_settings(options, "train", {"calibrate": False} | design.train)
        shape = training_job(options, inputs).shape
    if budget is None:
        return options
    fitter = Fitter(budget)
    plan = fitter.widest(genotype, shape)
    if plan is None:
        least = fitter.narrowest(genotype, shape)
        raise fitter.refusal(least, "Raise the budget, or train fewer cells.")
    return with_shape(options, {"channels": plan.shape.channels, "padded": False})


def _planned(design: Design, options: Options, inputs: Inputs, genotype: Genotype) -> list[Plan]:
    """Plan a genotype's net under each of the study's allocations, or else under its own."""
    plans = []
    for allocation in design.allocations or [genotype.allocation]:
        allocated = replace(genotype, allocation=allocation)
        job = training_job(_training(design, options, inputs, allocated), inputs)
        plans.append(make_plan(allocated, job.shape))
    return plans


def _fixed_arms(design: Design, options: Options, inputs: Inputs) -> Iterator[Arm]:
    for name, source in design.fixed().items():
        genotype = load(source)
        with within(source):
            plans = _planned(design, options, inputs, genotype)
        require_saved_whole(genotype.operations)
        allocations = dict.fromkeys(plan.genotype.allocation for plan in plans)
        yield Arm(name, "", len(genotype.normal.nodes), tuple(allocations), genotype=genotype)


def arms_of(design: Design, options: Options, inputs: Inputs) -> list[Arm]:
    """Return the searches, the fixed genotypes and the random baselines, and refuse any fault."""
    arms: list[Arm] = []
    baselines: dict[tuple[str, int, bool], dict[str, None]] = {}
    for name, method, settings in design.searches():
        with within(name):
            searching = _with_settings(options | {"method": method}, "search", settings)
            recipe = search_job(searching, inputs).recipe
        plans = _planned(design, options, inputs, recipe.stand_in())
        with within(name):
            for plan in plans:
                try_own_operations(recipe, plan.shape, plan.genotype.allocation)
        allocations = dict.fromkeys(plan.genotype.allocation for plan in plans)
        place = recipe.space, recipe.nodes, recipe.chain
        baselines[place] = baselines.get(place, {}) | allocations
        arms.append(
            Arm(
                name=name,
                space=recipe.space,
                nodes=recipe.nodes,
                allocations=tuple(allocations),
                method=method,
                depth=recipe.cells,
                search_epochs=recipe.epochs,
                settings=settings,
                chain=recipe.chain,
            )
        )
    random = (
        Arm(RANDOM, space, nodes, tuple(each), chain=chain)
        for (space, nodes, chain), each in baselines.items()
    )
    return [*dict.fromkeys(arms), *_fixed_arms(design, options, inputs), *random]


def behaviours_of_arms(
    arms: Iterable[Arm], options: Options, inputs: Inputs
) -> dict[str, Behaviour]:
    """Return what the user's own operations and methods among the arms do."""
    behaviours: dict[str, Behaviour] = {}
    for arm in arms:
        if arm.method:
            behaviours |= behaviours_in(
                search_job(arm.searching(options), inputs).recipe, arm.method
            )
        elif arm.genotype:
            behaviours |= behaviours_of(arm.genotype.operations)
    return behaviours


@dataclass(frozen=True)
class Trial:
    """One arm with one seed."""

    design: Design
    options: Options  # the study's
    arm: Arm
    seed: int
    study: Path

    @property
    def folder(self) -> Path:
        return self.study / "trials" / str(self.arm) / f"seed-{self.seed}"

    @property
    def search_folder(self) -> Path:
        return self.folder / "search"

    def training_folder(self, allocation: str) -> Path:
        """Return the folder of the training under one allocation."""
        return self.folder / f"train-{allocation.replace(':', '-')}"

    @property
    def needs_search(self) -> bool:
        return self.arm.method is not None and not (self.search_folder / GENOTYPE_FILE).exists()

    @property
    def untrained(self) -> list[str]:
        allocations = self.arm.allocations
        return [a for a in allocations if not (self.training_folder(a) / RESULT_FILE).exists()]

    @property
    def is_left(self) -> bool:
        return self.needs_search or bool(self.untrained)

    def fail(self, error: BaseException) -> None:
        """Note a failure in the trial's folder, with its cause on the first line."""
        expected = isinstance(error, UserError)
        cause = str(error) if expected else repr(error)
        details = [] if expected else traceback.format_exception(error)
        write_atomically(self.folder / ERROR_FILE, "".join([cause, "\n", *details]))
        warn(f"the trial in {self.folder} failed, and the study goes on: {cause}")

    def run(self, device: str) -> None:
        """Do what is left of the trial."""
        (self.folder / ERROR_FILE).unlink(missing_ok=True)
        options = self.options | {"seed": self.seed, "device": device, "resume": True}
        inputs = open_inputs(STUDY, options | {"out": self.study}, chooses_on_validation=True)
        if self.needs_search:
            searching = self.arm.searching(options) | {"out": self.search_folder}
            search_stage(searching, inputs, search_job(searching, inputs), nested=True)
        for allocation in self.untrained:
            if self.arm.method:
                genotype = replace(load(self.search_folder), allocation=allocation)
            else:
                genotype = self.arm.unsearched(self.seed, allocation)
            try:
                training = _training(self.design, options, inputs, genotype)
                training["out"] = self.training_folder(allocation)
                job = training_job(training, inputs)
                training_stage(training, inputs, job, genotype, nested=True)
            except UserError as error:  # one allocation may diverge where the others do not
                self.fail(error)


def estimate(trials: Sequence[Trial], inputs: Inputs) -> float:
    """Return the seconds that the rest of the trials would take on one device, from a few steps."""
    epoch_seconds: dict[Arm, float] = {}

    def searching(trial: Trial) -> float:
        job = search_job(trial.arm.searching(trial.options), inputs)
        any_length = replace(trial.arm, search_epochs=None)
        if any_length not in epoch_seconds:
            epoch_seconds[any_length] = seconds_per_epoch(job, str(trial.arm.method))
        return epoch_seconds[any_length] * first_stage_epochs(job.recipe)

    @cache
    def training(arm: Arm, allocation: str) -> float:
        genotype, first = arm.unsearched(0, allocation), trials[0]
        job = training_job(_training(first.design, first.options, inputs, genotype), inputs)
        architecture = CellArchitecture(make_plan(genotype, job.shape))
        images = job.recipe.epochs * len(job.data.train)
        return images * seconds_per_image(architecture, job.recipe, job.device)

    seconds = sum(searching(trial) for trial in trials if trial.needs_search)
    for trial in trials:
        arm = trial.arm
        alike = arm if arm.genotype else Arm("", arm.space, arm.nodes, (), chain=arm.chain)
        seconds += sum(training(alike, allocation) for allocation in trial.untrained)
    torch.cuda.empty_cache()
    return seconds
