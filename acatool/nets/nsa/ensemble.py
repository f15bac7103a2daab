"""A trained net's prediction: the mean softmax of its architectures, or that of a chosen one."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from acatool.console import warn
from acatool.errors import UserError, require_whole
from acatool.files import PathLike
from acatool.genotype.stored import STOCHASTIC
from acatool.genotype.wiring import MAX_ARCHITECTURES, as_index, named_wiring, require_index
from acatool.nets.classifier import Classifier, Passes, pooled
from acatool.nets.nsa.network import Choice, Family, StochasticNet
from acatool.plan.layers import Cost, Size
from acatool.plan.shape import Shape, make_shape
from acatool.seeds import seeded

PASSES, MAX_EXPORTED_PASSES = 100, 500
ArchitectureName = int | PathLike  # an index from 0, seed:N, residual, or a wiring's JSON file


class Ensemble(Classifier):
    """A stochastic net under some architectures. Its logits are the log mean probabilities."""

    def __init__(self, net: StochasticNet, choices: Sequence[Choice], drops: bool = False) -> None:
        super().__init__()
        self.net, self.choices, self.drops = net, choices, drops

    @property
    def architecture(self) -> "StochasticArchitecture":
        return StochasticArchitecture(self.net.shape, self.net.family)

    def classifier(self) -> nn.Linear:
        return self.net.classifier

    def set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.net.set_normalisation(mean, std)

    @property
    def passes(self) -> Passes:
        known = all(choice.index is not None for choice in self.choices)
        complete = known and len(self.choices) == len(self.net.links)
        return Passes(len(self.choices), complete and not self.net.family.dropout)

    def cost(self) -> Cost:
        image = torch.zeros(1, *self.net.shape.input, device=self.net.links.device)
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            self.net(image, self.choices[0].to(image.device))
        macs = counter.get_total_flops() // 2
        return Cost(self.net.parameter_count(), macs * len(self.choices))

    def stored_part(self) -> StochasticNet:
        return self.net

    def exportable(self) -> "Ensemble":
        choices = self.choices
        if self.drops:
            warn(
                "a file cannot hold dropout's random passes, so it holds the net with dropout off."
            )
            choices = choices[: len(self.net.links)]
        require_whole("--passes, for a file,", len(choices), 1, MAX_EXPORTED_PASSES)
        return Ensemble(self.net, choices).eval()

    def members(self, images: Tensor) -> Tensor:
        choices = (choice.to(images.device) for choice in self.choices)
        return torch.stack([self.net(images, choice, drops=self.drops) for choice in choices], 1)

    def forward(self, images: Tensor) -> Tensor:
        return pooled(self.members(images))


def choice_of(net: StochasticNet, architecture: ArchitectureName) -> Choice:
    """Return the architecture of that name, and refuse one that the net cannot run."""
    if (index := as_index(architecture)) is None:
        wiring = named_wiring(architecture, net.shape.cells)
        if wiring.nodes != net.shape.cells:
            raise UserError(
                f"that wiring has {wiring.nodes} nodes, and the net {net.shape.cells}. "
                f"For this wiring, train with --nodes {wiring.nodes}."
            )
        links = torch.from_numpy(wiring.links)[None].to(net.links.device)
        same = (net.links == links).flatten(1).all(1).nonzero()
        if not len(same):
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
    net: StochasticNet, architecture: ArchitectureName | None = None, passes: int | None = None
) -> Ensemble:
    """Return the ensemble of the net's first `passes` architectures, or of the named one.

    The net's architectures are a random sample, so the first ones are as good as any.
    """
    if architecture is not None:
        if passes is not None:
            raise UserError("--passes sizes the ensemble, so it does not go with --architecture.")
        return Ensemble(net, [choice_of(net, architecture)])
    passes = PASSES if passes is None else passes
    require_whole("--passes", passes, 1, MAX_ARCHITECTURES)
    count, drops = len(net.links), net.family.dropout > 0
    indices = range(passes if drops else min(passes, count))
    return Ensemble(net, [choice_of(net, index % count) for index in indices], drops)


@dataclass(frozen=True)
class StochasticArchitecture:
    """A stochastic net's shape and family. It is built as the default ensemble."""

    shape: Shape
    family: Family
    kind = STOCHASTIC

    @property
    def input(self) -> Size:
        return self.shape.input

    @property
    def classes(self) -> int:
        return self.shape.classes

    @property
    def cost(self) -> Cost:
        with seeded(torch.device("cpu"), 0):  # so that counting draws no random numbers
            return self.build().eval().cost()

    def build(self, *, auxiliary: bool = False) -> Ensemble:
        return ensemble_of(StochasticNet(self.shape, self.family, auxiliary=auxiliary))

    def to_dict(self) -> dict[str, Any]:
        return {self.kind: asdict(self.family), "shape": self.shape.to_dict()}

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> "StochasticArchitecture":
        """Read a model file's entries."""
        return cls(make_shape(entries["shape"]), Family(**entries[cls.kind]))
