"""A study's trials, each one genotype with one seed, and running them on several devices."""

import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout

from acatool.budget.fitting import Fitter
from acatool.config.budget import single_budget
from acatool.config.design import Design, Sweep
from acatool.config.merge import by_phase
from acatool.config.options import STUDY, Options, with_settings, with_shape
from acatool.console import keeping_warnings, say, warn
from acatool.errors import UserError, within
from acatool.files import write_atomically
from acatool.genotype.derive import sample
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, load
from acatool.jobs.cell_budget import cell_budget
from acatool.jobs.inputs import Inputs, open_inputs
from acatool.jobs.stages import search_job, search_stage, training_job, training_stage
from acatool.nets.behaviour import Behaviour
from acatool.nets.cells.custom import OWN_OPERATIONS, register_operation
from acatool.plugins import PLUGIN_FILES
from acatool.search.methods.table import METHODS, declared_settings, own_methods
from acatool.search.scores import OWN_SCORES, register_score
from acatool.store.files import LOCK_FILE, RESULT_FILE

ERROR_FILE = "error.txt"
POLL_SECONDS = 0.1


def with_table(options: Options, phase: str, settings: Mapping[str, Any]) -> Options:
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
    behaviours: Mapping[str, Behaviour] = field(default_factory=dict, compare=False)  # of plugins
    sweep: Sweep = field(default_factory=Sweep)
    samples: bool = False  # whether its method scores whole cells

    def __str__(self) -> str:
        if self.genotype:
            return self.name
        searched = f"{self.depth}-cells_{self.search_epochs}-epochs"
        drawn = f"{self.nodes}-nodes" + ("_chain" if self.chain else "")
        return (
            "_".join([self.name, self.space, searched if self.method else drawn])
            + self.sweep.suffix
        )

    def searching(self, options: Options) -> Options:
        """Return the options of its search."""
        return with_table(options | {"method": str(self.method)}, "search", self.settings)

    def unsearched(self, seed: int, allocation: str) -> Genotype:
        """Return the fixed genotype, or one that is drawn from the space."""
        if self.genotype:
            return replace(self.genotype, allocation=allocation)
        return sample(
            self.space, seed=seed, nodes=self.nodes, allocation=allocation, chain=self.chain
        )


class TrainingVariant(NamedTuple):
    """One of the ways in which a trial's genotype is trained."""

    allocation: str
    sweep: Sweep


