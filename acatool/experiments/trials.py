"""A trial: one genotype, searched or drawn at random, and trained under each allocation."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from acatool.console import warn
from acatool.errors import UserError, within
from acatool.experiments.design import RANDOM, Design
from acatool.files import write_atomically
from acatool.genotype.model import Genotype
from acatool.genotype.sampling import sample
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.plan.network import make_plan
from acatool.search.foresight import try_own_operations
from acatool.search.recipe import SearchRecipe
from acatool.search.run import run_search_job, search_job
from acatool.training.recipe import TrainingRecipe
from acatool.training.runs import RESULT_FILE
from acatool.training.settings import Command, RunOptions
from acatool.training.setup import Job, Setup, prepare
from acatool.training.train import train_job, training_job

ERROR_FILE = "error.txt"
STUDY = Command({"search": SearchRecipe, "train": TrainingRecipe}, flags={})


def _search(setup: Setup, method: str, settings: Mapping[str, Any]) -> Job[SearchRecipe]:
    return search_job(setup.with_options(method=method).with_settings("search", settings))


@dataclass(frozen=True)
class Arm:
    """One way to come by a genotype. Without a `method` it is drawn at random."""

    name: str
    space: str
    nodes: int
    allocations: tuple[str, ...]
    method: str | None = None
    depth: int | None = None
    search_epochs: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    chain: bool = False

    def __str__(self) -> str:
        searched = f"{self.depth}-cells_{self.search_epochs}-epochs"
        drawn = f"{self.nodes}-nodes" + ("_chain" if self.chain else "")
        return "_".join([self.name, self.space, searched if self.method else drawn])

    def search(self, setup: Setup) -> Job[SearchRecipe]:
        return _search(setup, str(self.method), self.settings)

    def drawn(self, seed: int, allocation: str) -> Genotype:
        return sample(
            self.space, seed=seed, nodes=self.nodes, allocation=allocation, chain=self.chain
        )


def training(design: Design, setup: Setup) -> Job[TrainingRecipe]:
    """One recipe serves every arm, or their accuracies could not be compared."""
    return training_job(setup.with_settings("train", design.train))


def arms_of(design: Design, setup: Setup) -> list[Arm]:
    """The searches, then their random baselines. Whatever would stop one is refused here."""
    arms: list[Arm] = []
    baselines: dict[tuple[str, int, bool], dict[str, None]] = {}
    with within("train"):
        shape = training(design, setup).shape
    for name, method, settings in design.searches():
        with within(name):
            recipe = _search(setup, method, settings).recipe
            stand_in = recipe.stand_in()
            wanted = design.allocations or [recipe.allocation]
            plans = [make_plan(replace(stand_in, allocation=each), shape) for each in wanted]
            for plan in plans:
                try_own_operations(recipe, shape, plan.genotype.allocation)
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
    return [*dict.fromkeys(arms), *random]


def run_options(design: Design, seed: int, device: str) -> RunOptions:
    return {
        "data": design.data,
        "data_dir": design.data_dir,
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
        setup = prepare(STUDY, {**options, "out": self.study, "resume": True})
        if self.needs_search:
            run_search_job(self.arm.search(setup).into(self.search_folder))
        for allocation in self.untrained:
            if self.arm.method:
                genotype = replace(load(self.search_folder), allocation=allocation)
            else:
                genotype = self.arm.drawn(self.seed, allocation)
            job = training(self.design, setup).into(self.training_folder(allocation))
            try:
                train_job(job, genotype)
            except UserError as error:  # one allocation may diverge where the others do not
                self.fail(error)
