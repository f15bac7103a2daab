"""NAS-Bench-201's network, edge by edge from torch's own layers."""

import torch
from torch import nn

BEST = (
    "|nor_conv_3x3~0|+|nor_conv_3x3~0|nor_conv_3x3~1|"
    "+|skip_connect~0|nor_conv_3x3~1|nor_conv_1x1~2|"
)
RESIDUAL = "|nor_conv_3x3~0|+|none~0|nor_conv_3x3~1|+|skip_connect~0|none~1|skip_connect~2|"
OF_EVERY_KIND = "|avg_pool_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|none~1|nor_conv_3x3~2|"
NAMES = ["none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3"]
EDGES = [(0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]


def string(ops):
    return "|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|".format(*ops)


def convolution(inputs, outputs, side, stride=1, affine=True):
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(outputs, affine=affine))


class Zero(nn.Module):
    def forward(self, x):
        return 0 * x


def operation(name, width, affine):
    if name.startswith("nor_conv"):
        return convolution(width, width, int(name[-1]), affine=affine)
    pool = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
    return {"none": Zero(), "skip_connect": nn.Identity(), "avg_pool_3x3": pool}[name]


class Cell(nn.Module):
    """Each edge has a list of operations: one in a trained net, and all five in a super-net."""

    def __init__(self, choices, width):
        super().__init__()
        self.edges = nn.ModuleList(
            nn.ModuleList(operation(name, width, len(names) == 1) for name in names)
            for names in choices
        )

    def forward(self, x, mix):
        states = [x, 0, 0, 0]
        for (source, node), ops, row in zip(EDGES, self.edges, mix, strict=True):
            terms = (weight * op(states[source]) for weight, op in zip(row, ops, strict=True))
            states[node] = states[node] + sum(terms)
        return states[3]


class Reduction(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = convolution(width, 2 * width, 3, stride=2)
        self.second = convolution(2 * width, 2 * width, 3)
        self.shortcut = nn.Conv2d(width, 2 * width, 1, bias=False)

    def forward(self, x):
        return self.second(self.first(x)) + self.shortcut(nn.functional.avg_pool2d(x, 2))


class Net(nn.Module):
    def __init__(self, choices, width, per_stage):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width))
        self.cells = nn.ModuleList()
        for stage in range(3):
            if stage:
                self.cells.append(Reduction(width))
                width *= 2
            self.cells.extend(Cell(choices, width) for _ in range(per_stage))
        self.norm, self.linear = nn.BatchNorm2d(width), nn.Linear(width, 10)

    def forward(self, x, mixes=None):
        """There is a mix for each cell."""
        x, left = self.stem(x), iter(torch.ones(99, 6, 1) if mixes is None else mixes)
        for cell in self.cells:
            x = cell(x, next(left)) if isinstance(cell, Cell) else cell(x)
        return self.linear(self.norm(x).relu().mean((2, 3)))
