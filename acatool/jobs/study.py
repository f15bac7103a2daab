"""A study: every combination over several seeds, beside random genotypes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from acatool import ranks
from acatool.config.design import Design
from acatool.config.merge import merge
from acatool.console import clock, say
from acatool.data.hints import HintOptions, take_hints
from acatool.errors import UserError
from acatool.files import PathLike, write_atomically, write_json
from acatool.genotype.native import to_dict
from acatool.jobs.design import design_file, read_design, require_few_trials
from acatool.jobs.estimate import estimate
from acatool.jobs.scored import (
    Reference,
    references,
    score_trials,
    scored_arms,
    scored_seeds_as_csv,
)
from acatool.jobs.summary import (
    Pair,
    Row,
    as_csv,
    measure,
    pairs_as_csv,
    pairs_of,
    rows_of,
    seeds_as_csv,
)
from acatool.jobs.trials import (
    ERROR_FILE,
    STUDY,
    Arm,
    Trial,
    arms_of,
    behaviours_of_arms,
    run_options,
)
from acatool.jobs.workers import devices_named, finished
from acatool.reports.report import report
from acatool.reports.study import study_plot, study_table
from acatool.store.files import (
    DESIGN_FILE,
    LATEX_FILE,
    PAIRS_FILE,
    PDF_FILE,
    PLOT_FILE,
    RESULT_FILE,
    RESULT_HEADER,
    SEEDS_FILE,
    TABLE_FILE,
)
from acatool.training.setup import Setup, make_setup


@dataclass(frozen=True)
class Study:
    folder: Path | None  # none if the cost was only estimated
    trials: int
    estimated_seconds: float  # for the trials that were left, shared among the devices
    rows: list[Row]
    failures: dict[str, str]  # a trial's folder, within the study's, and the cause
    finished: int = 0  # of the trials
    pairs: list[Pair] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)  # where a table scores the cells


def _summarise(folder: Path, trials: Sequence[Trial], seconds: float) -> Study:
    errors = (trial.folder / ERROR_FILE for trial in trials)
    failures = {
        path.parent.relative_to(folder).as_posix(): path.read_text("utf-8").partition("\n")[0]
        for path in errors
        if path.exists()
    }
    by_table = not trials[0].arm.allocations
    measured = score_trials(trials) if by_table else measure(trials)
    done = sum(not trial.is_left for trial in trials)
    outcome = Study(
        folder=folder,
        trials=len(trials),
        estimated_seconds=seconds,
        rows=rows_of(measured, finished=done == len(trials)),
        failures=failures,
        finished=done,
        pairs=pairs_of(measured),
        references=references() if by_table else [],
    )
    stored = asdict(outcome)
    del stored["folder"], stored["estimated_seconds"]
    write_json(folder / RESULT_FILE, RESULT_HEADER | stored)
    write_atomically(folder / TABLE_FILE, as_csv(outcome.rows))
    write_atomically(folder / PAIRS_FILE, pairs_as_csv(outcome.pairs))
    of_seeds = scored_seeds_as_csv(outcome.rows) if by_table else seeds_as_csv(trials)
    write_atomically(folder / SEEDS_FILE, of_seeds)
    if outcome.rows:
        write_atomically(folder / LATEX_FILE, study_table(stored).latex())
        for file in (PLOT_FILE, PDF_FILE):
            study_plot(stored).write(folder / file)
    report(folder)
    return outcome


def _trials(design: Design, arms: Sequence[Arm], folder: Path) -> list[Trial]:
    return [Trial(design, arm, seed, folder) for arm in arms for seed in design.seeds]


def _left(trials: Sequence[Trial]) -> list[Trial]:
    """A seed at a time, so that a study that is cut short still compares all of its arms."""
    turns = {seed: turn for turn, seed in enumerate(trials[0].design.seeds)}
    return sorted((trial for trial in trials if trial.is_left), key=lambda t: turns[t.seed])


def _announce(trials: Sequence[Trial], setup: Setup, devices: Sequence[str]) -> float:
    """Say what is left to do, and return the seconds that it should take."""
    left = _left(trials)
    say(f"{trials[0].design.title}: {len(trials)} trials on {setup.data}", style="bold")
    seconds = estimate(left, setup) / max(min(len(devices), len(left)), 1)
    say(f"  {len(left)} to run, in about {clock(seconds)} on {', '.join(devices)}")
    return seconds


def study(
    file: PathLike,
    *,
    data: PathLike | None = None,
    data_dir: PathLike | None = None,
    device: str = "auto",
    out: PathLike | None = None,
    resume: bool = False,
    estimate_only: bool = False,
    **hints: Unpack[HintOptions],
) -> Study:
    """Run a study's TOML file, or a shipped study by name. `data` replaces the file's own.

    `device` may list several, with commas between. By default all GPUs take trials.
    """
    if ranks.count() > 1:
        raise UserError(
            "a study spreads its trials over the GPUs itself. Start it without torchrun."
        )
    file = design_file(file)
    design, devices = read_design(file), devices_named(device)
    if data:
        design = replace(design, data=str(data))
    if data_dir:
        design = replace(design, data_dir=str(data_dir))
    given: dict[str, Any] = take_hints(hints).given()
    design = replace(design, **given)
    call = run_options(design, 0, devices[0]) | {"out": out, "resume": resume}
    setup = make_setup(STUDY, merge(STUDY, call))
    arms = arms_of(design, setup)
    arms = scored_arms(design, arms) or arms
    require_few_trials(len(arms) * len(design.seeds))
    setup.open_test()
    if estimate_only:
        trials = _trials(design, arms, Path(out or ""))
        return Study(None, len(trials), _announce(trials, setup, devices), [], {})
    fixed = [to_dict(replace(arm.genotype, provenance={})) for arm in arms if arm.genotype]
    description = replace(
        setup.describe("study", {}, {}),
        design=design,
        fixed_genotypes=fixed,
        behaviours=behaviours_of_arms(arms, setup),
    )
    with setup.open_folder(description, {}) as opened:
        folder = opened.path
        write_atomically(folder / DESIGN_FILE, file.read_bytes())
        trials = _trials(design, arms, folder)
        seconds, left = _announce(trials, setup, devices), _left(trials)
        outcome = _summarise(folder, trials, seconds)
        for count, trial in enumerate(finished(left, devices), len(trials) - len(left) + 1):
            outcome = _summarise(folder, trials, seconds)
            say(f"Trial {count} of {len(trials)} has ended: {trial.folder}", style="bold")
        return outcome
