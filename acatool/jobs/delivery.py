"""The end of a whole run: training the chosen nets, and exporting, testing and timing them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from acatool import ranks
from acatool.budget.fitting import Fitter, Net, architecture_of
from acatool.config.budget import Budget
from acatool.config.options import RUN
from acatool.config.time_limit import PlannedNet, TimePlan
from acatool.console import say, warn
from acatool.deploy.export import export
from acatool.deploy.latency import BATCH_SIZES, Timing, bench, measure_file
from acatool.deploy.photos import write_classifier
from acatool.deploy.predict import open_predictor
from acatool.deploy.quantise import INT8
from acatool.deploy.runtime import usable_device
from acatool.errors import UserError
from acatool.evaluation.scoring import require_finite, score
from acatool.files import write_atomically
from acatool.genotype.model import Genotype
from acatool.jobs.candidates import Candidate, fit_residual, fit_within
from acatool.jobs.inputs import details_of, open_inputs
from acatool.jobs.inspector import render
from acatool.jobs.planning import Planned
from acatool.jobs.shaping import for_net, net_of, start_of
from acatool.jobs.stages import most_epochs, training_job, training_stage
from acatool.plan.network import Plan
from acatool.reports.figures import blocks_plot
from acatool.store.files import (
    DIAGRAM_FILE,
    LADDER,
    ONNX_FILE,
    OTHERS,
    RIGHT_IN_FILE,
    SEARCHED,
    write_answers,
)
from acatool.store.opening import ModelOptions, load_model
from acatool.store.timetable import ClockSchedule
from acatool.training.testing import Trained, beside_teacher, report_test

SECONDS, HURRIED_SECONDS = 1.0, 0.1  # to time each batch size; the second under a time limit
SLOW_MACS = 200e6  # under a time limit, a larger net is timed for single images only


@dataclass(frozen=True)
class Outcome(Trained):
    """The result of a whole run."""

    genotype: Genotype | None  # None for a backbone
    onnx_accuracy: float
    latency: list[Timing]
    torch_accuracy: float


@dataclass(frozen=True)
class Finalist:
    """The best candidate of one family. It has a test only if it was trained in full."""

    name: str
    validation_accuracy: float | None  # after its short training
    test_accuracy: float | None
    latency_ms: float | None
    parameters: int
    macs: int
    file_bytes: int | None
    folder: str | None  # within the run's


@dataclass(frozen=True)
class DeliveredFile:
    """An ONNX file, measured against its budget."""

    budget: float | None  # of latency, in milliseconds
    path: str
    latency_ms: float
    latency_range_ms: tuple[float, float]  # of nine in ten timings
    test_accuracy: float
    test_interval: tuple[float, float]
    within_budget: bool
    file_bytes: int
    missed_limits: list[str]


@dataclass(frozen=True)
class BudgetedOutcome(Outcome):
    """The result of a run within a budget or a time limit."""

    budget: dict[str, Any]  # the options that set it
    within_budget: bool
    latency_ms: float  # this and the size are of the final file
    file_bytes: int
    chosen: str  # `searched`, `backbone`, or a baseline's name
    searched: Finalist | None  # None if no cell was searched
    baselines: list[Finalist]
    latency_range_ms: tuple[float, float]
    ladder: list[DeliveredFile] | None  # in rising order of budget
    plan: TimePlan | None  # this and the seconds are there under a time limit
    seconds: float | None


def draw_net(plan: Net, folder: Path) -> None:
    """Draw the cells or the blocks of the chosen net into the run's folder."""
    try:
        if isinstance(plan, Plan):
            shaped = replace(plan.genotype, shape=plan.shape.to_dict())
            render(shaped, folder / DIAGRAM_FILE, strengths=shaped.has_strengths)
        else:
            blocks_plot(plan).write(folder / DIAGRAM_FILE)
    except UserError as error:  # a bare GPU node has no graphviz, and should still train
        warn(f"no diagram was drawn: {error}")


def train_net(planned: Planned, plan: Net, out: Path, number: int = 0) -> Trained:
    """Train one of a run's nets in full. It has that `number` in the run's plan."""
    job, timetable = planned.training, planned.timetable
    options = planned.options | {"out": out, "recipe": job.recipe_name}
    if planned.time_plan:
        options = for_net(options, plan)
    if isinstance(plan, Plan):
        recipe = replace(job.recipe, channels=plan.shape.channels, cells=plan.shape.cells)
        job = replace(job, recipe=recipe, shape=plan.shape)

    def schedule(_: Path) -> ClockSchedule | None:
        return ClockSchedule(timetable, number, most_epochs(options)) if timetable else None

    net = plan.genotype if isinstance(plan, Plan) else plan
    return training_stage(
        options, planned.inputs, job, net, schedule, start=planned.start, nested=True
    )


