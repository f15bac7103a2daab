"""The networks written the obvious way: one edge and one layer at a time, in NCHW.

The tests hold the fast paths equal to these, and the benchmarks time them as the baseline.
"""

import math
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import nn

from acatool.nets.cells.custom import OWN_OPERATIONS


class Halve(nn.Module):
    def __init__(self, inputs, outputs, affine):
        super().__init__()
        widths = [n for n in (math.ceil(outputs / 2), outputs // 2) if n]
        self.convs = nn.ModuleList(nn.Conv2d(inputs, n, 1, 2, bias=False) for n in widths)
        self.norm = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, x):
        x = x.relu()
        shifted = x[..., 1:, 1:]
        if x.shape[2] % 2 or x.shape[3] % 2:
            shifted = F.pad(shifted, (0, 1, 0, 1))
        parts = [conv(each) for conv, each in zip(self.convs, (x, shifted), strict=False)]
        return self.norm(torch.cat(parts, 1))


class Blank(nn.Module):
    """`none`; and `noise`, with ones in its place so that two nets can be compared."""

    def __init__(self, stride, value):
        super().__init__()
        self.stride, self.value = stride, value

    def forward(self, x):
        return torch.full_like(x[..., :: self.stride, :: self.stride], self.value)


def operation(name, width, stride, affine):
    def norm():
        return nn.BatchNorm2d(width, affine=affine)

    def separable(stride, dilation):
        size = int(name[-1])
        pad = dilation * (size // 2)
        depthwise = nn.Conv2d(width, width, size, stride, pad, dilation, width, bias=False)
        return [nn.ReLU(), depthwise, nn.Conv2d(width, width, 1, bias=False), norm()]

    if name in ("none", "noise"):
        return Blank(stride, float(name == "noise"))
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else Halve(width, width, affine)
    if name.startswith("sep"):
        return nn.Sequential(*separable(stride, 1), *separable(1, 1))
    if name.startswith("dil"):
        return nn.Sequential(*separable(stride, 2))
    if name in ("conv_1x1", "conv_3x3"):
        size = int(name[-1])
        conv = nn.Conv2d(width, width, size, stride, size // 2, bias=False)
        return nn.Sequential(nn.ReLU(), conv, norm())
    if name in ("conv_7x1_1x7", "conv_3x1_1x3"):
        size = int(name[-1])
        row = nn.Conv2d(width, width, (1, size), (1, stride), (0, size // 2), bias=False)
        column = nn.Conv2d(width, width, (size, 1), (stride, 1), (size // 2, 0), bias=False)
        return nn.Sequential(nn.ReLU(), row, column, norm())
    if name == "inverted_bottleneck":
        wide = 4 * width
        expand = nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide, affine=affine)
        depthwise = nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False)
        project = nn.Conv2d(wide, width, 1, bias=False), norm()
        return nn.Sequential(nn.ReLU(), *expand, nn.ReLU(), depthwise, *project)
    if name in OWN_OPERATIONS:
        return OWN_OPERATIONS[name].make(width, stride)
    pool = nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    pool = nn.MaxPool2d(3, stride, 1) if name == "max_pool_3x3" else pool
    return pool if affine else nn.Sequential(pool, norm())


def adapters(widths, width, follows_reduction, affine):
    def project(inputs):
        conv = nn.Conv2d(inputs, width, 1, bias=False)
        return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(width, affine=affine))

    older = Halve(widths[0], width, affine) if follows_reduction else project(widths[0])
    return nn.ModuleList([older, project(widths[1])])


class Net(nn.Module):
    def __init__(self, shape, stem_width, make_cell):
        super().__init__()

        def conv(inputs, outputs, stride):
            return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)

        colours, half, reduced = shape.input.channels, stem_width // 2, shape.layout == "imagenet"
        stems = [conv(colours, stem_width, 1), ()]
        if reduced:
            first = (*conv(colours, half, 2), nn.ReLU(), *conv(half, stem_width, 2))
            stems = [first, (nn.ReLU(), *conv(stem_width, stem_width, 2))]
        self.stems = nn.ModuleList(nn.Sequential(*layers) for layers in stems)
        self.cells, widths, width = nn.ModuleList(), (stem_width, stem_width), shape.channels
        for index in range(shape.cells):
            reduces = index in (shape.cells // 3, 2 * shape.cells // 3)
            width *= 1 + reduces
            self.cells.append(make_cell(widths, width, reduces, reduced))
            widths, reduced = (widths[1], self.cells[-1].joined * width), reduces
        self.head = nn.Linear(widths[1], shape.classes)

    def forward(self, images, *mix):
        older = self.stems[0](images)
        newer = self.stems[1](older)
        for cell in self.cells:
            older, newer = newer, cell(older, newer, *mix)
        return self.head(F.adaptive_avg_pool2d(newer, 1).flatten(1))


class MixedEdge(nn.Module):
    def __init__(self, names, width, stride, settings):
        super().__init__()
        self.names, self.stride, self.settings = names, stride, settings
        self.part = width // settings.partial
        self.ops = nn.ModuleDict({op: operation(op, self.part, stride, False) for op in names})
        if settings.auxiliary_skip:
            self.ops["auxiliary_skip"] = operation("skip_connect", self.part, stride, False)

    def forward(self, x, strengths, auxiliary):
        searched, bypass = x[:, : self.part], x[:, self.part :]
        y = sum(p * self.ops[op](searched) for p, op in zip(strengths, self.names, strict=True))
        if self.settings.auxiliary_skip:
            y = y + auxiliary * self.ops["auxiliary_skip"](searched)
        if self.settings.partial == 1:
            return y
        y = torch.cat(
            [y, F.max_pool2d(bypass, 2, ceil_mode=True) if self.stride > 1 else bypass], 1
        )
        if self.settings.shuffle:
            y = y.unflatten(1, (self.settings.partial, -1)).transpose(1, 2).flatten(1, 2)
        return y


class SearchCell(nn.Module):
    def __init__(self, space, settings, widths, width, reduces, follows_reduction):
        super().__init__()
        self.reduces, self.nodes, self.joined = reduces, space.nodes, space.outputs
        self.inputs = adapters(widths, width, follows_reduction, False)
        sources = [source for state in range(2, 2 + space.nodes) for source in range(state)]
        self.edges = nn.ModuleList(
            MixedEdge(names, width, 2 if reduces and source < 2 else 1, settings)
            for names, source in zip(
                space.reduce if reduces else space.normal, sources, strict=True
            )
        )

    def forward(self, older, newer, alpha, beta, auxiliary):
        states, first = [self.inputs[0](older), self.inputs[1](newer)], 0
        strengths = alpha[int(self.reduces)].softmax(-1)
        for _ in range(self.nodes):
            own = range(first, first := first + len(states))
            parts = [
                self.edges[edge](x, strengths[edge], auxiliary)
                for edge, x in zip(own, states, strict=True)
            ]
            if beta is not None:
                parts = map(torch.mul, beta[int(self.reduces), own].softmax(0), parts)
            states.append(sum(parts))
        return torch.cat(states[-self.joined :], 1)


def supernet(shape, space, settings):
    """Called with images, α, β or None, and the auxiliary skip's weight."""
    return Net(shape, 3 * shape.channels, lambda *place: SearchCell(space, settings, *place))


def supernet_pairs(fast, plain):
    """Each weight of the fast super-net, with the plain weights that it holds side by side."""

    def pair(ours, *theirs):
        for weight, *parts in zip(*(each.parameters() for each in (ours, *theirs)), strict=True):
            yield weight, parts

    yield from pair(fast.stems, plain.stems)
    yield from pair(fast.head, plain.head)
    for ours, theirs in zip(fast.cells, plain.cells, strict=True):
        yield from pair(ours.inputs, theirs.inputs)
        for mixed_op in (each for leaving in ours.mixed_ops for each in leaving.children()):
            for name, op in mixed_op.ops.items():
                twins = [theirs.edges[row].ops[name] for row in mixed_op.rows]
                if op.is_custom:  # its copies stay modules of their own
                    yield from pair(op, nn.ModuleList(twins))
                else:
                    yield from pair(op, *twins)


class TargetEdge(nn.Module):
    def __init__(self, edge, given, width, reduces):
        super().__init__()
        self.source, self.given = edge.source, given
        stride, rest = 2 if reduces and edge.source < 2 else 1, width - given
        self.op = operation(edge.op, given, stride, True)
        self.refill = operation("skip_connect", rest, stride, True) if rest else None

    def forward(self, x, drop_path):
        keep = None
        if drop_path:
            kept = torch.rand(len(x), 1, 1, 1, device=x.device) >= drop_path
            keep = (kept / (1 - drop_path)).to(x.dtype)

        def through(op, part):
            return op(part) if keep is None or isinstance(op, nn.Identity) else op(part) * keep

        if self.refill is None:
            return through(self.op, x)
        given, rest = x[:, : self.given], x[:, self.given :]
        return torch.cat([through(self.op, given), through(self.refill, rest)], 1)


class TargetCell(nn.Module):
    def __init__(self, genotype, widths, width, reduces, follows_reduction):
        super().__init__()

        def given(edge, node):
            if genotype.allocation != "adaptive":
                return width - int(genotype.allocation.partition(":")[2] or 0)
            strongest = max(each.strength for each in node)
            return math.ceil(width * Fraction(str(edge.strength)) / Fraction(str(strongest)))

        cell = genotype.reduce if reduces else genotype.normal
        self.concat, self.joined = cell.concat, len(cell.concat)
        self.inputs = adapters(widths, width, follows_reduction, True)
        self.nodes = nn.ModuleList(
            nn.ModuleList(TargetEdge(edge, given(edge, node), width, reduces) for edge in node)
            for node in cell.nodes
        )

    def forward(self, older, newer, drop_path=0):
        states = [self.inputs[0](older), self.inputs[1](newer)]
        for node in self.nodes:
            first, *others = (edge(states[edge.source], drop_path) for edge in node)
            states.append(sum(others, first))
        return torch.cat([states[state] for state in self.concat], 1)


def target(shape, genotype):
    """Its parameters and running statistics come in the same order as the fast net's."""
    stem_width = shape.channels * (3 if shape.layout == "cifar" else 1)
    return Net(shape, stem_width, lambda *place: TargetCell(genotype, *place))


def target_pairs(fast, plain):
    return [(a, [b]) for a, b in zip(fast.parameters(), plain.parameters(), strict=True)]
