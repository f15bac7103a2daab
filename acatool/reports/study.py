"""A study's stored rows as a finding, tables and plots."""

from collections.abc import Sequence
from pathlib import Path

from acatool.console import clock
from acatool.draw.plots import PALETTE, Panel, Plot, Series, colour, spreads, standings
from acatool.evaluation.comparison import Comparison
from acatool.genotype.benchmark import DATA_SETS, LANDMARKS, OPTIMUM, landmarks
from acatool.reports.figures import CURVES, curve_panel, gains, truth_panel
from acatool.reports.page import Picture, Table
from acatool.store.files import RESULT_FILE, Record, read_result

AXES = {
    "space": "space {}",
    "depth": "super-net of {} cells",
    "search_epochs": "{} search epochs",
    "allocation": "allocation {}",
    "nodes": "{} nodes",
    "chain": "chain",
}
NOISE = (
    "Differences are in points of accuracy, seed by seed, with their 95% interval. That counts the "
    "luck of the seeds and of the test images, and needs three seeds. Within noise does not show "
    "two rows to be equal, and no correction is made for comparing many."
)
CREDIT = "Test accuracies from NAS-Bench-201 (Dong and Yang, 2020)"
RANKS = "A rank is the median among the 15,625 cells."
PUBLISHED_NOTE = "† As published, from searches on all of CIFAR-10; seconds on a GPU."
ALLOCATED_NOTE = "* Scored by its operations alone, without its channel shares and refills."
SCORED_NOISE = (
    f"{CREDIT}; nothing was trained. {RANKS} Differences are in points on CIFAR-10, with a 95% "
    "interval for the luck of the seeds. The table's own figures count as exact."
)
NO_INTERVALS = (
    "This result has no intervals, and so no verdicts. Repeat the study's command with --resume "
    "and its --out to compute them; no finished trial runs again."
)
MAX_PAIRS_SHOWN = 45
TRUTH = "cifar10"  # the curve of a cell's accuracy in NAS-Bench-201


def row_names(rows: Sequence[Record]) -> list[str]:
    """Name each row by its method, and by whatever else differs among that method's rows."""

    def differs(axis: str, among: Sequence[Record]) -> bool:
        return len({row.get(axis) for row in among} - {None}) > 1

    def name(row: Record) -> str:
        own = row["method"], row.get("fixed")
        peers = [each for each in rows if (each["method"], each.get("fixed")) == own]
        varied = [axis for axis in AXES if row.get(axis) and differs(axis, peers)]
        return ", ".join([row["method"], *(AXES[axis].format(row[axis]) for axis in varied)])

    return list(map(name, rows))


def _verdict(comparison: Record | None) -> str:
    if not comparison:
        return ""
    text = f"{100 * comparison['difference']:+.1f}"
    if "interval" not in comparison:  # then its verdict leaves the test images out
        return text
    if comparison["interval"]:
        low, high = comparison["interval"]
        text += f" ({100 * low:+.1f} to {100 * high:+.1f})"
    return f"{text}, {comparison['verdict']}"


def _is_scored(result: Record) -> bool:
    """By NAS-Bench-201's table, and not by trainings."""
    return bool(result.get("references"))


def is_finished(result: Record) -> bool:
    """Tell whether every trial has finished."""
    return bool(result["finished"] == result["trials"])


def noise_of(result: Record) -> str:
    """Return the sentences that say what the intervals count."""
    return SCORED_NOISE if _is_scored(result) else NOISE


def images_tested(folder: Path) -> int | None:
    """Return how many images each of a study's nets was tested on, once one was."""
    first = next(folder.glob(f"trials/*/*/train-*/{RESULT_FILE}"), None)
    return read_result(first.parent)["test_images"] if first else None


def _of_searches(result: Record) -> str:
    rows = result["rows"]
    verdicts = [row["against_random"]["verdict"] for row in rows if row["against_random"]]
    if not verdicts:
        return ""
    text = f" Of the searches, {verdicts.count('better')} of {len(verdicts)} beat random cells"
    if _is_scored(result):
        name = next(iter(LANDMARKS))
        level = landmarks("cifar10")[name]
        means = [row["benchmark"]["cifar10"]["mean"] for row in rows if row["search_epochs"]]
        above = sum(mean > level for mean in means)
        text += f", and {above} averaged more than the {level:.2f}% of {name}"
    return f"{text}."


def finding(result: Record) -> str:
    """Say what the study shows, and no more than that."""
    if not result:
        return "No trial has finished yet."
    if not is_finished(result):
        count = f"{result['finished']} of {result['trials']}"
        return f"{count} trials have finished, so there is no finding yet."
    if "pairs" not in result:
        return NO_INTERVALS
    rows = result["rows"]
    named = zip(row_names(rows), rows, strict=True)
    name, best = next((name, row) for name, row in named if not row["against_best"])
    accuracy = format(best["accuracy"], ".2%" if _is_scored(result) else ".1%")
    verdicts = [row["against_best"]["verdict"] for row in rows if row["against_best"]]
    rivals = len(verdicts) - verdicts.count("worse")
    if not verdicts:
        return f"{name} scored {accuracy}, and there is no other row to compare it with."
    if "too few seeds" in verdicts:
        return "No row can be called the best: a verdict needs three seeds."
    if rivals:
        others = "another row" if rivals == 1 else f"{rivals} other rows"
        lead = (
            f"No row is clearly the best: {name} has the highest mean, {accuracy}, but is "
            f"within the noise of {others}."
        )
    else:
        lead = f"{name} is the best, at {accuracy}: it beats every other row beyond the noise."
    return lead + _of_searches(result)


