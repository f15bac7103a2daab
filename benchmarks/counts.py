"""What a CPU can count of a step on a GPU: its launches, and the bytes that they move."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from acatool.kernels import fused, gpu
from acatool.training.loop import endless
from benchmarks.workloads import Workload
from tests.twins import gpu_back_end_on_the_cpu

BATCH_SIZE = 64


@dataclass
class Counted:
    """Each operator is one launch or more, and moves each tensor that it reads or writes once."""

    operators: str
    launches: int = 0
    megabytes: float = 0  # for an image

    def __str__(self) -> str:
        return f"{self.operators}: {self.launches:,} launches, {self.megabytes:.1f} MB an image"

    def add(self, *touched: Any) -> None:
        tensors = {id(each): each for each in tree_leaves(touched) if torch.is_tensor(each)}
        self.launches += 1
        self.megabytes += sum(each.nbytes for each in tensors.values()) / BATCH_SIZE / 1e6


class _Counting(TorchDispatchMode):
    def __init__(self, counted: Counted) -> None:
        super().__init__()
        self.counted = counted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "acatool":  # its back end's own launches and operators count
            with self:
                return (gpu.forward if func is fused.relu_conv_bn else gpu.backward)(*args)
        result = func(*args, **kwargs or {})
        is_free = func.is_view or "empty" in str(func) or "_unsafe_view" in str(func)
        if func.namespace == "aten" and not is_free:
            self.counted.add(args, kwargs, result)
        return result


def count(work: Workload, *, triton: bool) -> Counted:
    """In bfloat16, as on a GPU. The kernels are not run, so the step computes nothing of use."""
    counted = Counted("Triton" if triton else "torch's operators")
    step, streams, epoch = replace(work, batch_size=BATCH_SIZE).ours(
        "cpu", {"precision": "bfloat16"}
    )
    step.schedule(epoch)
    batches = [next(endless(stream)) for stream in streams]
    with ExitStack() as stack:
        if triton:
            stack.enter_context(gpu_back_end_on_the_cpu())
            stack.enter_context(patch.object(fused, "is_watched", lambda: False))
            stack.enter_context(patch.object(gpu, "launch", lambda *_, **given: counted.add(given)))
        step(*batches)  # the optimisers make their buffers
        counted.launches, counted.megabytes = 0, 0
        with _Counting(counted):
            step(*batches)
    return counted
