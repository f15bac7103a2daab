"""The processes that torchrun starts. With only one, everything here does nothing."""

import atexit
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar, cast

from acatool.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor, device

T = TypeVar("T")
PATIENCE = timedelta(hours=3)  # the others wait while the leader checks a million images
LEAVING_SECONDS = 0.2


def count() -> int:
    """Return the number of ranks."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def own() -> int:
    """Return this process's rank."""
    return int(os.environ["RANK"]) if count() > 1 else 0


def local() -> int:
    """Return the process's number on its machine."""
    return int(os.environ.get("LOCAL_RANK", "0")) if count() > 1 else 0


def on_this_machine() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if count() > 1 else 1


def leads() -> bool:
    """Say whether this is the leader, the one rank that prints and writes."""
    return own() == 0


def _group() -> Any:
    import torch.distributed

    return torch.distributed


def join(place: "device") -> None:
    """Join the other ranks, if there are any."""
    if count() > 1 and not _group().is_initialized():
        backend = "cpu:gloo,cuda:nccl" if place.type == "cuda" else "gloo"
        _group().init_process_group(backend, timeout=PATIENCE)
        atexit.register(_leave)


def _leave() -> None:
    """Gloo's threads may outlive their group. One that frees its last tensors while Python shuts
    down aborts the process, so they get a moment first."""
    time.sleep(LEAVING_SECONDS)
    _group().destroy_process_group()


def total(tensors: Sequence["Tensor"]) -> Sequence["Tensor"]:
    """Return each tensor's sum over the ranks, in one exchange."""
    if count() == 1:
        return tensors
    import torch

    flat = torch.cat([tensor.flatten() for tensor in tensors])
    _group().all_reduce(flat)
    parts = torch.split(flat, [tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def mean(tensors: Sequence["Tensor"]) -> Sequence["Tensor"]:
    """Return each tensor's mean over the ranks."""
    return tensors if count() == 1 else [tensor / count() for tensor in total(tensors)]


def follow_leader(tensor: "Tensor") -> "Tensor":
    """Overwrite a tensor with the leader's."""
    if count() > 1:
        _group().broadcast(tensor, 0)
    return tensor


def on_leader(work: Callable[[], T]) -> T:
    """Do the work once. Every rank gets its result, or its refusal."""
    if count() == 1:
        return work()
    outcome: list[object] = [None]
    if leads():
        try:
            outcome = [work()]
        except UserError as error:
            outcome = [error]
    _group().broadcast_object_list(outcome, 0)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return cast(T, outcome[0])


@contextmanager
def one_first() -> Iterator[None]:
    """Let one process on each machine go ahead, so that a download happens once."""
    if local():
        _group().barrier()
    try:
        yield
    finally:
        if count() > 1 and not local():
            _group().barrier()
