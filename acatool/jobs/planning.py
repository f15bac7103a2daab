"""Planning a run before it writes anything: its data, its shapes, any search, and its time.

This measures the machine and keeps the ranks in step. The decisions are in `acatool.budget`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from acatool import ranks
from acatool.budget import planning
from acatool.budget.fitting import Fitter, Net, architecture_of, measuring_fitter
from acatool.budget.planning import Training, Workload
from acatool.config.budget import NO_BUDGET, Budget, budgets_in
from acatool.config.options import (
    RUN,
    Options,
    RunKind,
    is_limited,
    named_backbone,
)
from acatool.config.presets import MODERN, SHORT_RECIPES
from acatool.config.recipe import TrainingRecipe
from acatool.config.search import SearchRecipe
from acatool.config.time_limit import MOST_EPOCHS, TimePlan
from acatool.config.values import as_text
from acatool.data.images import ImageSource
from acatool.deploy.latency import TIMINGS_BY_COMMAND
from acatool.errors import UserError
from acatool.genotype.model import NB201
from acatool.genotype.spaces import names_nb201
from acatool.jobs.backbones import backbones_for, scout
from acatool.jobs.inputs import Inputs, open_inputs, open_source, recipe_name, start_on_device
from acatool.jobs.race import needs_race, race
from acatool.jobs.shaping import (
    file_passes,
    file_seconds,
    for_net,
    limit_of,
    net_of,
    other_candidates,
    planned_nets,
    start_of,
)
from acatool.jobs.stages import (
    as_stored,
    most_epochs,
    search_job,
    training_job,
    with_search_layout,
)
from acatool.nets.cells.custom import require_exportable, try_own_operations
from acatool.nets.cells.target import CellArchitecture
from acatool.nets.classifier import require_buildable
from acatool.plan.network import Plan, make_plan, resolve
from acatool.plan.shape import COMPACT
from acatool.search.methods import BUDGET_METHOD, DEFAULT_METHOD, method_named
from acatool.search.run import first_stage_epochs, seconds_per_epoch
from acatool.store.migration import stored_plan
from acatool.store.model import ModelCard
from acatool.store.timetable import Timetable
from acatool.training.backbones import Backbone, FromBackbone
from acatool.training.job import Job
from acatool.training.timing import seconds_per_image, seconds_to_feed, warn_if_long

SPARE_BYTES = 2048  # a trained file has its calibration, and may need a few more nodes


@dataclass(frozen=True)
class Planned:
    """All that is settled before a run starts."""

    options: Options
    inputs: Inputs
    search: Job[SearchRecipe] | None  # None if the residual cell is trained without a search
    training: Job[TrainingRecipe]  # of the chosen net, in the planned shape
    time_plan: TimePlan | None = None  # this and the fitters are there within limits
    fitters: Sequence[Fitter] = ()  # one for each budget, rising
    timetable: Timetable | None = None  # once a run under a time limit has its folder
    start: FromBackbone | None = None  # if the chosen net is a backbone

    @property
    def budget(self) -> Budget:
        """The budget of the main net, which may limit nothing."""
        return self.fitters[-1].budget if self.fitters else NO_BUDGET


def workload_of(options: Options, inputs: Inputs, job: Job[TrainingRecipe]) -> Workload:
    """Count what each training of a run works through, and time its stream of images."""
    stream = job.batches(job.data.train, job.recipe.cutout)
    return Workload(
        train=inputs.images_in_an_epoch,
        test=len(inputs.open_test()),
        batch=job.recipe.batch_size,
        most_epochs=most_epochs(options) or MOST_EPOCHS,
        teacher_seconds=ranks.on_leader(inputs.teacher.seconds) if inputs.teacher else 0,
        classes=len(inputs.data.classes),
        stream_seconds=seconds_to_feed(stream) if len(stream) else 0,
    )


def _without_limits(options: Options) -> Planned:
    """Plan a search, and the training of its genotype as the method's paper does it."""
    if options.get("compare"):
        raise UserError("--compare trains a second candidate, so it needs --max-time or a budget.")
    inputs = open_inputs(RUN, options, chooses_on_validation=True)
    search, trained_as = search_job(options, inputs), with_search_layout(options).copy()
    if recipe_name(options) == "paper" and search.shape.layout != NB201:
        trained_as["recipe"] = method_named(options["method"]).evaluation
    training = as_stored(training_job(trained_as, inputs), options, "train")
    return Planned(options, inputs, search, training)


