"""Time, memory, launches and arithmetic. Each function expects a process of its own."""

import os
import resource
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from acatool.kernels.compiler import SWITCH
from acatool.kernels.tuning import recycled_memory, tuned_kernels
from acatool.training.capture import WARM_UP_STEPS
from acatool.training.devices import synchronise
from benchmarks.workloads import IMAGE, Workload

LEAST_STEPS = 3


@dataclass(frozen=True)
class Measured:
    milliseconds: float  # for each image
    gigabytes: float  # the peak: of the whole process on a CPU, and of tensors on a GPU


def median_seconds(run: Callable[[], object], device: str, seconds: float) -> float:
    for _ in range(1 if device == "cpu" else WARM_UP_STEPS + 2):
        run()
    synchronise(torch.device(device))
    times: list[float] = []
    while sum(times) < seconds or len(times) < LEAST_STEPS:
        started = time.perf_counter()
        run()
        synchronise(torch.device(device))
        times.append(time.perf_counter() - started)
    return median(times)


def measure(work: Workload, fast: bool, device: str, seconds: float) -> Measured:
    run = work.fast(device) if fast else work.plain(device)
    with tuned_kernels(), ExitStack() as stack:
        if fast:
            stack.enter_context(recycled_memory())
        step = median_seconds(run, device, seconds)
    if device == "cpu":
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    else:
        peak = torch.cuda.max_memory_allocated()
    return Measured(1000 * step / work.batch_size, peak / 1e9)


class _Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "aten" and not func.is_view and "empty" not in str(func)
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Counted:
    plain_launches: int
    launches: int
    flops: int  # for each image


def _launches(run: Callable[[], object]) -> int:
    run()  # the optimisers make their buffers
    with _Launches() as counter:
        run()
    return int(counter.count)


def count(work: Workload) -> Counted:
    """The operators of a step as a GPU takes it before capture. Each is one launch or more."""
    os.environ[SWITCH] = "0"
    small = replace(work, batch_size=2)
    forward, _, _ = small.plain_parts("cpu")
    with FlopCounterMode(display=False) as counter:
        forward(torch.rand(2, *IMAGE))
    flops = work.forward_passes * counter.get_total_flops() // 2
    return Counted(_launches(small.plain("cpu")), _launches(small.fast("cpu")), flops)


def matrix_rate(device: str) -> float:
    """The hardware's limit, in FLOP/s: a large product, in the precision that runs use there."""
    side, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / median_seconds(lambda: matrix @ matrix, device, 1)
