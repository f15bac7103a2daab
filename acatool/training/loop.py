"""The one epoch loop. Search and training differ only in the step that they hand it."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from acatool import ranks
from acatool.console import clock, progress, say
from acatool.data.batches import Batches
from acatool.devices import synchronise
from acatool.errors import UserError, explaining_memory
from acatool.kernels.backends import recycled_memory, tuned_kernels
from acatool.seeds import seeded
from acatool.store.files import CHECKPOINT_FILE, Record
from acatool.store.folder import RunFolder
from acatool.store.timetable import ClockSchedule
from acatool.training.capture import Capturable, launcher, named_tensors
from acatool.training.optimiser import Metrics
from acatool.training.timing import StepTimer, endless, warn_if_long

PROGRESS = "progress"  # of a schedule that follows the clock, from 0 to 1
MOST_LINES = 40  # that such a schedule prints
SAVING_SHARE = 0.05  # of a GPU's time, at most
STOP = "stopped_early"  # a step ends its run by setting this in its summary


class Step(Capturable, Protocol):
    """What the loop needs of a search or a training."""

    def schedule(self, position: float) -> None:
        """Set whatever changes over the run, `position` epochs in. This is the host's part."""

    def summary(self) -> Record:
        """Return what the history keeps of the epoch just ended, besides the metrics."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def run_epoch(
    step: Step,
    take: Callable[..., Metrics],
    streams: Sequence[Batches],
    seed: int,
    epoch: int,
    advance: Callable[[], None],
    by_clock: ClockSchedule | None = None,
) -> Record:
    """Take a step for each batch of the first stream, and return the epoch's mean metrics."""
    steps, started = len(streams[0]), time.perf_counter()
    # Summed in place: a tensor kept from each step would split the heap, which would then grow.
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=streams[0].device))
    counts: Counter[str] = Counter()
    rank = [ranks.own()] if ranks.own() else []
    for stream in streams:
        stream.epoch = epoch
    # Seeding each epoch anew makes a resumed run equal an unbroken one.
    with seeded(streams[0].device, seed, epoch, *rank):
        draws = zip(streams[0], *map(endless, streams[1:]), strict=False)
        for index, batches in enumerate(draws):
            step.schedule(by_clock.position if by_clock else epoch + index / steps)
            for name, value in take(*batches).items():
                totals[name] += value
                counts[name] += 1
            advance()
            if by_clock:
                by_clock.step_ended(epoch + (index + 1) / steps)
                if by_clock.is_over:
                    break
    synchronise(streams[0].device)
    seconds = time.perf_counter() - started
    averages = ranks.mean([total / counts[name] for name, total in totals.items()])
    means = {name: value.item() for name, value in zip(totals, averages, strict=True)}
    record = {"epoch": epoch + 1, "seconds": seconds, "images": (index + 1) * streams[0].batch_size}
    return record | means | ({PROGRESS: by_clock.done} if by_clock else {})


def _all_finite(record: Record, state: Mapping[str, Any]) -> bool:
    """Say whether an epoch's metrics and a step's tensors are finite, with one read a device."""
    by_device = defaultdict(list)
    for _, tensor in named_tensors("", state):
        if tensor.is_floating_point() and tensor.numel():
            by_device[tensor.device].append(tensor)
    norms = (torch.stack(torch._foreach_norm(each, 1)) for each in by_device.values())
    return all(map(math.isfinite, record.values())) and all(n.isfinite().all() for n in norms)


class _Checkpoints:
    """Saves every epoch. On a GPU, whose epochs can be shorter than a save, it may skip some."""

    def __init__(self, run: RunFolder, step: Step, device: torch.device) -> None:
        self.run, self.step, self.may_skip = run, step, device.type == "cuda"
        self.due = 0.0

    def save(self, history: list[Record], *, is_last: bool) -> None:
        started = time.perf_counter()
        if self.may_skip and started < self.due and not is_last:
            return
        self.run.save(self.step.state_dict(), history)
        self.run.log(history)
        self.due = started + (time.perf_counter() - started) / SAVING_SHARE


