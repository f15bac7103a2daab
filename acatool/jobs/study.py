"""A study: every combination that its file names, over several seeds, beside random genotypes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Unpack, cast

import torch
from filelock import FileLock

from acatool import ranks
from acatool.config.budget import CountOptions, budgets_in
from acatool.config.design import RANDOM, Design, read_study_file, require_few_trials
from acatool.config.merge import merge, parse_options
from acatool.config.options import STUDY, DataOptions, Options
from acatool.console import clock, say
from acatool.devices import find_device
from acatool.errors import UserError, brief, choose, within
from acatool.files import PathLike, shipped_files, write_atomically, write_json
from acatool.genotype.benchmark import score_of
from acatool.genotype.formats import to_dict
from acatool.genotype.model import Genotype
from acatool.genotype.sources import load
from acatool.genotype.spaces import names_nb201
from acatool.genotype.stored import SETTINGS_FILE, read_settings
from acatool.jobs.inputs import Inputs, open_folder, open_inputs, record_in, record_of
from acatool.jobs.stages import search_job, training_job
from acatool.jobs.summary import Study, summarise
from acatool.jobs.trials import Arm, TrainingVariant, Trial, finished, training_options, with_table
from acatool.nets.cells.custom import behaviours_of, require_saved_whole, try_own_operations
from acatool.nets.cells.target import CellArchitecture
from acatool.option import declared
from acatool.plan.network import Plan, make_plan
from acatool.search.methods.table import behaviours_in, method_named
from acatool.search.run import first_stage_epochs, seconds_per_epoch
from acatool.store.files import DESIGN_FILE
from acatool.store.folder import fresh_folder
from acatool.store.record import RunRecord
from acatool.training.timing import seconds_per_image

SHARED_LOCK = ".study.lock"  # held while a process writes the files that all trials share


def _parse_shard(shard: str) -> slice:
    """Return the places, among all trials, of those that a shard such as 2/8 takes."""
    found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", str(shard))
    if not (found and 1 <= int(found[1]) <= int(found[2])):
        raise UserError(f"--shard is a number from 1 and a count, as in 2/8, not {brief(shard)}.")
    return slice(int(found[1]) - 1, None, int(found[2]))


def _devices(names: str) -> list[str]:
    """List the devices. `auto` and `cuda` are all GPUs; one named twice takes two trials."""
    devices = []
    for name in names.lower().replace(",", " ").split() or ["auto"]:
        device = find_device(name)
        if device.type == "cuda" and ":" not in name:
            numbers = range(torch.cuda.device_count())
            devices += [str(find_device(f"cuda:{number}")) for number in numbers]
        else:
            devices.append(str(device))
    return devices


def _plans(design: Design, options: Options, inputs: Inputs, genotype: Genotype) -> dict[str, Plan]:
    """Plan a genotype's net under each of the study's allocations, or else under its own."""
    plans = {}
    for allocation in design.allocations or [genotype.allocation]:
        allocated = replace(genotype, allocation=allocation)
        for sweep in design.trainings():
            job = training_job(training_options(design, options, inputs, allocated, sweep), inputs)
            plan = make_plan(allocated, job.shape)
            plans[plan.genotype.allocation] = plan
    return plans


def arms_of(design: Design, options: Options, inputs: Inputs) -> list[Arm]:
    """Return the searches, the fixed genotypes and the random baselines, and refuse any fault."""
    arms: list[Arm] = []
    baselines: dict[tuple[str, int, bool], dict[str, Plan]] = {}
    for name, method, settings, sweep in design.searches():
        require_few_trials(len(arms) * len(design.seeds))
        with within(name):
            method_named(method)
            searching = with_table(options | {"method": method}, "search", settings)
            recipe = search_job(searching, inputs).recipe
        budget_picks_cell = recipe.samples and recipe.search_space.is_nb201  # and keeps its widths
        unfitted = cast(
            Options, {k: v for k, v in options.items() if k not in declared(CountOptions)}
        )
        plans = _plans(
            design, unfitted if budget_picks_cell else options, inputs, recipe.stand_in()
        )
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
            sweep=sweep,
            samples=recipe.samples,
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
    has_cells = all(
        score_of(arm.genotype) if arm.genotype else names_nb201(arm.space) for arm in arms
    )
    can = has_cells and bool(design.methods) and not (design.train or design.allocations)
    if not budgets_in(options):
        return can
    can = can and all(arm.samples for arm in arms if arm.method)
    if not can and any(arm.samples and names_nb201(arm.space) for arm in arms):
        raise UserError(
            "in NAS-Bench-201's space a budget chooses among a sampling search's cells, and the "
            "table scores them. Leave out other spaces and methods, `allocations` and [train]."
        )
    return can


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
    def training(arm: Arm, way: TrainingVariant) -> float:
        genotype, first = arm.unsearched(0, way.allocation), trials[0]
        options = training_options(first.design, first.options, inputs, genotype, way.sweep)
        job = training_job(options, inputs)
        architecture = CellArchitecture(make_plan(genotype, job.shape))
        images = job.recipe.epochs * len(job.data.train)
        return images * seconds_per_image(architecture, job.recipe, job.device)

    seconds = sum(searching(trial) for trial in trials if trial.needs_search)
    for trial in trials:
        arm = trial.arm
        alike = arm if arm.genotype else Arm("", arm.space, arm.nodes, (), chain=arm.chain)
        seconds += sum(training(alike, way) for way in trial.untrained)
    torch.cuda.empty_cache()
    return seconds


def _announce(
    design: Design, trials: Sequence[Trial], inputs: Inputs, devices: Sequence[str]
) -> float:
    """Say what is left to do, and return the seconds that it should take."""
    left = [trial for trial in trials if trial.is_left]
    say(f"{design.title}: {len(trials)} trials on {inputs.data}", style="bold")
    seconds = _estimate(left, inputs) / max(min(len(devices), len(left)), 1)
    say(f"  {len(left)} to run, in about {clock(seconds)} on {', '.join(devices)}")
    return seconds


def _require_no_row_is_lost(folder: Path, trials: Sequence[Trial]) -> None:
    """Refuse a new list of spaces, depths or the like that lacks the value which has been run."""
    kept = {trial.folder for trial in trials}
    kept |= {trial.training_folder(each) for trial in trials for each in trial.trainings}
    for done in (*folder.glob("trials/*/seed-*"), *folder.glob("trials/*/seed-*/train-*")):
        if done not in kept:
            raise UserError(
                f"cannot resume {folder}: its file no longer asks for {done.relative_to(folder)}. "
                "Add that trial's values to the lists, or choose another --out."
            )


def _begin(
    record: RunRecord, options: Options, inputs: Inputs, trials: Sequence[Trial], file: Path
) -> None:
    """Start the study in its folder, or take up the one that is there, with what has been added."""
    folder, stored = Path(options["out"]), record_in(options)
    with open_folder(record, options, inputs):
        if stored and stored.design != record.design:
            _require_no_row_is_lost(folder, trials)
            grown, before = record.to_dict(), read_settings(folder)
            entries = {name: grown[name] for name in ("behaviours", "fixed_genotypes")}
            design = before["design"] | grown["design"]  # in version 1 it holds the budget too
            write_json(folder / SETTINGS_FILE, before | entries | {"design": design})
        write_atomically(folder / DESIGN_FILE, file.read_bytes())


def study(
    file: PathLike,
    *,
    device: str = "auto",
    out: PathLike | None = None,
    resume: bool = False,
    shard: str | None = None,
    tensorboard: bool = False,
    estimate_only: bool = False,
    **data: Unpack[DataOptions],
) -> Study:
    """Run a study's TOML file, or a shipped study by name. `data` replaces the file's own.

    `device` may list several, with commas between. By default all GPUs take trials. With
    `resume`, seeds, methods and values that have been added to the file are run too. Any number of
    processes may share one `out`, each with its own `shard`, such as `2/8`.
    """
    if ranks.count() > 1:
        raise UserError("a study spreads its trials over the GPUs itself. Leave torchrun out.")
    path, devices = Path(file).expanduser(), _devices(device)
    if not path.is_file():
        path = choose("study or file", str(file), shipped_files("studies", ".toml"))
    if shard and not (out or estimate_only):
        raise UserError("--shard needs --out, to name the folder that all shards share.")
    own = _parse_shard(shard) if shard else slice(None)
    design, given = read_study_file(path)
    given |= parse_options(DataOptions, data)
    options = merge(STUDY, given | {"device": devices[0], "out": out, "tensorboard": tensorboard})
    options["resume"] = resume or bool(shard and out)
    if (stored := record_in(options)) and stored.design:
        design = design.keeping_folders_of(stored.design)
    inputs = open_inputs(STUDY, options, chooses_on_validation=True)
    arms = arms_of(design, options, inputs)
    if _needs_no_training(design, options, arms):  # the table also knows the mean of random cells
        arms = [replace(arm, allocations=()) for arm in arms if arm.method or arm.genotype]
    require_few_trials(len(arms) * len(design.seeds))
    inputs.open_test()

    def trials_in(folder: Path) -> list[Trial]:
        return [Trial(design, options, arm, seed, folder) for arm in arms for seed in design.seeds]

    def own_share(trials: list[Trial]) -> list[Trial]:
        """Go seed by seed, so that a study that is cut short still compares all its arms."""
        return sorted(trials[own], key=lambda trial: design.seeds.index(trial.seed))

    if estimate_only:
        trials = own_share(trials_in(Path(out or "")))
        return Study(None, len(trials), _announce(design, trials, inputs, devices), [], {})

    fixed = [to_dict(replace(arm.genotype, provenance={})) for arm in arms if arm.genotype]
    behaviours = {name: each for arm in arms for name, each in arm.behaviours.items()}
    record = record_of(STUDY, options, inputs, fixed_genotypes=fixed)
    record = replace(record, design=design, behaviours=behaviours)
    folder = options["out"] = Path(out or fresh_folder(STUDY.name))
    folder.mkdir(parents=True, exist_ok=True)
    trials, shared = trials_in(folder), FileLock(folder / SHARED_LOCK)
    with shared:
        _begin(record, options, inputs, trials, path)
    seconds = _announce(design, own_share(trials), inputs, devices)
    with shared:
        outcome = summarise(folder, trials, seconds)
    for trial in finished([each for each in own_share(trials) if each.is_left], devices):
        with shared:
            outcome = summarise(folder, trials, seconds)
        say(f"{outcome.finished} of {len(trials)} trials have finished: {trial.folder}", "bold")
    return outcome
