"""Latency and throughput: what `bench` reports, and what a budget is held against."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple, Unpack

import numpy as np
import onnx
import torch

from acatool.config.budget import Budget, Footprint
from acatool.console import progress, warn
from acatool.deploy.export import export_content, to_onnx
from acatool.deploy.graph import cost_of_file
from acatool.deploy.quantise import INT8, quantise
from acatool.deploy.runtime import (
    ON_GPU,
    ProviderError,
    Run,
    Session,
    is_onnx,
    listed_providers,
    random_pixels,
    time_runs,
    time_warm_runs,
    using_threads,
)
from acatool.devices import choose_device, synchronise
from acatool.errors import UserError, brief, choose, require_whole
from acatool.files import split_command
from acatool.genotype.sources import RESIDUAL, Source, load_shipped
from acatool.kernels.backends import full_precision, tuned_kernels
from acatool.nets.cells.target import CellArchitecture
from acatool.nets.classifier import Architecture, Classifier
from acatool.plan.layers import Size
from acatool.plan.network import make_plan
from acatool.plan.shape import COMPACT, ShapeOptions, make_shape, stem_for
from acatool.store.model import ModelCard
from acatool.store.opening import ModelOptions, open_model, random_model

BATCH_SIZES, MAX_BATCH_SIZE, MAX_SECONDS = (1, 8, 32), 65_536, 3600
ALL, TORCH = "all", "torch"

BURST_SECONDS, BURST_RUNS, BURSTS = 0.01, 3, 100
LEAST_BURSTS, TIMING_MS = 5, 2000  # a slow file gets fewer bursts, to be timed in about so long
# Other work only ever adds time, so the lower quartile moves far less than the median does.
QUIET, USUAL_RANGE = 25, (5, 95)  # percentiles of the bursts
TURNS = 9  # of a candidate and the reference net
SPIN_SECONDS = 0.05  # an idle session's threads keep their cores busy for about 40 ms
TIMINGS_BY_COMMAND = 3  # of the final file
COMMAND_SECONDS, MAX_OUTPUT = 120, 2000  # the second in bytes, of a message
MAX_PRINTED, POLL_SECONDS = 2**24, 0.01  # the first in bytes


@dataclass(frozen=True)
class Timing:
    """How fast one model ran on one provider at one batch size."""

    model: str
    provider: str
    batch_size: int
    median_ms: float
    p90_ms: float
    p99_ms: float
    images_per_second: float
    runs: int


@dataclass(frozen=True)
class Benchmark:
    """The timings of `bench`, and the CPU threads that they were taken with."""

    results: list[Timing]
    threads: int


def _timing(model: str, provider: str, batch_size: int, run: Run, seconds: float) -> Timing:
    times = time_warm_runs(run, seconds)
    median_ms, p90, p99 = np.percentile(times, (50, 90, 99)).tolist()
    rate = 1000 * batch_size * len(times) / sum(times)
    return Timing(model, provider, batch_size, median_ms, p90, p99, rate, len(times))


def _sessions(file: Path | bytes, device: str, provider: str) -> Iterator[Session]:
    if provider != ALL:
        yield Session(file, device, provider)
        return
    for each in listed_providers().values():
        with suppress(ProviderError):
            yield Session(file, device, each)


def _time_file(
    name: str, session: Session, batch_sizes: Sequence[int], seconds: float
) -> Iterator[Timing]:
    if [each.type for each in session.inputs] != ["tensor(float)"] or not session.inputs[0].shape:
        raise UserError(f"{name} must have exactly one input, a batch of float32 values.")
    batch, *size = session.inputs[0].shape
    if not all(isinstance(side, int) for side in size):
        raise UserError(f"{name} leaves its input's size open. Only the batch size may be.")
    if isinstance(batch, int) and list(batch_sizes) != [batch]:
        warn(f"{name} takes only batches of {batch}.")
        batch_sizes = [batch]
    for batch_size in batch_sizes:
        run = session.bound(random_pixels(batch_size, size))
        yield _timing(name, session.provider, batch_size, run, seconds)


def _time_net(
    name: str, net: Classifier, device: str, batch_sizes: Sequence[int], seconds: float
) -> Iterator[Timing]:
    chosen = choose_device(device)
    net.to(chosen)
    for batch_size in batch_sizes:
        pixels = random_pixels(batch_size, net.architecture.input).to(chosen)

        def run(pixels: torch.Tensor = pixels) -> None:
            with torch.inference_mode(), full_precision():
                net(pixels)
            synchronise(chosen)

        yield _timing(name, f"torch {chosen.type}", batch_size, run, seconds)


def bench(
    *models: Source,
    batch_sizes: Sequence[int] = BATCH_SIZES,
    device: str = "auto",
    providers: Sequence[str] = (),
    seconds: float = 1.0,
    threads: int | None = None,
    **shape: Unpack[ShapeOptions],
) -> Benchmark:
    """Time each model at each batch size for `seconds`, after a warm-up.

    `providers` names onnxruntime's providers. A model that is no ONNX file is exported for them.
    Without any, an ONNX file runs on the provider that suits the device, and all else in torch.
    """
    known = listed_providers() | {ALL: ALL, TORCH: TORCH}
    names = (typed.lower().removesuffix("executionprovider") for typed in providers)
    engines = [choose("provider", name, known) for name in names] or [""]
    for batch_size in batch_sizes:
        require_whole("a batch size", batch_size, 1, MAX_BATCH_SIZE)
    if not 0 <= seconds <= MAX_SECONDS:
        raise UserError(f"--seconds must be from 0 to {MAX_SECONDS}, not {brief(seconds)}.")
    results: list[Timing] = []
    runs = [(model, each) for model in models for each in engines]
    with progress("bench", len(runs)) as advance, tuned_kernels(), using_threads(threads):
        for model, engine in runs:
            name = str(model) if isinstance(model, str | Path) else "genotype"
            if engine == TORCH or not (engine or is_onnx(model)):
                net = open_model(model, ModelOptions(shape=shape), random_seed=0).net
                results += _time_net(name, net, device, batch_sizes, seconds)
            else:
                file = Path(name) if is_onnx(model) else export_content(model, shape)
                for session in _sessions(file, device, engine):
                    results += _time_file(name, session, batch_sizes, seconds)
            advance()
    return Benchmark(results, threads or torch.get_num_threads())


class Latency(NamedTuple):
    """The milliseconds that one image takes."""

    quiet: float
    least: float  # nine in ten bursts lay from here
    most: float  # to here


def latency_of(bursts: list[float]) -> Latency:
    """Return the lower quartile of the bursts' times, and the range that holds nine in ten."""
    return Latency(*np.percentile(bursts, (QUIET, *USUAL_RANGE)).tolist())


