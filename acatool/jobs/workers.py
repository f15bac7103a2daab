"""Spreading trials over devices, so that one trial's failure costs only that trial."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from acatool.devices import find_device
from acatool.errors import UserError
from acatool.jobs.trials import Trial
from acatool.nets.cells.custom import OWN_OPERATIONS, register_operation
from acatool.plugins import PLUGIN_FILES
from acatool.search.methods import METHODS, own_methods

POLL_SECONDS = 0.1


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


def _order(trial: Trial, device: str, threads: int) -> bytes:
    """With the user's operations and methods, which may be lambdas, or a notebook's."""
    own = {name: factory.make for name, factory in OWN_OPERATIONS.items()}, own_methods()
    order = (trial, device, threads, PLUGIN_FILES, *own)
    if not any(own):
        return pickle.dumps(order)
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(order))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"your operations and methods cannot be sent to the study's workers: {error}. "
            "Let them open their files and locks when they are called."
        ) from error


def work() -> None:
    """A worker's whole life. Its order comes on standard input, from the study's own process."""

    def leave_with_parent() -> None:
        """An orphan would go on writing into a folder that a resumed study is using."""
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    trial, device, threads, PLUGIN_FILES[:], operations, methods = pickle.load(sys.stdin.buffer)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    for name, factory in operations.items():
        register_operation(name, factory)
    METHODS.update(methods)
    _attempt(trial, device)


def _start(order: bytes) -> "subprocess.Popen[bytes]":
    """Not by multiprocessing, which would run the user's script again unless it has a guard."""
    command = [sys.executable, "-c", f"from {__name__} import work; work()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
    assert process.stdin is not None
    with suppress(BrokenPipeError):  # its status then says that it has died
        process.stdin.write(order)
        process.stdin.flush()
    return process


def finished(trials: Sequence[Trial], devices: Sequence[str]) -> Iterator[Trial]:
    """Run the trials, and yield each as it ends.

    Except on a lone CPU each gets a process, because a CUDA error spoils the one that it is in.
    """
    if list(devices) == ["cpu"]:
        for trial in trials:
            _attempt(trial, "cpu")
            yield trial
        return
    waiting, free = list(reversed(trials)), list(devices)
    threads = max(torch.get_num_threads() // len(devices), 1)
    running: dict[subprocess.Popen[bytes], tuple[Trial, str]] = {}
    try:
        while waiting or running:
            while waiting and free:
                trial, device = waiting.pop(), free.pop(0)
                running[_start(_order(trial, device, threads))] = trial, device
            time.sleep(POLL_SECONDS)
            for process in [each for each in running if each.poll() is not None]:
                process.communicate()
                trial, device = running.pop(process)
                free.append(device)
                if process.returncode:
                    trial.fail(UserError(f"its process ended with status {process.returncode}."))
                yield trial
    finally:
        for process in running:
            process.terminate()
            process.communicate()
