"""Planning a run before it writes anything: its data, its shapes, any search, and its time.

This measures the machine and keeps the ranks in step. The decisions are in `acatool.budget`.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch

from acatool import ranks
from acatool.budget import planning, shapes
from acatool.budget.backbones import scratch_wins
from acatool.budget.fitting import Fitter, Net, architecture_of, measuring_fitter
from acatool.budget.planning import Training, Workload
from acatool.config.budget import NO_BUDGET, Budget, budgets_in
from acatool.config.options import (
    RUN,
    Options,
    RunKind,
    asked_shape,
    is_limited,
    named_backbone,
    with_shape,
)
from acatool.config.presets import MODERN, SHORT_RECIPES, TRAINING_RECIPES
from acatool.config.recipe import TrainingRecipe, customised, typed_changes
from acatool.config.search import SearchRecipe
from acatool.config.time_limit import MOST_EPOCHS, PlannedNet, TimeLimit, TimePlan, start_clock
from acatool.config.values import as_text
from acatool.console import say
from acatool.data.images import ImageSource
from acatool.deploy.latency import TIMINGS_BY_COMMAND
from acatool.errors import UserError
from acatool.genotype.model import NB201
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.genotype.spaces import names_nb201
from acatool.jobs.backbones import Scouting, backbones_for, for_backbone, is_long, scout
from acatool.jobs.inputs import Inputs, open_inputs, open_source, recipe_name, start_on_device
from acatool.jobs.race import short_accuracy
from acatool.jobs.stages import (
    as_stored,
    most_epochs,
    search_job,
    training_job,
    with_search_layout,
)
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.nets.backbone.weights import open_weights
from acatool.nets.cells.custom import require_exportable, try_own_operations
from acatool.nets.cells.target import CellArchitecture
from acatool.nets.classifier import require_buildable
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan, resolve
from acatool.plan.shape import COMPACT, Shape, make_shape, parse_image_size
from acatool.search.methods import BUDGET_METHOD, DEFAULT_METHOD, method_named
from acatool.search.run import first_stage_epochs, seconds_per_epoch
from acatool.store.migration import stored_plan
from acatool.store.model import ModelCard
from acatool.store.timetable import Timetable
from acatool.training.backbones import Backbone, FromBackbone
from acatool.training.job import Job
from acatool.training.timing import seconds_per_image, warn_if_long

RACED = "In short trainings, a net from scratch scored {:.1%} and the best backbone {:.1%}."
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


def limit_of(options: Options) -> TimeLimit | None:
    """Return a run's time limit, whose clock has been running since the options were merged."""
    return start_clock(options["max_time"]) if "max_time" in options else None


def workload_of(options: Options, inputs: Inputs, recipe: TrainingRecipe) -> Workload:
    """Count what each training of a run works through."""
    teacher_seconds = ranks.on_leader(inputs.teacher.seconds) if inputs.teacher else 0
    images = inputs.images_in_an_epoch, len(inputs.open_test())
    epochs, classes = most_epochs(options) or MOST_EPOCHS, len(inputs.data.classes)
    return Workload(*images, recipe.batch_size, epochs, teacher_seconds, classes)


def in_shape(options: Options, shape: Shape) -> Options:
    """Return the options as if the user had asked for this shape, on images of its size."""
    sides = f"{shape.input.height}x{shape.input.width}"
    return with_shape(options, shape.to_dict()) | {"image_size": sides}


def for_net(options: Options, net: Net) -> Options:
    """Return the options as if the user had asked for this net."""
    return in_shape(options, net.shape) if isinstance(net, Plan) else for_backbone(options, net)


def net_of(planned: PlannedNet) -> Net:
    """Return the backbone that a plan stores, or else the residual net in its shape."""
    if planned.backbone:
        return BackboneArchitecture.from_dict({BackboneArchitecture.kind: planned.backbone})
    return _residual(make_shape(planned.shape))


def start_of(options: Options, net: Net, opened: Sequence[Backbone] = ()) -> FromBackbone | None:
    """Return a backbone's pretrained start, from weights that may have been `opened` already."""
    if isinstance(net, Plan):
        return None
    backbone = next((each for each in opened if each.weights.name == net.name), None)
    with ranks.one_first():
        return FromBackbone(
            backbone or Backbone(open_weights(named_backbone(options) or net.name)), net
        )


