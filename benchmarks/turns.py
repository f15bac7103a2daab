"""Contestants take turns, so that a busy moment hits them all."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection
from statistics import median
from unittest.mock import patch

import torch

from acatool.console import warn
from benchmarks.contestants import Contestant, contestants, epoch_seconds, peak_gigabytes
from benchmarks.workloads import Workload

LIMIT_SIDE, LIMIT_TRIES = 2048, 10


@dataclass(frozen=True)
class Row:
    work: str
    batch_size: int
    contestant: str
    milliseconds: list[float]  # for an image, in each turn
    speed_ups: list[float]  # over the first contestant, in each turn
    gigabytes: float | None = None
    start_seconds: float | None = None
    share_of_limit: float | None = None  # its multiply-adds a second, over a matrix product's

    def __str__(self) -> str:
        def spread(values: Sequence[float], form: str) -> str:
            return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

        times, gains = spread(self.milliseconds, ".3g"), spread(self.speed_ups, ".2f")
        line = f"{self.work:<22}{self.batch_size:>6}  {self.contestant:<18}{times:<30}{gains:<24}"
        process = f"{self.gigabytes:>5.1f}{self.start_seconds:>9.0f}" if self.gigabytes else ""
        share = "" if self.share_of_limit is None else f"{self.share_of_limit:>14.0%}"
        return f"{line}{process:<14}{share}".rstrip()


HEADER = (
    f"{'work':<22}{'batch':>6}  {'run as':<18}{'ms an image':<30}{'speed-up':<24}{'GB':>5}"
    f"{'start, s':>9}{'of the limit':>14}"
)


def arithmetic_limit(device: str) -> float:
    """Multiply-adds a millisecond, in the fastest of some large products of float32 matrices."""
    matrix, seconds = torch.rand(LIMIT_SIDE, LIMIT_SIDE, device=device), []
    for _ in range(LIMIT_TRIES):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return LIMIT_SIDE**3 / min(seconds) / 1000


def speed_ups(times: Mapping[str, Sequence[float]], name: str) -> list[float]:
    yardstick = next(iter(times.values()))
    return [slow / fast for slow, fast in zip(yardstick, times[name], strict=True)]


def _serve(line: Connection, contestant: Contestant, work: Workload, device: str) -> None:
    for seconds in epoch_seconds(contestant, work, device):
        line.send((seconds, peak_gigabytes(device)))
        line.recv()


def _start(stack: ExitStack, contestant: Contestant, work: Workload, device: str) -> Connection:
    """A process has its own allocator, and its own peak of memory."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, contestant, work, device))
    with patch.dict(os.environ, work.environment):
        process.start()
    theirs.close()
    stack.callback(process.join)
    stack.callback(process.terminate)
    return ours


def take_turns(work: Workload, device: str, turns: int, patience: float, limit: float) -> list[Row]:
    """One that fails, or is not ready within `patience` seconds, is left out with a warning.

    The `limit` is in multiply-adds a millisecond.
    """
    lines, starts, peaks = {}, {}, {}
    with ExitStack() as stack:
        for contestant in contestants(work, device):
            own = stack.enter_context(ExitStack())
            line = _start(own, contestant, work, device)
            try:
                if not line.poll(patience):
                    raise TimeoutError(f"it was not ready within {patience:.0f} seconds")
                starts[contestant.name], _ = line.recv()
                lines[contestant.name] = line
            except (EOFError, TimeoutError) as error:
                own.close()
                warn(f"{work.title} has no row for {contestant.name}: {str(error) or 'it failed'}.")
        times: dict[str, list[float]] = {name: [] for name in lines}
        for _ in range(turns):
            for name, line in lines.items():
                line.send(None)
                seconds, peaks[name] = line.recv()
                times[name].append(1000 * seconds / (work.steps * work.batch_size))
    macs = {name: work.macs(name) for name in times}
    for_its_size = {name: [ms / (macs[name] or 1) for ms in own] for name, own in times.items()}
    return [
        Row(
            work.title,
            work.batch_size,
            name,
            own_times,
            speed_ups(for_its_size, name),
            peaks[name],
            starts[name],
            1 / median(for_its_size[name]) / limit if macs[name] else None,
        )
        for name, own_times in times.items()
    ]
