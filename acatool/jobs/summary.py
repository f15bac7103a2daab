"""A study's trials as rows of means, held against chance and against each other, and its files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from acatool.config.budget import single_budget
from acatool.config.design import RANDOM, Sweep
from acatool.evaluation.comparison import Comparison, Tested, compare, read_test
from acatool.files import write_atomically, write_json
from acatool.genotype import benchmark
from acatool.genotype.benchmark import DATA_SETS, BenchmarkScore, score_of
from acatool.genotype.derive import collapse_warning, skip_share
from acatool.genotype.model import Genotype
from acatool.genotype.published import METHOD_RESULTS
from acatool.genotype.sources import load
from acatool.jobs.trials import ERROR_FILE, Arm, TrainingVariant, Trial
from acatool.plan.benchmark import (
    RANDOM_CELL,
    Limits,
    cells_within,
    cost_in_benchmark,
    described,
    landmarks,
)
from acatool.plan.layers import Cost
from acatool.reports.figures import CURVES, TRUTH, csv_text, curve_in
from acatool.reports.report import report
from acatool.reports.study import paper_table, row_names, study_plot
from acatool.store import files
from acatool.store.files import Record, read_history, read_result

COLUMNS = ("method", "space", "depth", "search_epochs", "allocation")
COSTS = ("parameters", "macs", "skip_share", "search_seconds")
AGAINST = ("against_random", "against_best")
PAIR_COLUMNS = ("first", "second", "difference", "low", "high", "p_value", "verdict")
MAX_PAIRED_ROWS = 100

Curve = dict[str, list[float]]  # its "epochs" and its "means"


@dataclass(frozen=True)
class Standing:
    """The accuracy of some cells on one of NAS-Bench-201's data sets, in per cent."""

    mean: float
    deviation: float | None
    rank: float  # the median, which may lie halfway between two ranks
    accuracies: list[float]


@dataclass
class Row:
    """An arm under one allocation. Its figures are means over the seeds that have finished."""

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
    sweep: dict[str, str] = field(default_factory=dict)  # as in search.learning_rate
    collapsed: list[int] = field(default_factory=list)  # the seeds whose searches have collapsed


@dataclass(frozen=True)
class Pair:
    """Two rows, by name. The first has the higher accuracy."""

    first: str
    second: str
    comparison: Comparison


@dataclass(frozen=True)
class Reference:
    """A row that no trial has made."""

    name: str
    benchmark: dict[str, Standing]
    published: bool = False  # else it is from the table
    search_seconds: float | None = None


@dataclass(frozen=True)
class Study:
    """What a study has found so far."""

    folder: Path | None  # none if the cost was only estimated
    trials: int
    estimated_seconds: float  # for the trials that were left, shared among the devices
    rows: list[Row]
    failures: dict[str, str]  # a trial's folder, within the study's, and the cause
    finished: int = 0  # of the trials
    pairs: list[Pair] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)  # where a table scores the cells
    budget: str | None = None  # that those cells keep within
    published: list[Record] = field(default_factory=list)  # the methods' results, on CIFAR-10


@dataclass(frozen=True)
class Score:
    """One trial's net under one allocation, as its training or NAS-Bench-201's table scores it."""

    trial: Trial
    genotype: Genotype
    test: Tested
    cost: Cost
    benchmark: BenchmarkScore | None = None
    training: TrainingVariant | None = None


def _scores(trial: Trial) -> Iterator[Score]:
    """Yield the score of each finished training, or the table's if the trial trains nothing."""
    for training in trial.trainings:
        folder = trial.training_folder(training)
        result = read_result(folder)
        if result:
            test = read_test(folder, result["test_accuracy"], result["test_images"])
            genotype = replace(load(folder), allocation=training.allocation)
            cost = Cost(result["parameters"], result["macs"])
            yield Score(trial, genotype, test, cost, training=training)
    if not (trial.arm.allocations or trial.is_left):
        genotype = trial.arm.genotype or load(trial.folder / "search")
        score = score_of(genotype)
        assert score is not None  # or the study would have trained its cells
        cost = cost_in_benchmark(genotype)
        yield Score(trial, genotype, Tested(score.cifar10 / 100, images=0), cost, score)


def _standing(data_set: str, percents: Sequence[float]) -> Standing:
    middle = median(benchmark.rank_of(each, data_set) for each in percents)
    rank = middle if middle % 1 else int(middle)
    deviation = stdev(percents) if len(percents) > 1 else None
    return Standing(fmean(percents), deviation, rank, list(percents))


