"""Fine-tune a whole pretrained net in plain torch, then give `acatool run` its time and latency."""

import argparse
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

from acatool.config.budget import NO_BUDGET
from acatool.data.preprocessing import Preprocessing
from acatool.data.sources import open_images
from acatool.data.splits import Data, split
from acatool.deploy.latency import Stopwatch
from benchmarks.equal_time import ours, show

BATCH_SIZE, MOST_EPOCHS, WARM_UP = 32, 60, 0.2  # the last is a share of the training
RATES = {"body": 1e-3, "head": 3e-3}


def plain_net(name: str, classes: int) -> nn.Sequential:
    """The model's features, averaged and standardised, under a linear layer that starts at 0."""
    model = timm.create_model(name, pretrained=True)
    about, width = model.pretrained_cfg, model.num_features
    model.forward = model.forward_features
    linear = nn.Linear(width, classes)
    nn.init.zeros_(linear.weight)
    net = nn.Sequential()
    net.add_module("normalise", v2.Normalize(about["mean"], about["std"]))
    net.add_module("body", model)
    pool = nn.AdaptiveAvgPool2d(1)
    net.add_module("head", nn.Sequential(pool, nn.Flatten(), nn.BatchNorm1d(width), linear))
    return net.to(memory_format=torch.channels_last)


def plain_step(net: nn.Sequential, sides: Sequence[int]) -> Callable[[Tensor, Tensor, float], None]:
    """A step of AdamW on N×C×H×W bytes. Its third argument is the share of the training done."""
    groups = [{"params": net.get_submodule(part).parameters()} for part in RATES]
    optimiser = torch.optim.AdamW(groups, fused=True)
    crop = v2.RandomResizedCrop(sides, scale=(0.5, 1), ratio=(0.8, 1.25))
    augment = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def step(images: Tensor, labels: Tensor, done: float) -> None:
        pixels = torch.stack([augment(each) for each in images]) / 255
        decay = (1 + math.cos(math.pi * done)) / 2
        optimiser.param_groups[0]["lr"] = RATES["body"] * decay * min(done / WARM_UP, 1)
        optimiser.param_groups[1]["lr"] = RATES["head"] * decay
        optimiser.zero_grad()
        logits = net(pixels.contiguous(memory_format=torch.channels_last))
        F.cross_entropy(logits, labels, label_smoothing=0.1).backward()
        optimiser.step()

    return step


def fine_tune(net: nn.Sequential, data: Data, seconds: float) -> None:
    """Train on a cosine schedule that ends with the time, or after `MOST_EPOCHS`."""
    images, step = data.train, plain_step(net, data.train.size[1:])
    started, seen, done = time.perf_counter(), 0, 0.0
    while done < 1:
        batch = torch.randperm(len(images))[:BATCH_SIZE]
        (stored,) = images.fetch([batch])
        step(stored.permute(0, 3, 1, 2), images.labels[batch], done)
        seen += len(batch)
        done = max((time.perf_counter() - started) / seconds, seen / len(images) / MOST_EPOCHS)


def plain(options: argparse.Namespace, seed: int, folder: Path) -> dict[str, float]:
    """Its seconds are those of its training alone, and acatool's those of the whole command."""
    reading = Preprocessing(sides=(options.image_size, options.image_size), channels=3)
    data = split(open_images({"data": options.data}, reading))
    torch.manual_seed(seed)
    net = plain_net(options.model, len(data.classes))
    fine_tune(net, data, options.seconds)
    net.eval()
    with torch.no_grad():
        chunks = data.open_test().images.chunks()
        right = torch.cat([net(pixels).argmax(1) == labels for pixels, labels in chunks])
    file = folder / "plain.onnx"
    with warnings.catch_warnings(action="ignore"):  # of the older exporter, which needs no extra
        torch.onnx.export(net[1:], (torch.zeros(1, *data.train.size),), file, dynamo=False)
    latency = Stopwatch(file.read_bytes(), data.train.size, NO_BUDGET, "cpu").latency()
    accuracy = right.double().mean().item()
    return {"test_accuracy": accuracy, "seconds": options.seconds, "latency_ms": latency.quiet}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("--data", required=True, help="as acatool takes it")
    parser.add_argument("--model", default="mobilenetv3_small_100.lamb_in1k")
    parser.add_argument("--image-size", type=int, default=160, help="of the plain net")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--backbone", default="auto", help="of acatool")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    parser.set_defaults(limit=None)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for seed in options.seeds:
            given = plain(options, seed, folder)
            show("plain", seed, given)
            show("acatool", seed, ours(options, seed, given, folder / f"seed-{seed}"))


if __name__ == "__main__":
    main()
