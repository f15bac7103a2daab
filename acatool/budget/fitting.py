"""Making a genotype's network as large as a budget allows."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from acatool.config.budget import Budget, Footprint
from acatool.errors import UserError
from acatool.genotype.model import Cell, Edge, Genotype
from acatool.genotype.spaces import PARAMETER_FREE, SKIP
from acatool.plan.network import Plan, fixed_refill, make_plan
from acatool.plan.shape import MAX_CHANNELS, Shape

if TYPE_CHECKING:
    from acatool.nets.backbone.net import BackboneArchitecture
    from acatool.nets.classifier import Architecture

Net: TypeAlias = "Plan | BackboneArchitecture"

LATENCY_MARGIN = 0.04  # the share of a budget that is left unused, since timings vary
LEAST_PRICE = 0.01  # of the budget. A timing cannot tell smaller ones from nothing.
WIDENING = 1.1  # of a network's width, which allocation then has to pay for
LEVELS = 64  # of the shares, which are tried from the top

Profiler = Callable[[Any], Footprint]  # of a plan, and in a run of a backbone too


class Place(NamedTuple):
    """Where an edge is in a genotype."""

    kind: str  # of its cell
    state: int  # that it feeds
    edge: Edge


def counted(plan: Net) -> Footprint:
    """Return the part of a network's footprint that needs no measuring."""
    return Footprint(plan.cost.parameters, plan.cost.macs)


def _places(genotype: Genotype) -> Iterator[Place]:
    for kind, cell in genotype.cells.items():
        for state, edge in cell.edges():
            yield Place(kind, state, edge)


def _with_edges(genotype: Genotype, changed: Mapping[Place, Edge], allocation: str) -> Genotype:
    def rebuilt(kind: str, cell: Cell) -> Cell:
        nodes = (
            tuple(changed.get(Place(kind, state, edge), edge) for edge in node)
            for state, node in zip(cell.states, cell.nodes, strict=True)
        )
        return Cell(tuple(nodes), cell.concat)

    normal, reduce = (rebuilt(kind, cell) for kind, cell in genotype.cells.items())
    return replace(genotype, normal=normal, reduce=reduce, allocation=allocation)


