"""A budgeted run after its choice: training the nets in full, and delivering a file a budget."""

from dataclasses import replace
from pathlib import Path

from acatool import ranks
from acatool.budget.fitting import Fitter, counted
from acatool.budget.frames import all_frames, best_at_each_cost, largest_that_fits
from acatool.budget.outcome import BudgetedOutcome, DeliveredFile, Finalist
from acatool.budget.profiler import measure_file
from acatool.budget.race import SEARCHED, Candidate
from acatool.budget.run import Budgeted, search_and_race
from acatool.budget.stages import Selection
from acatool.config.budget import Budget
from acatool.console import warn
from acatool.deploy.delivery import Outcome, deliver, draw_cells, export_and_test
from acatool.genotype.model import Genotype
from acatool.genotype.sources import GENOTYPE_FILE, RESIDUAL, load, load_shipped
from acatool.plan.network import Plan, make_plan, plan_source
from acatool.plan.shape import Shape, make_shape
from acatool.store.files import ONNX_FILE
from acatool.training.setup import Setup, make_setup
from acatool.training.testing import Trained
from acatool.training.train import train_job, train_on_time, training_job

OTHERS = "others"  # the folder of the finalists that were not chosen
LADDER = "ladder"  # that of the nets for lower budgets
OVERTIME = 0.05  # of a time limit, for timing a file again while the machine may just be busy


def folder_name(budget: Budget) -> str:
    return f"{budget.limits['latency_ms']:.10g}ms"


def sides_of(shape: Shape) -> str:
    """As --image-size takes them."""
    return f"{shape.input.height}x{shape.input.width}"


def _begun(out: Path) -> Genotype | None:
    """A resumed run goes on with the net that it began to train, whatever it would measure now."""
    file = out / GENOTYPE_FILE
    return ranks.on_leader(lambda: load(file) if file.exists() else None)


def _no_wider(fitter: Fitter, genotype: Genotype, shape: Shape) -> Plan:
    """A planned residual net's frame, for any cell. The residual one serves where none fits."""
    fitter = replace(fitter, most_channels=shape.channels)
    is_as_planned = genotype == load_shipped(RESIDUAL) and "file_bytes" not in fitter.budget.limits
    if is_as_planned:  # a size was planned without the record of the training images
        return make_plan(replace(genotype, shape=shape.to_dict()), shape)
    for each in (genotype, load_shipped(RESIDUAL)):
        if plan := fitter.widest(replace(each, shape=shape.to_dict()), shape):
            return plan
    raise fitter.refusal(fitter.narrowest(load_shipped(RESIDUAL), shape), "Raise the budget.")


def _select(budgeted: Budgeted, folder: Path) -> Selection:
    if budgeted.timetable is None or budgeted.timetable.plan.candidates:
        _, selection = search_and_race(budgeted, budgeted.search.into(folder / "search"))
        return selection
    residual, shape = load_shipped(RESIDUAL), budgeted.training.shape
    genotype = _begun(folder / "train") or ranks.on_leader(
        lambda: _no_wider(budgeted.fitter, residual, shape).genotype
    )
    only = Candidate(RESIDUAL, RESIDUAL, genotype, counted(plan_source(genotype, {})))
    return Selection([only], only)


def _train(budgeted: Budgeted, setup: Setup, genotype: Genotype, out: Path, number: int) -> Trained:
    """As if the user had asked `train` for this network. It has that `number` in a plan."""
    setup = setup.with_shape(make_shape(genotype.shape).to_dict()).with_options(out=out)
    if budgeted.timetable:
        return train_on_time(setup, genotype, budgeted.timetable, number)
    return train_job(training_job(setup), genotype)


def _train_other(budgeted: Budgeted, candidate: Candidate, out: Path) -> float:
    """A finalist that was not chosen. Its test accuracy is in the bits of the chosen one's."""
    setup = budgeted.training.setup.with_options(errors=None, confusion=None)
    trained = _train(budgeted, setup, candidate.genotype, out, 1)
    if budgeted.budget.precision == "fp32":
        return trained.test_accuracy
    _, accuracy = ranks.on_leader(lambda: export_and_test(setup, trained, out / ONNX_FILE))
    return accuracy


def _finalists(budgeted: Budgeted, selection: Selection, outcome: Outcome) -> list[Finalist]:
    """A time limit trains no other, or with --compare one: the searched or the residual net."""
    others = [each for each in selection.finalists if each is not selection.chosen]
    if budgeted.timetable:
        others = others[: 1 if budgeted.training.setup.options.compare else 0]
    finalists = []
    for candidate in selection.finalists:
        place, accuracy = None, None
        if candidate is selection.chosen:
            place, accuracy = "train", outcome.test_accuracy
        elif candidate in others:
            place = f"{OTHERS}/{candidate.family}"
            accuracy = _train_other(budgeted, candidate, outcome.folder / place)
        raced = candidate.rungs[-1].accuracy if candidate.rungs else None
        finalists.append(
            Finalist(candidate.family, raced, accuracy, folder=place, **vars(candidate.footprint))
        )
    return finalists


