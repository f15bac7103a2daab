"""Check the fast paths against the plain ones, then time both on the device at hand."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch

from acatool.cli.output import show, show_table
from acatool.console import say
from acatool.training.devices import choose_device, device_name
from benchmarks.equality import TOLERANCE, largest_gap
from benchmarks.inference import time_files
from benchmarks.measures import count, matrix_rate, measure
from benchmarks.stochastic import step_milliseconds
from benchmarks.workloads import Workload, workloads

T = TypeVar("T")
HEADERS = ("work", ">batch", ">plain ms", ">acatool ms", ">speed-up", ">of the limit")
HEADERS_OF_STEPS = (">plain GB", ">acatool GB", ">plain launches", ">acatool launches")


def alone(function: Callable[..., T], *arguments: Any) -> T:
    """In a fresh process, which has its own peak of memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def times(slow: float, fast: float, flops: int, rate: float) -> list[str]:
    return [
        f"{slow:.3g}",
        f"{fast:.3g}",
        f"{slow / fast:.1f}×",
        f"{1000 * flops / rate / fast:.1%}",
    ]


def step_row(work: Workload, device: str, seconds: float, rate: float) -> list[object]:
    say(f"Timing {work.name}")
    slow, fast = (alone(measure, work, each, device, seconds) for each in (False, True))
    counted = alone(count, work)
    return [
        f"train {work.cells} cells of {work.channels}" if work.cells else f"search {work.name}",
        work.batch_size,
        *times(slow.milliseconds, fast.milliseconds, counted.flops, rate),
        *(f"{each.gigabytes:.1f}" for each in (slow, fast)),
        counted.plain_launches,
        counted.launches,
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda"))
    parser.add_argument("--genotype", default="aca_cifar10_quick", help="to train and export")
    parser.add_argument("--seconds", type=float, default=5, help="of each timing, at least")
    options = parser.parse_args()
    device, seconds = choose_device(options.device).type, options.seconds
    works = workloads(device, options.genotype)

    gap = alone(largest_gap, works, device)
    show(f"Fast against plain, outputs and gradients in float64: largest relative gap {gap:.1e}")
    if not gap < TOLERANCE:
        return 1
    rate = alone(matrix_rate, device)
    rows = [step_row(work, device, seconds, rate) for work in works]
    files = alone(time_files, options.genotype, device, seconds)
    figures = times(files.plain_milliseconds, files.milliseconds, files.flops, rate)
    # On a GPU the limit is bfloat16's, and the file may even have run on the CPU.
    rows.append([f"ONNX, {files.provider}", 1, *(figures if device == "cpu" else figures[:-1])])
    each, whole = (alone(step_milliseconds, name, device, seconds) for name in ("nsa-i", "nsa"))

    hardware = device_name(torch.device(device))
    show(
        f"{hardware}, torch {torch.__version__}; a matrix product runs at {rate / 1e9:,.0f} GFLOP/s"
    )
    show("Times are for one image, and launches for one step.\n")
    show_table((*HEADERS, *HEADERS_OF_STEPS), rows)
    show(f"\nA step of NSA-i takes {each:.3g} ms and one of NSA {whole:.3g}: {each / whole:.2f}×.")
    if device == "cpu":
        return 0
    command = [sys.executable, "-m", "pytest", "--quiet", "-m", "cuda"]
    return subprocess.run(command, cwd=Path(__file__).parents[1], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
