"""What a network's ONNX file costs in the user's runtime, before the network is trained."""

import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import onnx
import torch

from acatool.deploy.bench import milliseconds, using_threads
from acatool.deploy.counting import cost_of_file
from acatool.deploy.emit import to_onnx
from acatool.deploy.quantise import INT8, quantise
from acatool.deploy.runtime import ON_GPU, Session, listed_providers
from acatool.errors import choose
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.models.model import ModelCard
from acatool.models.opening import random_model
from acatool.nets.stack import require_buildable
from acatool.plan.budget import Budget, Footprint
from acatool.plan.fitting import counted
from acatool.plan.layers import Size
from acatool.plan.network import Plan, make_plan
from acatool.plan.shape import COMPACT, make_shape, stems_for

BURST_SECONDS, BURST_RUNS = 0.01, 3
BURSTS, CALIBRATION_BURSTS = 9, 100
SPIN_SECONDS = 0.05  # an idle session's threads keep their cores busy for about 40 ms
TIMINGS = 15  # of the final file at most, while the machine may just be busy


def _counted_with(plan: Plan, proto: onnx.ModelProto) -> Footprint:
    """A limit holds for the net and for its file, which has no batch norms and may have zeros."""
    of_file = cost_of_file(proto)
    return Footprint(
        max(plan.cost.parameters, of_file.parameters), max(plan.cost.macs, of_file.macs)
    )


def counted_in_file(plan: Plan) -> Footprint:
    require_buildable(plan.cost.parameters)
    return _counted_with(plan, to_onnx(random_model(plan, 0)))


class Stopwatch:
    """Times one image through a file."""

    def __init__(self, content: bytes, size: Size, budget: Budget, device: str) -> None:
        provider = choose("provider", budget.provider, listed_providers())
        with using_threads(budget.threads):
            session = Session(content, device if provider in ON_GPU else "cpu", provider)
        self.run = session.bound(torch.rand(1, *size, generator=torch.Generator().manual_seed(0)))

    def burst(self) -> float:
        """The median of a few runs, in milliseconds."""
        self.run()  # another net has had the caches meanwhile
        return median(milliseconds(self.run, BURST_SECONDS, BURST_RUNS))

    def latency(self) -> float:
        return median(self.burst() for _ in range(CALIBRATION_BURSTS))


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
            self.reference = stopwatch, stopwatch.latency()
        return self.reference

    def _turn(self, stopwatch: Stopwatch) -> float:
        if self.budget.threads > 1:
            time.sleep(SPIN_SECONDS)
        return stopwatch.burst()

    def __call__(self, plan: Plan) -> Footprint:
        content, size = self._file(plan), plan.shape.input
        reference, usual = self._reference(size)
        stopwatch = Stopwatch(content, size, self.budget, self.device)
        ratio = median(self._turn(stopwatch) / self._turn(reference) for _ in range(BURSTS))
        return replace(counted(plan), latency_ms=ratio * usual, file_bytes=len(content))


def measure_file(file: Path, plan: Plan, budget: Budget, device: str) -> Footprint:
    """The file that is delivered: counted from its nodes, and timed by the clock alone."""
    content = file.read_bytes()
    stopwatch = Stopwatch(content, plan.shape.input, budget, device)
    most = budget.limits.get("latency_ms", float("inf"))
    latencies = [stopwatch.latency()]
    while latencies[-1] > most and len(latencies) < TIMINGS:
        latencies.append(stopwatch.latency())
    counts = _counted_with(plan, onnx.load_from_string(content))
    return replace(counts, latency_ms=min(latencies), file_bytes=len(content))
