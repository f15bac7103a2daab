"""The whole job in one folder. A run within a budget or a time limit takes the same steps."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from acatool import ranks
from acatool.config.merge import merge
from acatool.config.options import RUN, RunOptions
from acatool.config.search import SearchRecipe
from acatool.config.time_limit import TimePlan, require_plan
from acatool.console import keeping_warnings, say
from acatool.genotype.sources import Source
from acatool.jobs.candidates import choose, fit_candidates, proposed_cells
from acatool.jobs.delivery import (
    Outcome,
    complete_within_limits,
    draw_net,
    export_net,
    train_net,
    with_time_spent,
)
from acatool.jobs.inputs import open_folder, record_of
from acatool.jobs.planning import Planned, plan_run
from acatool.jobs.shaping import limit_of
from acatool.jobs.stages import search_stage
from acatool.jobs.train import plan_training
from acatool.reports.report import report
from acatool.search.methods.table import behaviours_in, declared_settings
from acatool.search.run import Found
from acatool.store.folder import RunFolder, check_free
from acatool.store.timetable import start_timetable, write_plan
from acatool.training.job import Job
from acatool.training.testing import write_result


@keeping_warnings()
def run(method: str | None = None, /, **options: Unpack[RunOptions]) -> Outcome:
    """Search for a genotype, by default with `aca`, then draw, train, export and benchmark it.

    A budget or a time limit also chooses the image size and the shape. Pretrained backbones and the
    residual cell are then the candidates, and a cell is searched only on request or in a long run.
    """
    # Data: open and split the images, score any backbones, and plan the shapes and the time.
    planned = plan_run(RUN, merge(RUN, {"method": method, **options}, declared_settings()))
    with _open(planned) as opened:
        folder = opened.path
        planned = _start(planned, folder)

        # Candidates: the cells of any search, and within limits the residual and random ones.
        found = _search(planned, planned.search, folder / "search") if planned.search else None
        cells = proposed_cells(planned, found, with_residual=True)

        # Fit each to the budget, and choose one on validation images.
        candidates = fit_candidates(planned, cells, found, folder / "train")
        chosen, finalists = choose(planned, candidates, found)
        ranks.on_leader(lambda: draw_net(chosen.plan, folder))

        # Train and export it, and then any other nets that the plan holds.
        trained = train_net(planned, chosen.plan, folder / "train")
        outcome = ranks.on_leader(lambda: export_net(planned, chosen.plan, trained, folder))
        if planned.time_plan:
            outcome = complete_within_limits(planned, outcome, chosen, finalists)

        # Report.
        thumbnails, data = planned.options.get("thumbnails", False), planned.options.get("data")
        ranks.on_leader(lambda: write_result(outcome))
        ranks.on_leader(lambda: report(folder, thumbnails=thumbnails, data=data))
        return ranks.on_leader(lambda: write_result(with_time_spent(planned, outcome)))


def _open(planned: Planned) -> RunFolder:
    """Start or resume the run's folder, after checking the test images and the stages' folders."""
    options, inputs, search = planned.options, planned.inputs, planned.search
    inputs.open_test()
    for stage in RUN.phases if "out" in options else ():
        ranks.on_leader(partial(check_free, Path(options["out"], stage), resume=options["resume"]))
    record = record_of(RUN, options, inputs)
    shape = None if planned.start else planned.training.shape
    record = replace(record, train=planned.training.recipe, shape=shape)
    if search:
        behaviours = behaviours_in(search.recipe, options["method"])
        record = replace(record, search=search.recipe, behaviours=behaviours)
    return open_folder(record, options, inputs)


def _start(planned: Planned, folder: Path) -> Planned:
    """Give a run its folder, store and print any plan, and start the timetable of a time limit."""
    say(f"Running into {folder}", style="bold")
    plan, limit, timetable = planned.time_plan, limit_of(planned.options), None
    if plan and str(plan):
        say(str(plan))
    if plan and limit:
        timetable = start_timetable(folder, plan, limit)
    elif plan:
        write_plan(folder, plan)
    return replace(planned, options=planned.options | {"out": folder}, timetable=timetable)


def _search(planned: Planned, job: Job[SearchRecipe], out: Path) -> Found:
    """Run the search stage. Its time counts against a limit even if it is interrupted."""
    try:
        return search_stage(planned.options | {"out": out}, planned.inputs, job, nested=True)
    finally:
        if planned.timetable:
            planned.timetable.save()


def plan_time(genotype: Source | None = None, **options: Any) -> TimePlan:
    """Say how `run` would spend its `max_time`, or with a genotype or `weights`, how `train` would.

    It takes their keyword arguments, measures this machine for a few seconds, and writes nothing.
    """
    if genotype is not None or options.get("weights") is not None:
        plan = plan_training(genotype, options).plan
    else:
        asked = merge(RUN, options, declared_settings())
        plan = plan_run(RUN, asked, races=False).time_plan if "max_time" in asked else None
    return require_plan(plan)
