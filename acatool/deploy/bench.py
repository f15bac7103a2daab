"""Latency and throughput, of an ONNX file in onnxruntime or of a genotype's net in torch."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
import torch

from acatool.config.budget import MAX_THREADS
from acatool.console import progress, warn
from acatool.deploy.runtime import ProviderError, Session, is_onnx, listed_providers
from acatool.devices import choose_device, synchronise
from acatool.errors import UserError, brief, require_whole, unknown
from acatool.genotype.sources import Source
from acatool.kernels.precision import full_precision
from acatool.kernels.tuning import tuned_kernels
from acatool.plan.shape import ShapeOptions
from acatool.store.opening import ModelOptions, open_model

BATCH_SIZES, MAX_BATCH_SIZE, MAX_SECONDS = (1, 8, 32), 65_536, 3600
WARM_UP_SHARE, LEAST_WARM_UPS, LEAST_RUNS = 0.2, 2, 5
ALL, TORCH = "all", "torch"


class Call(NamedTuple):
    provider: str
    batch_size: int
    run: Callable[[], None]  # one batch, to its end


@dataclass(frozen=True)
class Timing:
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
    results: list[Timing]
    threads: int


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """For torch, and for the sessions that are opened in the block."""
    before = torch.get_num_threads()
    if count is not None:
        require_whole("--threads", count, 1, MAX_THREADS)
        torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _sessions(path: Path, device: str, name: str) -> Iterator[Session]:
    if name != ALL:
        yield Session(path, device, name and listed_providers()[name])
        return
    for provider in listed_providers().values():
        with suppress(ProviderError):
            yield Session(path, device, provider)


def _onnx_calls(path: Path, session: Session, batch_sizes: Sequence[int]) -> Iterator[Call]:
    if [each.type for each in session.inputs] != ["tensor(float)"] or not session.inputs[0].shape:
        raise UserError(f"{path} must have exactly one input, a batch of float32 values.")
    batch, *size = session.inputs[0].shape
    if not all(isinstance(side, int) for side in size):
        raise UserError(f"{path} leaves its input's size open. Only the batch size may be.")
    if isinstance(batch, int) and list(batch_sizes) != [batch]:
        warn(f"{path} takes only batches of {batch}.")
        batch_sizes = [batch]
    for batch_size in batch_sizes:
        yield Call(session.provider, batch_size, session.bound(_pixels(batch_size, size)))


def _torch_calls(
    source: Source, batch_sizes: Sequence[int], device: str, shape: ShapeOptions
) -> Iterator[Call]:
    chosen = choose_device(device)
    net = open_model(source, ModelOptions(shape=shape), random_seed=0).net.to(chosen)
    for batch_size in batch_sizes:
        pixels = _pixels(batch_size, net.shape.input).to(chosen)

        def run(pixels: torch.Tensor = pixels) -> None:
            with torch.inference_mode(), full_precision():
                net(pixels)
            synchronise(chosen)

        yield Call(f"torch {chosen.type}", batch_size, run)


def _provider_name(typed: str) -> str:
    name, known = typed.lower().removesuffix("executionprovider"), [*listed_providers(), ALL, TORCH]
    if name not in known:
        raise unknown("provider", typed, known)
    return name


def _pixels(batch_size: int, size: Sequence[int]) -> torch.Tensor:
    return torch.rand(batch_size, *size, generator=torch.Generator().manual_seed(0))


def milliseconds(run: Callable[[], None], seconds: float, least: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (started := time.perf_counter()) < end or len(times) < least:
        run()
        times.append(1000 * (time.perf_counter() - started))
    return times


def _time(name: str, call: Call, seconds: float) -> Timing:
    provider, batch_size, run = call
    milliseconds(run, WARM_UP_SHARE * seconds, LEAST_WARM_UPS)
    times = milliseconds(run, seconds, LEAST_RUNS)
    median, p90, p99 = np.percentile(times, (50, 90, 99)).tolist()
    rate = 1000 * batch_size * len(times) / sum(times)
    return Timing(name, provider, batch_size, median, p90, p99, rate, len(times))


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

    An ONNX file runs on each of the `providers`, or else on the one that suits the device.
    """
    engines = list(map(_provider_name, providers)) or [""]
    for batch_size in batch_sizes:
        require_whole("a batch size", batch_size, 1, MAX_BATCH_SIZE)
    if not 0 <= seconds <= MAX_SECONDS:
        raise UserError(f"--seconds must be from 0 to {MAX_SECONDS}, not {brief(seconds)}.")
    results = []
    runs = [(model, each) for model in models for each in (engines if is_onnx(model) else [TORCH])]
    with progress("bench", len(runs)) as advance, tuned_kernels(), using_threads(threads):
        for model, engine in runs:
            name = str(model) if isinstance(model, str | Path) else "genotype"
            calls: Iterable[Call]
            if engine == TORCH:
                calls = _torch_calls(model, batch_sizes, device, shape)
            else:
                sessions = _sessions(Path(name), device, engine)
                calls = chain.from_iterable(
                    _onnx_calls(Path(name), session, batch_sizes) for session in sessions
                )
            results += [_time(name, call, seconds) for call in calls]
            advance()
    return Benchmark(results, threads or torch.get_num_threads())
