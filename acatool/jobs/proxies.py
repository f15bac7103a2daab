"""Judging a score by how well it ranks NAS-Bench-201's cells."""

from dataclasses import dataclass
from itertools import islice
from math import isnan
from pathlib import Path
from typing import Unpack

from acatool.config.merge import merge
from acatool.config.options import SEARCH, ScoreOptions, with_settings
from acatool.console import progress
from acatool.draw.plots import Plot, plot_kind, scatter
from acatool.errors import UserError, require_whole
from acatool.files import PathLike
from acatool.genotype.benchmark import ALL_CELLS, DATA_SETS, SOURCE, score_of
from acatool.genotype.model import NB201
from acatool.genotype.spaces import names_nb201
from acatool.jobs.inputs import open_inputs
from acatool.jobs.stages import search_job
from acatool.plan.benchmark import cost_in_benchmark
from acatool.search.evolution import Sampler, fitnesses
from acatool.search.scores import Scorer

LEAST_CELLS = 3


@dataclass(frozen=True)
class Correlation:
    """Two rank correlations with the table's accuracies. They are None for a constant score."""

    spearman: float | None
    kendall: float | None


@dataclass(frozen=True)
class Judged(Correlation):
    """The result of `score`. Its own correlations are those on CIFAR-10."""

    score: str
    candidates: int
    data: str  # the images that the score was given
    data_sets: dict[str, Correlation]
    parameters: dict[str, Correlation]  # of the plain count of parameters, over the same cells
    source: str
    plot: Path | None


def _correlation(values: list[float], accuracies: list[float]) -> Correlation:
    from scipy.stats import kendalltau, spearmanr

    if len(set(values)) == 1:
        return Correlation(None, None)
    found = (float(test(values, accuracies).statistic) for test in (spearmanr, kendalltau))
    return Correlation(*(None if isnan(each) else each for each in found))


def score(
    name: str,
    *,
    space: str = NB201,
    candidates: int = 200,
    plot: PathLike | None = None,
    **options: Unpack[ScoreOptions],
) -> Judged:
    """Score random cells, and correlate that with their true accuracies, beside plain parameters.

    `name` may be a sum, such as `naswot+skips`. `plot` names a picture of the score against them.
    """
    if not names_nb201(space):
        raise UserError(
            "only NAS-Bench-201 has a table to hold a score against. Use --space nb201."
        )
    require_whole("--candidates", candidates, LEAST_CELLS, ALL_CELLS)
    if plot:
        plot_kind(plot)
    asked = merge(SEARCH, {**options, "method": "random", "space": NB201})
    asked = with_settings(asked, "search", {"score": name})
    job = search_job(asked, open_inputs(SEARCH, asked, chooses_on_validation=True))
    scorer, sampler = Scorer(job), Sampler(job.recipe, job.seed, lambda _: True)
    with progress("score", candidates) as advance:
        for cell in islice(sampler, candidates):
            sampler.terms[cell] = scorer(cell)
            advance()
    terms = list(sampler.terms.values())
    values = fitnesses(terms)
    counts: list[float] = [cost_in_benchmark(cell).parameters for cell in sampler.terms]
    truths = [score_of(cell) for cell in sampler.terms]
    truth = {each: [getattr(cell, each) for cell in truths] for each in DATA_SETS}
    own, plain = ({k: _correlation(x, truth[k]) for k in DATA_SETS} for x in (values, counts))
    path = None
    if plot:
        panels = [
            scatter(label, x, truth["cifar10"], found["cifar10"].spearman)
            for label, x, found in ((job.recipe.score, values, own), ("parameters", counts, plain))
        ]
        path = Plot(panels, columns=2).write(plot)
    return Judged(
        **vars(own["cifar10"]),
        score=job.recipe.score,
        candidates=len(terms),
        data=job.data.name,
        data_sets=own,
        parameters=plain,
        source=SOURCE,
        plot=path,
    )
