"""Spreading trials over devices, so that one trial's failure costs only that trial."""

import multiprocessing
import os
import pickle
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait

import torch

from acatool.errors import UserError
from acatool.experiments.trials import Trial
from acatool.nets.custom import OWN_OPERATIONS, register_operation
from acatool.search.methods import METHODS, own_methods
from acatool.training.devices import find_device


def devices_named(names: str) -> list[str]:
    """`auto` and `cuda` are all the GPUs. One that is listed twice takes two trials at once."""
    devices = []
    for name in names.lower().replace(",", " ").split() or ["auto"]:
        device = find_device(name)
        if device.type == "cuda" and ":" not in name:
            devices += [f"cuda:{number}" for number in range(torch.cuda.device_count())]
        else:
            devices.append(str(device))
    return devices


def _attempt(trial: Trial, device: str) -> None:
    try:
        trial.run(device)
    except Exception as error:
        trial.fail(error)


def _registrations() -> bytes:
    """The user's operations and methods, for a worker. They may be lambdas, or a notebook's."""
    if not (OWN_OPERATIONS or own_methods()):
        return pickle.dumps(({}, {}))
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps((OWN_OPERATIONS, own_methods())))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"your operations and methods cannot be sent to the study's workers: {error}. "
            "Let them open their files and locks when they are called."
        ) from error


def _work(trial: Trial, device: str, threads: int, registered: bytes) -> None:
    def leave_with_parent() -> None:
        """An orphan would go on writing into a folder that a resumed study is using."""
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    operations, methods = pickle.loads(registered)  # which the parent process has just made
    for name, factory in operations.items():
        register_operation(name, factory)
    METHODS.update(methods)
    _attempt(trial, device)


def finished(trials: Sequence[Trial], devices: Sequence[str]) -> Iterator[Trial]:
    """Run the trials, and yield each as it ends.

    Except on a lone CPU each gets a process, because a CUDA error spoils the one that it is in.
    """
    if list(devices) == ["cpu"]:
        for trial in trials:
            _attempt(trial, "cpu")
            yield trial
        return
    registered = _registrations()
    waiting, free = list(reversed(trials)), list(devices)
    context, threads = multiprocessing.get_context("spawn"), torch.get_num_threads() // len(devices)
    running: dict[multiprocessing.process.BaseProcess, tuple[Trial, str]] = {}
    try:
        while waiting or running:
            while waiting and free:
                work = waiting.pop(), free.pop(0)
                started = context.Process(target=_work, args=(*work, max(threads, 1), registered))
                started.start()
                running[started] = work
            ended = wait([process.sentinel for process in running])
            for process in [each for each in running if each.sentinel in ended]:
                process.join()
                trial, device = running.pop(process)
                free.append(device)
                if process.exitcode:
                    trial.fail(UserError(f"its process ended with status {process.exitcode}."))
                yield trial
    finally:
        for process in running:
            process.terminate()
            process.join()
