"""Train a plain ResNet on the CPU, then give `acatool run` its time and its latency."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

from acatool.config.budget import NO_BUDGET
from acatool.data.images import Images
from acatool.data.preprocessing import Preprocessing
from acatool.data.sources import open_images
from acatool.data.splits import limited, split
from acatool.deploy.latency import Stopwatch
from acatool.plan.shape import parse_image_size
from benchmarks.resnet import training


def as_tensors(images: Images) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cat([pixels for pixels, _ in images.chunks()]).contiguous(), images.labels


def plain(options: argparse.Namespace, seed: int, folder: Path) -> dict[str, float]:
    """Its seconds are those of its epochs alone, and acatool's are those of the whole command."""
    data = split(
        open_images(
            {"data": options.data},
            Preprocessing(sides=options.resnet_size and parse_image_size(options.resnet_size)),
        )
    )
    data = limited(data, options.limit, seed) if options.limit else data
    torch.manual_seed(seed)
    net, epoch = training(*as_tensors(data.train), options.epochs)
    started = time.perf_counter()
    for _ in range(options.epochs):
        epoch()
    seconds = time.perf_counter() - started
    net.eval()
    pixels, labels = as_tensors(data.open_test().images)
    with torch.no_grad():
        right = torch.cat([net(part) for part in pixels.split(256)]).argmax(1) == labels
    with warnings.catch_warnings(action="ignore"):  # of the older exporter, which needs no extra
        torch.onnx.export(net, (pixels[:1],), folder / "resnet.onnx", dynamo=False)
    stopwatch = Stopwatch((folder / "resnet.onnx").read_bytes(), data.train.size, NO_BUDGET, "cpu")
    return {
        "test_accuracy": right.double().mean().item(),
        "seconds": seconds,
        "latency_ms": stopwatch.latency().quiet,
    }


def ours(
    options: argparse.Namespace, seed: int, given: dict[str, float], folder: Path
) -> dict[str, float]:
    command = [sys.executable, "-m", "acatool", "run", "--data", options.data, "--device", "cpu"]
    command += [
        "--max-time",
        f"{given['seconds']:.0f}s",
        "--max-latency",
        f"{given['latency_ms']:.3f}ms",
    ]
    command += ["--limit", str(options.limit)] if options.limit else []
    command += ["--backbone", options.backbone]
    command += ["--seed", str(seed), "--out", str(folder / "run"), "--json"]
    ended = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if ended.returncode not in (0, 3):  # a missed limit shows in the figures
        sys.exit(ended.returncode)
    return json.loads(ended.stdout)


def show(name: str, seed: int, result: dict[str, float]) -> None:
    figures = (
        f"{result['test_accuracy']:.2%}, {result['seconds']:.0f} s, {result['latency_ms']:.3f} ms"
    )
    print(f"{name}, seed {seed}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.equal_time", description=__doc__)
    parser.add_argument("--data", required=True, help="as acatool takes it")
    parser.add_argument("--limit", type=int, help="of the training images")
    parser.add_argument("--epochs", type=int, default=40, help="of the ResNet")
    parser.add_argument("--resnet-size", help="the ResNet's image size; acatool chooses its own")
    parser.add_argument(
        "--seeds",
        type=int,
        nargs="+",
        default=[0, 1, 2],
        help="of acatool; the first is the ResNet's too",
    )
    parser.add_argument("--backbone", default="auto", help="none trains from scratch")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        given = plain(options, options.seeds[0], folder)
        show("ResNet-9", options.seeds[0], given)
        for seed in options.seeds:
            show("acatool", seed, ours(options, seed, given, folder / f"seed-{seed}"))


if __name__ == "__main__":
    main()