def _references(limits: Limits) -> Iterator[Reference]:
    by_data_set = {each: landmarks(each, limits) for each in DATA_SETS}
    for name in by_data_set["cifar10"]:
        standings = {each: _standing(each, [by_data_set[each][name]]) for each in DATA_SETS}
        if name == RANDOM_CELL:  # its deviation is over all cells, and its rank is their median's
            for each, mean in standings.items():
                fitting = benchmark.accuracies(each)[cells_within(limits)]
                rank = benchmark.rank_of(float(median(fitting.tolist())), each)
                standings[each] = replace(mean, deviation=float(fitting.std()), rank=rank)
        yield Reference(name, standings)
    if limits:  # the published searches had no budget
        return
    for name, (percents, seconds) in benchmark.PUBLISHED.items():
        pairs = zip(DATA_SETS, percents, strict=True)
        standings = {each: _standing(each, [percent]) for each, percent in pairs}
        yield Reference(name, standings, published=True, search_seconds=seconds)


def _search_seconds(folder: Path) -> float:
    epochs = sum(record["seconds"] for record in read_history(folder))
    return float(read_result(folder).get("seconds", epochs))


def _mean_curves(searches: Sequence[Path], by_table: bool) -> dict[str, Curve]:
    """Return the mean of each figure by epoch, over the searches that measured it then."""
    histories, curves = list(map(read_history, searches)), {}
    for figure in (each for each in CURVES if by_table or each != TRUTH):
        own = [curve_in(history, figure) for history in histories]
        epochs: list[Any] = sorted(set().union(*own))
        means = [fmean(each[epoch] for each in own if epoch in each) for epoch in epochs]
        if epochs:
            curves[figure] = {"epochs": epochs, "means": means}
    return curves


def _row(scores: Sequence[Score]) -> Row:
    arm = scores[0].trial.arm
    searches = [each.trial.folder / "search" for each in scores]
    accuracies = [each.test.accuracy for each in scores]
    cells = [each.benchmark for each in scores if each.benchmark]
    percents = {name: [getattr(cell, name) for cell in cells] for name in DATA_SETS}
    trained = scores[0].training.sweep if scores[0].training else Sweep()
    sweep = {
        f"search.{key}": text for key, text in arm.sweep.values if key not in ("cells", "epochs")
    }
    has_supernet = arm.method and not (arm.samples or arm.chain)
    return Row(
        method=arm.name,
        space=arm.space,
        nodes=arm.nodes,
        depth=arm.depth,
        search_epochs=arm.search_epochs,
        allocation=scores[0].genotype.allocation,
        seeds=[each.trial.seed for each in scores],
        accuracies=accuracies,
        accuracy=fmean(accuracies),
        deviation=stdev(accuracies) if len(scores) > 1 else None,
        parameters=fmean(each.cost.parameters for each in scores),
        macs=fmean(each.cost.macs for each in scores),
        skip_share=fmean(skip_share(each.genotype.normal) for each in scores),
        search_seconds=fmean(map(_search_seconds, searches)),
        chain=arm.chain,
        fixed=arm.genotype is not None,
        curves=_mean_curves(searches, by_table=bool(cells)),
        cells=[cell.cell for cell in cells],
        benchmark={name: _standing(name, each) for name, each in percents.items() if each},
        sweep=sweep | {f"train.{key}": text for key, text in trained.values},
        collapsed=[
            each.trial.seed for each in scores if has_supernet and collapse_warning(each.genotype)
        ],
    )


def _compared(
    groups: Sequence[Sequence[Score]], finished: bool, limits: Limits
) -> tuple[list[Row], list[Pair]]:
    """Make a row of each group, and compare them. Until the study has finished, none is best."""
    rows = [_row(group) for group in groups]
    tests = [{each.trial.seed: each.test for each in group} for group in groups]
    places = [
        (row.space, row.nodes, row.chain, group[0].training)
        for row, group in zip(rows, groups, strict=True)
    ]
    random = {places[at]: tests[at] for at, row in enumerate(rows) if row.method == RANDOM}
    ranked = sorted(range(len(rows)), key=lambda at: -rows[at].accuracy)
    for at, row in enumerate(rows):
        chance = random.get(places[at]) if row.method != RANDOM else None
        if row.cells and not row.fixed:
            mean = Tested(landmarks("cifar10", limits)[RANDOM_CELL] / 100, images=0)
            chance = dict.fromkeys(row.seeds, mean)
        if chance:
            row.against_random = compare(tests[at], chance)
        if finished and at != ranked[0]:
            row.against_best = compare(tests[at], tests[ranked[0]])
    names = row_names([vars(row) for row in rows])
    pairs = [
        Pair(names[first], names[second], compare(tests[first], tests[second]))
        for first, second in combinations(ranked[:MAX_PAIRED_ROWS], 2)
    ]
    return rows, pairs


