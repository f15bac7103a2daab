"""Choosing the device that torch computes on."""

import re
import shutil

import torch

from acatool import ranks
from acatool.console import warn
from acatool.errors import UserError, brief


def parse_device(name: str) -> tuple[str, int]:
    """Return `auto`, `cpu` or `cuda`, and the GPU's number."""
    found = re.fullmatch(r"(auto|cpu|cuda)|cuda:([0-9]{1,4})", name.strip().lower())
    if name.strip().lower() == "mps":
        raise UserError("acatool does not use Apple's GPU. On a Mac, use --device cpu.")
    if not found:
        raise UserError(f"unknown device {brief(name)}. Use auto, cpu, cuda or cuda:N.")
    kind, number = found.groups()
    return (kind, ranks.local()) if kind else ("cuda", int(number))


def _why_no_kernels(index: int) -> str | None:
    """Say so if this build of torch has no code that the GPU can run."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    for kind, number in built:
        # A binary runs within its own generation. The driver compiles `compute` for later ones.
        if int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major):
            return None
    if not built:  # as for AMD's GPUs
        return None
    return (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)}, whose "
        f"compute capability is {major}.{minor}. See pytorch.org for a build with another CUDA."
    )


def why_unusable(index: int) -> str | None:
    """Say why torch cannot use a GPU that this machine seems to have, if that is so."""
    if torch.cuda.is_available():
        return _why_no_kernels(index) if index < torch.cuda.device_count() else None
    if torch.version.cuda is None and shutil.which("nvidia-smi"):
        return f"torch {torch.__version__} is built without CUDA. See pytorch.org for one with it."
    if not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:  # as when the driver is too old
        return " ".join(str(error).split())
    return "torch gives no reason."


def find_device(name: str) -> torch.device:
    """Return the named device. `auto` falls back to the CPU; `cuda` is refused without a GPU."""
    kind, index = parse_device(name)
    if kind == "cpu":
        return torch.device("cpu")
    if ":" in name and ranks.on_this_machine() > 1:
        raise UserError(
            f"--device {name} would put every rank on one GPU. Use --device cuda, which gives "
            "each its own, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    reason = why_unusable(index)
    if reason:
        if kind == "cuda" or ranks.count() > 1:  # all ranks must be on one kind of device
            raise UserError(f"--device {name} was asked for, but torch cannot use it: {reason}")
        warn(f"this machine has a GPU, but torch cannot use it, so the CPU runs instead: {reason}")
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if kind == "auto" and not count:
        return torch.device("cpu")
    if index >= count:
        seen = f"only {count} CUDA devices" if count else "no CUDA GPU on this machine"
        raise UserError(f"--device {name} was asked for, but torch sees {seen}. Use --device cpu.")
    return torch.device("cuda", index)


def choose_device(name: str) -> torch.device:
    """Return the named device and make it current, as graphs, pinned memory and NCCL need."""
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def device_name(device: torch.device) -> str:
    """Name a GPU with its model, or the CPU with its threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})"


def synchronise(device: torch.device) -> None:
    """Wait until the device has done the work that is queued on it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
