"""A study's trials as rows of means, held against chance and against each other."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from acatool.config.design import RANDOM
from acatool.evaluation.comparison import Comparison, Tested, compare
from acatool.genotype.sources import load
from acatool.genotype.structure import skip_share
from acatool.jobs.trials import Trial
from acatool.reports.study import CURVES, TRUTH, row_names
from acatool.store.files import Record, read_history, read_result, read_test

COLUMNS = ("method", "space", "depth", "search_epochs", "allocation")
STANDING = ("mean", "deviation", "rank")
MAX_PAIRED_ROWS = 100

Curve = dict[str, list[float]]  # its "epochs" and its "means"


@dataclass(frozen=True)
class Standing:
    """Of some cells on one of NAS-Bench-201's data sets, in per cent."""

    mean: float
    deviation: float | None
    rank: int  # the median
    accuracies: list[float]


@dataclass(frozen=True)
class Row:
    """Figures are means over the seeds that have finished."""

    method: str
    space: str
    nodes: int
    depth: int | None
    search_epochs: int | None
    allocation: str
    seeds: list[int]
    accuracies: list[float]
    accuracy: float
    deviation: float | None  # the sample's
    parameters: float
    macs: float
    skip_share: float
    search_seconds: float
    against_random: Comparison | None = None
    against_best: Comparison | None = None
    chain: bool = False
    fixed: bool = False  # then the method is a genotype's name, and there is no space
    curves: dict[str, Curve] = field(default_factory=dict)  # of the searches, by figure
    # Where NAS-Bench-201's table scores the cells: each seed's, and the figures by data set.
    cells: list[str] = field(default_factory=list)
    benchmark: dict[str, Standing] = field(default_factory=dict)


@dataclass(frozen=True)
class Pair:
    """Two rows, by name. The first has the higher accuracy."""

    first: str
    second: str
    comparison: Comparison


class Measured(NamedTuple):
    row: Row
    tests: dict[int, Tested]  # by seed


def _search_seconds(trial: Trial, history: Sequence[Record]) -> float:
    """Its epochs' times, if it has stored no other."""
    epochs = sum(record["seconds"] for record in history)
    return float(read_result(trial.search_folder).get("seconds", epochs))


def mean_curves(histories: Iterable[Sequence[Record]]) -> dict[str, Curve]:
    """Each epoch's mean over the searches that measured the figure in it."""
    records = [record for history in histories for record in history]
    curves: dict[str, Curve] = {}
    for figure in (*CURVES, TRUTH):
        by_epoch = defaultdict(list)
        for record in records:
            if record.get(figure) is not None:
                by_epoch[record["epoch"]].append(record[figure])
        if epochs := sorted(by_epoch):
            curves[figure] = {"epochs": epochs, "means": [fmean(by_epoch[each]) for each in epochs]}
    return curves


def _tested(folder: Path) -> Tested:
    result = read_result(folder)
    return read_test(folder, result["test_accuracy"], result["test_images"])


def _of_one_arm(trials: Sequence[Trial]) -> Iterator[Measured]:
    arm = trials[0].arm
    trained = (trial for trial in trials if len(trial.untrained) < len(arm.allocations))
    histories = {trial.seed: read_history(trial.search_folder) for trial in trained}
    for allocation in arm.allocations:
        if done := [trial for trial in trials if allocation not in trial.untrained]:
            folders = {trial.seed: trial.training_folder(allocation) for trial in done}
            results = list(map(read_result, folders.values()))
            seconds = [_search_seconds(trial, histories[trial.seed]) for trial in done]
            accuracies = [result["test_accuracy"] for result in results]
            row = Row(
                method=arm.name,
                space=arm.space,
                nodes=arm.nodes,
                depth=arm.depth,
                search_epochs=arm.search_epochs,
                allocation=allocation,
                seeds=list(folders),
                accuracies=accuracies,
                accuracy=fmean(accuracies),
                deviation=stdev(accuracies) if len(done) > 1 else None,
                parameters=fmean(result["parameters"] for result in results),
                macs=fmean(result["macs"] for result in results),
                skip_share=fmean(skip_share(load(folder).normal) for folder in folders.values()),
                search_seconds=fmean(seconds),
                chain=arm.chain,
                fixed=arm.genotype is not None,
                curves=mean_curves(histories[trial.seed] for trial in done),
            )
            yield Measured(row, {seed: _tested(folder) for seed, folder in folders.items()})


