"""A study's trials as rows of means, each held against chance."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean, stdev

from scipy.stats import ttest_ind_from_stats

from acatool.experiments.design import RANDOM
from acatool.experiments.trials import Trial
from acatool.genotype.sources import load
from acatool.genotype.structure import skip_share
from acatool.training.runs import read_history, read_result

SIGNIFICANCE = 0.05
COLUMNS = ("method", "space", "depth", "search_epochs", "allocation")


@dataclass(frozen=True)
class Comparison:
    difference: float
    p_value: float | None  # of Welch's two-sided t-test
    verdict: str  # better, worse, within noise, or too few seeds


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


def compare(row: Row, other: Row) -> Comparison:
    difference = row.accuracy - other.accuracy
    if row.deviation is None or other.deviation is None:
        return Comparison(difference, None, "too few seeds")
    if not (row.deviation or other.deviation):  # the test would divide by zero
        p_value = float(not difference)
    else:
        welch = ttest_ind_from_stats(
            mean1=row.accuracy,
            std1=row.deviation,
            nobs1=len(row.seeds),
            mean2=other.accuracy,
            std2=other.deviation,
            nobs2=len(other.seeds),
            equal_var=False,
        )
        p_value = float(welch.pvalue)
    direction = "better" if difference > 0 else "worse"
    return Comparison(difference, p_value, direction if p_value < SIGNIFICANCE else "within noise")


def _search_seconds(trial: Trial) -> float:
    """Searches of the first release kept only their epochs' times."""
    epochs = sum(record["seconds"] for record in read_history(trial.search_folder))
    return float(read_result(trial.search_folder).get("seconds", epochs))


def _measured(trials: Sequence[Trial]) -> Iterator[Row]:
    arm = trials[0].arm
    for allocation in arm.allocations:
        if done := [trial for trial in trials if allocation not in trial.untrained]:
            folders = [trial.training_folder(allocation) for trial in done]
            results = list(map(read_result, folders))
            accuracies = [result["test_accuracy"] for result in results]
            yield Row(
                method=arm.name,
                space=arm.space,
                nodes=arm.nodes,
                depth=arm.depth,
                search_epochs=arm.search_epochs,
                allocation=allocation,
                seeds=[trial.seed for trial in done],
                accuracies=accuracies,
                accuracy=fmean(accuracies),
                deviation=stdev(accuracies) if len(done) > 1 else None,
                parameters=fmean(result["parameters"] for result in results),
                macs=fmean(result["macs"] for result in results),
                skip_share=fmean(skip_share(load(folder).normal) for folder in folders),
                search_seconds=fmean(map(_search_seconds, done)),
                chain=arm.chain,
            )


def rows_of(trials: Sequence[Trial]) -> list[Row]:
    rows: list[Row] = []
    for _, of_one_arm in groupby(trials, lambda trial: trial.arm):
        rows += _measured(list(of_one_arm))
    random = {(r.space, r.nodes, r.chain, r.allocation): r for r in rows if r.method == RANDOM}
    best = max(rows, key=lambda row: row.accuracy, default=None)

    def against(row: Row, other: Row | None) -> Comparison | None:
        return None if other is None or other is row else compare(row, other)

    return [
        replace(
            row,
            against_random=against(
                row, random.get((row.space, row.nodes, row.chain, row.allocation))
            ),
            against_best=against(row, best),
        )
        for row in rows
    ]


def as_csv(rows: Sequence[Row]) -> str:
    """Every text in it is a checked name, which no spreadsheet takes for a formula."""
    figures = ("accuracy", "deviation", "parameters", "macs", "skip_share", "search_seconds")
    comparisons = ("against_random", "against_best")
    text = io.StringIO()
    writer = csv.writer(text)
    parts = [f"{name}{end}" for name in comparisons for end in ("", "_p_value")]
    writer.writerow([*COLUMNS, "seeds", *figures, *parts])
    for row in rows:
        values = vars(row) | {"seeds": len(row.seeds)}
        cells = [values[name] for name in (*COLUMNS, "seeds", *figures)]
        for each in (row.against_random, row.against_best):
            cells += [each.verdict, each.p_value] if each else [None, None]
        writer.writerow(cells)
    return text.getvalue()


def seeds_as_csv(trials: Sequence[Trial]) -> str:
    """A row for each training that has finished."""
    figures = ("parameters", "macs", "skip_share", "search_seconds")
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*COLUMNS, "seed", "accuracy", *figures])
    for trial in trials:
        for row in _measured([trial]):
            names, values = ([vars(row)[name] for name in group] for group in (COLUMNS, figures))
            writer.writerow([*names, trial.seed, row.accuracy, *values])
    return text.getvalue()
