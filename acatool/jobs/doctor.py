"""Checking that this machine can run acatool, and saying what to do where it cannot."""

import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal

import torch
from packaging.requirements import Requirement

from acatool.console import progress
from acatool.devices import choose_device, device_name, find_device, why_unusable
from acatool.draw.cells import cells_svg
from acatool.errors import UserError
from acatool.files import cache_folder, writable_cache
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.kernels import compiler
from acatool.seeds import seeded
from acatool.version import __version__

CPU = torch.device("cpu")
SHARED_MEMORY, LEAST_SHARED_BYTES = Path("/dev/shm"), 2**30  # the second for several GPUs
MAX_DETAIL = 1000  # characters


@dataclass(frozen=True)
class Check:
    """One check's result. The `detail` of a failure says what to do."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


@dataclass(frozen=True)
class Checkup:
    """The result of `doctor`."""

    checks: list[Check]


class _Skipped(Exception):
    """This machine has nothing to try the check on."""


def _versions() -> str:
    found = f"acatool {__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    installed = {_key(each.name): each.version for each in metadata.distributions()}
    if "acatool" not in installed:
        raise _Skipped(f"{found}; acatool is not installed, so its requirements are unknown")
    faults = []
    for wanted in map(Requirement, metadata.requires("acatool") or []):
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        version = installed.get(_key(wanted.name))
        if version is None and wanted.name.startswith("onnxruntime"):  # any build of it will do
            continue
        if version is None or not wanted.specifier.contains(version, prereleases=True):
            faults.append(f"'{wanted.name}{wanted.specifier}'")
    if faults:
        raise UserError(f"packages are missing or do not fit. Run: pip install {' '.join(faults)}")
    return found


def _key(name: str) -> str:
    return name.lower().replace("_", "-")


def _onnxruntime() -> str:
    builds = sorted(set(metadata.packages_distributions().get("onnxruntime", ())))
    if len(builds) > 1:
        raise UserError(
            f"{' and '.join(builds)} overwrite each other's files. Run `pip uninstall "
            f"{' '.join(builds)}`, and then install one of them."
        )
    try:
        version = import_module("onnxruntime").__version__
    except (ImportError, AttributeError) as error:
        raise UserError(f"it does not import ({error}). Install it again.") from error
    from acatool.jobs import checks

    return f"{' '.join(builds)} {version}: {checks.onnx_file(CPU)}"


def _compiler() -> str:
    if os.environ.get(compiler.SWITCH) == "0":
        raise _Skipped(f"{compiler.SWITCH}=0 has switched the kernel off")
    capability = torch.backends.cpu.get_cpu_capability()
    try:
        compiler.build(torch.float32, capability)
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"the CPU kernel does not build. {compiler.ADVICE}\n{error}") from error
    return f"the CPU kernel is built for {capability}"


def _kernel() -> str:
    if compiler.kernels_for(torch.float32) is None:
        raise _Skipped(f"it is not built, or {compiler.SWITCH}=0 has switched it off")
    from acatool.jobs import checks

    try:
        return checks.fast_paths(CPU, torch.float32)
    except UserError as error:
        cure = f"Set {compiler.SWITCH}=0 to run without the kernel, and report this."
        raise UserError(f"{error} {cure}") from error


def _cache() -> str:
    folder = cache_folder()
    if writable_cache() != folder:
        raise UserError(
            f"{folder} cannot be written, so every run builds the kernel again. Point "
            "XDG_CACHE_HOME at a folder of your own."
        )
    return f"{folder} has {shutil.disk_usage(folder).free / 1e9:,.0f} GB free"


def _shared_memory() -> str:
    if not SHARED_MEMORY.is_dir():
        raise _Skipped(f"this system has no {SHARED_MEMORY}")
    free = shutil.disk_usage(SHARED_MEMORY).free
    found = f"{SHARED_MEMORY} has {free / 1e6:,.0f} MB free"
    if torch.cuda.device_count() > 1 and free < LEAST_SHARED_BYTES:
        raise UserError(f"{found}, too little for several GPUs. In Docker, add --shm-size=2g.")
    return f"{found}; only a run on several GPUs needs it"


def _diagrams() -> str:
    cells_svg(load_shipped(RESIDUAL))
    return "Graphviz draws a genotype"


def _gpu() -> str:
    if reason := why_unusable(0):
        raise UserError(reason)
    return device_name(_usable_gpu())


def _usable_gpu() -> torch.device:
    if why_unusable(0) or find_device("auto") == CPU:
        raise _Skipped("torch has no GPU to use")
    return choose_device("cuda")


def _on_gpu(name: str, *arguments: object) -> Callable[[], str]:
    """Return one of `checks`, for the GPU. They are imported late, as onnxruntime may be broken."""

    def check() -> str:
        device = _usable_gpu()
        with seeded(device, 0):
            return str(getattr(import_module("acatool.jobs.checks"), name)(device, *arguments))

    return check


CHECKS = {
    "versions": _versions,
    "onnxruntime": _onnxruntime,
    "cache": _cache,
    "shared memory": _shared_memory,
    "diagrams": _diagrams,
    "compiler": _compiler,
    "CPU kernel": _kernel,
    "GPU": _gpu,
    "GPU fast paths": _on_gpu("fast_paths", torch.float64),
    "mixed precision": _on_gpu("mixed_precision"),
    "CUDA graph": _on_gpu("graph_capture"),
    "onnxruntime on the GPU": _on_gpu("onnx_file"),
    "the paper's search": _on_gpu("paper_search"),
}


def run_check(name: str) -> Check:
    """Run one check. Whatever goes wrong in it is its result."""
    try:
        with seeded(CPU, 0):
            return Check(name, "ok", CHECKS[name]())
    except _Skipped as reason:
        return Check(name, "skipped", str(reason))
    except UserError as error:
        return Check(name, "failed", str(error)[:MAX_DETAIL])
    except Exception as error:
        return Check(name, "failed", f"{repr(error)[:MAX_DETAIL]}. Please report this.")


def doctor() -> Checkup:
    """Check the installation, the CPU kernel and any GPU. What cannot be tried is `skipped`."""
    checks = []
    with progress("doctor", len(CHECKS)) as advance:
        for name in CHECKS:
            checks.append(run_check(name))
            advance()
    return Checkup(checks)