def _mean(mean: float, deviation: float | None, scale: int = 1) -> str:
    spread = "" if deviation is None else f" ± {scale * deviation:.2f}"
    return f"{scale * mean:.2f}{spread}"


def _scored_groups(result: Record) -> list[dict[str, Record]]:
    """The study's own rows, the table's landmarks and the published results, by marked name."""
    ours = {
        name if row["allocation"] == "none" else f"{name}*": row
        for name, row in zip(row_names(result["rows"]), result["rows"], strict=True)
    }
    marks = {each["name"]: each for each in result["references"] if not each["published"]}
    published = {f"{each['name']}†": each for each in result["references"] if each["published"]}
    return [ours, marks, published]


def _scored_table(result: Record) -> Table:
    ours, marks, published = _scored_groups(result)
    headers = ["cells from", ">seeds"]
    for title in DATA_SETS.values():
        headers += [f">{title}, %", ">rank"]
    body = []
    for name, row in [*ours.items(), *marks.items(), *published.items()]:
        line = [name, str(len(row["seeds"])) if row.get("search_epochs") else ""]
        for each in (row["benchmark"][data_set] for data_set in DATA_SETS):
            line += [_mean(each["mean"], each["deviation"]), f"{each['rank']:,}"]
        body.append([*line, f"{row['search_seconds']:,.0f}" if row["search_seconds"] else ""])
    notes = [f"{CREDIT}: mean ± deviation. {RANKS}", PUBLISHED_NOTE]
    if any(row["allocation"] != "none" for row in ours.values()):
        notes.append(ALLOCATED_NOTE)
    breaks = len(ours), len(ours) + len(marks)
    return Table(" ".join(notes[1:]), [*headers, ">seconds"], body, breaks, notes)


def study_table(result: Record) -> Table:
    """List the rows. Until the study has finished, none is held against the best."""
    if _is_scored(result):
        return _scored_table(result)
    rows = result["rows"]
    against = {"against_random": "points above its space's random cells"}
    if is_finished(result):
        against["against_best"] = "points above the highest row"
    headers = ["cells from", ">seeds", ">test accuracy, %", ">parameters", ">multiply-adds"]
    headers += [">skips in the normal cell", ">search time", *against.values()]
    body = [
        [
            name,
            str(len(row["seeds"])),
            _mean(row["accuracy"], row["deviation"], scale=100),
            f"{row['parameters']:,.0f}",
            f"{row['macs']:,.0f}",
            f"{row['skip_share']:.0%}",
            clock(row["search_seconds"]) if row["search_epochs"] else "",
            *(_verdict(row[other]) for other in against),
        ]
        for name, row in zip(row_names(rows), rows, strict=True)
    ]
    return Table("Means over the seeds, ± their deviation", headers, body)


def pairs_table(pairs: Sequence[Record]) -> Table:
    """List the comparisons among the highest rows."""
    rows = [[each["first"], each["second"], _verdict(each["comparison"])] for each in pairs]
    return Table("Highest first", ["row", "against", "points above it"], rows[:MAX_PAIRS_SHOWN])


def _scored_plot(result: Record) -> Plot:
    """It is as wide as a paper's page."""
    groups = _scored_groups(result)
    panels: list[Panel] = []
    for name, title in DATA_SETS.items():
        samples = [
            {label: row["benchmark"][name]["accuracies"] for label, row in group.items()}
            for group in groups
        ]
        panels.append(standings(title, samples, landmarks(name)[OPTIMUM], named=not panels))
    return Plot(panels, columns=len(panels), inches=(2.8, 0.9 + 0.19 * sum(map(len, groups))))


def study_plot(result: Record) -> Plot:
    """Plot the accuracy of every trial."""
    if _is_scored(result):
        return _scored_plot(result)
    rows = result["rows"]
    percents = ([100 * each for each in row["accuracies"]] for row in rows)
    samples = dict(zip(row_names(rows), percents, strict=True))
    panel = spreads("Each seed, and the mean ± deviation", "test accuracy, %", samples)
    return Plot([panel], inches=(4.2, 1 + 0.45 * len(rows)))


def results_pictures(result: Record) -> list[Picture]:
    """Plot the accuracy of every trial, and each search's gain over random cells."""
    rows = result["rows"]
    comparisons = {
        name: Comparison(**row["against_random"])
        for name, row in zip(row_names(rows), rows, strict=True)
        if row["against_random"]
    }
    trials = Picture(
        "The accuracy of every trial", study_plot(result).picture(), _is_scored(result)
    )
    return [trials, *gains("Above random cells of the same space and allocation", comparisons)]


def search_curves(rows: Sequence[Record]) -> dict[str, Panel]:
    """Plot each figure that the searches measured, if their lines can be told apart."""
    # The rows of one search differ only in how its genotype is trained.
    searches: list[Record] = [row | {"allocation": None} for row in rows if row.get("curves")]
    curves = {name: row["curves"] for name, row in zip(row_names(searches), searches, strict=True)}
    if len(curves) > len(PALETTE):
        return {}
    colours = {name: colour(number) for number, name in enumerate(curves)}
    panels = {}
    for key in (TRUTH, *CURVES):
        own = {name: each[key] for name, each in curves.items() if key in each}
        series: Series = {name: (curve["epochs"], curve["means"]) for name, curve in own.items()}
        if any(any(means) for _, means in series.values()):
            panels[key] = truth_panel(series) if key == TRUTH else curve_panel(key, series, colours)
    return panels
