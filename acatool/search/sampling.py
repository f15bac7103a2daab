"""A search that scores whole cells, in its folder. It has no super-net, and works in rounds."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from acatool import ranks
from acatool.config.budget import Budget
from acatool.config.search import SearchRecipe
from acatool.console import clock, progress, say
from acatool.errors import UserError
from acatool.files import for_spreadsheet, write_atomically
from acatool.genotype.derive import skip_share
from acatool.genotype.formats import to_dict, to_string
from acatool.genotype.model import Genotype
from acatool.plan.shape import Shape, make_shape
from acatool.search.evolution import Sampler, fitnesses, ranked
from acatool.search.scores import Scorer
from acatool.store.files import SCORES_FILE, Record
from acatool.store.folder import RunFolder
from acatool.training.job import Job

ROUND, ROUND_SECONDS = 25, 30  # a checkpoint follows so many cells, or so many seconds
MOST_MISSES = 100  # cells in a row that miss a latency or a file size; each takes an export
TIMED_CELLS = 3


@dataclass(frozen=True)
class CellBudget:
    """A budget that chooses among cells: each must keep within it in a net of this shape."""

    budget: Budget
    shape: Shape
    fits: Callable[[Genotype, Shape], bool]


def _text_of(cell: Genotype) -> str:
    """Write a cell on one line: as NAS-Bench-201's string, or else edge by edge."""
    if cell.is_nb201:
        return to_string(cell)
    edges = cell.named_edges().items()
    return " ".join(
        f"{name}={e.op}" + (f"@{e.strength}" if e.strength else "") for name, e in edges
    )


class _Memory:
    """What has been found out about each cell. A resumed search goes over it again for free."""

    def __init__(self, scorer: Scorer, limit: CellBudget | None, state: Mapping[str, Any]) -> None:
        self.scorer, self.limit = scorer, limit
        self.terms: dict[str, list[float]] = dict(state.get("terms", {}))
        self.fitting: dict[str, bool] = dict(state.get("fitting", {}))
        self.misses = 0
        if limit and state.get("shape"):  # a resumed search keeps the shape that it began with
            self.limit = replace(limit, shape=make_shape(state["shape"]))

    def fits(self, cell: Genotype) -> bool:
        if self.limit is None:
            return True
        if not self.limit.budget.needs_file:
            return self.limit.fits(cell, self.limit.shape)
        key = _text_of(cell)
        if key not in self.fitting and self.misses < MOST_MISSES:
            self.fitting[key] = self.limit.fits(cell, self.limit.shape)
            self.misses = 0 if self.fitting[key] else self.misses + 1
        return self.fitting.get(key, False)

    def score(self, cell: Genotype) -> list[float]:
        key = _text_of(cell)
        if key not in self.terms:
            self.terms[key] = self.scorer(cell)
        return self.terms[key]

    def state_dict(self) -> dict[str, Any]:
        shape = self.limit.shape.to_dict() if self.limit else None
        return {"terms": self.terms, "fitting": self.fitting, "shape": shape}


def _best(terms: Mapping[Genotype, Sequence[float]], limit: CellBudget | None) -> Genotype:
    best = ranked(list(terms), terms)[0]
    return replace(best, shape=limit.shape.to_dict()) if limit else best


def _write_scores(
    folder: RunFolder, scorer: Scorer, terms: Mapping[Genotype, Sequence[float]]
) -> None:
    fitness = fitnesses(list(terms.values()))
    rows = (
        (_text_of(cell), *own, total)
        for (cell, own), total in zip(terms.items(), fitness, strict=True)
    )
    write_atomically(
        folder.path / SCORES_FILE, for_spreadsheet(["cell", *scorer.names, "fitness"], rows)
    )


def sample_cells(
    folder: RunFolder, job: Job[SearchRecipe], limit: CellBudget | None
) -> tuple[Genotype, list[Record]]:
    """Score the recipe's number of cells, and return the best, with a record of each round."""
    if ranks.count() > 1:
        raise UserError("a sampling search runs in one process. Leave torchrun out.")
    recipe, scorer = job.recipe, Scorer(job)
    state, history = folder.restore() or ({}, [])
    memory = _Memory(scorer, limit, state)
    sampler, limit = Sampler(recipe, job.seed, memory.fits), memory.limit
    stored, started = len(memory.terms), time.perf_counter()
    if stored:
        say(f"Resuming after {stored:,} of {recipe.candidates:,} cells.")

    def end_round() -> None:
        nonlocal stored, started
        best, seconds = _best(sampler.terms, limit), time.perf_counter() - started
        left = (recipe.candidates - len(memory.terms)) * seconds / (len(memory.terms) - stored)
        stored, started = len(memory.terms), time.perf_counter()
        record = {"epoch": len(history) + 1, "seconds": seconds, "candidates": stored}
        history.append(record | {"skip_share": skip_share(best.normal), "genotype": to_dict(best)})
        folder.save(memory.state_dict(), history)
        folder.log(history)
        say(f"{stored:,} of {recipe.candidates:,} cells scored  {clock(left)} left")

    with progress("search", recipe.candidates) as advance:
        for cell in islice(sampler, recipe.candidates):
            sampler.terms[cell] = memory.score(cell)
            advance()
            new = len(memory.terms) - stored
            if new >= ROUND or (new and time.perf_counter() - started > ROUND_SECONDS):
                end_round()
    if not sampler.terms:
        assert limit is not None
        raise UserError(
            f"none of the cells that were drawn fits into {limit.budget}, with {limit.shape}. "
            "Raise the budget."
        )
    if not any(all(map(math.isfinite, own)) for own in sampler.terms.values()):
        raise UserError(f"the score {recipe.score} is NaN or infinite for every cell.")
    if len(memory.terms) > stored:
        end_round()
    _write_scores(folder, scorer, sampler.terms)
    return _best(sampler.terms, limit), history


def seconds_to_sample(job: Job[SearchRecipe]) -> float:
    """Estimate a whole sampling search, from timing a few cells."""
    scorer = Scorer(job)
    sampler = Sampler(replace(job.recipe, sampler="random"), job.seed, lambda _: True)
    cells = list(islice(sampler, 1 + TIMED_CELLS))
    scorer(cells[0])  # a warm-up
    started = time.perf_counter()
    for cell in cells[1:]:
        scorer(cell)
    return job.recipe.candidates * (time.perf_counter() - started) / TIMED_CELLS