def _export_and_test(planned: Planned, trained: Trained, file: Path) -> tuple[Trained, float]:
    """Return the figures to report, which with fewer bits are the file's, and its accuracy."""
    budget, job = planned.budget, planned.training
    is_int8 = budget.precision == INT8
    data: Any = {"data": planned.options.get("data")} if is_int8 else {}
    padded: bool | None = True
    if budget.limits:  # as the net was measured when it was chosen
        padded = False if budget.limits_counts else None
    # In int8 all layers compute so, as they did when the net was timed within the budget.
    exported = export(
        trained.folder, file, precision=budget.precision, padded=padded, all_layers=is_int8, **data
    )
    predictor = open_predictor(file, usable_device(file, str(job.device)), ModelOptions())
    scores = score(predictor.members, job.data.open_test().images)
    require_finite(scores.losses)
    if budget.precision == "fp32":
        return trained, scores.accuracy
    write_answers(trained.folder, scores.right, None, RIGHT_IN_FILE)
    net = load_model(trained.folder)
    of_file = report_test(job, scores, trained.folder, net, details_of(planned.options))
    if trained.teacher_accuracy is not None:
        of_file = beside_teacher(of_file, trained.teacher_accuracy, job.data.train.size)
    return replace(of_file, missed_limits=exported.missed_limits), scores.accuracy


def export_net(planned: Planned, plan: Net, trained: Trained, folder: Path) -> Outcome:
    """Write the run's ONNX files, test the net in onnxruntime, and benchmark it."""
    file, budget = folder / ONNX_FILE, planned.budget
    tested, accuracy = _export_and_test(planned, trained, file)
    write_classifier(file)
    is_slow = plan.cost.macs > SLOW_MACS
    timed = bench(
        file,
        batch_sizes=BATCH_SIZES[:1] if planned.timetable and is_slow else BATCH_SIZES,
        device=usable_device(file, str(planned.training.device)),
        providers=[budget.provider] if planned.time_plan else [],
        threads=budget.threads if planned.time_plan else None,
        seconds=HURRIED_SECONDS if planned.timetable else SECONDS,
    )
    return Outcome(
        **vars(replace(tested, folder=folder)),
        genotype=plan.genotype if isinstance(plan, Plan) else None,
        onnx_accuracy=accuracy,
        latency=timed.results,
        torch_accuracy=trained.test_accuracy,
    )


def _measure(planned: Planned, plan: Net, file: Path, tested: Trained) -> DeliveredFile:
    """Time a trained file, and hold it against its budget."""
    budget, device = planned.budget, str(planned.training.device)
    final, latency = measure_file(file, architecture_of(plan), budget, device)
    missed = list(tested.missed_limits)
    if budget.share(final) > 1:
        missed.append(
            f"{file} misses the budget of {budget}: it takes {budget.describe(vars(final))}, "
            "though it fitted when it was chosen. If the machine is busy now, repeat the command "
            "with --resume later to time it again."
        )
    return DeliveredFile(
        budget=budget.limits.get("latency_ms"),
        path=str(file.resolve()),
        latency_ms=latency.quiet,
        latency_range_ms=(latency.least, latency.most),
        test_accuracy=tested.test_accuracy,
        test_interval=tested.test_interval,
        within_budget=budget.share(final) <= 1,
        file_bytes=file.stat().st_size,
        missed_limits=missed,
    )


def _train_other(planned: Planned, candidate: Candidate, out: Path, number: int) -> float:
    """Train a candidate that was not chosen, and return its accuracy at the export precision."""
    trained = train_net(planned, candidate.plan, out, number)
    if planned.budget.precision == "fp32":
        return trained.test_accuracy
    _, accuracy = ranks.on_leader(lambda: _export_and_test(planned, trained, out / ONNX_FILE))
    return accuracy


def _for_lower_budget(planned: Planned, fitter: Fitter, net: PlannedNet) -> Planned:
    """Narrow a run to a lower budget of its ladder, whose net may take smaller images."""
    plan, inputs = net_of(net), planned.inputs
    options = for_net(planned.options, plan) | {"resume": True}  # for the run's own test split
    if architecture_of(plan).input != inputs.data.train.size:
        known = inputs.data.invariance
        inputs = open_inputs(
            RUN, options, chooses_on_validation=True, opened=inputs.source, invariance=known
        )
    start = start_of(options, plan)
    job = training_job(options, inputs, start, net.epochs if planned.timetable else None)
    return replace(planned, inputs=inputs, training=job, fitters=[fitter], start=start)


def _lower_net(lower: Planned, cell: Genotype | None, out: Path) -> Net:
    """Return a lower budget's backbone, or else the chosen cell if it fits, or the residual one."""
    if lower.start:
        return lower.start.architecture
    return (fit_within(lower, cell, out) if cell else None) or fit_residual(lower, out)


