"""A study's trials as rows of means, held against chance and against each other, and its files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean, median_low, stdev

from acatool.config.design import RANDOM, Design
from acatool.evaluation.comparison import Comparison, Tested, compare, read_test
from acatool.files import write_atomically, write_json
from acatool.genotype import benchmark
from acatool.genotype.benchmark import DATA_SETS, RANDOM_CELL, BenchmarkScore, landmarks, score_of
from acatool.genotype.derive import skip_share
from acatool.genotype.model import NB201, Genotype
from acatool.genotype.sources import load
from acatool.genotype.spaces import names_nb201
from acatool.jobs.trials import ERROR_FILE, Arm, Trial
from acatool.plan.network import make_plan
from acatool.plan.shape import LAYOUTS
from acatool.reports.figures import CURVES, true_accuracy
from acatool.reports.page import csv_text
from acatool.reports.report import report
from acatool.reports.study import TRUTH, row_names, study_plot, study_table
from acatool.store import files
from acatool.store.files import Record, read_history, read_result

COLUMNS = ("method", "space", "depth", "search_epochs", "allocation")
COSTS = ("parameters", "macs", "skip_share", "search_seconds")
STANDING = ("mean", "deviation", "rank")
MAX_PAIRED_ROWS = 100

Curve = dict[str, list[float]]  # its "epochs" and its "means"


@dataclass(frozen=True)
class Standing:
    """The accuracy of some cells on one of NAS-Bench-201's data sets, in per cent."""

    mean: float
    deviation: float | None
    rank: int  # the median
    accuracies: list[float]


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Score:
    """One trial's net under one allocation, as its training or NAS-Bench-201's table scores it."""

    trial: Trial
    allocation: str
    genotype: Genotype
    test: Tested
    parameters: int
    macs: int
    history: list[Record]  # of its search
    benchmark: BenchmarkScore | None = None

    @property
    def search_seconds(self) -> float:
        epochs = sum(record["seconds"] for record in self.history)
        return float(read_result(self.trial.search_folder).get("seconds", epochs))


def _by_training(trial: Trial) -> Iterator[Score]:
    for allocation in trial.arm.allocations:
        folder = trial.training_folder(allocation)
        result = read_result(folder)
        if result:
            test = read_test(folder, result["test_accuracy"], result["test_images"])
            parameters, macs = result["parameters"], result["macs"]
            history = read_history(trial.search_folder)
            yield Score(trial, allocation, load(folder), test, parameters, macs, history)


def _by_table(trial: Trial) -> Iterator[Score]:
    if trial.is_left:
        return
    genotype = trial.arm.genotype or load(trial.search_folder)
    score = score_of(genotype)
    assert score is not None  # or `scored_arms` would have kept the trainings
    test = Tested(score.cifar10 / 100, images=0)
    cost = make_plan(replace(genotype, allocation="none"), LAYOUTS[NB201]).cost
    history = [each | {TRUTH: true_accuracy(each)} for each in read_history(trial.search_folder)]
    yield Score(
        trial, genotype.allocation, genotype, test, cost.parameters, cost.macs, history, score
    )


def scored_arms(design: Design, arms: Sequence[Arm]) -> list[Arm] | None:
    """Return the arms for NAS-Bench-201's table to score, or None if the study needs trainings.

    Random cells are left out, since the table knows their mean.
    """
    if design.train or design.allocations or not any(arm.method for arm in arms):
        return None
    if any(not names_nb201(arm.space) for arm in arms if arm.method):
        return None
    if any(arm.genotype and not score_of(arm.genotype) for arm in arms):
        return None
    return [replace(arm, allocations=()) for arm in arms if arm.method or arm.genotype]


def _standing(data_set: str, percents: Sequence[float]) -> Standing:
    rank = median_low(benchmark.rank_of(each, data_set) for each in percents)
    deviation = stdev(percents) if len(percents) > 1 else None
    return Standing(fmean(percents), deviation, rank, list(percents))


