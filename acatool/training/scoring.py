"""How well a classifier does on a split."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool import ranks
from acatool.console import progress
from acatool.data.splits import Images
from acatool.training.devices import full_precision

Classify = Callable[[Tensor], Tensor]  # pixels on the CPU to logits on the CPU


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
        with full_precision():
            logits: Tensor = net(pixels.to(device))
        return logits.cpu()

    return classify


def score(classify: Classify, split: Images, *, shared: bool = False) -> Score:
    """If `shared`, every rank must call this, and each image is counted by exactly one."""
    own = split.select(slice(ranks.own(), None, ranks.count())) if shared else split
    sums = torch.zeros(3, dtype=torch.float64)
    with progress("test", len(own)) as advance:
        for pixels, labels in own.chunks():
            logits = classify(pixels)
            right = (logits.argmax(1) == labels).sum()
            sums += torch.tensor(
                [right, F.cross_entropy(logits, labels, reduction="sum"), len(labels)]
            )
            advance(len(labels))
    right_in_all, loss, images = (ranks.total([sums])[0] if shared else sums).tolist()
    return Score(right_in_all / images, loss / images, int(images))
