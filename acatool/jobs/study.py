"""A study: every combination that its file names, over several seeds, beside random genotypes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from math import prod
from pathlib import Path
from typing import Any, Unpack

from acatool import ranks
from acatool.config.budget import CountOptions, budgets_in
from acatool.config.design import RANDOM, Design
from acatool.config.merge import merge, parse_options
from acatool.config.options import STUDY, DataOptions, ImageOptions, Options
from acatool.config.values import typed
from acatool.console import clock, say
from acatool.errors import UserError, brief, choose, how_to_supply, require_seed, unknown, within
from acatool.files import PathLike, check_format, read_toml, shipped_files, write_atomically
from acatool.genotype.native import to_dict
from acatool.jobs.inputs import Inputs, open_folder, open_inputs, record_of
from acatool.jobs.summary import Study, scored_arms, summarise
from acatool.jobs.trials import Arm, Trial, arms_of, behaviours_of_arms, estimate
from acatool.jobs.workers import devices_named, finished
from acatool.option import declared
from acatool.search.methods import METHODS, method_named
from acatool.store.files import DESIGN_FILE

FORMAT, VERSION, MAX_TRIALS = "acatool.study", 1, 10_000
VARIANT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")  # safe in a path and in a CSV cell
FILE_OPTIONS = (*declared(ImageOptions), *declared(CountOptions), "recipe", "layout")


def _lowered(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in table.items()}


def _variant(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    if not VARIANT_NAME.fullmatch(name) or name == RANDOM:
        raise UserError(
            f"name the variant {brief(name)} with up to 40 letters, digits and dashes, "
            f"and not {RANDOM}."
        )
    changes = _lowered(table)
    method = str(changes.get("method", name)).lower()
    method_named(method)
    return changes | {"method": method}


def _design(given: Mapping[str, Any]) -> Design:
    kinds: dict[str, Any] = {each.name: each.type for each in fields(Design)}
    for key in given.keys() - kinds.keys():
        raise unknown("key", key, [*kinds, *FILE_OPTIONS])
    given = {key: typed(key, kinds[key], value) for key, value in given.items()}
    variants = {n: _variant(n, t) for n, t in _lowered(given.get("variants", {})).items()}
    tidied: dict[str, Any] = {"variants": variants}
    for key in ("methods", "allocations"):
        if key in given:
            tidied[key] = [name.lower().replace(" ", "") for name in given[key]]
    design = Design(**given | tidied)
    for name in design.methods:
        if name not in METHODS and name not in variants:
            raise UserError(
                f"{unknown('method', name, [*METHODS, *variants])} {how_to_supply('method')}"
            )
    for seed in design.seeds:
        require_seed(seed)
    has_rows = design.methods or design.genotypes
    if not (has_rows and design.seeds) or len(set(design.seeds)) < len(design.seeds):
        raise UserError("name at least one method or genotype and one seed, and each seed once.")
    axes = (design.methods, design.spaces, design.depths, design.search_epochs)
    searches = prod(len(axis) or 1 for axis in axes)
    arms = searches + 1 + len(design.genotypes)  # with one random baseline, at least
    _require_few_trials(arms * len(design.seeds))
    return design


def _require_few_trials(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise UserError(
            f"it asks for {trials:,} trials, baselines included; the limit is {MAX_TRIALS:,}."
        )


def _study_file(source: PathLike) -> Path:
    """Find a TOML file, or a shipped study by its name."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    return choose("study or file", str(source), shipped_files("studies", ".toml"))


def read_study_file(path: Path) -> tuple[Design, dict[str, Any]]:
    """Return what a study's file compares, and the options that it gives every trial."""
    table = {"title": path.stem, **read_toml(path)}
    given = {key.replace("-", "_"): value for key, value in _lowered(table).items()}
    with within(path):
        check_format({"format": FORMAT, "version": given.pop("version", VERSION)}, FORMAT, VERSION)
        options = parse_options(STUDY.options, {k: given.pop(k, None) for k in FILE_OPTIONS})
        design = _design(given)
        if budgets_in(options) and "channels" in _lowered(design.train):
            raise UserError("a budget chooses each net's channels. Leave them out of [train].")
    return design, options


def _trials(design: Design, options: Options, arms: Sequence[Arm], folder: Path) -> list[Trial]:
    return [Trial(design, options, arm, seed, folder) for arm in arms for seed in design.seeds]


def _left(trials: Sequence[Trial]) -> list[Trial]:
    """Order what is left by seed, so that a study that is cut short still compares all its arms."""
    turns = {seed: turn for turn, seed in enumerate(trials[0].design.seeds)}
    return sorted((trial for trial in trials if trial.is_left), key=lambda t: turns[t.seed])


def _announce(trials: Sequence[Trial], inputs: Inputs, devices: Sequence[str]) -> float:
    """Say what is left to do, and return the seconds that it should take."""
    left = _left(trials)
    say(f"{trials[0].design.title}: {len(trials)} trials on {inputs.data}", style="bold")
    seconds = estimate(left, inputs) / max(min(len(devices), len(left)), 1)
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
    file, devices = _study_file(file), devices_named(device)
    design, given = read_study_file(file)
    given |= parse_options(DataOptions, data)
    options = merge(STUDY, given | {"device": devices[0], "out": out, "resume": resume})
    inputs = open_inputs(STUDY, options, chooses_on_validation=True)
    arms = arms_of(design, options, inputs)
    if not budgets_in(options):  # only a training can show what a budget does
        arms = scored_arms(design, arms) or arms
    _require_few_trials(len(arms) * len(design.seeds))
    inputs.open_test()
    if estimate_only:
        trials = _trials(design, options, arms, Path(out or ""))
        return Study(None, len(trials), _announce(trials, inputs, devices), [], {})

    fixed = [to_dict(replace(arm.genotype, provenance={})) for arm in arms if arm.genotype]
    record = record_of(STUDY, options, inputs, fixed_genotypes=fixed)
    record = replace(record, design=design, behaviours=behaviours_of_arms(arms, options, inputs))
    with open_folder(record, options, inputs) as opened:
        folder = opened.path
        write_atomically(folder / DESIGN_FILE, file.read_bytes())
        trials = _trials(design, options, arms, folder)
        seconds, left = _announce(trials, inputs, devices), _left(trials)
        outcome = summarise(folder, trials, seconds)
        for count, trial in enumerate(finished(left, devices), len(trials) - len(left) + 1):
            outcome = summarise(folder, trials, seconds)
            say(f"Trial {count} of {len(trials)} has ended: {trial.folder}", style="bold")
        return outcome
