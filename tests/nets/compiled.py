"""Compile the GPU back end's kernels without a GPU, at the shapes of real runs."""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from acatool.kernels import gpu, triton_kernels
from acatool.kernels.geometry import Geometry

# inputs, copies, outputs, window, and x's type
SHAPES = [
    (4, 4, 16, 5, torch.bfloat16),  # ACA's stacked edges
    (64, 4, 256, 3, torch.float32),  # DARTS's widest
    (144, 1, 144, 5, torch.bfloat16),  # the last stage of 20 cells
    (576, 1, 144, 0, torch.float16),  # a cell's input there
]


def spilled_bytes(cubin):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(int(re.search(f"{kind}:(\\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))


def compiling(name, spills):
    """In a kernel's place."""
    kernel = getattr(triton_kernels, name)

    class Compiling:
        def __getitem__(self, grid):
            def compile(**arguments):
                cubin = kernel.warmup(**arguments, grid=grid).asm["cubin"]
                spills.append((name, arguments["s"], spilled_bytes(cubin)))

            return compile

    return Compiling()


def both_passes(inputs, copies, outputs, side, dtype):
    x = torch.empty(8, inputs, 8, 8, dtype=dtype, memory_format=torch.channels_last)
    depthwise = torch.empty(copies * inputs, 1, side, side) if side else None
    weights = depthwise, torch.empty(outputs, inputs, 1, 1), torch.empty(outputs)
    onto, keep = x.new_empty(8, outputs, 8, 8), x.new_empty(8, 1, 1, 1)
    geometry = list(Geometry(copies, copies))
    y, *kept = gpu.forward(x, *weights, torch.empty(outputs), onto, keep, geometry, 1e-5)
    gpu.backward(y, x, *weights, keep, *kept, geometry, 1e-5, [True] * 3)


def main():
    spills = []
    for name in ("convolve", "normalise", "sum_gradient", "convolve_backward", "gather_x_gradient"):
        setattr(triton_kernels, name, compiling(name, spills))
    for capability in (80, 90):
        gpu_stand_in = SimpleNamespace(
            get_current_device=lambda capability=capability: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(gpu_stand_in)
        for shape in SHAPES:
            both_passes(*shape)
    assert len(spills) == 2 * (5 * len(SHAPES) - 1)  # a pointwise block gathers nothing
    assert [each for each in spills if each[-1]] == [], spills
    print("no spills")


if __name__ == "__main__":
    main()
