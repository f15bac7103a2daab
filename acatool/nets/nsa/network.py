"""The network whose wiring is an input: three stages of nodes, each fed by a weighted sum."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.errors import UserError, require_whole
from acatool.genotype.spaces import NSA_STAGES
from acatool.genotype.wiring import MAX_ARCHITECTURES, MAX_NODES, residual_links, seeded_links
from acatool.kernels.eager import channels_last
from acatool.nets.cells.relu_conv_bn import make_block
from acatool.nets.classifier import Normalising, require_buildable
from acatool.plan.shape import Shape
from acatool.plan.skeleton import auxiliary_head

MAX_CONDITIONAL_PARAMETERS = 2**28
STEMS = {"cifar": (3, 1), "imagenet": (7, 4)}  # kernel and stride


@dataclass(frozen=True)
class Family:
    """The number of a net's architectures, and which weights each has to itself."""

    architectures: int
    per_example: bool
    learned_edges: bool
    conditional_norm: bool
    residual: bool
    dropout: float

    @property
    def runs_unseen(self) -> bool:
        """Whether the net can run a wiring that it was not trained with."""
        return not (self.learned_edges or self.conditional_norm)


@dataclass(frozen=True)
class Choice:
    """An architecture for each of N images, or with N = 1 for all."""

    links: Tensor  # N×3×side×side
    index: Tensor | None = None  # N, unless the net was not trained with them

    def to(self, device: torch.device) -> "Choice":
        """Return the choice on that device."""
        return Choice(self.links.to(device), None if self.index is None else self.index.to(device))


class ConvBN(nn.Module):
    """Convolution, dropout and batch norm. The statistics are shared by all architectures."""

    def __init__(self, conv: nn.Conv2d, family: Family, dropout: float = 0) -> None:
        super().__init__()
        self.conv, self.dropout = conv, dropout
        self.norm = nn.BatchNorm2d(conv.out_channels, affine=not family.conditional_norm)
        if family.conditional_norm:
            self.scale = nn.Parameter(torch.ones(family.architectures, conv.out_channels))
            self.shift = nn.Parameter(torch.zeros_like(self.scale))

    def forward(self, x: Tensor, index: Tensor | None, drops: bool = False) -> Tensor:
        y: Tensor = self.norm(F.dropout(channels_last(self.conv(x)), self.dropout, drops))
        if self.norm.affine:
            return y
        assert index is not None
        scale = F.embedding(index, self.scale)[..., None, None]
        shift = F.embedding(index, self.shift)[..., None, None]
        return channels_last(torch.addcmul(shift, y, scale).to(y.dtype))


def _weighted_sum(tensors: list[Tensor], weights: Tensor) -> Tensor:
    """Return the sum of the tensors so far, with a weight for each of them and each image."""
    total = torch.zeros_like(tensors[0])
    for tensor, weight in zip(tensors, weights, strict=False):
        total = torch.addcmul(total, tensor, weight.view(-1, 1, 1, 1))
    return total


class WiredStage(nn.Module):
    """An entry convolution, and nodes that each read a weighted sum of the earlier ones."""

    def __init__(self, entry: nn.Conv2d, nodes: int, family: Family) -> None:
        super().__init__()
        width, side = entry.out_channels, nodes + 1
        self.entry = ConvBN(entry, family)
        self.nodes = nn.ModuleList(
            ConvBN(nn.Conv2d(width, width, 3, padding=1, bias=False), family, family.dropout)
            for _ in range(nodes)
        )
        learned = family.learned_edges
        self.gates = nn.Parameter(torch.ones(family.architectures, side**2)) if learned else None

    def edge_weights(self, links: Tensor, index: Tensor | None) -> Tensor:
        """Return each sum's weights: those of a mean, times any learned gates."""
        present = links.to(self.entry.conv.weight.dtype)
        weights = present / present.sum(-1, keepdim=True)
        if self.gates is None:
            return weights
        assert index is not None
        return weights * F.embedding(index, self.gates).view_as(weights).sigmoid()

    def forward(self, first: Tensor, links: Tensor, index: Tensor | None, drops: bool) -> Tensor:
        weights = self.edge_weights(links, index).to(first.dtype)
        *of_nodes, of_output = weights.movedim(0, -1)  # sums × tensors × images
        tensors = [first]
        for node, own in zip(self.nodes, of_nodes, strict=True):
            tensors.append(node(F.relu(_weighted_sum(tensors, own)), index, drops))
        return _weighted_sum(tensors, of_output)


