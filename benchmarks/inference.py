"""A genotype's ONNX file beside the file that torch's exporter makes of the plain net."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

import acatool
from acatool.plan.shape import make_shape
from tests import plain

ROUNDS = 5  # the files take turns, so that a busy moment hits both


@dataclass(frozen=True)
class Inference:
    provider: str
    plain_milliseconds: float
    milliseconds: float
    flops: int


def time_files(genotype: str, device: str, seconds: float) -> Inference:
    shape = make_shape()
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "plain.onnx"), Path(folder, "fast.onnx")
        net, example = plain.target(shape, acatool.load(genotype)), torch.zeros(1, *shape.input)
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            torch.onnx.export(net.eval(), (example,), files[0], dynamo=False)
        macs = acatool.export(genotype, files[1]).macs
        place = "cpu" if device == "cpu" else "auto"
        turns = files * ROUNDS
        results = acatool.bench(*turns, batch_sizes=[1], device=place, seconds=seconds / ROUNDS)
    slow, fast = (median(each.median_ms for each in results.results[i::2]) for i in (0, 1))
    return Inference(results.results[0].provider, slow, fast, 2 * macs)
