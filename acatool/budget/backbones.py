"""Which cuts and image sizes of a backbone are worth scoring, and which of those to train.

Nothing here measures. The timings and the scores are handed in.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from acatool.data.probes import Probe
from acatool.nets.backbone.net import BackboneArchitecture
from acatool.plan.layers import Size

# Small, quick in onnxruntime, and free for commercial use. docs/evidence.md compares them.
SHORTLIST: Sequence[str] = (
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "mobilenetv3_large_100.ra_in1k",
)
ALWAYS_TRIED = 2  # of those. The others are tried only if these leave room in the budget.
SIDES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224)
MOST_ZOOM, ENOUGH_SIDE = 4, 160  # small images are enlarged so many times, up to that side
USUAL_SIDE = 128
LEAST_BLOCKS = 2
# A net's time follows its multiply-adds, and so many more for each value written and each block.
VALUE_MACS, BLOCK_MACS = 100, 1_000_000
# Times the work that should fit: the largest net that is tried first, and that is tried at all.
HOPEFUL, HOPELESS = 1.15, 1.5
MEASUREMENTS = 3  # to find the largest of some nets that fits
CLEAR_LEAD = 0.7  # pretraining has paid if it leaves at most this share of the mistakes
SCRATCH_GAIN = 0.8  # a net from scratch gains more from the full training, by this share of errors

Views = list[tuple[Size, tuple[int, int]]]  # a net's input, and the sides that its blocks see


class Scored(NamedTuple):
    """A cut backbone, with the probe of its frozen features."""

    architecture: BackboneArchitecture
    probe: Probe
    latency_ms: float
    is_measured: bool  # else its latency is estimated from that of a deeper cut

    def to_dict(self) -> dict[str, Any]:
        """Return the row that a run's plan stores."""
        net, probe = self.architecture, self.probe
        return {
            "name": net.name,
            "blocks": net.blocks,
            "sides": list(net.sides),
            "latency_ms": self.latency_ms,
            "is_measured": self.is_measured,
            "accuracy": probe.accuracy,
            "loss": probe.loss,
        }


def views_of(native: Size) -> Views:
    """Return the sizes at which a backbone may see such images, rising, in their proportions."""
    own = math.sqrt(native.height * native.width)
    most = max(own, min(MOST_ZOOM * own, ENOUGH_SIDE), SIDES[0])
    views = []
    for side in (each for each in SIDES if each <= most):
        block = 16 if side >= 80 else 8
        height, width = (max(round(side * each / own / block), 1) * block for each in native[1:])
        size = Size(native.channels, min(height, native.height), min(width, native.width))
        views.append((size, (height, width)))
    return list(dict.fromkeys(views))


def enlarged(size: Size) -> tuple[int, int]:
    """Return the sides at which a backbone sees such images if nothing limits it."""
    zoom = min(max(USUAL_SIDE // min(size.height, size.width), 1), MOST_ZOOM)
    return zoom * size.height, zoom * size.width


def work_of(net: BackboneArchitecture) -> float:
    """Return a number to which the net's time is about proportional."""
    return net.cost.macs + VALUE_MACS * net.cost.activations + BLOCK_MACS * net.blocks


def cuts_of(net: BackboneArchitecture, least: int = LEAST_BLOCKS) -> list[BackboneArchitecture]:
    """Return the net cut after each of its blocks from the `least` on, the shallowest first."""
    return [replace(net, blocks=blocks) for blocks in range(min(least, net.blocks), net.blocks + 1)]


class Gauge:
    """Finds the largest net that fits with few measurements, by learning what its work costs."""

    def __init__(self, share_of: Callable[[BackboneArchitecture], float]) -> None:
        """`share_of` measures the share of the budget that a net takes."""
        self.share_of = share_of
        self.work_that_fits: float | None = None

    def largest(self, nets: Sequence[BackboneArchitecture]) -> BackboneArchitecture | None:
        """Return the largest of the nets, which rise in work, that has been measured to fit."""
        best, left = None, list(nets)
        for _ in range(MEASUREMENTS):
            most = self.work_that_fits or work_of(left[len(left) // 2] if left else nets[0])
            likely = [each for each in left if work_of(each) <= HOPEFUL * most]
            if not left or (best and not likely):
                break
            tried = likely[-1] if likely else left[0]
            if work_of(tried) > HOPELESS * most:
                break
            share = self.share_of(tried)
            self.work_that_fits = work_of(tried) / share if share else math.inf
            place = left.index(tried)
            best, left = (tried, left[place + 1 :]) if share <= 1 else (best, left[:place])
        return best


def worth_scoring(
    by_size: Sequence[Sequence[BackboneArchitecture]], gauge: Gauge, count: int
) -> list[BackboneArchitecture]:
    """Return up to `count` nets that fill the budget, from the cuts that are allowed at each size.

    The first is the deepest, on the largest images that it can take. The others trade blocks for
    larger images.
    """
    sizes = [cuts for cuts in by_size if cuts]
    if not sizes:
        return []
    depth = max(cuts[-1].blocks for cuts in sizes)
    deepest = gauge.largest([cuts[-1] for cuts in sizes if cuts[-1].blocks == depth])
    found = [deepest] if deepest else []
    larger = [cuts for cuts in sizes if not deepest or cuts[0].sides > deepest.sides]
    for cuts in larger[1::2] if deepest and len(larger) > 1 else larger:
        if len(found) < count and (net := gauge.largest(cuts)):
            found.append(net)
    return found


def best_of(scored: Sequence[Scored]) -> Scored:
    """Choose by the probes' loss. Of those within noise of the best, the least cut one wins.

    Fine-tuning gains more from later blocks than their frozen features show, and among so many
    scores the very best is partly luck.
    """
    best = min(scored, key=lambda each: each.probe.loss)

    def merit(each: Scored) -> tuple[float, float]:
        return each.architecture.blocks / len(each.architecture.all_blocks), -each.probe.loss

    return max((each for each in scored if not each.probe.is_worse_than(best.probe, 1)), key=merit)


def pretraining_pays(pretrained: Probe, random: Probe) -> bool:
    """Tell whether pretrained features beat random ones so clearly that no race is needed."""
    return 1 - pretrained.accuracy < CLEAR_LEAD * (1 - random.accuracy)


def scratch_wins(scratch_accuracy: float, backbone_accuracy: float) -> bool:
    """Decide a race of two short trainings, by their accuracies on validation images."""
    return SCRATCH_GAIN * (1 - scratch_accuracy) <= 1 - backbone_accuracy
