"""A trained net's prediction: the mean softmax of its architectures, or that of a chosen one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from acatool.errors import UserError, require_whole
from acatool.files import PathLike
from acatool.stochastic.network import Choice, StochasticNet
from acatool.stochastic.wiring import MAX_ARCHITECTURES, as_index, named_wiring, require_index

PASSES = 100
Architecture = int | PathLike  # an index from 0, seed:N, residual, or a wiring's JSON file


def pooled(members: Tensor) -> Tensor:
    """From N×T×K logits to the logarithm of their mean softmax, which cannot underflow."""
    return members.log_softmax(2).logsumexp(1) - math.log(members.shape[1])


class Ensemble(nn.Module):
    """Takes pixels in [0, 1]. Its logits are the logarithms of the mean probabilities."""

    def __init__(self, net: StochasticNet, choices: Sequence[Choice], drops: bool = False) -> None:
        super().__init__()
        self.net, self.choices, self.drops = net, choices, drops

    @property
    def exact(self) -> bool:
        """Whether this is the mean over all that the net was trained as, and not over a sample."""
        known = all(choice.index is not None for choice in self.choices)
        return known and len(self.choices) == len(self.net.links) and not self.net.family.dropout

    def members(self, images: Tensor) -> Tensor:
        """N×T×K logits."""
        choices = (choice.to(images.device) for choice in self.choices)
        return torch.stack([self.net(images, choice, drops=self.drops) for choice in choices], 1)

    def forward(self, images: Tensor) -> Tensor:
        return pooled(self.members(images))


def choice_of(net: StochasticNet, architecture: Architecture) -> Choice:
    if (index := as_index(architecture)) is None:
        wiring = named_wiring(architecture, net.shape.cells)
        if wiring.nodes != net.shape.cells:
            raise UserError(f"that wiring has {wiring.nodes} nodes, and the net {net.shape.cells}.")
        links = torch.from_numpy(wiring.links)[None].to(net.links.device)
        if not len(same := (net.links == links).flatten(1).all(1).nonzero()):
            if not net.family.runs_unseen:
                raise UserError(
                    f"this net was not trained with {wiring.name}, and it has learned edge weights "
                    f"or batch norms only for its own {len(net.links):,} architectures. "
                    "Choose one of them, or train --variant nsa-i."
                )
            return Choice(links)
        index = int(same[0])
    require_index(index, len(net.links))
    return net.choose(torch.tensor([index], device=net.links.device))


def ensemble_of(
    net: StochasticNet, architecture: Architecture | None = None, passes: int | None = None
) -> Ensemble:
    """The set is itself a random sample, so its first architectures are as good as any."""
    if architecture is not None:
        if passes is not None:
            raise UserError("--passes sizes the ensemble, so it does not go with --architecture.")
        return Ensemble(net, [choice_of(net, architecture)])
    require_whole("--passes", passes := PASSES if passes is None else passes, 1, MAX_ARCHITECTURES)
    count, drops = len(net.links), net.family.dropout > 0
    indices = range(passes if drops else min(passes, count))
    return Ensemble(net, [choice_of(net, index % count) for index in indices], drops)