def _with_defaults_of_limits(options: Options) -> Options:
    space = as_text(options["changes"]["search"].get("space"))
    if names_nb201(space) or options.get("layout") == NB201:
        raise UserError(
            "a budget or a time limit shapes the net, and NAS-Bench-201's is fixed. To choose "
            "among its cells within a budget, use `search --method freerea`, evolution or random."
        )
    if "allocation" in options:
        raise UserError(
            "a budget or a time limit allocates the channels itself. Leave --allocation out."
        )
    defaults: Options = {"layout": COMPACT, "method": BUDGET_METHOD, "recipe": MODERN}
    return defaults | options


def _asks_for_a_search(kind: RunKind, options: Options) -> bool:
    is_named = "method" in options or options.get("has_search_settings")
    return kind is not RUN or bool(is_named or options.get("compare"))


def _with_room_for_card(fitter: Fitter, source: ImageSource) -> Fitter:
    """A trained file also names its classes."""
    card = ModelCard(preprocessing=source.preprocessing)
    card_bytes = len(json.dumps(card.for_deployment().to_dict()))
    return replace(fitter, card_bytes=card_bytes)


def _require_feasible(fitter: Fitter, net: Net) -> None:
    """Refuse a budget that a planned net misses, and that it would miss at any width."""
    if not isinstance(net, Plan):  # a backbone is planned only once it has fitted
        return
    least = fitter.narrowest(net.genotype, net.shape)
    if not (fitter.fits(net) or fitter.fits(least)):
        raise fitter.refusal(least, "Raise the budget.")


def _share_time(
    options: Options,
    inputs: Inputs,
    nets: Sequence[Training],
    fitter: Fitter,
    must_search: bool,
    start: FromBackbone | None,
) -> TimePlan:
    """Give the trainings their epochs or their time, and decide whether the cell is searched."""
    shaped, limit = for_net(options, nets[0].plan), limit_of(options)
    job = training_job(shaped, inputs, start)
    if limit is None:
        plan = TimePlan(None, 0, [net.planned(job.recipe.epochs) for net in nets])
    else:
        work = workload_of(options, inputs, job)
        on_cpu = file_seconds(nets[0].plan, work.test, fitter.budget, job.device)
        work = replace(work, file_seconds=on_cpu, file_passes=file_passes(fitter.budget))
        if fitter.budget.command:
            work = replace(work, timing_seconds=TIMINGS_BY_COMMAND * max(fitter.seconds, default=0))
        plan = ranks.on_leader(lambda: planning.share_out(limit, nets, work))
    if start:
        return plan
    unsearched = replace(plan, reasons=[planning.NOT_SEARCHED])
    if any(net.repeats for net in nets) or not (must_search or planning.search_pays(plan)):
        return unsearched

    search = search_job(shaped, inputs)
    if limit:
        candidates = search.recipe.finalists + 1 + search.recipe.random_baselines
        seconds = seconds_per_epoch(search, options["method"]) * first_stage_epochs(search.recipe)
        seconds += planning.choosing_seconds(candidates, nets[0], work)
        if not must_search and seconds > planning.SEARCH_SHARE * limit.seconds:
            return unsearched
        plan = ranks.on_leader(lambda: planning.share_out(limit, nets, work, seconds))
    if not (must_search or planning.search_pays(plan)):
        return unsearched
    return replace(plan, candidates=search.recipe.finalists)


