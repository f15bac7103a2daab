"""Choosing a device."""

import re
import shutil

import torch

from acatool import ranks
from acatool.console import warn
from acatool.errors import UserError, brief


def parse_device(name: str) -> tuple[str, int]:
    """`auto`, `cpu` or `cuda`, and the GPU's number."""
    found = re.fullmatch(r"(auto|cpu|cuda)|cuda:([0-9]{1,4})", name.strip().lower())
    if not found:
        raise UserError(f"unknown device {brief(name)}. Use auto, cpu, cuda or cuda:N.")
    kind, number = found.groups()
    return (kind, ranks.local()) if kind else ("cuda", int(number))


def _why_unusable() -> str | None:
    """Why torch cannot use a GPU that the driver lists, as when that driver is too old."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return " ".join(str(error).split())
    return "torch gives no reason."


def find_device(name: str) -> torch.device:
    kind, index = parse_device(name)
    if kind == "cpu":
        return torch.device("cpu")
    if ":" in name and ranks.on_this_machine() > 1:
        raise UserError(
            f"--device {name} would put every rank on one GPU. Use --device cuda, which gives "
            "each its own, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if reason := _why_unusable():
        if kind == "cuda":
            raise UserError(f"--device {name} was asked for, but torch cannot use it: {reason}")
        warn(f"this machine has a GPU, but torch cannot use it, so the CPU runs instead: {reason}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and torch.version.cuda is None and shutil.which("nvidia-smi"):
        cause = f"torch {torch.__version__} is built without CUDA, as PyPI's for Windows is"
        cure = "pytorch.org names the build to install"
        if kind == "cuda":
            raise UserError(f"--device {name} was asked for, but {cause}. {cure}.")
        warn(f"this machine has a GPU's driver, but {cause}, so the CPU runs instead. {cure}.")
    if kind == "auto" and not count:
        return torch.device("cpu")
    if index >= count:
        seen = f"only {count} CUDA devices" if count else "no CUDA GPU on this machine"
        raise UserError(f"--device {name} was asked for, but torch sees {seen}. Use --device cpu.")
    return torch.device("cuda", index)


def choose_device(name: str) -> torch.device:
    """A GPU also becomes the current one, which graphs, pinned memory and NCCL all go by."""
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})"


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
