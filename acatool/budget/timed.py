"""Planning a run under a time limit: it measures this machine, and planning.py decides."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from acatool import ranks
from acatool.budget.deliver import folder_name, sides_of
from acatool.budget.frames import all_frames, best_at_each_cost, image_sizes
from acatool.budget.planning import (
    ASKED_SEARCH_SHARE,
    SearchCost,
    Trainee,
    choose_frame,
    seconds_to_share,
    share_out,
    slowest_pace,
    why_skipped,
)
from acatool.budget.profiler import FileProfiler
from acatool.budget.run import Budgeted, budgeted_in
from acatool.budget.stages import (
    make_fitter,
    plan_rungs,
    with_defaults,
    without_padding,
)
from acatool.budget.trainer import ShortTrainer
from acatool.config.budget import NO_BUDGET, Budget
from acatool.config.changes import customised, typed_changes
from acatool.config.merge import RunKind
from acatool.config.options import Options
from acatool.config.presets import TIMED, TRAINING_RECIPES
from acatool.config.time_limit import TimeLimit
from acatool.data.images import ImageSource
from acatool.data.preprocessing import parse_image_size
from acatool.data.sources import open_images
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan
from acatool.plan.shape import Shape, make_shape
from acatool.search.estimate import search_seconds
from acatool.store.timetable import TimePlan, Timetable, read_plan
from acatool.training.setup import data_options_of, make_setup, reading_of, start_on_device
from acatool.training.timing import amounts_of, seconds_an_image
from acatool.training.train import most_epochs

OVERHEAD_SHARE = 0.1  # of the time that is left, while the frames are chosen: testing and so on
TEACHER_SHARE = 0.3  # likewise. What it really needs is known once the images are read.


@dataclass
class Survey:
    """The data before its images are resized, and the paces that have been measured."""

    options: Options
    device: torch.device
    source: ImageSource
    paces: dict[Shape, float] = field(default_factory=dict)

    @property
    def images(self) -> int:
        labels = None if self.options.teacher else self.options.labels
        return min(filter(None, (self.source.outline().images, self.options.limit, labels)))

    def sizes(self) -> list[Size]:
        native = self.source.outline().size
        if self.options.image_size is None:
            return image_sizes(native)
        return [Size(native.channels, *parse_image_size(self.options.image_size))]

    def pace(self, shape: Shape) -> float:
        if shape not in self.paces:
            recipe = TRAINING_RECIPES["cifar"][TIMED]
            recipe = customised(recipe, typed_changes(recipe, self.options.changes["train"]))
            recipe = replace(recipe, batch_size=min(recipe.batch_size, self.images))
            self.paces[shape] = seconds_an_image(_residual(shape), recipe, self.device)
        return self.paces[shape]


def _residual(shape: Shape) -> Plan:
    return make_plan(load_shipped(RESIDUAL), shape)


def _frame_for(survey: Survey, budget: Budget, seconds: float) -> Shape:
    """For a training of so many seconds."""
    options, sizes = survey.options, survey.sizes()
    base = make_shape({"input": sizes[0], "classes": len(survey.source.classes)}, options.shape())
    base = replace(base, **without_padding(base, options, budget))
    fitter = make_fitter(options, budget, base, FileProfiler(budget, None, str(survey.device)))
    frames = list(all_frames(base, sizes, options.shape()))
    nets = best_at_each_cost(load_shipped(RESIDUAL), frames, fitter.most_channels, budget)

    def fits(shape: Shape) -> bool:
        return ranks.on_leader(lambda: fitter.fits(_residual(shape)))

    slowest = slowest_pace(seconds, survey.images, most_epochs(options))
    if shape := choose_frame(nets, fits, survey.pace, slowest):
        return shape
    narrowest = (fitter.narrowest(load_shipped(RESIDUAL), frame) for frame in frames)
    least = min(narrowest, key=lambda plan: (plan.cost.macs, plan.cost.parameters))
    raise fitter.refusal(least, "Raise the budget.")


def _budgets(options: Options) -> list[Budget]:
    """One for each training, in their order: the main one first."""
    assert options.budget is not None
    return [options.budget] * (2 if options.compare else 1) + list(options.lower_budgets)


def _wants_search(options: Options) -> bool:
    """Whether the user has asked to compare, or has named a method or a setting of the search."""
    own_settings = options.changes["search"].keys() - options.changes["train"].keys()
    return bool(options.compare or options.method or own_settings)


def _in_frame(
    kind: RunKind, options: Options, shape: Shape, opened: ImageSource | None
) -> Budgeted:
    assert options.budget is not None
    framed = replace(options, image_size=sides_of(shape)).with_shape(shape.to_dict())
    return budgeted_in(make_setup(kind, framed, opened=opened), options.budget)


def _search_cost(budgeted: Budgeted, pace: float, supernet_seconds: float = 0) -> SearchCost:
    recipe, images = budgeted.training.recipe, budgeted.training.setup.images_in_an_epoch()
    rungs = plan_rungs(recipe.epochs, ShortTrainer(budgeted.training).steps_in_an_epoch)
    return SearchCost(supernet_seconds, pace * images, rungs)


def _plan(
    budgeted: Budgeted, limit: TimeLimit, trainees: Sequence[Trainee], *, must_search: bool
) -> TimePlan:
    amounts, most = amounts_of(budgeted.training), most_epochs(budgeted.training.setup.options)
    seconds = ranks.on_leader(lambda: seconds_to_share(limit, trainees, amounts))
    cost, candidates = _search_cost(budgeted, trainees[0].pace), budgeted.search.recipe.candidates
    if must_search or cost.pays(candidates, seconds, len(trainees)):  # else it need not be timed
        supernet_seconds = search_seconds(budgeted.search)
        cost = replace(cost, supernet_seconds=ranks.on_leader(lambda: supernet_seconds))

    reasons = []
    if must_search:
        candidates = cost.affordable(candidates, seconds)
    elif not cost.pays(candidates, seconds, len(trainees)):
        reasons, candidates = [why_skipped(cost.seconds(candidates))], 0
    searching = cost.seconds(candidates) if candidates else 0
    plan = ranks.on_leader(lambda: share_out(limit, trainees, amounts, searching, most))
    return replace(plan, candidates=candidates, reasons=reasons)


def _planned_afresh(kind: RunKind, asked: Options, limit: TimeLimit) -> tuple[Budgeted, TimePlan]:
    options = with_defaults(asked, asked.budget or NO_BUDGET)
    device = start_on_device(options)
    with ranks.one_first():
        survey = Survey(options, device, open_images(data_options_of(options), reading_of(options)))
    budgets = _budgets(options)
    left = ranks.on_leader(lambda: limit.seconds - limit.elapsed()) * (1 - OVERHEAD_SHARE)
    if _wants_search(asked):
        left *= 1 - ASKED_SEARCH_SHARE
    if options.teacher:
        left *= 1 - TEACHER_SHARE
    by_name = {str(each): each for each in budgets}
    frames = {name: _frame_for(survey, each, left / len(budgets)) for name, each in by_name.items()}

    trainees = []
    for number, budget in enumerate(budgets):
        shape, name = frames[str(budget)], "the net"
        if number:
            name = (
                "the other finalist"
                if budget is budgets[0]
                else f"the net for {folder_name(budget)}"
            )
        trainees.append(Trainee(name, _residual(shape), survey.pace(shape)))
    budgeted = _in_frame(kind, options, trainees[0].plan.shape, survey.source)
    return budgeted, _plan(budgeted, limit, trainees, must_search=_wants_search(asked))


def prepare_timed(kind: RunKind, options: Options, limit: TimeLimit) -> Budgeted:
    """A resumed run keeps its plan. It refuses a time that is too short, and writes nothing."""
    start_on_device(options)
    plan, spent = ranks.on_leader(lambda: read_plan(options.out))
    if plan is None:
        budgeted, plan = _planned_afresh(kind, options, limit)
    else:
        defaults = with_defaults(options, options.budget or NO_BUDGET)
        budgeted = _in_frame(kind, defaults, make_shape(plan.nets[0].shape), None)
    search = budgeted.search
    recipe = replace(search.recipe, candidates=plan.candidates or search.recipe.candidates)
    return replace(
        budgeted, search=replace(search, recipe=recipe), timetable=Timetable(plan, limit, spent)
    )