def _residual(shape: Shape) -> Plan:
    return make_plan(load_shipped(RESIDUAL), shape)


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
        raise UserError("a budget or a time limit shapes the net, and NAS-Bench-201's is fixed.")
    if "allocation" in options:
        raise UserError(
            "a budget or a time limit allocates the channels itself. Leave --allocation out."
        )
    defaults: Options = {"layout": COMPACT, "method": BUDGET_METHOD, "recipe": MODERN}
    return defaults | options


def _asks_for_a_search(kind: RunKind, options: Options) -> bool:
    is_named = "method" in options or options.get("has_search_settings")
    return kind is not RUN or bool(is_named or options.get("compare"))


def _other_candidates(options: Options) -> int:
    """Count the candidates that are trained in full although another is chosen."""
    recipe = method_named(options["method"]).recipe
    asked = {k: v for k, v in options["changes"]["search"].items() if k == "random_baselines"}
    random = replace(recipe, **typed_changes(recipe, asked)).random_baselines
    return random + 1 if random or options.get("compare") else 0


def _image_sizes(kind: RunKind, options: Options, source: ImageSource) -> list[Size]:
    """A search alone keeps the images' size, since whoever trains its genotype will have that."""
    native = source.outline().size
    if "image_size" in options:
        return [Size(native.channels, *parse_image_size(options["image_size"]))]
    return shapes.image_sizes(native) if kind is RUN else [source.open().size]


def _labelled_images(options: Options, source: ImageSource) -> int:
    labels = None if "teacher" in options else options.get("labels")
    return min(filter(None, (source.outline().images, options.get("limit"), labels)))


def _training_timer(
    options: Options, images: int, device: torch.device
) -> Callable[[Shape], float]:
    """Return a function that times the residual net's training in a shape, once for each."""
    recipe = TRAINING_RECIPES["cifar"][MODERN]
    recipe = customised(recipe, typed_changes(recipe, options["changes"]["train"]))
    recipe = replace(recipe, batch_size=min(recipe.batch_size, images))
    return cache(
        lambda shape: seconds_per_image(CellArchitecture(_residual(shape)), recipe, device)
    )


def _best_shape(
    fitter: Fitter,
    choices: Sequence[Shape],
    fallback: Shape,
    timer: Callable[[Shape], float],
    slowest: float | None,
    limit: TimeLimit | None,
) -> Shape:
    """Find the residual net's best shape that fits, and that is no slower to train than given."""

    def measure(shape: Shape) -> bool:
        does_fit = fitter.fits(_residual(shape))
        if limit and fitter.budget.command and fitter.seconds:
            planning.require_time_to_measure(limit, min(fitter.seconds))
        return does_fit

    def fits(shape: Shape) -> bool:
        return ranks.on_leader(lambda: measure(shape))

    nets = shapes.best_at_each_cost(load_shipped(RESIDUAL), choices, fitter.budget)
    if slowest is None:
        best = shapes.largest_that_fits(nets, fits)
    else:
        best = shapes.largest_that_trains_in_time(nets, fits, timer, slowest)
    return best.shape if best else fallback


