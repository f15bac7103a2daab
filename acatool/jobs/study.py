"""A study: every combination that its file names, over several seeds, beside random genotypes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Unpack

import torch

from acatool import ranks
from acatool.config.budget import budgets_in
from acatool.config.design import RANDOM, Design, read_study_file, require_few_trials
from acatool.config.merge import merge, parse_options
from acatool.config.options import STUDY, DataOptions, Options
from acatool.console import clock, say
from acatool.devices import find_device
from acatool.errors import UserError, choose, within
from acatool.files import PathLike, shipped_files, write_atomically
from acatool.genotype.benchmark import score_of
from acatool.genotype.formats import to_dict
from acatool.genotype.model import Genotype
from acatool.genotype.sources import load
from acatool.genotype.spaces import names_nb201
from acatool.jobs.inputs import Inputs, open_folder, open_inputs, record_of
from acatool.jobs.stages import search_job, training_job
from acatool.jobs.summary import Study, summarise
from acatool.jobs.trials import Arm, Trial, finished, training_options, with_table
from acatool.nets.cells.custom import behaviours_of, require_saved_whole, try_own_operations
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.network import Plan, make_plan
from acatool.search.methods.table import behaviours_in, method_named
from acatool.search.run import first_stage_epochs, seconds_per_epoch
from acatool.store.files import DESIGN_FILE
from acatool.training.timing import seconds_per_image


def _devices(names: str) -> list[str]:
    """List the devices. `auto` and `cuda` are all GPUs; one named twice takes two trials."""
    devices = []
    for name in names.lower().replace(",", " ").split() or ["auto"]:
        device = find_device(name)
        if device.type == "cuda" and ":" not in name:
            devices += [f"cuda:{number}" for number in range(torch.cuda.device_count())]
        else:
            devices.append(str(device))
    return devices


def _plans(design: Design, options: Options, inputs: Inputs, genotype: Genotype) -> dict[str, Plan]:
    """Plan a genotype's net under each of the study's allocations, or else under its own."""
    plans = {}
    for allocation in design.allocations or [genotype.allocation]:
        allocated = replace(genotype, allocation=allocation)
        job = training_job(training_options(design, options, inputs, allocated), inputs)
        plan = make_plan(allocated, job.shape)
        plans[plan.genotype.allocation] = plan
    return plans


def arms_of(design: Design, options: Options, inputs: Inputs) -> list[Arm]:
    """Return the searches, the fixed genotypes and the random baselines, and refuse any fault."""
    arms: list[Arm] = []
    baselines: dict[tuple[str, int, bool], dict[str, Plan]] = {}
    for name, method, settings in design.searches():
        with within(name):
            method_named(method)
            searching = with_table(options | {"method": method}, "search", settings)
            recipe = search_job(searching, inputs).recipe
        plans = _plans(design, options, inputs, recipe.stand_in())
        with within(name):
            for allocation, plan in plans.items():
                try_own_operations(recipe, plan.shape, allocation)
        baselines.setdefault((recipe.space, recipe.nodes, recipe.chain), {}).update(plans)
        arm = Arm(
            name=name,
            space=recipe.space,
            nodes=recipe.nodes,
            allocations=tuple(plans),
            method=method,
            depth=recipe.cells,
            search_epochs=recipe.epochs,
            settings=settings,
            chain=recipe.chain,
            behaviours=behaviours_in(recipe, method),
        )
        arms.append(arm)
    for name, source in design.fixed().items():
        genotype = load(source)
        with within(source):
            plans = _plans(design, options, inputs, genotype)
        require_saved_whole(genotype.operations)
        nodes, own = len(genotype.normal.nodes), behaviours_of(genotype.operations)
        arms.append(Arm(name, "", nodes, tuple(plans), genotype=genotype, behaviours=own))
    for (space, nodes, chain), plans in baselines.items():
        arms.append(Arm(RANDOM, space, nodes, tuple(plans), chain=chain))
    return list(dict.fromkeys(arms))


def _needs_no_training(design: Design, options: Options, arms: Sequence[Arm]) -> bool:
    """Tell whether NAS-Bench-201's table can answer all that the study asks."""
    if design.train or design.allocations or budgets_in(options) or not design.methods:
        return False
    return all(score_of(arm.genotype) if arm.genotype else names_nb201(arm.space) for arm in arms)


def _estimate(trials: Sequence[Trial], inputs: Inputs) -> float:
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
        job = training_job(training_options(first.design, first.options, inputs, genotype), inputs)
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


def _announce(trials: Sequence[Trial], inputs: Inputs, devices: Sequence[str]) -> float:
    """Say what is left to do, and return the seconds that it should take."""
    left = [trial for trial in trials if trial.is_left]
    say(f"{trials[0].design.title}: {len(trials)} trials on {inputs.data}", style="bold")
    seconds = _estimate(left, inputs) / max(min(len(devices), len(left)), 1)
    say(f"  {len(left)} to run, in about {clock(seconds)} on {', '.join(devices)}")
    return seconds


def study(
    file: PathLike,
    *,
    device: str = "auto",
    out: PathLike | None = None,
    resume: bool = False,
    estimate_only: bool = False,
    **data: Unpack[DataOptions],
) -> Study:
    """Run a study's TOML file, or a shipped study by name. `data` replaces the file's own.

    `device` may list several, with commas between. By default all GPUs take trials.
    """
    if ranks.count() > 1:
        raise UserError("a study spreads its trials over the GPUs itself. Leave torchrun out.")
    path, devices = Path(file).expanduser(), _devices(device)
    if not path.is_file():
        path = choose("study or file", str(file), shipped_files("studies", ".toml"))
    design, given = read_study_file(path)
    given |= parse_options(DataOptions, data)
    options = merge(STUDY, given | {"device": devices[0], "out": out, "resume": resume})
    inputs = open_inputs(STUDY, options, chooses_on_validation=True)
    arms = arms_of(design, options, inputs)
    if _needs_no_training(design, options, arms):  # the table also knows the mean of random cells
        arms = [replace(arm, allocations=()) for arm in arms if arm.method or arm.genotype]
    require_few_trials(len(arms) * len(design.seeds))
    inputs.open_test()

    def trials_in(folder: Path) -> list[Trial]:
        return [Trial(design, options, arm, seed, folder) for arm in arms for seed in design.seeds]

    if estimate_only:
        trials = trials_in(Path(out or ""))
        return Study(None, len(trials), _announce(trials, inputs, devices), [], {})

    fixed = [to_dict(replace(arm.genotype, provenance={})) for arm in arms if arm.genotype]
    behaviours = {name: each for arm in arms for name, each in arm.behaviours.items()}
    record = record_of(STUDY, options, inputs, fixed_genotypes=fixed)
    record = replace(record, design=design, behaviours=behaviours)
    with open_folder(record, options, inputs) as opened:
        folder, trials = opened.path, trials_in(opened.path)
        write_atomically(folder / DESIGN_FILE, path.read_bytes())
        seconds = _announce(trials, inputs, devices)
        # Seed by seed, so that a study that is cut short still compares all its arms.
        left = [trial for trial in trials if trial.is_left]
        left.sort(key=lambda trial: design.seeds.index(trial.seed))
        outcome = summarise(folder, trials, seconds)
        for count, trial in enumerate(finished(left, devices), len(trials) - len(left) + 1):
            outcome = summarise(folder, trials, seconds)
            say(f"Trial {count} of {len(trials)} has ended: {trial.folder}", style="bold")
        return outcome