def _plan_afresh(
    kind: RunKind,
    options: Options,
    fitters: Sequence[Fitter],
    must_search: bool,
    backbones: Sequence[Backbone],
    races: bool,
) -> tuple[Inputs, TimePlan]:
    """Choose the nets, open the data at the main net's size, and share the time out."""
    source, limit = open_source(kind, options), limit_of(options)
    reasons: list[str] = []
    fitters = [_with_room_for_card(each, source) for each in fitters]
    scouting = scout(options, source, backbones, fitters, limit)
    opened = {scouting.inputs.data.train.size: scouting.inputs} if scouting else {}

    known = scouting.inputs.data.invariance if scouting else None

    def inputs_for(net: Net) -> Inputs:
        size = architecture_of(net).input
        if size not in opened:
            shaped = for_net(options, net)
            opened[size] = open_inputs(
                kind, shaped, chooses_on_validation=True, opened=source, invariance=known
            )
        return opened[size]

    picks = scouting.picks if scouting else [None] * len(fitters)
    *lower, main = picks
    chosen = [each.training if each and each.beats_random else None for each in lower]
    chosen.append(main.training if main else None)
    if name := named_backbone(options):
        if None in picks:
            raise UserError(f"no cut of {name} fits these limits. Raise them, or leave it out.")
    elif scouting and main and races and needs_race(scouting.inputs.data.train, main, limit):
        scratch, *_ = planned_nets(kind, options, source, fitters[-1:], False, [None])
        if ranks.on_leader(lambda: fitters[-1].fits(scratch.plan)):
            scratch_has_won, reason = race(options, scratch, main, inputs_for)
            chosen, reasons = [None] * len(fitters) if scratch_has_won else chosen, [reason]

    nets = planned_nets(kind, options, source, fitters, must_search, chosen)
    least = nets[1 - len(fitters)]  # the lowest budget's: the first of a ladder, or else the main
    ranks.on_leader(lambda: _require_feasible(fitters[0], least.plan))
    inputs, start = inputs_for(nets[0].plan), start_of(options, nets[0].plan, backbones)
    plan = _share_time(options, inputs, nets, fitters[-1], must_search, start)
    scored = [each.to_dict() for each in scouting.scored] if scouting else []
    return inputs, replace(plan, reasons=reasons + plan.reasons, backbones=scored)


def _within_limits(kind: RunKind, asked: Options, races: bool) -> Planned:
    """Plan a run within a budget or a time limit. A resumed run keeps its stored plan."""
    options = _with_defaults_of_limits(asked)
    device = str(start_on_device(options))
    fitters = [measuring_fitter(each, device) for each in budgets_in(options) or [NO_BUDGET]]
    fitters = [replace(each, spare_bytes=SPARE_BYTES) for each in fitters]
    plan, inputs, backbones = ranks.on_leader(lambda: stored_plan(options.get("out"))), None, []
    if plan is None:
        must_search = _asks_for_a_search(kind, asked)
        searches = must_search or bool(other_candidates(options))
        backbones = backbones_for(asked, limit_of(options), searches=searches)
        inputs, plan = _plan_afresh(kind, options, fitters, must_search, backbones, races)
    net = net_of(plan.nets[0])
    shaped, start = for_net(options, net), start_of(options, net, backbones)
    inputs = inputs or open_inputs(kind, shaped, chooses_on_validation=True)
    fitters = [_with_room_for_card(each, inputs.source) for each in fitters]
    search = search_job(shaped, inputs) if plan.candidates else None
    epochs = plan.nets[0].epochs if plan.seconds else None
    training = as_stored(training_job(shaped, inputs, start, epochs), options, "train")
    if isinstance(net, Plan):
        training = replace(training, shape=net.shape)
    return Planned(options, inputs, search, training, plan, fitters, start=start)


def _check_later_stages(planned: Planned, search: Job[SearchRecipe]) -> None:
    """Whatever would stop the training should do so now, and not after the search."""
    options, training = planned.options, planned.training
    stand_in, _ = resolve(search.recipe.stand_in(), {"allocation": options.get("allocation", "")})
    plan = make_plan(stand_in, training.shape)
    require_buildable(plan.cost.parameters)
    try_own_operations(
        search.recipe, plan.shape, "direct" if planned.time_plan else stand_in.allocation
    )
    require_exportable(search.recipe)
    training_folder = Path(options.get("out", ""), "train")
    has_begun = "out" in options and ranks.on_leader(training_folder.exists)
    if not (planned.time_plan or has_begun or search.recipe_name in SHORT_RECIPES):
        # A published training outlasts its search by far, and would only say so after it.
        seconds = seconds_per_image(CellArchitecture(plan), training.recipe, training.device)
        seconds *= training.recipe.epochs * planned.inputs.images_in_an_epoch
        warn_if_long("train", seconds, training.device, search.recipe_name)


def plan_run(kind: RunKind, options: Options, *, races: bool = True) -> Planned:
    """Open the data and plan a whole run, or a search within a budget. Nothing is written.

    If it `races`, a backbone that has not clearly won must beat a net from scratch.
    """
    if is_limited(options):
        planned = _within_limits(kind, options, races)
    else:
        planned = _without_limits(options | {"method": options.get("method", DEFAULT_METHOD)})
    if planned.search:
        _check_later_stages(planned, planned.search)
    return planned