def _is_worth_a_line(history: Sequence[Record]) -> bool:
    """Say whether to print the last epoch. A time limit may hold hundreds of short ones."""
    lines = {int(MOST_LINES * record[PROGRESS]) for record in history[-2:]}
    return len(history) == 1 or len(lines) > 1


def _report(record: Record, epochs: int, by_clock: ClockSchedule | None) -> None:
    left, of_all = (epochs - record["epoch"]) * record["seconds"], f"/{epochs}"
    if by_clock:
        left, of_all = by_clock.seconds_left(), ""
    metrics = (
        f"{name.replace('_', ' ')} {value:.3f}"
        for name, value in record.items()
        if name.endswith(("_loss", "_accuracy"))
    )
    say(f"epoch {record['epoch']}{of_all}  {'  '.join(metrics)}  {clock(left)} left")


@contextmanager
def _explaining_stops(run: RunFolder, batch_size: int) -> Iterator[None]:
    no_memory = (
        f"memory ran out at batch size {batch_size}. In a new run, lower --batch-size, or keep "
        "it and pass each batch through in pieces with --accumulate 2 or more."
    )
    try:
        with explaining_memory(no_memory):
            yield
    except KeyboardInterrupt:
        say(
            f"Stopped. {run.path / CHECKPOINT_FILE} holds the last saved epoch; "
            "repeat the command with --resume and its --out to go on."
        )
        raise


def run_briefly(title: str, step: Step, stream: Batches, epochs: int, seed: int) -> None:
    """Run epochs without a folder, for a training of which only the score is kept."""
    take = launcher(step, stream.device)
    with progress(title, epochs * len(stream)) as advance, tuned_kernels(), recycled_memory():
        for epoch in range(epochs):
            run_epoch(step, take, [stream], seed, epoch, advance)


def run_epochs(
    title: str,
    step: Step,
    streams: Sequence[Batches],
    epochs: int,
    seed: int,
    run: RunFolder,
    after_epoch: Callable[[list[Record]], Record] = lambda _: {},
    by_clock: ClockSchedule | None = None,
) -> list[Record]:
    """Run the epochs that the folder's checkpoint lacks. An epoch is a pass over `streams[0]`.

    `after_epoch` is given the history, and adds to its last record. With `by_clock`, the
    `epochs` are only an estimate.
    """
    history: list[Record] = []
    if restored := run.restore():
        state, history = restored
        step.load_state_dict(state)
        say(f"Resuming after epoch {len(history)}{'' if by_clock else f' of {epochs}'}.")
    run.save(step.state_dict(), history)
    steps, device = len(streams[0]), streams[0].device
    take, checkpoints = launcher(step, device), _Checkpoints(run, step, device)
    if by_clock:
        by_clock.start(history[-1][PROGRESS] if history else 0)
    timer, steps_left = StepTimer(device), (epochs - len(history)) * steps
    with (
        progress(title, epochs * steps, len(history) * steps) as advance,
        tuned_kernels(),
        recycled_memory(),
        _explaining_stops(run, streams[0].batch_size),
    ):

        def step_ended() -> None:
            advance()
            if by_clock or timer.seconds is not None:
                return
            timer.step_ended()
            if timer.seconds is not None:
                recipe = run.record.options["recipe"]
                warn_if_long(title, timer.seconds * steps_left, device, recipe)

        def is_over() -> bool:
            return by_clock.is_over if by_clock else len(history) >= epochs

        while not is_over():
            epoch = len(history)
            if history and history[-1].get(STOP):
                say(f"Stopping early, after epoch {len(history)} of {epochs}.")
                break
            record = run_epoch(step, take, streams, seed, epoch, step_ended, by_clock)
            if not _all_finite(record, step.state_dict()):
                raise UserError(
                    f"the loss or the weights turned NaN in epoch {epoch + 1}. "
                    f"{run.path / CHECKPOINT_FILE} keeps the state from before it. "
                    "Lower the rate with --set learning_rate=..."
                )
            history.append(record | step.summary())
            history[-1] |= after_epoch(history)
            checkpoints.save(history, is_last=is_over() or bool(history[-1].get(STOP)))
            if by_clock:
                by_clock.timetable.save()
            if not by_clock or _is_worth_a_line(history):
                _report(history[-1], epochs, by_clock)
    return history
