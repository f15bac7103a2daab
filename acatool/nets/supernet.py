"""The super-net: every candidate operation on every edge, mixed by its strength."""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acatool.genotype.model import INPUTS
from acatool.genotype.spaces import Space, links
from acatool.nets.chain import Chain
from acatool.nets.fan import AUXILIARY_SKIP, Mix, make_fan
from acatool.nets.stack import Stack, channels_last
from acatool.plan.frame import STEM_MULTIPLIER, Slot, make_frame
from acatool.plan.shape import Shape


@dataclass(frozen=True)
class Wiring:
    """How a mixed edge is put together."""

    partial: int = 1  # PC-DARTS's K: the first 1/K of the channels are searched, the rest bypass
    shuffle: bool = False
    auxiliary_skip: bool = False


class SearchCell(nn.Module):
    def __init__(self, slot: Slot, space: Space, wiring: Wiring) -> None:
        super().__init__()
        self.slot, self.wiring, self.links = slot, wiring, links(space.nodes)
        self.searched = slot.width // wiring.partial
        self.inputs = nn.ModuleList(
            Chain(adapter.layers, affine=False, tracked=False) for adapter in slot.inputs
        )
        extra = (AUXILIARY_SKIP,) if wiring.auxiliary_skip else ()
        leaving: dict[int, dict[int, tuple[str, ...]]] = defaultdict(dict)
        for edge, (source, _) in enumerate(self.links):
            leaving[source][edge] = space.cells[slot.kind][edge] + extra
        self.fans = nn.ModuleList(
            nn.ModuleList(make_fan(edges, self.searched, slot.stride(source)))
            for source, edges in leaving.items()
        )

    def _divide(self, state: Tensor, source: int) -> tuple[Tensor, Tensor | None]:
        if self.wiring.partial == 1:
            return state, None
        searched, bypass = torch.split(state, [self.searched, self.slot.width - self.searched], 1)
        if self.slot.stride(source) == 2:
            bypass = F.max_pool2d(bypass, 2, ceil_mode=True)
        return channels_last(searched), bypass

    def _unite(self, mixed: Tensor, bypass: Tensor | None) -> Tensor:
        """Joining and shuffling commute with the sum over edges, so a node does each just once."""
        if bypass is None:
            return mixed
        state = torch.cat([mixed, bypass], 1)
        return F.channel_shuffle(state, self.wiring.partial) if self.wiring.shuffle else state

    def forward(self, older: Tensor, newer: Tensor, mix: Mix) -> Tensor:
        cell = int(self.slot.reduces)
        strengths = mix.strengths[cell]
        weights = None if mix.edge_weights is None else mix.edge_weights[cell].unbind()
        states = [self.inputs[0](older), self.inputs[1](newer)]
        arriving: dict[int, list[Tensor]] = defaultdict(list)
        bypasses: list[Tensor] = []
        for source, fan in enumerate(self.fans):
            searched, bypass = self._divide(states[source], source)
            for bundle in fan.children():
                for edge, output in bundle(searched, strengths, mix.skip_dropout).items():
                    arriving[self.links[edge][1]].append(output)
            if bypass is not None:
                # Every node hears every earlier state, so unweighted bypasses make a running sum.
                bypasses = [*bypasses, bypass] if weights else [sum(bypasses, start=bypass)]
            if (state := source + 1) >= INPUTS:  # it now has all its edges (ACA eq. 2)
                own = weights[self.links.index((0, state)) :] if weights else ()
                parts = list(map(torch.mul, bypasses, own)) if weights else bypasses
                bypassed = reduce(torch.add, parts) if parts else None
                states.append(self._unite(reduce(torch.add, arriving.pop(state)), bypassed))
        return torch.cat(states[INPUTS:], 1)


class SuperNet(Stack):
    """Holds the weights but not α. It only ever trains, so it keeps no running statistics."""

    def __init__(self, shape: Shape, space: Space, wiring: Wiring) -> None:
        frame = make_frame(shape, space.nodes, space.nodes, STEM_MULTIPLIER)
        cells = (SearchCell(slot, space, wiring) for slot in frame.slots)
        super().__init__(frame, cells, tracked=False)
        self.space, self.wiring = space, wiring

    def forward(self, images: Tensor, mix: Mix) -> Tensor:
        strengths = mix.strengths
        if self.wiring.auxiliary_skip:
            strengths = torch.cat(
                [strengths, mix.auxiliary_skip.expand(*strengths.shape[:2], 1)], 2
            )
        if mix.edge_weights is not None:
            strengths = strengths * mix.edge_weights[..., None]
        older, newer = self.first_inputs(images)
        for cell in self.cells:
            older, newer = newer, cell(older, newer, mix._replace(strengths=strengths))
        logits: Tensor = self.head(newer)
        return logits