def _references() -> Iterator[Reference]:
    for name in landmarks("cifar10"):
        standings = {each: _standing(each, [landmarks(each)[name]]) for each in DATA_SETS}
        if name == RANDOM_CELL:
            for each, mean in standings.items():
                spread = float(benchmark.accuracies(each).std())
                standings[each] = replace(mean, deviation=spread, rank=benchmark.ALL_CELLS // 2 + 1)
        yield Reference(name, standings)
    for name, (percents, seconds) in benchmark.PUBLISHED.items():
        pairs = zip(DATA_SETS, percents, strict=True)
        standings = {each: _standing(each, [percent]) for each, percent in pairs}
        yield Reference(name, standings, published=True, search_seconds=seconds)


def _mean_curves(scores: Sequence[Score]) -> dict[str, Curve]:
    """Each epoch's mean is over the searches that measured the figure in it."""
    records = [record for score in scores for record in score.history]
    curves: dict[str, Curve] = {}
    for figure in (*CURVES, TRUTH):
        by_epoch = defaultdict(list)
        for record in records:
            if record.get(figure) is not None:
                by_epoch[record["epoch"]].append(record[figure])
        if by_epoch:
            epochs = sorted(by_epoch)
            curves[figure] = {"epochs": epochs, "means": [fmean(by_epoch[each]) for each in epochs]}
    return curves


def _row(scores: Sequence[Score]) -> Row:
    arm = scores[0].trial.arm
    accuracies = [each.test.accuracy for each in scores]
    cells = [each.benchmark for each in scores if each.benchmark]
    percents = {name: [getattr(cell, name) for cell in cells] for name in DATA_SETS}
    return Row(
        method=arm.name,
        space=arm.space,
        nodes=arm.nodes,
        depth=arm.depth,
        search_epochs=arm.search_epochs,
        allocation=scores[0].allocation,
        seeds=[each.trial.seed for each in scores],
        accuracies=accuracies,
        accuracy=fmean(accuracies),
        deviation=stdev(accuracies) if len(scores) > 1 else None,
        parameters=fmean(each.parameters for each in scores),
        macs=fmean(each.macs for each in scores),
        skip_share=fmean(skip_share(each.genotype.normal) for each in scores),
        search_seconds=fmean(each.search_seconds for each in scores),
        chain=arm.chain,
        fixed=arm.genotype is not None,
        curves=_mean_curves(scores),
        cells=[cell.cell for cell in cells],
        benchmark={name: _standing(name, each) for name, each in percents.items() if each},
    )


def _compared(groups: Sequence[Sequence[Score]], finished: bool) -> tuple[list[Row], list[Pair]]:
    """Make a row of each group, and compare them. Until the study has finished, none is best."""
    rows = [_row(group) for group in groups]
    tests = [{each.trial.seed: each.test for each in group} for group in groups]
    places = [(row.space, row.nodes, row.chain, row.allocation) for row in rows]
    random = {places[at]: tests[at] for at, row in enumerate(rows) if row.method == RANDOM}
    ranked = sorted(range(len(rows)), key=lambda at: -rows[at].accuracy)
    for at, row in enumerate(rows):
        chance = random.get(places[at]) if row.method != RANDOM else None
        if row.cells and not row.fixed:
            mean = Tested(landmarks("cifar10")[RANDOM_CELL] / 100, images=0)
            chance = dict.fromkeys(row.seeds, mean)
        best = tests[ranked[0]] if finished and at != ranked[0] else None
        rows[at] = replace(
            row,
            against_random=compare(tests[at], chance) if chance else None,
            against_best=compare(tests[at], best) if best else None,
        )
    names = row_names([vars(row) for row in rows])
    pairs = [
        Pair(names[first], names[second], compare(tests[first], tests[second]))
        for first, second in combinations(ranked[:MAX_PAIRED_ROWS], 2)
    ]
    return rows, pairs


def _extent(comparison: Comparison | None) -> list[float | None]:
    if comparison is None:
        return [None] * 3
    return [comparison.difference, *(comparison.interval or (None, None))]


def _rows_csv(rows: Sequence[Row]) -> str:
    figures = ("accuracy", "deviation", *COSTS)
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


def _pairs_csv(pairs: Sequence[Pair]) -> str:
    lines = []
    for pair in pairs:
        found = pair.comparison
        lines.append([pair.first, pair.second, *_extent(found), found.p_value, found.verdict])
    return csv_text(["first", "second", "difference", "low", "high", "p_value", "verdict"], lines)


def _seeds_csv(scores: Sequence[Score], by_table: bool) -> str:
    figures = ("cell", *DATA_SETS) if by_table else ("accuracy", *COSTS)
    header = [*COLUMNS, "seed", *figures]
    lines = []
    for score in scores:
        values = vars(_row([score])) | {"seed": score.trial.seed}
        if score.benchmark:
            values |= vars(score.benchmark)
        lines.append([values[name] for name in header])
    return csv_text(header, lines)


def summarise(folder: Path, trials: Sequence[Trial], estimated_seconds: float) -> Study:
    """Score the trials that have finished, and write the study's results and its page."""
    by_table = not trials[0].arm.allocations
    scorer = _by_table if by_table else _by_training
    scores = [score for trial in trials for score in scorer(trial)]
    # The rows keep the order of the arms' allocations, whichever of them finished first.
    groups: dict[tuple[Arm, str], list[Score]] = {
        (trial.arm, allocation): [] for trial in trials for allocation in trial.arm.allocations
    }
    for score in scores:
        groups.setdefault((score.trial.arm, score.allocation), []).append(score)
    done = sum(not trial.is_left for trial in trials)
    rows, pairs = _compared([each for each in groups.values() if each], done == len(trials))
    errors = (trial.folder / ERROR_FILE for trial in trials)
    failures = {
        path.parent.relative_to(folder).as_posix(): path.read_text("utf-8").partition("\n")[0]
        for path in errors
        if path.exists()
    }
    references = list(_references()) if by_table else []
    study = Study(folder, len(trials), estimated_seconds, rows, failures, done, pairs, references)

    stored = asdict(study)
    del stored["folder"], stored["estimated_seconds"]
    write_json(folder / files.RESULT_FILE, files.RESULT_HEADER | stored)
    write_atomically(folder / files.TABLE_FILE, _rows_csv(rows))
    write_atomically(folder / files.PAIRS_FILE, _pairs_csv(pairs))
    write_atomically(folder / files.SEEDS_FILE, _seeds_csv(scores, by_table))
    if rows:
        write_atomically(folder / files.LATEX_FILE, study_table(stored).latex())
        for name in (files.PLOT_FILE, files.PDF_FILE):
            study_plot(stored).write(folder / name)
    report(folder)
    return study