def _csv(header: Sequence[str], records: Iterable[Record]) -> str:
    return csv_text(header, ([record.get(name) for name in header] for record in records))


def _flat(comparison: Comparison) -> Record:
    low, high = comparison.interval or (None, None)
    return vars(comparison) | {"low": low, "high": high}


def _rows_csv(rows: Sequence[Row]) -> str:
    header = [*COLUMNS, "seeds", "accuracy", "deviation", *COSTS]
    header += [f"{name}{end}" for name in AGAINST for end in ("", "_p_value")]
    header += [f"{name}_{end}" for name in AGAINST for end in ("difference", "low", "high")]
    if rows and rows[0].benchmark:
        header += [f"{name}_{end}" for name in DATA_SETS for end in ("mean", "deviation", "rank")]
    header += dict.fromkeys(key for row in rows for key in row.sweep)
    lines = []
    for row in rows:
        line: Record = vars(row) | row.sweep | {"seeds": len(row.seeds)}
        parts = {name: vars(standing) for name, standing in row.benchmark.items()}
        for name in filter(line.get, AGAINST):
            parts[name] = _flat(line[name])
            line[name] = line[name].verdict
        for name, part in parts.items():
            line |= {f"{name}_{key}": value for key, value in part.items()}
        lines.append(line)
    return _csv(header, lines)


def _seeds_csv(scores: Sequence[Score], by_table: bool) -> str:
    figures = ("cell", *DATA_SETS) if by_table else ("accuracy", *COSTS)
    lines = []
    swept: dict[str, str] = {}
    for score in scores:
        row = _row([score])
        swept |= row.sweep
        line = vars(row) | row.sweep | {"seed": score.trial.seed}
        lines.append(line | vars(score.benchmark) if score.benchmark else line)
    return _csv([*COLUMNS, "seed", *figures, *swept], lines)


def _published(trials: Sequence[Trial]) -> list[Record]:
    """Return the papers' results for DARTS and the study's methods, if its data is CIFAR-10."""
    data = trials[0].options.get("data")
    if not (isinstance(data, str | Path) and re.match(r"(?i)cifar-?10(?!\d)", Path(data).name)):
        return []
    methods = {"darts", *(trial.arm.method for trial in trials)}
    return [each._asdict() for name, each in METHOD_RESULTS.items() if name in methods]


def summarise(folder: Path, trials: Sequence[Trial], estimated_seconds: float) -> Study:
    """Score the trials that have finished, and write the study's results and its page."""
    by_table = not trials[0].arm.allocations
    done = sum(not trial.is_left for trial in trials)  # first, since other shards go on
    scores = [score for trial in trials for score in _scores(trial)]
    # The rows keep the order of the arms' allocations, whichever of them finished first.
    groups: dict[tuple[Arm, TrainingVariant | None], list[Score]] = {
        (trial.arm, training): [] for trial in trials for training in trial.trainings
    }
    for score in scores:
        groups.setdefault((score.trial.arm, score.training), []).append(score)
    budget = single_budget(trials[0].options)
    limits = budget.limits if budget and by_table else {}
    rows, pairs = _compared([each for each in groups.values() if each], done == len(trials), limits)
    errors = (trial.folder / ERROR_FILE for trial in trials)
    failures = {
        path.parent.relative_to(folder).as_posix(): path.read_text("utf-8").partition("\n")[0]
        for path in errors
        if path.exists()
    }
    references = list(_references(limits)) if by_table else []
    study = Study(folder, len(trials), estimated_seconds, rows, failures, done, pairs, references)
    study = replace(
        study, budget=described(limits) or None, published=[] if by_table else _published(trials)
    )

    stored = asdict(study)
    del stored["folder"], stored["estimated_seconds"]
    write_json(folder / files.RESULT_FILE, files.RESULT_HEADER | stored)
    write_atomically(folder / files.TABLE_FILE, _rows_csv(rows))
    compared = (vars(pair) | _flat(pair.comparison) for pair in pairs)
    write_atomically(folder / files.PAIRS_FILE, _csv(PAIR_COLUMNS, compared))
    write_atomically(folder / files.SEEDS_FILE, _seeds_csv(scores, by_table))
    if rows:
        write_atomically(folder / files.LATEX_FILE, paper_table(stored).latex())
        for name in (files.PLOT_FILE, files.PDF_FILE):
            study_plot(stored).write(folder / name)
    report(folder)
    return study
