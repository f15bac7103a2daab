"""What a user would do without acatool: a ResNet-9 in plain PyTorch, trained well with Muon."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (16, 32, 64, 128)
BATCH_SIZE, SMOOTHING, CLIP = 64, 0.1, 5
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 3e-4}
MUON = {"lr": 0.03, "momentum": 0.9, "weight_decay": 0.05}
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 4


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, *, halves: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel_size=3, padding=1, bias=False)
        self.norm, self.halves = nn.BatchNorm2d(outputs), halves

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return self.norm(F.max_pool2d(x, 2) if self.halves else x).relu()


class ResNet9(nn.Module):
    """Takes pixels in [0, 1]. The first and the last of its three stages have a residual block."""

    def __init__(self, mean: Tensor, std: Tensor, classes: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(mean), nn.Buffer(std)
        self.stem = Unit(len(mean), WIDTHS[0])
        self.stages = nn.ModuleList(Unit(each, 2 * each, halves=True) for each in WIDTHS[:-1])
        self.early, self.late = (
            nn.Sequential(Unit(each, each), Unit(each, each)) for each in WIDTHS[1::2]
        )
        self.classifier = nn.Linear(WIDTHS[-1], classes)

    def forward(self, pixels: Tensor) -> Tensor:
        first, second, third = self.stages
        x = first(self.stem((pixels - self.mean) / self.std))
        x = third(second(x + self.early(x)))
        x = x + self.late(x)
        return self.classifier(F.adaptive_avg_pool2d(x, 1).flatten(1))


class Muon(torch.optim.Optimizer):
    """torch's own takes only matrices, and iterates in bfloat16, which is slow on most CPUs."""

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        a, b, c = NEWTON_SCHULZ
        for weight in group["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            velocity.mul_(group["momentum"]).add_(weight.grad)
            x = weight.grad.add(velocity, alpha=group["momentum"]).flatten(1)
            x = F.normalize(x, dim=(0, 1))
            for _ in range(ITERATIONS):
                square = x @ x.T
                x = torch.addmm(x, torch.addmm(square, square, square, beta=b, alpha=c), x, beta=a)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(x.view(weight.shape), alpha=group["lr"])


def batches(pixels: Tensor, labels: Tensor, fill: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """One epoch, with flips and with shifts of up to an eighth of the height."""
    _, channels, height, width = pixels.shape
    reach = height // 8
    order = torch.randperm(len(pixels))
    for chosen in order[: len(order) - len(order) % BATCH_SIZE].view(-1, BATCH_SIZE):
        canvas = fill.expand(BATCH_SIZE, channels, height + 2 * reach, width + 2 * reach).clone()
        for place, image in zip(canvas, pixels[chosen], strict=True):
            top, left, flips = torch.randint(2 * (2 * reach + 1), (3,)).tolist()
            place.narrow(1, top // 2, height).narrow(2, left // 2, width).copy_(
                image.flip(2) if flips % 2 else image
            )
        middle = canvas.narrow(2, reach, height).narrow(3, reach, width)
        yield middle.contiguous(memory_format=torch.channels_last), labels[chosen]


def training(pixels: Tensor, labels: Tensor, epochs: int) -> tuple[ResNet9, Callable[[], None]]:
    """A net, and what trains it for an epoch. The rate rises for one, and falls as a cosine."""
    std, mean = torch.std_mean(pixels, (0, 2, 3))
    net = ResNet9(mean.view(-1, 1, 1), std.view(-1, 1, 1), int(labels.max()) + 1)
    net.to(memory_format=torch.channels_last)
    mixing = {
        each.conv.weight
        for each in net.modules()
        if isinstance(each, Unit) and each is not net.stem
    }
    optimisers = [
        Muon([each for each in net.parameters() if each in mixing], MUON),
        torch.optim.SGD(
            [each for each in net.parameters() if each not in mixing], fused=True, **SGD
        ),
    ]
    steps = len(pixels) // BATCH_SIZE

    def rate(step: int) -> float:
        return min(1, (step + 1) / steps) * math.cos(math.pi / 2 * step / (epochs * steps)) ** 2

    schedules = [torch.optim.lr_scheduler.LambdaLR(each, rate) for each in optimisers]

    def epoch() -> None:
        for images, targets in batches(pixels, labels, net.mean):
            net.zero_grad()
            F.cross_entropy(net(images), targets, label_smoothing=SMOOTHING).backward()
            nn.utils.clip_grad_norm_(net.parameters(), CLIP)
            for each in (*optimisers, *schedules):
                each.step()

    return net, epoch
