"""Shaping the nets of a run within limits, and the options that ask for such a net."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

import torch

from acatool import ranks
from acatool.budget import planning, shapes
from acatool.budget.fitting import Fitter, Net, architecture_of
from acatool.budget.planning import Training
from acatool.config.budget import Budget
from acatool.config.options import (
    RUN,
    Options,
    RunKind,
    asked_shape,
    named_backbone,
    with_shape,
)
from acatool.config.presets import MODERN, TRAINING_RECIPES
from acatool.config.recipe import customised, typed_changes
from acatool.config.search import SearchRecipe
from acatool.config.time_limit import PlannedNet, TimeLimit, start_clock
from acatool.data.images import ImageSource
from acatool.deploy.latency import seconds_in_file
from acatool.deploy.quantise import INT8
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.jobs.backbones import for_backbone
from acatool.jobs.inputs import images_to_train, start_on_device
from acatool.jobs.stages import (
    most_epochs,
)
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.nets.backbone.weights import open_weights
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan
from acatool.plan.shape import Shape, make_shape, parse_image_size
from acatool.search.methods import method_named
from acatool.training.backbones import Backbone, FromBackbone
from acatool.training.timing import seconds_per_image


def limit_of(options: Options) -> TimeLimit | None:
    """Return a run's time limit, whose clock has been running since the options were merged."""
    return start_clock(options["max_time"]) if "max_time" in options else None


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


def method_recipe(options: Options, setting: str) -> SearchRecipe:
    """Return the method's recipe with the user's change to one setting, before any data is read."""
    recipe = method_named(options["method"]).recipe
    asked = {name: text for name, text in options["changes"]["search"].items() if name == setting}
    return replace(recipe, **typed_changes(recipe, asked))


def other_candidates(options: Options) -> int:
    """Count the candidates that are trained in full although another is chosen."""
    random = method_recipe(options, "random_baselines").random_baselines
    return random + 1 if random or options.get("compare") else 0


def _image_sizes(kind: RunKind, options: Options, source: ImageSource) -> list[Size]:
    """A search alone keeps the images' size, since whoever trains its genotype will have that."""
    native = source.outline().size
    if "image_size" in options:
        return [Size(native.channels, *parse_image_size(options["image_size"]))]
    return shapes.image_sizes(native) if kind is RUN else [source.open().size]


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


def file_passes(budget: Budget) -> int:
    """Count how often a run passes its test images through an ONNX file."""
    return planning.INT8_PASSES if budget.precision == INT8 else 1


def file_seconds(net: Net, test_images: int, budget: Budget, device: torch.device) -> float:
    """Estimate how long the CPU works on the file of a net that a GPU has trained.

    Without a GPU this is 0, since the speed of the training then tells that time.
    """
    if device.type == "cpu":
        return 0
    latency = ranks.on_leader(lambda: seconds_in_file(architecture_of(net)))
    tested = file_passes(budget) * test_images
    return planning.seconds_with_file(latency, tested, torch.get_num_threads())


def _best_shape(
    fitter: Fitter,
    choices: Sequence[Shape],
    fallback: Shape,
    time_share: Callable[[Shape], float] | None,
    limit: TimeLimit | None,
) -> Shape:
    """Find the residual net's best shape that fits, and whose `time_share` is at most 1."""

    def measure(shape: Shape) -> bool:
        does_fit = fitter.fits(_residual(shape))
        if limit and fitter.budget.command and fitter.seconds:
            planning.require_time_to_measure(limit, min(fitter.seconds))
        return does_fit

    def fits(shape: Shape) -> bool:
        return ranks.on_leader(lambda: measure(shape))

    nets = shapes.best_at_each_cost(load_shipped(RESIDUAL), choices, fitter.budget)
    if time_share is None:
        best = shapes.largest_that_fits(nets, fits)
    else:
        best = shapes.largest_that_trains_in_time(nets, fits, time_share, 1)
    return best.shape if best else fallback


def planned_nets(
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
    limit, others = limit_of(options), other_candidates(options)
    images, fixed = images_to_train(options, source), asked_shape(options)
    sizes = _image_sizes(kind, options, source)
    device = start_on_device(options)
    timer, time_share = _training_timer(options, images, device), None
    if limit:
        # If no time is left, the smallest net is planned, and the plan says what that needs.
        left = max(ranks.on_leader(lambda: limit.seconds - limit.elapsed()), 1e-3)
        count, teaches = len(fitters) + others, "teacher" in options
        seconds = planning.seconds_for_a_net(left, count, searches=searches, teaches=teaches)
        slowest = planning.slowest_training(seconds, images, most_epochs(options))
        tested = round(planning.TEST_SHARE * images)

        @cache
        def time_share(shape: Shape) -> float:
            """Return the share of its time that a net needs, to train or else to test its file."""
            on_cpu = file_seconds(_residual(shape), tested, fitters[-1].budget, device)
            return max(timer(shape) / slowest, count * on_cpu / (planning.FINISHING_SHARE * left))

    nets = []
    for fitter, backbone in zip(fitters, backbones, strict=True):
        name = f"the net for {fitter.budget.name}"
        if backbone:
            nets.append(backbone._replace(name=name))
            continue
        choices = shapes.shapes_within(fitter.budget, sizes, len(source.classes), fixed)
        least = replace(shapes.smallest(choices, fixed), channels=1)
        shape = _best_shape(fitter, choices, least, time_share, limit)
        nets.append(Training(name, _residual(shape), timer(shape) if limit else 0))
    *lower, main = nets
    if not searches:  # a searched cell would be fitted to each budget
        lower = [net._replace(repeats=net.plan == larger.plan) for net, larger in pairwise(nets)]
    other = main._replace(name="another candidate")
    return [main._replace(name="the net"), *[other] * others, *lower]
