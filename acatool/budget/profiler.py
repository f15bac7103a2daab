"""The measurements of `deploy.latency`, for callers that hold a plan."""

from collections.abc import Callable
from pathlib import Path

from acatool.config.budget import Budget, Footprint
from acatool.deploy import latency
from acatool.deploy.latency import Stopwatch as Stopwatch  # SHIM
from acatool.nets.cells.target import CellArchitecture
from acatool.plan.network import Plan
from acatool.store.model import ModelCard


def counted_in_file(plan: Plan) -> Footprint:
    """Return the counts of a plan's net or of its file, whichever are more."""
    return latency.counted_in_file(CellArchitecture(plan))


class FileProfiler:
    """Measures what a plan's ONNX file costs."""

    def __init__(self, budget: Budget, card: ModelCard | None = None, device: str = "auto") -> None:
        self.profiler = latency.Profiler(budget, card, device)

    def __call__(self, plan: Plan) -> Footprint:
        return self.profiler(CellArchitecture(plan))


def measure_file(
    file: Path, plan: Plan, budget: Budget, device: str, has_time: Callable[[], bool] = lambda: True
) -> tuple[Footprint, latency.Latency]:
    """Count and time a plan's trained file."""
    return latency.measure_file(file, CellArchitecture(plan), budget, device, has_time)