def _measure(
    budgeted: Budgeted, budget: Budget, genotype: Genotype, file: Path, accuracy: float
) -> DeliveredFile:
    timetable, device = budgeted.timetable, str(budgeted.training.setup.device)

    def has_time() -> bool:
        return timetable is None or timetable.left() > -OVERTIME * timetable.plan.seconds

    final, latency = measure_file(file, plan_source(genotype, {}), budget, device, has_time)
    if budget.load(final) > 1:
        warn(
            f"{file} misses the budget of {budget}: it takes {budget.describe(vars(final))}, "
            "though it fitted when it was chosen. If the machine is busy now, repeat the command "
            "with --resume later to time it again."
        )
    return DeliveredFile(
        budget=budget.limits.get("latency_ms"),
        path=str(file.resolve()),
        latency_ms=latency.quiet,
        latency_range_ms=(latency.least, latency.most),
        test_accuracy=accuracy,
        within_budget=budget.load(final) <= 1,
        file_bytes=file.stat().st_size,
    )


def _best_frame(budgeted: Budgeted, fitter: Fitter) -> Shape:
    """The residual net's, at the run's image size."""
    residual, base = load_shipped(RESIDUAL), budgeted.training.shape
    frames = all_frames(base, [base.input], budgeted.training.setup.options.shape())
    nets = best_at_each_cost(residual, frames, fitter.most_channels, fitter.budget)
    best = largest_that_fits(nets, lambda shape: fitter.fits(make_plan(residual, shape)))
    return best.shape if best else replace(budgeted.frames.smallest(), channels=1)


def _lower_net(
    budgeted: Budgeted, budget: Budget, cell: Genotype, folder: Path, number: int
) -> DeliveredFile:
    """The chosen cell within a lower budget of a ladder."""
    out = folder / LADDER / folder_name(budget)
    setup = budgeted.training.setup.with_options(errors=None, confusion=None)
    planned = budgeted.timetable and make_shape(budgeted.timetable.plan.nets[number].shape)
    if planned and planned.input != setup.data.train.size:
        options = replace(setup.options, image_size=sides_of(planned), out=out)
        setup = make_setup(setup.kind, options, opened=setup.source)
    fitter = replace(budgeted.fitter, budget=budget)
    genotype = _begun(out) or ranks.on_leader(
        lambda: _no_wider(fitter, cell, planned or _best_frame(budgeted, fitter)).genotype
    )
    trained = _train(budgeted, setup, genotype, out, number)
    tested, _ = ranks.on_leader(lambda: export_and_test(setup, trained, out / ONNX_FILE))
    return ranks.on_leader(
        lambda: _measure(budgeted, budget, genotype, out / ONNX_FILE, tested.test_accuracy)
    )


def run_within(budgeted: Budgeted, folder: Path) -> BudgetedOutcome:
    """The choice is made before any net is tested."""
    setup, budget, timetable = budgeted.training.setup, budgeted.budget, budgeted.timetable
    if timetable:
        timetable.start_in(folder)
    selection = _select(budgeted, folder)
    genotype = selection.chosen.genotype
    ranks.on_leader(lambda: draw_cells(genotype, selection.chosen.shape, folder))
    trained = _train(budgeted, setup, genotype, folder / "train", 0)
    outcome = ranks.on_leader(lambda: deliver(setup, folder, genotype, trained))
    main = ranks.on_leader(
        lambda: _measure(budgeted, budget, genotype, folder / ONNX_FILE, outcome.test_accuracy)
    )

    finalists = _finalists(budgeted, selection, outcome)
    if not selection.chosen.rungs:  # no race has timed it
        finalists = [replace(finalists[0], latency_ms=main.latency_ms, file_bytes=main.file_bytes)]
    lower = enumerate(setup.options.lower_budgets, 2 if setup.options.compare else 1)
    ladder = [_lower_net(budgeted, each, genotype, folder, number) for number, each in lower]
    return BudgetedOutcome(
        **vars(outcome),
        budget=budget.options() if budget.limits else {},
        within_budget=all(each.within_budget for each in (*ladder, main)),
        latency_ms=main.latency_ms,
        file_bytes=main.file_bytes,
        chosen=selection.chosen.family,
        searched=next((each for each in finalists if each.name == SEARCHED), None),
        baselines=[each for each in finalists if each.name != SEARCHED],
        latency_range_ms=main.latency_range_ms,
        ladder=[*ladder, main] if ladder else None,
        plan=timetable.plan if timetable else None,
        seconds=timetable.spent() if timetable else None,
    )
