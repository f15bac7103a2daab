"""The best network within a budget: the super-net proposes, and successive halving decides."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import log2
from typing import Any

from acatool.console import say
from acatool.genotype.model import Genotype
from acatool.genotype.sampling import sample
from acatool.genotype.sources import RESIDUAL, load_shipped
from acatool.plan.fitting import Fitter
from acatool.plan.network import Plan
from acatool.plan.shape import Shape
from acatool.search.proposals import cheapest, macs_of
from acatool.search.race import SEARCHED, Entrant, Race
from acatool.search.recipe import SearchRecipe

DEPTHS = (2, 3, 6)
FIRST_ROUND, LAST_ROUND = 0.1, 0.3  # as shares of the whole training
SURVIVORS = 1 / 4
LIGHT = 0.75  # of a residual block's cost
# A stem that halves the image once more affords a wider net, which leads at first and then stalls.
HEAD_START = 0.03  # in accuracy
WIDENING = 1.1  # of the winner's frame, which allocation then has to pay for


@dataclass(frozen=True)
class Frames:
    """The shapes that a budget may choose among. The first of each list is the likeliest."""

    base: Shape
    stems: tuple[int | None, ...]
    depths: tuple[int, ...]

    @property
    def has_free_depth(self) -> bool:
        return len(self.depths) > 1

    def shape(self, stem: int | None, cells: int) -> Shape:
        return replace(self.base, stem=stem, cells=cells)

    def smallest(self) -> Shape:
        stem = max(self.stems, key=lambda stride: stride or 0)
        return self.shape(stem, 1 if self.has_free_depth else self.depths[0])


def require_feasible(fitter: Fitter, frames: Frames, recipe: SearchRecipe) -> None:
    """The residual net must fit, and some cell of the space."""
    genotypes = (load_shipped(RESIDUAL), cheapest(recipe.search_space))
    least = max((fitter.narrowest(each, frames.smallest()) for each in genotypes), key=fitter.load)
    if not fitter.fits(least):
        raise fitter.refusal(least, "Raise the budget, or lower --image-size.")


class Halving:
    def __init__(self, race: Race, frames: Frames, recipe: SearchRecipe) -> None:
        self.race, self.frames, self.recipe = race, frames, recipe
        self.first, self.last = map(race.epochs_for, (FIRST_ROUND, LAST_ROUND))

    def _enter(self, name: str, family: str, genotype: Genotype, shape: Shape) -> Entrant | None:
        shaped = replace(genotype, shape=shape.to_dict())  # each plan then notes its own there
        return self.race.enter(name, family, partial(self.race.fitter.widest, shaped, shape))

    def _last_resort(self, family: str, genotype: Genotype) -> Entrant:
        """The narrowest is taken as it is: it was found to fit before the search began."""
        fitter, shape = self.race.fitter, self.frames.smallest()
        genotype = replace(genotype, shape=shape.to_dict())

        def fit() -> Plan:
            return fitter.widest(genotype, shape) or fitter.narrowest(genotype, shape)

        entrant = self.race.enter(f"{family}, smallest", family, fit)
        assert entrant is not None
        return entrant

    def _best(self, entrants: Iterable[Entrant | None]) -> Entrant | None:
        return next(iter(self.race.ranked(entrants, self.first)), None)

    def residual(self) -> Entrant:
        """The baseline in its best frame: first the stem, then the depth."""
        genotype, frames = load_shipped(RESIDUAL), self.frames

        def enter(stem: int | None, cells: int) -> Entrant | None:
            name = f"{RESIDUAL}, {cells} cells" + (f", stem {stem}" if stem else "")
            return self._enter(name, RESIDUAL, genotype, frames.shape(stem, cells))

        def merit(entrant: Entrant) -> float:
            halvings = log2(entrant.shape.stem or 1)
            return self.race.result(entrant, self.first).accuracy - HEAD_START * halvings

        stems = [enter(stem, frames.depths[0]) for stem in frames.stems]
        best = max(filter(None, stems), key=merit, default=None)
        if best is None:
            return self._last_resort(RESIDUAL, genotype)
        return self._best([enter(best.shape.stem, cells) for cells in frames.depths]) or best

    def _reallocated(self, entrant: Entrant) -> Plan | None:
        """The next wider frame, with channels taken from the weak and the dear operations."""
        plan = entrant.plan
        for channels in range(plan.shape.channels + 1, self.race.fitter.most_channels + 1):
            wider = replace(plan.shape, channels=channels)
            if wider.width(2) >= WIDENING * plan.shape.width(2):
                return self.race.fitter.allocated(plan.genotype, wider)
        return None

    def _frame_for(self, genotype: Genotype, like: Shape) -> Shape:
        """The residual net's, with more cells if each is much lighter."""
        is_light = macs_of(genotype) < LIGHT * macs_of(load_shipped(RESIDUAL))
        if is_light and self.frames.has_free_depth:
            return replace(like, cells=like.cells + max(like.cells // 2, 1))
        return like

    def searched(
        self, proposed: Iterable[Genotype], like: Shape, origin: Mapping[str, Any]
    ) -> Entrant:
        entrants = []
        for number, genotype in enumerate(islice(proposed, self.recipe.candidates), 1):
            genotype = replace(genotype, provenance=origin)
            shape = self._frame_for(genotype, like)
            entrants.append(self._enter(f"proposal {number}", SEARCHED, genotype, shape))
        ranked = self.race.ranked(entrants, self.first)
        if not ranked:
            genotype = replace(cheapest(self.recipe.search_space), provenance=origin)
            ranked = [self._last_resort(SEARCHED, genotype)]
        survivors = ranked[: max(round(SURVIVORS * len(ranked)), 1)]
        best, *_ = self.race.ranked(survivors, self.last)
        reallocate = partial(self._reallocated, best)
        wider = self.race.enter(f"{best.name}, allocated", SEARCHED, reallocate)
        return self.race.ranked([best, wider], self.last)[0]

    def random(self, like: Shape) -> list[Entrant]:
        """Cells of the same space, framed as a proposal is, with no choice made among them."""
        recipe, entrants = self.recipe, []
        for number in range(1, recipe.random_baselines + 1):
            seed = (self.race.job.setup.seed * 1000 + number) % 2**63
            genotype = sample(recipe.space, seed=seed, nodes=recipe.nodes, chain=recipe.chain)
            name = f"random-{number}"
            entrants.append(self._enter(name, name, genotype, self._frame_for(genotype, like)))
        return list(filter(None, entrants))

    def finalists(self, proposed: Iterable[Genotype], origin: Mapping[str, Any]) -> list[Entrant]:
        """The searched network, and then the baselines. All have run the last round."""
        say(f"Racing networks within {self.race.fitter.budget}", style="bold")
        residual = self.residual()
        searched = self.searched(proposed, residual.shape, origin)
        finalists = [searched, residual, *self.random(residual.shape)]
        self.race.ranked(finalists, self.last)
        return finalists