def _deliver_lower(
    lower: Planned, cell: Genotype | None, folder: Path, number: int
) -> DeliveredFile:
    """Train, export and time the net of a lower budget."""
    out = folder / LADDER / lower.budget.name
    plan = ranks.on_leader(lambda: _lower_net(lower, cell, out))
    trained, file = train_net(lower, plan, out, number), out / ONNX_FILE
    tested, _ = ranks.on_leader(lambda: _export_and_test(lower, trained, file))
    ranks.on_leader(lambda: write_classifier(file))
    return ranks.on_leader(lambda: _measure(lower, plan, file, tested))


def _deliver_again(delivered: DeliveredFile, lower: Budget, folder: Path) -> DeliveredFile:
    """Copy the file of a larger budget, for a lower one that has the same net."""
    say(f"The net for {lower.name} is that of the next budget, so it is not trained again.")
    file, most = folder / LADDER / lower.name / ONNX_FILE, lower.limits["latency_ms"]
    write_atomically(file, Path(delivered.path).read_bytes())
    write_classifier(file)
    is_fast = delivered.latency_ms <= most
    missed = [f"{file} misses the budget of {lower}: it takes {delivered.latency_ms:.3g} ms."]
    return replace(
        delivered,
        budget=most,
        path=str(file.resolve()),
        within_budget=delivered.within_budget and is_fast,
        missed_limits=[] if is_fast else missed,
    )


def _deliver_ladder(planned: Planned, main: DeliveredFile, outcome: Outcome) -> list[DeliveredFile]:
    """Deliver a file for each budget, in rising order. The `main` one is the largest budget's."""
    assert planned.time_plan is not None
    nets, fitters, folder = planned.time_plan.nets, planned.fitters[:-1], outcome.folder
    files = {len(nets): main}
    rungs = dict(enumerate(fitters, len(nets) - len(fitters)))  # by their places in the plan
    for number, fitter in rungs.items():
        if not nets[number].repeats:
            lower = _for_lower_budget(planned, fitter, nets[number])
            files[number] = _deliver_lower(lower, outcome.genotype, folder, number)
    for number in sorted(rungs.keys() - files.keys(), reverse=True):
        copy = partial(_deliver_again, files[number + 1], rungs[number].budget, folder)
        files[number] = ranks.on_leader(copy)
    return [files[number] for number in sorted(files)]


def _finalist(candidate: Candidate, folder: str | None, accuracy: float | None) -> Finalist:
    validated = candidate.trial.accuracy if candidate.trial else None
    costs = vars(candidate.footprint)
    return Finalist(candidate.family, validated, accuracy, folder=folder, **costs)


def complete_within_limits(
    planned: Planned, outcome: Outcome, chosen: Candidate, candidates: Sequence[Candidate]
) -> BudgetedOutcome:
    """Hold the file against its budget, and train the plan's other candidates and its ladder."""
    assert planned.time_plan is not None
    folder, nets, timetable = outcome.folder, planned.time_plan.nets, planned.timetable
    accuracy = outcome.test_accuracy
    main = ranks.on_leader(lambda: _measure(planned, chosen.plan, folder / ONNX_FILE, outcome))
    finalists = {each.family: _finalist(each, None, None) for each in candidates}
    delivered = _finalist(chosen, "train", accuracy)
    if delivered.latency_ms is None:  # a lone candidate is timed only now
        delivered = replace(delivered, latency_ms=main.latency_ms, file_bytes=main.file_bytes)
    finalists[chosen.family] = delivered

    options = planned.options.copy()
    options.pop("errors", None)  # the files about the test are the chosen net's alone
    options.pop("confusion", None)
    planned = replace(planned, options=options)
    first_lower = len(nets) - len(planned.fitters[:-1])  # the plan's order: chosen, others, ladder
    others = [each for each in candidates if each.family != chosen.family]
    for number, each in zip(range(1, first_lower), others, strict=False):
        place = f"{OTHERS}/{each.family}"
        tested = _train_other(planned, each, folder / place, number)
        finalists[each.family] = _finalist(each, place, tested)
    ladder = _deliver_ladder(planned, main, outcome)
    missed = [message for each in ladder for message in each.missed_limits]

    return BudgetedOutcome(
        **vars(replace(outcome, missed_limits=missed)),
        budget=planned.budget.options() if planned.budget.limits else {},
        within_budget=all(each.within_budget for each in ladder),
        latency_ms=main.latency_ms,
        file_bytes=main.file_bytes,
        chosen=chosen.family,
        searched=finalists.pop(SEARCHED, None),
        baselines=list(finalists.values()),
        latency_range_ms=main.latency_range_ms,
        ladder=ladder if len(ladder) > 1 else None,
        plan=planned.time_plan if timetable else None,
        seconds=timetable.spent() if timetable else None,
    )


def with_time_spent(planned: Planned, outcome: Outcome) -> Outcome:
    """Record all the time that a run has taken, and whether that has missed its limit."""
    timetable = planned.timetable
    if timetable is None or not isinstance(outcome, BudgetedOutcome):
        return outcome
    missed = outcome.missed_limits + timetable.missed_limits()
    return replace(outcome, seconds=timetable.spent(), missed_limits=missed)