def training_options(
    design: Design, options: Options, inputs: Inputs, genotype: Genotype, sweep: Sweep
) -> Options:
    """Return the options that train a genotype. One recipe serves all, so that they compare."""
    budget = single_budget(options)
    if genotype.shape and (genotype.is_nb201 or "layout" not in options):
        options = with_shape(options, genotype.shape)
    with within("train"):  # a study compares accuracies, so all images may train
        options = with_table(
            options, "train", {"calibrate": False} | design.train | dict(sweep.values)
        )
        shape = training_job(options, inputs).shape
    if budget is None:
        return options
    fitter = Fitter(budget)
    plan = fitter.widest(genotype, shape)
    if plan is None:
        least = fitter.narrowest(genotype, shape)
        raise fitter.refusal(least, "Raise the budget, or train fewer cells.")
    return with_shape(options, {"channels": plan.shape.channels, "padded": False})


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
        """Return the folder that holds its search and its trainings."""
        return self.study / "trials" / str(self.arm) / f"seed-{self.seed}"

    @property
    def trainings(self) -> list[TrainingVariant]:
        """Return a training for each allocation and for each value that is swept."""
        sweeps = self.design.trainings()
        return [TrainingVariant(each, sweep) for each in self.arm.allocations for sweep in sweeps]

    def training_folder(self, training: TrainingVariant) -> Path:
        """Return the folder of one training."""
        return self.folder / f"train-{training.allocation.replace(':', '-')}{training.sweep.suffix}"

    @property
    def needs_search(self) -> bool:
        """Tell whether it has a search that has not finished."""
        return bool(self.arm.method) and not (self.folder / "search" / GENOTYPE_FILE).exists()

    @property
    def untrained(self) -> list[TrainingVariant]:
        """Return the trainings that have not finished."""
        return [t for t in self.trainings if not (self.training_folder(t) / RESULT_FILE).exists()]

    @property
    def is_left(self) -> bool:
        """Tell whether any of its work is left."""
        return self.needs_search or bool(self.untrained)

    def fail(self, error: BaseException) -> None:
        """Note a failure in the trial's folder, with its cause on the first line."""
        expected = isinstance(error, UserError)
        cause = str(error) if expected else repr(error)
        details = [] if expected else traceback.format_exception(error)
        write_atomically(self.folder / ERROR_FILE, "".join([cause, "\n", *details]))
        warn(f"the trial in {self.folder} failed, and the study goes on: {cause}")

    def attempt(self, device: str) -> None:
        """Do what is left of the trial, and note any failure. Leave it to a process that has it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.folder / LOCK_FILE, blocking=False):
                self._run(device)
        except Timeout:
            say(f"Another process is running the trial in {self.folder}.")
        except Exception as error:
            self.fail(error)

    @keeping_warnings()
    def _run(self, device: str) -> None:
        (self.folder / ERROR_FILE).unlink(missing_ok=True)
        options = self.options | {"seed": self.seed, "device": device, "resume": True}
        inputs = open_inputs(STUDY, options | {"out": self.study}, chooses_on_validation=True)
        if self.needs_search:
            searching = self.arm.searching(options) | {"out": self.folder / "search"}
            search = search_job(searching, inputs)
            budget_picks_cell = self.arm.samples and not self.arm.allocations
            limit = cell_budget(searching, inputs, search.recipe) if budget_picks_cell else None
            search_stage(searching, inputs, search, nested=True, limit=limit)
        for training in self.untrained:
            if self.arm.method:
                genotype = replace(load(self.folder / "search"), allocation=training.allocation)
            else:
                genotype = self.arm.unsearched(self.seed, training.allocation)
            try:
                own = training_options(self.design, options, inputs, genotype, training.sweep)
                own["out"] = self.training_folder(training)
                training_stage(own, inputs, training_job(own, inputs), genotype, nested=True)
            except UserError as error:  # one allocation may diverge where the others do not
                self.fail(error)


def _order(trial: Trial, device: str, threads: int) -> bytes:
    """Pickle a worker's task, with the user's operations and methods, which may be lambdas."""
    operations = {name: factory.make for name, factory in OWN_OPERATIONS.items()}
    own = operations, own_methods(), OWN_SCORES
    order = (trial, device, threads, PLUGIN_FILES, *own)
    if not any(own):
        return pickle.dumps(order)
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(order))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"your operations and methods cannot be sent to the study's workers: {error}. "
            "Let them open their files and locks when they are called."
        ) from error


def work() -> None:
    """Run one trial in a worker. Its order comes on standard input, from the study's process."""

    def leave_with_parent() -> None:
        # An orphan would go on writing into a folder that a resumed study is using.
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    order = pickle.load(sys.stdin.buffer)
    trial, device, threads, PLUGIN_FILES[:], operations, methods, scores = order
    threading.Thread(target=leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    for name, factory in operations.items():
        register_operation(name, factory)
    for name, function in scores.items():
        register_score(name, function)
    METHODS.update(methods)
    trial.attempt(device)


def _start(order: bytes) -> "subprocess.Popen[bytes]":
    """Start a worker. multiprocessing would run the user's script again unless it has a guard."""
    command = [sys.executable, "-c", f"from {__name__} import work; work()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
    assert process.stdin is not None
    with suppress(BrokenPipeError):  # its status then says that it has died
        process.stdin.write(order)
        process.stdin.flush()
    return process


def finished(trials: Sequence[Trial], devices: Sequence[str]) -> Iterator[Trial]:
    """Run the trials, and yield each as it ends.

    Except on a lone CPU each gets a process, because a CUDA error spoils the one that it is in.
    """
    if list(devices) == ["cpu"]:
        for trial in trials:
            trial.attempt("cpu")
            yield trial
        return
    waiting, free = list(reversed(trials)), list(devices)
    threads = max(torch.get_num_threads() // len(devices), 1)
    running: dict[subprocess.Popen[bytes], tuple[Trial, str]] = {}
    try:
        while waiting or running:
            while waiting and free:
                trial, device = waiting.pop(), free.pop(0)
                running[_start(_order(trial, device, threads))] = trial, device
            time.sleep(POLL_SECONDS)
            for process in [each for each in running if each.poll() is not None]:
                process.communicate()
                trial, device = running.pop(process)
                free.append(device)
                if process.returncode:
                    trial.fail(UserError(f"its process ended with status {process.returncode}."))
                yield trial
    finally:
        for process in running:
            process.terminate()
            process.communicate()