class Stopwatch:
    """Times one image through an ONNX file, on the budget's provider and threads."""

    def __init__(self, content: bytes, size: Size, budget: Budget, device: str) -> None:
        provider = choose("provider", budget.provider, listed_providers())
        with using_threads(budget.threads):
            session = Session(content, device if provider in ON_GPU else "cpu", provider)
        self.run = session.bound(random_pixels(1, size))

    def burst(self) -> float:
        """Return the median of a few runs, in milliseconds."""
        self.run()  # another net has had the caches meanwhile
        return median(time_runs(self.run, BURST_SECONDS, BURST_RUNS))

    def latency(self, bursts: int = BURSTS) -> Latency:
        """Time up to so many bursts, and return their latency."""
        first = self.burst()
        affordable = int(TIMING_MS / ((1 + BURST_RUNS) * first))
        count = min(max(affordable, LEAST_BURSTS), bursts)
        return latency_of([first, *(self.burst() for _ in range(count - 1))])


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - MAX_OUTPUT, 0))
        return file.read(MAX_OUTPUT).decode(errors="replace").strip()


def _fault_of(process: subprocess.Popen[bytes], logs: Sequence[Path]) -> str | None:
    """Wait for a command and say what went wrong, if anything. Whatever it started ends with it."""
    deadline = time.monotonic() + COMMAND_SECONDS
    try:
        while process.poll() is None:
            if sum(log.stat().st_size for log in logs) > MAX_PRINTED:
                return f"printed more than {MAX_PRINTED // 2**20} MiB, and was stopped"
            if time.monotonic() > deadline:
                return f"did not end within {COMMAND_SECONDS} seconds"
            time.sleep(POLL_SECONDS)
        return f"ended with status {process.returncode}" if process.returncode else None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":  # which has no groups of processes
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def time_by_command(command: str, content: bytes) -> float:
    """Run the user's command on a file, and return the milliseconds on its last line."""
    with tempfile.TemporaryDirectory() as folder:
        file, out, err = (Path(folder, name) for name in ("model.onnx", "out", "err"))
        file.write_bytes(content)
        try:
            with out.open("wb") as stdout, err.open("wb") as stderr:
                process = subprocess.Popen(
                    [*split_command(command), str(file)],
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise UserError(f"--measure-with `{command}` cannot be started: {error}") from None
        fault = _fault_of(process, (out, err))
        answer, complaints = _end_of(out), _end_of(err)
    with suppress(ValueError):
        milliseconds = float(answer.rpartition("\n")[2].removesuffix("ms"))
        if not fault and 0 < milliseconds < math.inf:
            return milliseconds
    fault = fault or "must print the milliseconds alone on its last line, as in 0.42"
    output = f"{answer}\n{complaints}".strip()[-MAX_OUTPUT:]
    printed = f"It printed:\n{output}" if output else "It printed nothing."
    raise UserError(f"--measure-with `{command}` {fault}. {printed}")


def _larger_counts(architecture: Architecture, proto: onnx.ModelProto) -> Footprint:
    """Count both the net and its file, which has no batch norms and may have zero channels."""
    of_net, of_file = architecture.cost, cost_of_file(proto)
    return Footprint(max(of_net.parameters, of_file.parameters), max(of_net.macs, of_file.macs))


def counted_in_file(architecture: Architecture) -> Footprint:
    """Return the parameters and multiply-adds of a net or of its file, whichever are more."""
    return _larger_counts(architecture, to_onnx(random_model(architecture, 0)))


def seconds_in_file(architecture: Architecture) -> float:
    """Estimate the time of one image in a net's ONNX file, on one thread of the CPU."""
    content = to_onnx(random_model(architecture, 0)).SerializeToString()
    with using_threads(1):
        run = Session(content).bound(random_pixels(1, architecture.input))
    return min(time_runs(run, BURST_SECONDS, 2)) / 1000


class Profiler:
    """Measures what an architecture's ONNX file costs before it is trained, with random weights.

    A machine's speed drifts by more than networks differ. So each file takes turns with one
    reference net, and its latency is their ratio times the reference's usual latency.
    """

    def __init__(self, budget: Budget, card: ModelCard | None = None, device: str = "auto") -> None:
        self.budget, self.card, self.device = budget, card, device
        self.reference: tuple[Stopwatch, float] | None = None

    def _file(self, architecture: Architecture) -> bytes:
        model = random_model(architecture, 0)
        if self.card:
            model = replace(model, card=self.card)
        if self.budget.precision == INT8:
            return quantise(to_onnx(model), [random_pixels(1, architecture.input)])
        return bytes(to_onnx(model, self.budget.precision).SerializeToString())

    def _reference(self, size: Size) -> tuple[Stopwatch, float]:
        if self.reference is None:
            shape = make_shape({"layout": COMPACT, "input": size, "stem": stem_for(size)})
            content = self._file(CellArchitecture(make_plan(load_shipped(RESIDUAL), shape)))
            stopwatch = Stopwatch(content, size, self.budget, self.device)
            self.reference = stopwatch, stopwatch.latency(BURSTS // 2).quiet
        return self.reference

    def _turn(self, stopwatch: Stopwatch) -> float:
        if self.budget.threads > 1:
            time.sleep(SPIN_SECONDS)
        return stopwatch.burst()

    def __call__(self, architecture: Architecture) -> Footprint:
        """Return the net's counts, with the latency and the size of its file."""
        content, cost = self._file(architecture), architecture.cost
        if self.budget.command:
            latency_ms = time_by_command(self.budget.command, content)
        else:
            reference, usual_ms = self._reference(architecture.input)
            stopwatch = Stopwatch(content, architecture.input, self.budget, self.device)
            ratio = median(self._turn(stopwatch) / self._turn(reference) for _ in range(TURNS))
            latency_ms = ratio * usual_ms
        return Footprint(cost.parameters, cost.macs, latency_ms, len(content))


def measure_file(
    file: Path, architecture: Architecture, budget: Budget, device: str
) -> tuple[Footprint, Latency]:
    """Count and time the trained file, once: the best of several timings would flatter it."""
    content = file.read_bytes()
    if budget.command:
        times = sorted(time_by_command(budget.command, content) for _ in range(TIMINGS_BY_COMMAND))
        latency = Latency(median(times), times[0], times[-1])
    else:
        latency = Stopwatch(content, architecture.input, budget, device).latency()
    counts = _larger_counts(architecture, onnx.load_from_string(content))
    return replace(counts, latency_ms=latency.quiet, file_bytes=len(content)), latency
