"""A study in NAS-Bench-201's space: its table scores the cells, and nothing is trained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean, median_low, stdev

from acatool.config.design import Design
from acatool.evaluation.comparison import Tested, compare
from acatool.genotype.benchmark import (
    ALL_CELLS,
    DATA_SETS,
    PUBLISHED,
    RANDOM_CELL,
    accuracies,
    landmarks,
    rank_of,
    score_of,
)
from acatool.genotype.model import NB201
from acatool.genotype.sources import load
from acatool.genotype.spaces import names_nb201
from acatool.genotype.structure import skip_share
from acatool.jobs.summary import COLUMNS, Measured, Row, Standing, csv_text, mean_curves
from acatool.jobs.trials import Arm, Trial
from acatool.plan.network import make_plan
from acatool.plan.shape import LAYOUTS
from acatool.reports.benchmark import true_accuracy
from acatool.reports.study import TRUTH
from acatool.store.files import read_history, read_result


@dataclass(frozen=True)
class Reference:
    """A row that no trial has made."""

    name: str
    benchmark: dict[str, Standing]
    published: bool = False  # else it is from the table
    search_seconds: float | None = None


def scored_arms(design: Design, arms: Sequence[Arm]) -> list[Arm] | None:
    """Without their trainings, and without random cells, whose mean the table knows. None if the
    study searches another space too, or asks for anything that only a training can show."""
    if design.train or design.allocations or design.budget or not any(arm.method for arm in arms):
        return None
    if any(not names_nb201(arm.space) for arm in arms if arm.method):
        return None
    if any(arm.genotype and not score_of(arm.genotype) for arm in arms):
        return None
    return [replace(arm, allocations=()) for arm in arms if arm.method or arm.genotype]


def _standing(data_set: str, percents: Sequence[float]) -> Standing:
    rank = median_low(rank_of(each, data_set) for each in percents)
    deviation = stdev(percents) if len(percents) > 1 else None
    return Standing(fmean(percents), deviation, rank, list(percents))


def references() -> list[Reference]:
    found = []
    for name in landmarks("cifar10"):
        standings = {each: _standing(each, [landmarks(each)[name]]) for each in DATA_SETS}
        if name == RANDOM_CELL:
            standings = {
                each: replace(
                    mean, deviation=float(accuracies(each).std()), rank=ALL_CELLS // 2 + 1
                )
                for each, mean in standings.items()
            }
        found.append(Reference(name, standings))
    for name, (percents, seconds) in PUBLISHED.items():
        pairs = zip(DATA_SETS, percents, strict=True)
        standings = {each: _standing(each, [percent]) for each, percent in pairs}
        found.append(Reference(name, standings, published=True, search_seconds=seconds))
    return found


def _row(trials: Sequence[Trial]) -> Measured:
    arm, seeds = trials[0].arm, [trial.seed for trial in trials]
    genotypes = [arm.genotype or load(trial.search_folder) for trial in trials]
    scores = [score for score in map(score_of, genotypes) if score]
    as_scored = (replace(genotype, allocation="none") for genotype in genotypes)
    costs = [make_plan(genotype, LAYOUTS[NB201]).cost for genotype in as_scored]
    shares = [score.cifar10 / 100 for score in scores]
    tests = {seed: Tested(share, images=0) for seed, share in zip(seeds, shares, strict=True)}
    by_chance = Tested(landmarks("cifar10")[RANDOM_CELL] / 100, images=0)
    histories = [
        [record | {TRUTH: true_accuracy(record)} for record in read_history(trial.search_folder)]
        for trial in trials
    ]
    row = Row(
        method=arm.name,
        space=arm.space,
        nodes=arm.nodes,
        depth=arm.depth,
        search_epochs=arm.search_epochs,
        allocation=genotypes[0].allocation,
        seeds=seeds,
        accuracies=shares,
        accuracy=fmean(shares),
        deviation=stdev(shares) if len(shares) > 1 else None,
        parameters=fmean(cost.parameters for cost in costs),
        macs=fmean(cost.macs for cost in costs),
        skip_share=fmean(skip_share(genotype.normal) for genotype in genotypes),
        search_seconds=fmean(read_result(each.search_folder).get("seconds", 0) for each in trials),
        against_random=compare(tests, dict.fromkeys(seeds, by_chance)) if arm.method else None,
        fixed=arm.genotype is not None,
        curves=mean_curves(histories),
        cells=[score.cell for score in scores],
        benchmark={name: _standing(name, [getattr(s, name) for s in scores]) for name in DATA_SETS},
    )
    return Measured(row, tests)


def score_trials(trials: Sequence[Trial]) -> list[Measured]:
    done = (trial for trial in trials if not trial.is_left)
    return [_row(list(of_one_arm)) for _, of_one_arm in groupby(done, lambda trial: trial.arm)]


def scored_seeds_as_csv(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        names = [vars(row)[name] for name in COLUMNS]
        percents = (row.benchmark[name].accuracies for name in DATA_SETS)
        lines += [[*names, *each] for each in zip(row.seeds, row.cells, *percents, strict=True)]
    return csv_text([*COLUMNS, "seed", "cell", *DATA_SETS], lines)