def measure(trials: Sequence[Trial]) -> list[Measured]:
    arms = groupby(trials, lambda trial: trial.arm)
    return [each for _, of_one_arm in arms for each in _of_one_arm(list(of_one_arm))]


def rows_of(measured: Sequence[Measured], *, finished: bool) -> list[Row]:
    """Until the study has finished, no row is the best."""

    def place(row: Row) -> tuple[object, ...]:
        return row.space, row.nodes, row.chain, row.allocation

    def against(ours: Measured, other: Measured | None) -> Comparison | None:
        return None if other is None or other is ours else compare(ours.tests, other.tests)

    random = {place(each.row): each for each in measured if each.row.method == RANDOM}
    best = max(measured, key=lambda each: each.row.accuracy) if finished else None
    return [
        replace(
            each.row,
            against_random=each.row.against_random or against(each, random.get(place(each.row))),
            against_best=against(each, best),
        )
        for each in measured
    ]


def pairs_of(measured: Sequence[Measured]) -> list[Pair]:
    names = row_names([vars(each.row) for each in measured])
    named = sorted(zip(names, measured, strict=True), key=lambda pair: -pair[1].row.accuracy)
    return [
        Pair(first, second, compare(ours.tests, theirs.tests))
        for (first, ours), (second, theirs) in combinations(named[:MAX_PAIRED_ROWS], 2)
    ]


def csv_text(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    """Every text in it is a checked name, which no spreadsheet takes for a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([header, *lines])
    return text.getvalue()


def _extent(comparison: Comparison | None) -> list[float | None]:
    if comparison is None:
        return [None] * 3
    return [comparison.difference, *(comparison.interval or (None, None))]


def as_csv(rows: Sequence[Row]) -> str:
    figures = ("accuracy", "deviation", "parameters", "macs", "skip_share", "search_seconds")
    others = ("against_random", "against_best")
    header = [*COLUMNS, "seeds", *figures]
    header += [f"{name}{end}" for name in others for end in ("", "_p_value")]
    header += [f"{name}_{end}" for name in others for end in ("difference", "low", "high")]
    scored = [(name, each) for name in (rows[0].benchmark if rows else ()) for each in STANDING]
    header += [f"{name}_{each}" for name, each in scored]

    def line(row: Row) -> list[object]:
        values = vars(row) | {"seeds": len(row.seeds)}
        cells = [values[name] for name in (*COLUMNS, "seeds", *figures)]
        for each in (row.against_random, row.against_best):
            cells += [each.verdict, each.p_value] if each else [None, None]
        cells += [*_extent(row.against_random), *_extent(row.against_best)]
        return [*cells, *(getattr(row.benchmark[name], each) for name, each in scored)]

    return csv_text(header, map(line, rows))


def pairs_as_csv(pairs: Sequence[Pair]) -> str:
    def line(pair: Pair) -> list[object]:
        found = pair.comparison
        return [pair.first, pair.second, *_extent(found), found.p_value, found.verdict]

    header = ["first", "second", "difference", "low", "high", "p_value", "verdict"]
    return csv_text(header, map(line, pairs))


def seeds_as_csv(trials: Sequence[Trial]) -> str:
    """A row for each training that has finished."""
    figures = ("parameters", "macs", "skip_share", "search_seconds")
    lines = []
    for trial in trials:
        for row, _ in _of_one_arm([trial]):
            names, values = ([vars(row)[name] for name in group] for group in (COLUMNS, figures))
            lines.append([*names, trial.seed, row.accuracy, *values])
    return csv_text([*COLUMNS, "seed", "accuracy", *figures], lines)
