"""The ways to run a piece of work. Each is built in a process of its own, and runs epochs there."""

import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from acatool.data.batches import Batch
from acatool.devices import synchronise
from acatool.kernels.backends import autocast, recycled_memory, tuned_kernels
from acatool.training.capture import WARM_UP_STEPS, launcher
from acatool.training.loop import run_epoch
from acatool.training.optimiser import Metrics
from benchmarks.workloads import (
    CLASSES,
    IMAGE,
    RESNET,
    Dense,
    Search,
    Settings,
    Stochastic,
    Training,
    Tuning,
    Workload,
)

PLAIN, CAREFUL, OURS = "plain", "careful plain", "acatool"


class PlainStep:
    """α's step, if there is an α, and then the weights'."""

    def __init__(self, work: Search | Training, device: str, *, careful: bool) -> None:
        self.net, self.forward, self.alphas = work.plain(device)
        self.device, self.careful = torch.device(device), careful
        self.variant = "plain" if careful else None
        if careful:
            self.net.to(memory_format=torch.channels_last)
        self.sgd = torch.optim.SGD(self.net.parameters(), 0.025, 0.9, 0, 3e-4, foreach=True)
        self.optimisers: list[torch.optim.Optimizer] = [self.sgd]
        if self.alphas:
            captured = careful and device != "cpu"
            self.optimisers.insert(0, torch.optim.Adam(self.alphas, capturable=captured))

    def __call__(self, *batches: Batch) -> Metrics:
        ((images, labels),) = batches
        if self.careful:
            images = images.contiguous(memory_format=torch.channels_last)
        for optimiser in self.optimisers:
            for each in self.optimisers:
                each.zero_grad()
            with autocast(self.device, "auto" if self.careful else "float32"):
                loss = F.cross_entropy(self.forward(images), labels)
            loss.backward()
            if optimiser is self.sgd:
                nn.utils.clip_grad_norm_(self.net.parameters(), 5)
            optimiser.step()
        return {"loss": loss.detach()}

    def state_dict(self) -> dict[str, Any]:
        moments = {
            number: each.state_dict()["state"] for number, each in enumerate(self.optimisers)
        }
        alphas = {number: alpha.detach() for number, alpha in enumerate(self.alphas)}
        return {"net": self.net.state_dict(), "alphas": alphas, "moments": moments}


@dataclass(frozen=True)
class Contestant:
    name: str
    settings: Settings = field(default_factory=dict)

    def epoch(self, work: Workload, device: str) -> Callable[[], object]:
        place = torch.device(device)
        if isinstance(work, Dense) and self.name == RESNET:
            return work.resnet()[1]
        if isinstance(work, Tuning) and self.name == PLAIN:
            return work.plain_epoch()
        if self.name not in (PLAIN, CAREFUL):
            step, streams, number = work.ours(device, self.settings)
            take = launcher(step, place)
            return lambda: run_epoch(step, take, streams, 0, number, lambda: None)
        assert isinstance(work, Search | Training)
        take = launcher(PlainStep(work, device, careful=self.name == CAREFUL), place)
        images = torch.rand(work.batch_size, *IMAGE, device=device)
        labels = torch.randint(CLASSES, (work.batch_size,), device=device)
        return lambda: [take((images, labels)) for _ in range(work.steps)]


def contestants(work: Workload, device: str) -> list[Contestant]:
    """The first is the yardstick."""
    if isinstance(work, Stochastic):
        return [Contestant(variant, {"variant": variant}) for variant in ("nsa", "nsa-i")]
    if isinstance(work, Dense):
        return [Contestant(RESNET), Contestant(OURS)]
    if isinstance(work, Tuning) or work.environment:
        return [Contestant(PLAIN), Contestant(OURS)]
    found = [Contestant(PLAIN), Contestant(CAREFUL), Contestant(OURS)]
    if device != "cpu" and isinstance(work, Training):
        found.append(Contestant(f"{OURS}, compile", {"compile": "on"}))
    return found


@contextmanager
def _settled(contestant: Contestant) -> Iterator[None]:
    with (
        tuned_kernels(),
        nullcontext() if contestant.name in (PLAIN, RESNET) else recycled_memory(),
    ):
        yield


def epoch_seconds(contestant: Contestant, work: Workload, device: str) -> Iterator[float]:
    """First those of the start-up, with its warm-up, and then those of one epoch after another."""
    with _settled(contestant):
        started = time.perf_counter()
        epoch = contestant.epoch(work, device)
        for _ in range(1 if device == "cpu" else 1 + WARM_UP_STEPS // work.steps):
            epoch()
        while True:
            synchronise(torch.device(device))
            yield time.perf_counter() - started
            started = time.perf_counter()
            epoch()


def peak_gigabytes(device: str) -> float:
    """Of the whole process on a CPU, and of tensors on a GPU."""
    if device == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    return torch.cuda.max_memory_allocated() / 1e9