def _require_buildable(shape: Shape, family: Family) -> None:
    require_whole("nodes", shape.cells, 1, MAX_NODES)
    require_whole("architectures", family.architectures, 1, MAX_ARCHITECTURES)
    each = 2 * (shape.cells + 1) * shape.channels * (2**NSA_STAGES - 1)
    if family.conditional_norm and each * family.architectures > MAX_CONDITIONAL_PARAMETERS:
        raise UserError(
            f"each architecture has {each:,} batch-norm parameters of its own, so at most "
            f"{MAX_CONDITIONAL_PARAMETERS // each:,} fit. Take fewer, or --variant nsa-i."
        )
    widths = [shape.channels << stage for stage in range(NSA_STAGES)]
    require_buildable(sum(shape.cells * 3 * 3 * width**2 for width in widths))  # the nodes alone


class StochasticNet(Normalising):
    """One set of weights under many wirings. `shape.cells` counts the nodes of a stage."""

    links: Tensor

    def __init__(self, shape: Shape, family: Family, *, auxiliary: bool = False) -> None:
        super().__init__(shape.input.channels)
        _require_buildable(shape, family)
        self.shape, self.family = shape, family
        nodes = shape.cells
        seeds = range(1, family.architectures + 1)
        links = residual_links(nodes) if family.residual else seeded_links(seeds, nodes)
        self.register_buffer("links", torch.from_numpy(links), persistent=False)

        kernel, stride = STEMS[shape.layout]
        widths = [shape.channels << stage for stage in range(NSA_STAGES)]
        stem = nn.Conv2d(shape.input.channels, widths[0], kernel, stride, kernel // 2, bias=False)
        entries = [stem] + [nn.Conv2d(width // 2, width, 1, bias=False) for width in widths[1:]]
        self.body = nn.ModuleList(WiredStage(entry, nodes, family) for entry in entries)
        self.classifier = nn.Linear(widths[-1], shape.classes)
        last = shape.input.strided((4 * stride, 4 * stride)).with_channels(widths[-1])
        self.auxiliary = (
            make_block(auxiliary_head(last, shape.classes).layers) if auxiliary else None
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        self.to(memory_format=torch.channels_last)

    @property
    def stages(self) -> list[WiredStage]:
        """The three stages, in order."""
        return cast(list[WiredStage], list(self.body))

    def parameter_count(self) -> int:
        """Count the parameters, without the auxiliary head."""
        own = (each for name, each in self.named_parameters() if not name.startswith("auxiliary."))
        return sum(parameter.numel() for parameter in own)

    def choose(self, index: Tensor) -> Choice:
        """Return the architectures with these indices."""
        return Choice(self.links[index], index)

    def draw(self, count: int) -> Tensor:
        """Draw the indices of `count` random architectures."""
        return torch.randint(len(self.links), (count,), device=self.links.device)

    def heads(self, images: Tensor, choice: Choice, *, drops: bool = False) -> list[Tensor]:
        """Return the logits, followed in training mode by those of any auxiliary head."""
        x = self.normalised(images)
        for number, stage in enumerate(self.stages):
            if number:  # pooling commutes with the 1×1 convolution, and first leaves it less to do
                x = F.avg_pool2d(F.relu(x), 2, ceil_mode=True, count_include_pad=False)
            first = stage.entry(x, choice.index)
            x = stage(first, choice.links[:, number], choice.index, drops or self.training)
        logits = self.classifier(F.relu(x).mean((2, 3)))
        return [logits, self.auxiliary(first)] if self.auxiliary and self.training else [logits]

    def forward(self, images: Tensor, choice: Choice, *, drops: bool = False) -> Tensor:
        return self.heads(images, choice, drops=drops)[0]
