"""Building the CPU kernel for this very processor, once, with the machine's C++ compiler."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from acatool.console import say

SOURCES = tuple(Path(__file__).with_name(name) for name in ("unit.cpp", "lanes.h"))
C_TYPES = {torch.float32: "float", torch.float64: "double"}
FLAGS = ("-std=c++17", "-O3", "-fno-tree-vectorize", "-fopenmp", "-fPIC", "-shared")
# Not -march=native: the machines of a cluster share one home folder, and so one cache.
INSTRUCTIONS = {
    "AVX512": ("-march=x86-64-v4", "-mprefer-vector-width=512"),
    "AVX2": ("-march=x86-64-v3",),
}
SWITCH = "ACATOOL_CPU_KERNEL"


def build(dtype: torch.dtype, capability: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *FLAGS, *INSTRUCTIONS.get(capability, ()), f"-Dreal={C_TYPES[dtype]}"]
    recipe = b"".join([repr((command, capability)).encode(), *map(Path.read_bytes, SOURCES)])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "acatool")
    library = folder / f"unit-{hashlib.sha256(recipe).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other ranks may be building too
            draft = Path(scratch, library.name)
            subprocess.run([*command, SOURCES[0], "-o", draft], check=True, capture_output=True)
            draft.replace(library)
    return ctypes.CDLL(str(library))


@cache
def kernel(dtype: torch.dtype) -> ctypes.CDLL | None:
    """None if it is switched off or cannot be built. Torch's own layers then do the work."""
    if dtype not in C_TYPES or os.environ.get(SWITCH) == "0":
        return None
    try:
        return build(dtype, torch.backends.cpu.get_cpu_capability())
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "strerror", None) or "the compiler failed"
        say(
            f"The fast CPU kernel could not be built ({reason}), so this takes about three times "
            f"as long. It needs a C++ compiler with OpenMP; {SWITCH}=0 silences this."
        )
        return None
