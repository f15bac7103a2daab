"""A genotype's ONNX file beside the file that torch's exporter makes of the plain net."""

import tempfile
import warnings
from pathlib import Path
from statistics import median

import torch

import acatool
from acatool.plan.shape import make_shape
from benchmarks.contestants import OURS, PLAIN
from benchmarks.turns import Row, arithmetic_limit, speed_ups
from tests import plain

TURN_SECONDS = 1


def time_files(genotype: str, device: str, turns: int) -> list[Row]:
    """With 20 cells of 36 channels, one image, and on a CPU one thread."""
    shape = make_shape()
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "plain.onnx"), Path(folder, "fast.onnx")
        net, example = plain.target(shape, acatool.load(genotype)), torch.zeros(1, *shape.input)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(net.eval(), (example,), files[0], dynamo=False)
        acatool.export(genotype, files[1])
        place = "cpu" if device == "cpu" else "auto"
        timed = acatool.bench(
            *files * turns, batch_sizes=[1], device=place, threads=1, seconds=TURN_SECONDS
        ).results
    times = {
        name: [each.median_ms for each in timed[first::2]]
        for first, name in enumerate((PLAIN, OURS))
    }
    title = f"ONNX on {timed[0].provider.removesuffix('ExecutionProvider')}"
    torch.set_num_threads(1)
    least_ms = acatool.inspect(genotype).macs / arithmetic_limit(device)
    return [
        Row(title, 1, name, own, speed_ups(times, name), share_of_limit=least_ms / median(own))
        for name, own in times.items()
    ]
