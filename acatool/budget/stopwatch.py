"""Timing one image through an ONNX file: in onnxruntime here, or by the user's own command."""

import math
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from acatool.config.budget import Budget
from acatool.deploy.bench import milliseconds, using_threads
from acatool.deploy.runtime import ON_GPU, Session, listed_providers
from acatool.errors import UserError, choose
from acatool.plan.layers import Size

BURST_SECONDS, BURST_RUNS, BURSTS = 0.01, 3, 100
# Other work only ever adds time, so the lower quartile moves far less than the median does.
QUIET, USUAL_RANGE = 25, (5, 95)  # percentiles of the bursts
COMMAND_SECONDS, MAX_OUTPUT = 120, 2000  # the second in characters


class Latency(NamedTuple):
    """In milliseconds."""

    quiet: float
    least: float  # nine in ten bursts lay from here
    most: float  # to here


def latency_of(bursts: list[float]) -> Latency:
    return Latency(*np.percentile(bursts, (QUIET, *USUAL_RANGE)).tolist())


class Stopwatch:
    def __init__(self, content: bytes, size: Size, budget: Budget, device: str) -> None:
        provider = choose("provider", budget.provider, listed_providers())
        with using_threads(budget.threads):
            session = Session(content, device if provider in ON_GPU else "cpu", provider)
        self.run = session.bound(torch.rand(1, *size, generator=torch.Generator().manual_seed(0)))

    def burst(self) -> float:
        """The median of a few runs, in milliseconds."""
        self.run()  # another net has had the caches meanwhile
        return median(milliseconds(self.run, BURST_SECONDS, BURST_RUNS))

    def latency(self) -> Latency:
        return latency_of([self.burst() for _ in range(BURSTS)])


def _failure(command: str, cause: str, *outputs: bytes | None) -> UserError:
    output = b"".join(filter(None, outputs)).decode(errors="replace").strip()[-MAX_OUTPUT:]
    printed = f"It printed:\n{output}" if output else "It printed nothing."
    return UserError(f"--measure-with `{command}` {cause}. {printed}")


def _run(command: str, file: Path) -> "subprocess.CompletedProcess[bytes]":
    """Without a shell, and with the file as its last argument."""
    try:
        words = [*shlex.split(command), str(file)]
        return subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        cause = f"did not end within {COMMAND_SECONDS} seconds"
        raise _failure(command, cause, error.stdout, error.stderr) from None
    except (OSError, ValueError) as error:
        raise UserError(f"--measure-with `{command}` cannot be started: {error}") from None


def time_by_command(command: str, content: bytes) -> float:
    """The milliseconds that it prints on its last line."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model.onnx")).write_bytes(content)
        done = _run(command, file)
    if done.returncode:
        raise _failure(command, f"ended with status {done.returncode}", done.stdout, done.stderr)
    last = done.stdout.strip().rpartition(b"\n")[2]
    with suppress(ValueError):
        if 0 < (found := float(last.removesuffix(b"ms"))) < math.inf:
            return found
    cause = "must print the milliseconds alone on its last line, as in 0.42"
    raise _failure(command, cause, done.stdout, done.stderr)
