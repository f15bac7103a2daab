"""Staying usable beside other work.

An OpenMP thread that waits for another spins for milliseconds. On a quiet machine that is fastest.
On a busy one it takes the very core that the other thread needs, so there it should sleep.
"""

import hashlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PROBE_SECONDS = 0.15
LEAST_TAKEN = 0.2  # of the cores, by others


def share_of_cores() -> float:
    """Return the share of the cores that this process gets when it tries to use them all."""
    cores = len(os.sched_getaffinity(0))
    started, used, block = time.perf_counter(), time.process_time(), bytes(2**20)

    def work(_: int) -> None:
        while time.perf_counter() < started + PROBE_SECONDS:
            hashlib.sha256(block)  # which lets other threads run

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(work, range(cores)))
    return (time.process_time() - used) / (time.perf_counter() - started) / cores


def share_busy_cores() -> None:
    """Let waiting threads sleep on a busy machine. OpenMP reads this when torch is imported."""
    is_settled = "torch" in sys.modules or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if sys.platform == "linux" and not is_settled and share_of_cores() < 1 - LEAST_TAKEN:
        os.environ["OMP_WAIT_POLICY"] = "passive"
