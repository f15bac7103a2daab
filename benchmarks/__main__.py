"""Check the fast paths against the plain ones, then time both on the device at hand."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

from acatool.devices import choose_device, device_name
from acatool.files import write_json
from benchmarks.contestants import OURS
from benchmarks.counts import count
from benchmarks.equality import TOLERANCE, largest_gap
from benchmarks.inference import time_files
from benchmarks.photos import time_reading
from benchmarks.turns import HEADER, arithmetic_limit, take_turns
from benchmarks.workloads import workloads

T = TypeVar("T")
PARTS = ("dense", "tune", "aca", "avx2", "darts", "nb201", "train", "nsa", "onnx", "counts", "jpeg")
PAPER_IMAGES = 50 * 25_000  # that its search trains the weights on, over all epochs


def alone(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """In a fresh process, so that this one holds no memory while others are timed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def show(line: object) -> None:
    print(line, flush=True)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="auto", choices=("auto", "cpu", "cuda"))
    parser.add_argument("--genotype", default="aca_cifar10_quick", help="to train and export")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--turns", type=int, default=3, help="the epochs that each is timed for")
    parser.add_argument("--patience", type=float, default=120, help="seconds, for each to start")
    parser.add_argument("--json", type=Path, help="a file for the results")
    return parser.parse_args()


def cuda_tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "--quiet", "--numprocesses", "4", "-m", "cuda"]
    return subprocess.run(command, cwd=Path(__file__).parents[1], check=False).returncode == 0


def main() -> int:
    options = read_options()
    device = choose_device(options.device).type
    works = workloads(device, options.genotype)
    chosen = [work for name, work in works.items() if name in options.only]
    hardware = device_name(torch.device(device))
    results: dict[str, Any] = {"device": hardware, "torch": torch.__version__, "rows": []}
    show(f"{hardware}, torch {torch.__version__}")
    if device != "cpu":  # a failure is no reason to waste the GPU: the timings still tell much
        results["cuda_tests_pass"] = cuda_tests_pass()
    gap = results["largest_gap"] = alone(largest_gap, list(works.values()), device)
    show(f"Fast against plain, outputs and gradients in float64: largest relative gap {gap:.1e}")
    if not gap < TOLERANCE:
        return 1

    def keep(rows: list[Any]) -> None:
        show("\n".join(map(str, rows)))
        results["rows"] += map(asdict, rows)
        if options.json:
            write_json(options.json, results)

    limit = results["macs_a_millisecond"] = alone(arithmetic_limit, device)
    show(f"The arithmetic limit: {limit / 1e6:,.0f} billion multiply-adds a second")
    show(f"Medians over {options.turns} turns, with the least and the most.\n\n{HEADER}")
    for work in chosen:
        keep(take_turns(work, device, options.turns, options.patience, limit))
    if "onnx" in options.only:
        keep(alone(time_files, options.genotype, device, 3 * options.turns))
    for row in results["rows"]:
        if (row["work"], row["contestant"]) == (works["aca"].title, OURS):
            minutes = median(row["milliseconds"]) * PAPER_IMAGES / 60_000
            show(f"\nAt the aca row's pace, the ACA paper's search takes {minutes:,.1f} minutes.")
    if "counts" in options.only and device == "cpu":
        show("\nAn aca step on a GPU, as counted here:")
        keep([alone(count, works["aca"])])
    if "jpeg" in options.only:
        keep([alone(time_reading)])
    return 0 if results.get("cuda_tests_pass", True) else 1


if __name__ == "__main__":
    sys.exit(main())
