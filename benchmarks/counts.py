"""What a CPU can count of a step on a GPU: its launches, and the bytes that they move."""

from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from acatool.training.timing import endless
from benchmarks.workloads import Workload
from tests import standin

BATCH_SIZE = 64


@dataclass
class Counted:
    """Each operator is one launch or more, and moves each tensor that it reads or writes once."""

    launches: int = 0
    megabytes: float = 0  # for an image

    def __str__(self) -> str:
        return f"{self.launches:,} launches, {self.megabytes:.1f} MB an image"

    def add(self, *touched: Any) -> None:
        tensors = {id(each): each for each in tree_leaves(touched) if torch.is_tensor(each)}
        self.launches += 1
        self.megabytes += sum(each.nbytes for each in tensors.values()) / BATCH_SIZE / 1e6


class _Counting(TorchDispatchMode):
    def __init__(self, counted: Counted) -> None:
        super().__init__()
        self.counted = counted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_free = func.is_view or "empty" in str(func) or "_unsafe_view" in str(func)
        if func.namespace == "aten" and not is_free:
            self.counted.add(args, kwargs, result)
        return result


def count(work: Workload) -> Counted:
    """On the stand-in GPU, since a CPU takes other branches."""
    counted = Counted()
    with pytest.MonkeyPatch.context() as patch, standin.install(patch):
        step, streams, epoch = replace(work, batch_size=BATCH_SIZE).ours("cuda", {})
        step.schedule(epoch)
        batches = [next(endless(stream)) for stream in streams]
        step(*batches)  # the optimisers make their buffers
        with _Counting(counted):
            step(*batches)
    return counted
