"""Replaying a step as a CUDA graph: one launch in place of thousands."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from acatool import ranks
from acatool.console import warn
from acatool.data.batches import Batch
from acatool.seeds import forked_random
from acatool.training.optimiser import Metrics

WARM_UP_STEPS = 3  # the optimisers make their buffers, and cuDNN picks its algorithms
TOLERANCE = 0.1  # of a step's effect. Kernels that add in any order differ by far less.


class Capturable(Protocol):
    """A training step that a CUDA graph can record."""

    @property
    def variant(self) -> Hashable | None:
        """Steps of one variant launch the same kernels. `None` is never captured."""

    def __call__(self, *batches: Batch) -> Metrics:
        """Learn from one batch of each stream and return measures of it. This is the device's
        part: its shapes are fixed and it reads nothing back."""

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors that a step changes: themselves, and not copies."""


class CudaRecorder:
    """Records work as a CUDA graph, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run the block off the default stream, as warm-up and capture must."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)

    def record(self, work: Callable[[], Metrics]) -> tuple[Callable[[], None], Metrics]:
        """Return a function that replays the work, and the tensors that get its results."""
        generator = torch.cuda.default_generators[self.device.index]
        graph, spare = torch.cuda.CUDAGraph(), generator.clone_state()
        try:
            # The data loader's thread goes on pinning memory meanwhile.
            capturing = torch.cuda.graph(graph, None, self.stream, "thread_local")
            with self.aside(), capturing:
                results = work()
        except RuntimeError:
            generator.graphsafe_set_state(spare)  # a broken capture leaves its state unusable
            raise
        return graph.replay, results


def named_tensors(name: object, value: object) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested dictionaries, each with its own key."""
    if isinstance(value, Tensor):
        yield str(name), value
    elif isinstance(value, Mapping):
        for entry in value.items():
            yield from named_tensors(*entry)


def _by_kind(state: Mapping[str, Any]) -> list[list[Tensor]]:
    """Group a state's tensors into weights, biases, running means and so on.

    In one sum the running statistics would drown the rest, and a replay that trains nothing pass.
    """
    kinds = defaultdict(list)
    for part, value in state.items():
        for name, tensor in named_tensors(part, value):
            kinds[part, name.rpartition(".")[2]].append(tensor)
    return list(kinds.values())


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().double() for tensor in tensors])


def _overwrite(parts: Sequence[Sequence[Tensor]], flats: Sequence[Tensor]) -> None:
    for tensors, flat in zip(parts, flats, strict=True):
        for tensor, values in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _agree(replayed: Tensor, eager: Tensor, before: Tensor | float) -> bool:
    return bool((replayed - eager).norm() <= TOLERANCE * (eager - before).norm())


class Replayed:
    """Runs a step eagerly at first, and then as a graph, if the graph does what the step does."""

    def __init__(self, step: Capturable, recorder: CudaRecorder) -> None:
        self.step, self.recorder, self.failed = step, recorder, False
        self.variant: Hashable | None = None
        self.warmed = 0
        self.replay: Callable[..., Metrics] | None = None

    def __call__(self, *batches: Batch) -> Metrics:
        if self.step.variant != self.variant:
            self.variant, self.warmed, self.replay = self.step.variant, 0, None
        if self.replay:
            return self.replay(*batches)
        if self.failed or self.variant is None:
            return self.step(*batches)
        if self.warmed == WARM_UP_STEPS:
            return self._capture_and_check(batches)
        self.warmed += 1
        with self.recorder.aside():
            return self.step(*batches)

    def _capture(self, like: Sequence[Batch]) -> Callable[..., Metrics]:
        slots = [(torch.zeros_like(images), torch.zeros_like(labels)) for images, labels in like]
        launch, results = self.recorder.record(lambda: self.step(*slots))

        def replay(*batches: Batch) -> Metrics:
            for (images, labels), batch in zip(slots, batches, strict=True):
                images.copy_(batch[0])
                labels.copy_(batch[1])
            launch()
            return {name: value.clone() for name, value in results.items()}

        return replay

    def _capture_and_check(self, batches: Sequence[Batch]) -> Metrics:
        """Take one step both ways, from the same state and with the same random numbers."""
        parts = _by_kind(self.step.state_dict())
        before = list(map(_flat, parts))
        with forked_random(self.recorder.device), self.recorder.aside():
            metrics = self.step(*batches)
        after = list(map(_flat, parts))
        try:
            _overwrite(parts, before)
            replay = self._capture(batches)
            measured = _flat(list(replay(*batches).values()))
            agreed = all(map(_agree, map(_flat, parts), after, before))
            if not (agreed and _agree(measured, _flat(list(metrics.values())), 0)):
                raise RuntimeError("its result differs from the eager step's")
            self.replay = replay
        except RuntimeError as error:
            self.failed, cause = True, str(error).partition("\n")[0]
            warn(f"going on without a CUDA graph, which is slower and no less exact: {cause}")
        _overwrite(parts, after)
        return metrics


def launcher(step: Capturable, device: torch.device) -> Callable[..., Metrics]:
    """Return the step, replayed as a graph if on a single GPU. Ranks cannot exchange in one."""
    alone_on_gpu = device.type == "cuda" and ranks.count() == 1
    return Replayed(step, CudaRecorder(device)) if alone_on_gpu else step
