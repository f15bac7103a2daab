"""Genotypes side by side, with their costs at one shape: many in a table, or two in detail."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

from acatool.errors import within
from acatool.genotype import difference
from acatool.genotype.difference import Difference, distance
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.published import published_for
from acatool.genotype.sources import Opened, Source, open_source
from acatool.genotype.spaces import OPERATIONS, SKIP
from acatool.plan.layers import Cost
from acatool.plan.network import make_plan, resolve
from acatool.plan.shape import Shape, ShapeOptions


def at_one_shape(sources: Sequence[Opened], options: ShapeOptions) -> tuple[list[Genotype], Shape]:
    """Settle one shape for all: the options, over what all of them have stored alike."""
    stored = [each.shape for each in sources if each.shape]
    shared = {key: value for each in stored[:1] for key, value in each.items()}
    if any(each != shared for each in stored):
        layouts = {each.get("layout") for each in stored}
        shared = {"layout": layouts.pop()} if len(layouts) == 1 else {}
    if shared.get("layout") == NB201 and len(stored) < len(sources):  # it takes no other cells
        shared = {}
    genotypes = []
    for each in sources:
        with within(each.name):
            genotype, shape = resolve(replace(each, shape=shared), options)
        genotypes.append(genotype)
    return genotypes, shape


def _cost(genotype: Genotype, shape: Shape) -> Cost | None:
    """Return a network's cost, or None if it has an operation that is not registered."""
    return make_plan(genotype, shape).cost if genotype.operations <= set(OPERATIONS) else None


@dataclass(frozen=True)
class ComparedGenotype:
    """One row of a comparison. Depth, width and skips are those of the normal cell."""

    name: str
    allocation: str
    parameters: int | None
    macs: int | None
    depth: int
    width: float
    skips: int
    distance: int | None  # the edits between it and the first row; None for very large cells
    published_accuracy: float | None = None  # in per cent
    published_deviation: float | None = None
    published_data: str | None = None
    published_source: str | None = None


@dataclass(frozen=True)
class Compared:
    """The result of `compare`."""

    shape: dict[str, Any]
    rows: list[ComparedGenotype]


def compare_opened(sources: Sequence[Opened], options: ShapeOptions) -> Compared:
    """Describe each genotype at one shape, with its distance from the first."""
    genotypes, shape = at_one_shape(sources, options)
    rows = []
    for source, genotype in zip(sources, genotypes, strict=True):
        with within(source.name):
            cost, cell = _cost(genotype, shape), genotype.normal
        published = published_for(replace(source.genotype, allocation=genotype.allocation))
        of_paper = vars(published) if published else {}
        row = ComparedGenotype(
            name=source.name,
            allocation=genotype.allocation,
            parameters=cost.parameters if cost else None,
            macs=cost.macs if cost else None,
            depth=cell.depth,
            width=cell.width,
            skips=sum(edge.op == SKIP for _, edge in cell.edges()),
            distance=distance(genotypes[0], genotype),
            **{f"published_{key}": value for key, value in of_paper.items()},
        )
        rows.append(row)
    return Compared(shape.to_dict(), rows)


@dataclass(frozen=True)
class CostChange:
    """A cost before and after a change."""

    before: int
    after: int

    def __str__(self) -> str:
        change = self.after - self.before
        if not change:
            return f"{self.before:,}, unchanged"
        return f"{self.before:,} → {self.after:,} ({change:+,}, {change / self.before:+.1%})"


@dataclass(frozen=True)
class CostedDifference(Difference):
    """The result of `diff`. The costs are None if an operation is not registered."""

    shape: dict[str, Any]
    parameters: CostChange | None
    macs: CostChange | None


def diff(first: Source, second: Source, **shape: Unpack[ShapeOptions]) -> CostedDifference:
    """Compare two genotypes as graphs, and list what changed in the edges and in the cost."""
    pair = [open_source(first), open_source(second)]
    genotypes, shared = at_one_shape(pair, shape)
    before, after = (_cost(genotype, shared) for genotype in genotypes)
    return CostedDifference(
        **vars(difference.diff(*(each.genotype for each in pair))),
        shape=shared.to_dict(),
        parameters=CostChange(before.parameters, after.parameters) if before and after else None,
        macs=CostChange(before.macs, after.macs) if before and after else None,
    )
