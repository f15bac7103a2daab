"""How well a classifier does on a split."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.console import progress
from acatool.data.splits import Split

Classify = Callable[[Tensor], Tensor]  # pixels on the CPU to logits on the CPU
PIXELS_PER_BATCH = 128 * 32 * 32


@dataclass(frozen=True)
class Score:
    accuracy: float
    loss: float
    images: int


def torch_classifier(net: nn.Module, device: torch.device) -> Classify:
    """In float32 on any device, as the exported net will compute."""
    net.to(device).eval()

    @torch.no_grad()
    def classify(pixels: Tensor) -> Tensor:
        logits: Tensor = net(pixels.to(device))
        return logits.cpu()

    return classify


def score(classify: Classify, split: Split) -> Score:
    chunks = split.chunks(max(PIXELS_PER_BATCH // (split.size.height * split.size.width), 1))
    right, loss = 0, 0.0
    with progress("test", len(chunks)) as advance:
        for chunk in chunks:
            logits = classify(chunk.pixels())
            right += int((logits.argmax(1) == chunk.labels).sum())
            loss += float(F.cross_entropy(logits, chunk.labels, reduction="sum"))
            advance()
    return Score(right / len(split), loss / len(split), len(split))