@dataclass(frozen=True)
class Fitter:
    """Finds the widths at which a genotype's network keeps within a budget."""

    budget: Budget
    profiler: Profiler = counted
    margin: float = 0  # of a latency
    spare_bytes: int = 0
    card_bytes: int = 0  # that a trained file has besides its net
    most_channels: int = MAX_CHANNELS
    count: Profiler = counted  # the parameters and multiply-adds alone, which is quick
    seconds: list[float] = field(default_factory=list)  # that each measurement has taken
    _known: dict[object, Footprint] = field(default_factory=dict)

    def footprint(self, plan: Net) -> Footprint:
        """Measure a network, just once, so that a noisy timing cannot contradict itself."""
        key: object = plan
        if isinstance(plan, Plan):
            edges = (edge for cell in plan.cells for node in cell.nodes for edge in node)
            network = (plan.skeleton, *((each.edge.source, each.op) for each in edges))
            key = (plan.genotype, plan.shape) if "file_bytes" in self.budget.limits else network
        if key not in self._known:
            started = time.monotonic()
            self._known[key] = self.profiler(plan)
            self.seconds.append(time.monotonic() - started)
        return self._known[key]

    def _with_room(self, plan: Net, margins: int = 1) -> Footprint:
        found, extra_bytes = self.footprint(plan), self.card_bytes + margins * self.spare_bytes
        return replace(
            found,
            latency_ms=found.latency_ms and found.latency_ms / (1 - margins * self.margin),
            file_bytes=found.file_bytes and found.file_bytes + extra_bytes,
        )

    def share(self, plan: Net) -> float:
        """Return the share of the budget that a network takes, with the margins."""
        return self.budget.share(self._with_room(plan))

    def fits(self, plan: Net) -> bool:
        """Say whether a network keeps within the budget. It is measured only if need be."""
        if self.budget.share(self.count(plan)) > 1:
            return False
        return not self.budget.needs_file or self.share(plan) <= 1

    def narrowest(self, genotype: Genotype, shape: Shape) -> Plan:
        """Return the network with the fewest channels that its allocation allows."""
        least = min(fixed_refill(genotype.allocation) + 1, MAX_CHANNELS)
        return make_plan(genotype, replace(shape, channels=least))

    def refusal(self, least: Plan, cure: str) -> UserError:
        """Return the error for a budget that even the network `least` misses."""
        footprint = self._with_room(least, margins=3)  # so that it holds when it is measured again
        return UserError(
            f"nothing fits into {self.budget}. The least that can be met is "
            f"{self.budget.describe(vars(footprint))}, with --cells {least.shape.cells} and "
            f"--channels {least.shape.channels}. {cure}"
        )

    def widest(self, genotype: Genotype, shape: Shape) -> Plan | None:
        """Return the network with the most channels that fits, or None if not even one does."""

        def at(channels: int) -> Plan:
            return make_plan(genotype, replace(shape, channels=channels))

        def too_expensive(channels: int) -> bool:
            return not self.fits(at(channels))

        if shape.channels == self.most_channels and not too_expensive(shape.channels):
            return at(shape.channels)
        least = self.narrowest(genotype, shape).shape.channels
        if too_expensive(least):
            return None
        # Doubling first, so that no network is built that is far beyond the budget.
        fitting, beyond = least, min(2 * max(least, 8), self.most_channels)
        while fitting < beyond and not too_expensive(beyond):
            fitting, beyond = beyond, min(2 * beyond, self.most_channels)
        between = range(fitting + 1, beyond)
        fitting += bisect_left(between, True, key=too_expensive)
        if "latency_ms" in self.budget.limits:
            return at(fitting)
        # Where an aligned width jumps, its refill shrinks, so a little further on the cost may dip.
        further = range(min(fitting + shape.align, self.most_channels), fitting - 1, -1)
        return at(next(channels for channels in further if not too_expensive(channels)))

    def _prices(self, plan: Plan) -> dict[Place, float]:
        """Return the share of the budget that each operation takes, beyond a skip's."""
        prices = {}
        for place in _places(plan.genotype):
            edge = place.edge
            if edge.op not in PARAMETER_FREE:
                without = _with_edges(plan.genotype, {place: replace(edge, op=SKIP)}, "none")
                saved = self.share(plan) - self.share(make_plan(without, plan.shape))
                prices[place] = max(saved, LEAST_PRICE)
        return prices

    def allocated(self, genotype: Genotype, shape: Shape) -> Plan | None:
        """Fit a shape that is too expensive, by giving its operations only part of their channels.

        An operation with a share s of them costs price · s². The shares that maximise
        Σ strength · log s within the budget are s ∝ √(strength / price), up to 1.
        """
        whole = make_plan(replace(genotype, allocation="none"), shape)
        prices = self._prices(whole)
        worth = {place: sqrt((place.edge.strength or 1) / price) for place, price in prices.items()}
        if not worth:
            return None

        def at(level: int) -> Plan:
            scale = level / LEVELS / min(worth.values())  # at the top level every share is 1
            shares = {place: min(round(scale * each, 4), 1) for place, each in worth.items()}
            edges = {
                place: replace(place.edge, strength=max(shares.get(place, 1), 1e-4))
                for place in _places(genotype)
            }
            return make_plan(_with_edges(genotype, edges, "direct"), shape)

        level = bisect_left(range(1, LEVELS + 1), True, key=lambda each: not self.fits(at(each)))
        return at(level) if level else None

    def widest_allocated(self, genotype: Genotype, shape: Shape) -> Plan | None:
        """Return the widest network, made one step wider still at the cost of its weak and its
        expensive operations."""
        widest = self.widest(genotype, shape)
        if widest is None:
            return None
        for channels in range(widest.shape.channels + 1, self.most_channels + 1):
            wider = replace(widest.shape, channels=channels)
            if wider.width(2) >= WIDENING * widest.shape.width(2):
                return self.allocated(widest.genotype, wider) or widest
        return widest


def architecture_of(net: Net) -> "Architecture":
    """Return what builds a planned net."""
    from acatool.nets.cells.target import CellArchitecture

    return CellArchitecture(net) if isinstance(net, Plan) else net


def measuring_fitter(budget: Budget, device: str = "auto") -> Fitter:
    """Return a fitter that exports and times each network that it tries."""
    # Imported here, so that fitting to a count never waits for torch.
    from acatool.deploy.latency import Profiler as FileProfiler

    profiler = FileProfiler(budget, device=device)
    return Fitter(budget, lambda plan: profiler(architecture_of(plan)), LATENCY_MARGIN)
