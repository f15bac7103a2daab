"""What a network's ONNX file costs in the user's runtime, before the network is trained."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import onnx
import torch

from acatool.budget.fitting import counted
from acatool.budget.stopwatch import Latency, Stopwatch, time_by_command
from acatool.config.budget import Budget, Footprint
from acatool.deploy.counting import cost_of_file
from acatool.deploy.emit import to_onnx
from acatool.deploy.quantise import INT8, quantise
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.nets.stack import require_buildable
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan
from acatool.plan.shape import COMPACT, make_shape, stems_for
from acatool.store.model import ModelCard
from acatool.store.opening import random_model

TURNS = 9
SPIN_SECONDS = 0.05  # an idle session's threads keep their cores busy for about 40 ms
TIMINGS = 15  # of the final file at most, while the machine may just be busy
TIMINGS_BY_COMMAND = 3  # of the final file


def _counted_with(plan: Plan, proto: onnx.ModelProto) -> Footprint:
    """A limit holds for the net and for its file, which has no batch norms and may have zeros."""
    of_file = cost_of_file(proto)
    return Footprint(
        max(plan.cost.parameters, of_file.parameters), max(plan.cost.macs, of_file.macs)
    )


def counted_in_file(plan: Plan) -> Footprint:
    require_buildable(plan.cost.parameters)
    return _counted_with(plan, to_onnx(random_model(plan, 0)))


class FileProfiler:
    """Each file is timed whole, with random weights.

    A machine's speed drifts by more than networks differ. So each file takes turns with one
    reference net, and its latency is their ratio times the reference's usual latency.
    """

    def __init__(self, budget: Budget, card: ModelCard | None = None, device: str = "auto") -> None:
        self.budget, self.card, self.device = budget, card, device
        self.reference: tuple[Stopwatch, float] | None = None

    def _file(self, plan: Plan) -> bytes:
        require_buildable(plan.cost.parameters)
        model = random_model(plan, 0)
        if self.card:
            model = replace(model, card=self.card.for_deployment())
        if self.budget.precision != INT8:
            return bytes(to_onnx(model, self.budget.precision).SerializeToString())
        pixels = torch.rand(1, *plan.shape.input, generator=torch.Generator().manual_seed(0))
        return quantise(to_onnx(model), [pixels])

    def _reference(self, size: Size) -> tuple[Stopwatch, float]:
        if self.reference is None:
            shape = make_shape({"layout": COMPACT, "input": size, "stem": stems_for(size)[0]})
            content = self._file(make_plan(load_shipped(RESIDUAL), shape))
            stopwatch = Stopwatch(content, size, self.budget, self.device)
            self.reference = stopwatch, stopwatch.latency().quiet
        return self.reference

    def _turn(self, stopwatch: Stopwatch) -> float:
        if self.budget.threads > 1:
            time.sleep(SPIN_SECONDS)
        return stopwatch.burst()

    def __call__(self, plan: Plan) -> Footprint:
        content, size = self._file(plan), plan.shape.input
        footprint = replace(counted(plan), file_bytes=len(content))
        if self.budget.command:
            return replace(footprint, latency_ms=time_by_command(self.budget.command, content))
        reference, usual = self._reference(size)
        stopwatch = Stopwatch(content, size, self.budget, self.device)
        ratio = median(self._turn(stopwatch) / self._turn(reference) for _ in range(TURNS))
        return replace(footprint, latency_ms=ratio * usual)


def _final_latency(
    content: bytes, size: Size, budget: Budget, device: str, has_time: Callable[[], bool]
) -> Latency:
    if budget.command:
        times = sorted(time_by_command(budget.command, content) for _ in range(TIMINGS_BY_COMMAND))
        return Latency(median(times), times[0], times[-1])
    stopwatch, most = Stopwatch(content, size, budget, device), budget.limits.get("latency_ms")
    latencies = [stopwatch.latency()]
    while most and latencies[-1].quiet > most and len(latencies) < TIMINGS and has_time():
        latencies.append(stopwatch.latency())
    return min(latencies)


def measure_file(
    file: Path, plan: Plan, budget: Budget, device: str, has_time: Callable[[], bool] = lambda: True
) -> tuple[Footprint, Latency]:
    """The file that is delivered: counted from its nodes, and timed by the clock alone."""
    content = file.read_bytes()
    latency = _final_latency(content, plan.shape.input, budget, device, has_time)
    counts = _counted_with(plan, onnx.load_from_string(content))
    return replace(counts, latency_ms=latency.quiet, file_bytes=len(content)), latency
