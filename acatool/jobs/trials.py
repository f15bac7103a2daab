"""A trial: one genotype, searched, given or drawn at random, and trained under each allocation."""

import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acatool.budget.fitting import Fitter
from acatool.config.design import RANDOM, Design
from acatool.config.merge import RunKind, merge
from acatool.config.options import RunOptions
from acatool.config.recipe import TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.console import warn
from acatool.errors import UserError, within
from acatool.files import write_atomically
from acatool.genotype.model import Genotype
from acatool.genotype.sampling import sample
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.nets.behaviour import Behaviour
from acatool.nets.cells.custom import behaviours_of, require_saved_whole
from acatool.plan.network import Plan, make_plan
from acatool.search.methods.table import behaviours_in, declared_settings
from acatool.search.preflight import try_own_operations
from acatool.search.run import run_search_job, search_job
from acatool.store.files import RESULT_FILE
from acatool.training.setup import Job, Setup, make_setup
from acatool.training.train import train_job, training_job

ERROR_FILE = "error.txt"
STUDY = RunKind(
    {"search": SearchRecipe, "train": TrainingRecipe},
    {},
    chooses_on_validation=True,
    declared=declared_settings,
)


def _search(setup: Setup, method: str, settings: Mapping[str, Any]) -> Job[SearchRecipe]:
    return search_job(setup.with_options(method=method).with_settings("search", settings))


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

    def search(self, setup: Setup) -> Job[SearchRecipe]:
        return _search(setup, str(self.method), self.settings)

    def unsearched(self, seed: int, allocation: str) -> Genotype:
        """The fixed genotype, or one that is drawn from the space."""
        if self.genotype:
            return replace(self.genotype, allocation=allocation)
        return sample(
            self.space, seed=seed, nodes=self.nodes, allocation=allocation, chain=self.chain
        )


UNCALIBRATED = {"calibrate": False}  # a study compares accuracies, and all images may train


def training(design: Design, setup: Setup, genotype: Genotype) -> Job[TrainingRecipe]:
    """One recipe serves every arm, or their accuracies could not be compared."""
    if genotype.shape and (genotype.is_nb201 or not design.layout):
        setup = setup.with_shape(genotype.shape)
    with within("train"):
        job = training_job(setup.with_settings("train", UNCALIBRATED | design.train))
    if design.budget is None:
        return job
    fitter = Fitter(design.budget)
    plan = fitter.widest(genotype, job.shape)
    if plan is None:
        least = fitter.narrowest(genotype, job.shape)
        raise fitter.refusal(least, "Raise the budget, or train fewer cells.")
    fitted = {"channels": plan.shape.channels, "padded": setup.release.pads_within_counts}
    return training_job(job.setup.with_shape(fitted))


def _planned(design: Design, setup: Setup, genotype: Genotype) -> list[Plan]:
    """Under each of the study's allocations, or else under its own."""
    wanted = design.allocations or [genotype.allocation]
    allocated = (replace(genotype, allocation=allocation) for allocation in wanted)
    return [make_plan(each, training(design, setup, each).shape) for each in allocated]


def _fixed_arms(design: Design, setup: Setup) -> Iterator[Arm]:
    for name, source in design.fixed().items():
        genotype = load(source)
        with within(source):
            plans = _planned(design, setup, genotype)
        require_saved_whole(genotype.operations)
        allocations = dict.fromkeys(plan.genotype.allocation for plan in plans)
        yield Arm(name, "", len(genotype.normal.nodes), tuple(allocations), genotype=genotype)


def arms_of(design: Design, setup: Setup) -> list[Arm]:
    """The searches, the fixed genotypes and the random baselines. A fault is refused here."""
    arms: list[Arm] = []
    baselines: dict[tuple[str, int, bool], dict[str, None]] = {}
    for name, method, settings in design.searches():
        with within(name):
            recipe = _search(setup, method, settings).recipe
        plans = _planned(design, setup, recipe.stand_in())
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
    return [*dict.fromkeys(arms), *_fixed_arms(design, setup), *random]


def behaviours_of_arms(arms: Iterable[Arm], setup: Setup) -> dict[str, Behaviour]:
    behaviours: dict[str, Behaviour] = {}
    for arm in arms:
        if arm.method:
            behaviours |= behaviours_in(arm.search(setup).recipe, arm.method)
        elif arm.genotype:
            behaviours |= behaviours_of(arm.genotype.operations)
    return behaviours


def run_options(design: Design, seed: int, device: str) -> RunOptions:
    return {
        "data": design.data,
        "data_dir": design.data_dir,
        "images": design.images,
        "file_column": design.file_column,
        "label_column": design.label_column,
        "group_column": design.group_column,
        "group_by": design.group_by,
        "image_size": design.image_size,
        "limit": design.limit,
        "recipe": design.recipe,
        "layout": design.layout,
        "seed": seed,
        "device": device,
    }


@dataclass(frozen=True)
class Trial:
    design: Design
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
        """The file's first line is the cause."""
        expected = isinstance(error, UserError)
        cause = str(error) if expected else repr(error)
        details = [] if expected else traceback.format_exception(error)
        write_atomically(self.folder / ERROR_FILE, "".join([cause, "\n", *details]))
        warn(f"the trial in {self.folder} failed, and the study goes on: {cause}")

    def run(self, device: str) -> None:
        """Do what is left of the trial."""
        (self.folder / ERROR_FILE).unlink(missing_ok=True)
        options = run_options(self.design, self.seed, device)
        setup = make_setup(STUDY, merge(STUDY, {**options, "out": self.study, "resume": True}))
        if self.needs_search:
            run_search_job(self.arm.search(setup).into(self.search_folder))
        for allocation in self.untrained:
            if self.arm.method:
                genotype = replace(load(self.search_folder), allocation=allocation)
            else:
                genotype = self.arm.unsearched(self.seed, allocation)
            try:
                job = training(self.design, setup, genotype)
                train_job(job.into(self.training_folder(allocation)), genotype)
            except UserError as error:  # one allocation may diverge where the others do not
                self.fail(error)
