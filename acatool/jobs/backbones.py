"""The search among pretrained backbones: which cuts and sizes fit, and which suits the images.

This measures and scores. The decisions are in `acatool.budget.backbones`.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from acatool import ranks
from acatool.budget import backbones as choosing
from acatool.budget.backbones import Gauge, Scored, Views, cuts_of, work_of
from acatool.budget.fitting import Fitter, counted
from acatool.budget.planning import Training, require_time_to_measure, seconds_for_a_net
from acatool.budget.shapes import BYTES_A_PARAMETER
from acatool.config.budget import Budget
from acatool.config.options import AUTO, RUN, Options, asked_shape, named_backbone
from acatool.config.presets import MODERN, TUNE
from acatool.config.time_limit import TimeLimit
from acatool.console import say, warn
from acatool.data.images import Images, ImageSource, evenly
from acatool.data.invariance import random_probe
from acatool.data.probes import fit_probe
from acatool.data.stores import resident
from acatool.errors import UserError
from acatool.jobs.inputs import Inputs, open_inputs
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.nets.backbone.weights import DownloadError, open_weights
from acatool.plan.layers import Size
from acatool.plan.shape import COMPACT, parse_image_size
from acatool.training.backbones import BATCH_SIZE, Backbone, FromBackbone, frozen_features

STEP_PASSES = 2.7  # a step of fine-tuning takes as long as so many frozen passes
ENOUGH_EPOCHS, ENOUGH_IMAGES = 3, 8000  # a net must be quick enough to train on the fewer of these
PROBING_SHARE, LEAST_PROBED, MOST_PROBED = 0.05, 400, 2000  # of a time limit; and in images
LONG_RUN_SECONDS = 300
SIZES, SIZES_IN_A_LONG_RUN = 2, 3  # at which each backbone is scored


def backbones_for(options: Options, *, searches: bool) -> list[Backbone]:
    """Open the backbone that is named, or else the shortlist, unless a cell is asked for."""
    shape = asked_shape(options)
    is_shaped = shape.pop("layout", COMPACT) != COMPACT or bool(shape)
    asks_for_a_cell = searches or is_shaped or options.get("recipe", MODERN) not in (MODERN, TUNE)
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


@dataclass(frozen=True)
class Scouting:
    """What the backbones' frozen features have shown on a run's training images."""

    inputs: Inputs  # at the largest size that was scored
    starts: Sequence[FromBackbone | None]  # the best within each budget
    trainings: Sequence[Training | None]  # of those
    pays: Sequence[bool]  # whether pretraining has clearly paid for each
    scored: Sequence[Scored]  # all that fit the largest budget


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


def _scored(
    backbone: Backbone,
    net: BackboneArchitecture,
    fitter: Fitter,
    images: Images,
    device: torch.device,
) -> list[Scored]:
    """Score a net and its deeper half of cuts, from one frozen pass."""
    features, scored = frozen_features(backbone.frozen(net), images, device), []
    latency_ms = fitter.footprint(net).latency_ms or 0
    for cut in cuts_of(net, max(net.blocks // 2, choosing.LEAST_BLOCKS)):
        probe = fit_probe(features[cut.blocks - 1], images, net.classes)
        scored.append(Scored(cut, probe, latency_ms * work_of(cut) / work_of(net), cut == net))
    return scored


def scout(
    options: Options,
    source: ImageSource,
    backbones: Sequence[Backbone],
    fitters: Sequence[Fitter],
    limit: TimeLimit | None,
    device: torch.device,
) -> Scouting | None:
    """Find the best cut backbone within each budget. Return None if none fits the largest."""
    native, images = source.outline()
    if native.channels not in (1, 3) and not named_backbone(options):
        return None
    slowest = math.inf
    if limit:
        left = ranks.on_leader(lambda: limit.seconds - limit.elapsed())
        seconds = seconds_for_a_net(
            left, len(fitters), searches=False, teaches="teacher" in options
        )
        slowest = seconds / min(ENOUGH_EPOCHS * images, ENOUGH_IMAGES)
    by_name, speeds = {each.weights.name: each for each in backbones}, {}
    fitting: list[list[BackboneArchitecture]] = [[] for _ in fitters]
    gauges, has_room = [_gauge(each, limit) for each in fitters], is_long(limit)
    sizes = SIZES_IN_A_LONG_RUN if is_long(limit) else SIZES
    for place, (name, backbone) in enumerate(by_name.items()):
        if place >= choosing.SMALL and not has_room:
            break
        views = _views(options, native, backbone)
        wholes = [backbone.whole(*view, len(source.classes)) for view in views]
        timed = partial(_seconds_a_work, backbone, wholes[len(wholes) // 2], device)
        speeds[name] = ranks.on_leader(timed)
        most_work = slowest / STEP_PASSES / speeds[name]
        for nets, fitter, gauge in zip(fitting, fitters, gauges, strict=True):
            nets += ranks.on_leader(
                partial(_fitting, wholes, fitter.budget, gauge, most_work, sizes)
            )
        has_room |= wholes[-1] in fitting[-1]
    if not fitting[-1]:
        return None

    def pass_seconds(net: BackboneArchitecture) -> float:
        return speeds[net.name] * work_of(net)

    everyone = list(dict.fromkeys(net for nets in fitting for net in nets))
    largest = max(everyone, key=lambda net: net.input)
    inputs = open_inputs(
        RUN, for_backbone(options, largest), chooses_on_validation=True, opened=source
    )
    count = PROBING_SHARE * limit.seconds / sum(map(pass_seconds, everyone)) if limit else math.inf
    count = max(min(count, MOST_PROBED), LEAST_PROBED, 4 * len(source.classes))
    sample = evenly(inputs.data.train, int(count), options["seed"])
    say(f"Scoring {len(everyone)} pretrained nets, with their cuts, on {len(sample):,} images.")
    random = ranks.on_leader(lambda: random_probe(sample))

    starts: list[FromBackbone | None] = []
    trainings: list[Training | None] = []
    pays = []
    for nets, fitter in zip(fitting, fitters, strict=True):
        scored = [
            each
            for net in nets
            for each in ranks.on_leader(
                partial(_scored, by_name[net.name], net, fitter, sample, device)
            )
        ]
        best = choosing.best_of(scored) if scored else None
        net = best.architecture if best else None
        starts.append(FromBackbone(by_name[net.name], net) if net else None)
        trainings.append(Training("", net, STEP_PASSES * pass_seconds(net)) if net else None)
        pays.append(
            bool(
                best and (named_backbone(options) or choosing.pretraining_pays(best.probe, random))
            )
        )
    return Scouting(inputs, starts, trainings, pays, scored)