def _planned_nets(
    kind: RunKind,
    options: Options,
    source: ImageSource,
    fitters: Sequence[Fitter],
    searches: bool,
    backbones: Sequence[Training | None],
) -> list[Training]:
    """Shape each net that the run will train: the chosen one, the others, and a ladder's.

    A budget that has none among the `backbones` gets the residual net.
    """
    limit, others = limit_of(options), _other_candidates(options)
    images, fixed = _labelled_images(options, source), asked_shape(options)
    sizes = _image_sizes(kind, options, source)
    timer, slowest = _training_timer(options, images, start_on_device(options)), None
    if limit:
        left = ranks.on_leader(lambda: limit.seconds - limit.elapsed())
        count, teaches = len(fitters) + others, "teacher" in options
        seconds = planning.seconds_for_a_net(left, count, searches=searches, teaches=teaches)
        slowest = planning.slowest_training(seconds, images, most_epochs(options))
    nets = []
    for fitter, backbone in zip(fitters, backbones, strict=True):
        name = f"the net for {fitter.budget.name}"
        if backbone:
            nets.append(backbone._replace(name=name))
            continue
        choices = shapes.shapes_within(fitter.budget, sizes, len(source.classes), fixed)
        least = replace(shapes.smallest(choices, fixed), channels=1)
        shape = _best_shape(fitter, choices, least, timer, slowest, limit)
        nets.append(Training(name, _residual(shape), timer(shape) if limit else 0))
    *lower, main = nets
    if not searches:  # a searched cell would be fitted to each budget
        lower = [net._replace(repeats=net.plan == larger.plan) for net, larger in pairwise(nets)]
    other = main._replace(name="another candidate")
    return [main._replace(name="the net"), *[other] * others, *lower]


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
    recipe = training_job(shaped, inputs, start).recipe
    if limit is None:
        plan = TimePlan(None, 0, [net.planned(recipe.epochs) for net in nets])
    else:
        work = workload_of(options, inputs, recipe)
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
        candidates = search.recipe.candidates + 1 + search.recipe.random_baselines
        seconds = seconds_per_epoch(search, options["method"]) * first_stage_epochs(search.recipe)
        seconds += planning.choosing_seconds(candidates, nets[0], work)
        if not must_search and seconds > planning.SEARCH_SHARE * limit.seconds:
            return unsearched
        plan = ranks.on_leader(lambda: planning.share_out(limit, nets, work, seconds))
    if not (must_search or planning.search_pays(plan)):
        return unsearched
    return replace(plan, candidates=search.recipe.candidates)


def _race(
    options: Options, scratch: Training, scouting: Scouting, inputs_for: Callable[[Net], Inputs]
) -> tuple[bool, str]:
    """Train both nets briefly. Return whether the one from scratch wins, and a sentence on that."""
    limit, accuracies = limit_of(options), []
    say("Racing the best backbone against a net from scratch.")
    for training, start in ((scratch, None), (scouting.trainings[-1], scouting.starts[-1])):
        assert training is not None
        net = training.plan
        job = training_job(for_net(options, net), inputs_for(net), start)
        most = most_epochs(options) or MOST_EPOCHS
        accuracies.append(short_accuracy(job, training, limit, most, start))
    return scratch_wins(*accuracies), RACED.format(*accuracies)


def _plan_afresh(
    kind: RunKind,
    options: Options,
    fitters: Sequence[Fitter],
    must_search: bool,
    backbones: Sequence[Backbone],
    races: bool,
) -> tuple[Inputs, TimePlan]:
    """Choose the nets, open the data at the main net's size, and share the time out."""
    source, limit, reasons = open_source(kind, options), limit_of(options), []
    fitters = [_with_room_for_card(each, source) for each in fitters]
    scouting = (
        scout(options, source, backbones, fitters, limit, start_on_device(options))
        if backbones
        else None
    )
    opened = {scouting.inputs.data.train.size: scouting.inputs} if scouting else {}

    def inputs_for(net: Net) -> Inputs:
        size = architecture_of(net).input
        if size not in opened:
            shaped, known = (
                for_net(options, net),
                scouting.inputs.data.invariance if scouting else None,
            )
            opened[size] = open_inputs(
                kind, shaped, chooses_on_validation=True, opened=source, invariance=known
            )
        return opened[size]

    chosen: list[Training | None] = [None] * len(fitters)
    if scouting:
        pairs = zip(scouting.trainings, scouting.pays, strict=True)
        chosen = [*[each if pays else None for each, pays in pairs][:-1], scouting.trainings[-1]]
    if named_backbone(options) and None in chosen:
        raise UserError(
            f"no cut of {options['backbone']} fits these limits. Raise them, "
            "or leave --backbone out."
        )
    if (
        scouting
        and races
        and not named_backbone(options)
        and (is_long(limit) or not scouting.pays[-1])
    ):
        scratch, *_ = _planned_nets(kind, options, source, fitters[-1:], False, [None])
        if ranks.on_leader(lambda: fitters[-1].fits(scratch.plan)):
            scratch_has_won, reason = _race(options, scratch, scouting, inputs_for)
            reasons.append(reason)
            chosen = [None] * len(fitters) if scratch_has_won else chosen

    nets = _planned_nets(kind, options, source, fitters, must_search, chosen)
    least = nets[-len(fitters) + 1] if len(fitters) > 1 else nets[0]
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
        backbones = backbones_for(asked, searches=must_search or bool(_other_candidates(options)))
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
