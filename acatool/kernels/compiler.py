"""Building the CPU kernel for this very processor, once, with the machine's C++ compiler."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

from acatool.console import say
from acatool.files import cache_folder, split_command, writable_cache

FOLDER = Path(__file__).with_name("cpp")
SOURCES = (FOLDER / "kernels.cpp", *sorted(FOLDER.glob("*.h")))
C_TYPES = {torch.float32: "float", torch.float64: "double"}
# Without -fno-builtin, short loops that copy or clear become calls to the C library.
FLAGS = ("-std=c++17", "-O3", "-fno-tree-vectorize", "-fno-builtin", "-fPIC", "-shared")
# Apple's driver refuses -fopenmp, but its front end knows it. Torch has loaded the runtime.
APPLE_OPENMP = ("-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup")
# Not -march=native: the machines of a cluster share one home folder, and so one cache.
# Nor -march=x86-64-v3, which gcc only knows from version 11.
AVX2 = ("-mavx2", "-mfma", "-mbmi2")
AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
INSTRUCTIONS = {"AVX2": AVX2, "AVX512": (*AVX512, "-mprefer-vector-width=512")}
SWITCH = "ACATOOL_CPU_KERNEL"
ADVICE = (
    "It needs g++ or clang++ with OpenMP, as `c++` or named by CXX. Microsoft's compiler will not "
    "do, so on Windows use WSL."
)
MAX_MESSAGE = 600  # characters of the compiler's output that a user is shown


def compiler_program() -> list[str]:
    """Return the compiler that CXX names, with any arguments, or else `c++`."""
    named = os.environ.get("CXX") or "c++"
    return [named] if shutil.which(named) else split_command(named)


def compile_command(dtype: torch.dtype, capability: str) -> list[str]:
    """Return the command that builds the kernel for a type and an instruction set."""
    openmp = APPLE_OPENMP if sys.platform == "darwin" else ("-fopenmp",)
    instructions = INSTRUCTIONS.get(capability, ())
    return [*compiler_program(), *FLAGS, *openmp, *instructions, f"-Dreal={C_TYPES[dtype]}"]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def build(dtype: torch.dtype, capability: str) -> ctypes.CDLL:
    """Load the kernel from the cache, or compile it. A failure raises the compiler's output."""
    command = compile_command(dtype, capability)
    ingredients = [repr((command, capability)).encode(), *map(Path.read_bytes, SOURCES)]
    stem = f"kernel-{_digest(b''.join(ingredients))}"
    # A library's name ends in the digest of its bytes, since loading a damaged one is a bus error.
    for library in cache_folder().glob(f"{stem}-*.so"):
        if library.stem == f"{stem}-{_digest(library.read_bytes())}":
            return ctypes.CDLL(str(library))
    folder = writable_cache()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other ranks may be building too
        draft = Path(scratch, f"{stem}.so")
        result = subprocess.run([*command, SOURCES[0], "-o", draft], capture_output=True)
        if result.returncode:
            output = result.stderr.decode(errors="replace").strip()
            raise RuntimeError(output or f"{command[0]} ended with status {result.returncode}")
        library = draft.replace(folder / f"{stem}-{_digest(draft.read_bytes())}.so")
    return ctypes.CDLL(str(library))


@cache
def kernels_for(dtype: torch.dtype) -> ctypes.CDLL | None:
    """Return the library, or None if it is switched off or cannot be built."""
    if dtype not in C_TYPES or os.environ.get(SWITCH) == "0":
        return None
    try:
        return build(dtype, torch.backends.cpu.get_cpu_capability())
    except (OSError, RuntimeError, ValueError) as error:
        say(
            "The fast CPU kernel could not be built, so this takes several times as long. "
            f"{ADVICE} {SWITCH}=0 silences this.\n"
            f"{str(error)[:MAX_MESSAGE]}"
        )
        return None
