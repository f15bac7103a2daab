"""The search among pretrained backbones: which cuts and sizes fit, and which suits the images.

This measures and scores. The decisions are in `acatool.budget.backbones`.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from acatool import ranks
from acatool.budget import backbones as choosing
from acatool.budget.backbones import Gauge, Scored, Views, cuts_of, work_of
from acatool.budget.fitting import Fitter, counted
from acatool.budget.planning import Training, require_time_to_measure, seconds_for_a_net
from acatool.budget.shapes import BYTES_A_PARAMETER
from acatool.config.budget import Budget, Footprint
from acatool.config.options import AUTO, RUN, Options, asked_shape, named_backbone
from acatool.config.presets import MODERN, TUNE
from acatool.config.time_limit import TimeLimit
from acatool.console import say, warn
from acatool.data.images import Images, ImageSource, evenly
from acatool.data.invariance import random_probe
from acatool.data.probes import Probe, fit_probe
from acatool.data.stores import resident
from acatool.errors import UserError
from acatool.jobs.inputs import Inputs, images_to_train, open_inputs, start_on_device
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.nets.backbone.weights import DownloadError, open_weights
from acatool.plan.layers import Size
from acatool.plan.shape import COMPACT, parse_image_size
from acatool.training.backbones import BATCH_SIZE, Backbone, FromBackbone, frozen_features

STEP_PASSES = 2.7  # a step of fine-tuning takes as long as so many frozen passes
ENOUGH_EPOCHS, ENOUGH_IMAGES = 3, 8000  # a net must be quick enough to train on the fewer of these
PROBING_SHARE, LEAST_PROBED, MOST_PROBED = 0.05, 400, 2000  # of a time limit; and in images
MOST_CLASSES = 40  # that are probed, so that each has a few images
SHORT_RUN_SECONDS, LONG_RUN_SECONDS = 30, 300  # a shorter run has no time for the search
SIZES, SIZES_IN_A_LONG_RUN = 2, 3  # at which each backbone is scored


def backbones_for(options: Options, limit: TimeLimit | None, *, searches: bool) -> list[Backbone]:
    """Open the backbone that is named, or else the shortlist, unless a cell is asked for."""
    shape = asked_shape(options)
    is_shaped = shape.pop("layout", COMPACT) != COMPACT or bool(shape)
    asks_for_a_cell = searches or is_shaped or options.get("recipe", MODERN) not in (MODERN, TUNE)
    is_tuned = options.get("recipe") == TUNE or "freeze" in options["changes"]["train"]
    if is_tuned and not named_backbone(options):
        raise UserError("the recipe tune and the setting freeze are for one --backbone. Name it.")
    if name := named_backbone(options):
        if asks_for_a_cell:
            raise UserError(
                "--backbone names a pretrained net, and another option searches or shapes a cell. "
                "Leave one of them out."
            )
        with ranks.one_first():
            return [Backbone(open_weights(name))]
    if asks_for_a_cell or options.get("backbone", AUTO) != AUTO:
        return []
    if limit and limit.seconds < SHORT_RUN_SECONDS:
        say(f"Choosing a pretrained net needs a --max-time of at least {SHORT_RUN_SECONDS}s.")
        return []
    found = []
    for name in choosing.SHORTLIST:
        try:
            with ranks.one_first():
                found.append(Backbone(open_weights(name)))
        except DownloadError as error:
            warn(f"{error} This run goes on {'without it' if found else 'from scratch'}.")
            break
    return found


def for_backbone(options: Options, net: BackboneArchitecture) -> Options:
    """Return the options as if the user had asked to fine-tune this net."""
    size, name = f"{net.input.height}x{net.input.width}", named_backbone(options) or net.name
    return options | {"image_size": size, "recipe": TUNE, "backbone": name}


class Pick(NamedTuple):
    """The best cut backbone within one budget."""

    start: FromBackbone
    training: Training
    beats_random: bool  # whether its features are clearly better than random ones


class Scouting(NamedTuple):
    """What the backbones' frozen features have shown on a run's training images."""

    inputs: Inputs  # at the largest size that was scored
    picks: Sequence[Pick | None]  # for each budget
    scored: Sequence[Scored]  # all that fit the largest


class _Measured(NamedTuple):
    """A cut backbone that fits a budget."""

    start: FromBackbone
    pass_seconds: float  # for one image through its frozen blocks


def _views(options: Options, native: Size, backbone: Backbone) -> Views:
    about = backbone.weights.about
    if "image_size" in options:
        sides = parse_image_size(options["image_size"])
    elif about.get("fixed_input_size"):
        sides = about["input_size"][1], about["input_size"][2]
    else:
        return choosing.views_of(native)
    return [(Size(native.channels, *sides), sides)]


def _seconds_a_work(backbone: Backbone, net: BackboneArchitecture, device: torch.device) -> float:
    """Time a frozen pass over one batch of blank images, for each image and unit of its work."""
    channels, height, width = net.input
    blank = torch.zeros(BATCH_SIZE, height, width, channels, dtype=torch.uint8)
    images, frozen = resident(blank, torch.zeros(BATCH_SIZE), 255), backbone.frozen(net)
    frozen_features(frozen, images, device)  # the first pass prepares the kernels
    started = time.perf_counter()
    frozen_features(frozen, images, device)
    return (time.perf_counter() - started) / BATCH_SIZE / work_of(net)


def _gauge(fitter: Fitter, limit: TimeLimit | None) -> Gauge:
    def share_of(net: BackboneArchitecture) -> float:
        share = fitter.share(net)
        if share <= 1:  # only the latency tells how much more work would fit
            share = fitter.budget.share(Footprint(0, 0, fitter.footprint(net).latency_ms))
        if limit and fitter.budget.command:
            require_time_to_measure(limit, min(fitter.seconds))
        return share

    return Gauge(share_of)


def _fitting(
    wholes: Sequence[BackboneArchitecture],
    budget: Budget,
    gauge: Gauge,
    most_work: float,
    count: int,
) -> list[BackboneArchitecture]:
    """Measure which cuts of one backbone fill a budget. `wholes` has it at each image size."""

    def is_allowed(net: BackboneArchitecture) -> bool:
        file_bytes = net.cost.parameters * BYTES_A_PARAMETER[budget.precision]
        return (
            work_of(net) <= most_work
            and budget.share(replace(counted(net), file_bytes=file_bytes)) <= 1
        )

    by_size = [list(filter(is_allowed, cuts_of(whole))) for whole in wholes]
    return choosing.worth_scoring(by_size, gauge, count)


def is_long(limit: TimeLimit | None) -> bool:
    """Tell whether a run has the time to look further, and to race a net from scratch."""
    return limit is not None and limit.seconds >= LONG_RUN_SECONDS


def _measure_all(
    options: Options,
    source: ImageSource,
    backbones: Sequence[Backbone],
    fitters: Sequence[Fitter],
    limit: TimeLimit | None,
    device: torch.device,
) -> list[list[_Measured]]:
    """Return for each budget the nets that fill it, and that are quick enough to train."""
    native, images, slowest = source.outline().size, images_to_train(options, source), math.inf
    if limit:
        left, teaches = (
            ranks.on_leader(lambda: limit.seconds - limit.elapsed()),
            "teacher" in options,
        )
        seconds = seconds_for_a_net(left, len(fitters), searches=False, teaches=teaches)
        slowest = seconds / min(ENOUGH_EPOCHS * images, ENOUGH_IMAGES)
    found: list[list[_Measured]] = [[] for _ in fitters]
    gauges, has_room = [_gauge(each, limit) for each in fitters], is_long(limit)
    sizes = SIZES_IN_A_LONG_RUN if is_long(limit) else SIZES
    for place, backbone in enumerate(backbones):
        if place >= choosing.ALWAYS_TRIED and not has_room:
            break
        views = _views(options, native, backbone)
        wholes = [backbone.whole(*view, len(source.classes)) for view in views]
        speed = ranks.on_leader(
            partial(_seconds_a_work, backbone, wholes[len(wholes) // 2], device)
        )
        most_work = slowest / STEP_PASSES / speed
        for own, fitter, gauge in zip(found, fitters, gauges, strict=True):
            nets = ranks.on_leader(
                partial(_fitting, wholes, fitter.budget, gauge, most_work, sizes)
            )
            own += (_Measured(FromBackbone(backbone, net), speed * work_of(net)) for net in nets)
        has_room |= wholes[-1] in nets
    return found


def _scored(
    start: FromBackbone, fitter: Fitter, images: Images, device: torch.device
) -> list[Scored]:
    """Score a net and the deeper half of its cuts, from one frozen pass."""
    net, scored = start.architecture, []
    features = frozen_features(start.backbone.frozen(net), images, device)
    latency_ms = fitter.footprint(net).latency_ms or 0
    for cut in cuts_of(net, max(net.blocks // 2, choosing.LEAST_BLOCKS)):
        probe = fit_probe(features[cut.blocks - 1], images, min(net.classes, MOST_CLASSES))
        scored.append(Scored(cut, probe, latency_ms * work_of(cut) / work_of(net), cut == net))
    return scored


def _pick(best: Scored, measured: Sequence[_Measured], random: Probe | None) -> Pick:
    """Estimate the best cut's training time, and hold it against any `random` features' probe."""
    net = best.architecture
    start, pass_seconds = next(each for each in measured if net in cuts_of(each.start.architecture))
    seconds = STEP_PASSES * pass_seconds * work_of(net) / work_of(start.architecture)
    pays = random is None or choosing.pretraining_pays(best.probe, random)
    return Pick(replace(start, architecture=net), Training("the net", net, seconds), pays)


def scout(
    options: Options,
    source: ImageSource,
    backbones: Sequence[Backbone],
    fitters: Sequence[Fitter],
    limit: TimeLimit | None,
) -> Scouting | None:
    """Find the best cut backbone within each budget. Return None if none fits the largest."""
    is_named, device = bool(named_backbone(options)), start_on_device(options)
    if not backbones or not (is_named or source.outline().size.channels in (1, 3)):
        return None
    by_budget = _measure_all(options, source, backbones, fitters, limit, device)
    if not by_budget[-1]:
        return None
    everyone = [each for own in by_budget for each in own]
    largest = max((each.start.architecture for each in everyone), key=lambda net: net.input)
    sized = for_backbone(options, largest)
    inputs = open_inputs(RUN, sized, chooses_on_validation=True, opened=source)

    count, train = MOST_PROBED, inputs.data.train
    if limit:
        affordable = PROBING_SHARE * limit.seconds / sum(each.pass_seconds for each in everyone)
        count = min(max(int(affordable), LEAST_PROBED), MOST_PROBED)
    sample = evenly(train.select(train.labels < MOST_CLASSES), count, options["seed"])
    say(f"Scoring {len(everyone)} pretrained nets, with their cuts, on {len(sample):,} images.")
    random = None if is_named else ranks.on_leader(lambda: random_probe(sample))
    picks = []
    for measured, fitter in zip(by_budget, fitters, strict=True):
        scoring = (partial(_scored, each.start, fitter, sample, device) for each in measured)
        scored = [cut for work in scoring for cut in ranks.on_leader(work)]
        picks.append(_pick(choosing.best_of(scored), measured, random) if scored else None)
    return Scouting(inputs, picks, scored)
