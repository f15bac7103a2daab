"""A study's stored rows as a finding, tables and a plot."""

from collections.abc import Sequence

from acatool.console import clock
from acatool.draw.page import Picture, Section, Table
from acatool.draw.plots import PALETTE, Plot, colour, differences, lines, spreads
from acatool.reports.benchmark import (
    SCORED_NOISE,
    against_landmarks,
    scored_plot,
    scored_table,
    truth_panel,
)
from acatool.reports.parts import plotted
from acatool.store.files import LATEX_FILE, Record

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
NO_INTERVALS = (
    "This result has no intervals, and so no verdicts. Repeat the study's command with --resume "
    "and its --out to compute them; no finished trial runs again."
)
MAX_PAIRS_SHOWN = 45
TRUTH = "cifar10"  # the curve of a cell's accuracy in NAS-Bench-201
CURVES = {"skip_share": "Share of skips in the normal cell", "eigenvalue": "Dominant eigenvalue"}


def row_names(rows: Sequence[Record]) -> list[str]:
    """The method, and whatever else differs among that method's rows."""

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


def _of_searches(result: Record) -> str:
    rows = result["rows"]
    verdicts = [row["against_random"]["verdict"] for row in rows if row["against_random"]]
    if not verdicts:
        return ""
    text = f" Of the searches, {verdicts.count('better')} of {len(verdicts)} beat random cells"
    return f"{text}, and {against_landmarks(rows)}." if is_scored(result) else f"{text}."


def is_scored(result: Record) -> bool:
    """By NAS-Bench-201's table, and not by trainings."""
    return bool(result.get("references"))


def noise_of(result: Record) -> str:
    return SCORED_NOISE if is_scored(result) else NOISE


def finding(result: Record) -> str:
    """What the study shows, and no more than that."""
    if not result:
        return "No trial has finished yet."
    if (finished := result["finished"]) < result["trials"]:
        return f"{finished} of {result['trials']} trials have finished, so there is no finding yet."
    if "pairs" not in result:
        return NO_INTERVALS
    rows = result["rows"]
    named = zip(row_names(rows), rows, strict=True)
    name, best = next((name, row) for name, row in named if not row["against_best"])
    accuracy = format(best["accuracy"], ".2%" if is_scored(result) else ".1%")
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


def next_step(result: Record) -> str:
    if not result or result["finished"] < result["trials"]:
        return "Repeat its command with --resume and its --out to go on."
    return f"For a paper, the table is in {LATEX_FILE}."


def _accuracy(row: Record) -> str:
    deviation = "" if row["deviation"] is None else f" ± {100 * row['deviation']:.2f}"
    return f"{100 * row['accuracy']:.2f}{deviation}"


def study_table(result: Record) -> Table:
    """Until the study has finished, no row is held against the best."""
    rows, finished = result["rows"], result["finished"] == result["trials"]
    if is_scored(result):
        return scored_table(row_names(rows), result)
    headers = ["cells from", ">seeds", ">test accuracy, %", ">parameters", ">multiply-adds"]
    headers += [
        ">skips in the normal cell",
        ">search time",
        "points above its space's random cells",
    ]
    body = [
        [
            name,
            str(len(row["seeds"])),
            _accuracy(row),
            f"{row['parameters']:,.0f}",
            f"{row['macs']:,.0f}",
            f"{row['skip_share']:.0%}",
            clock(row["search_seconds"]) if row["search_epochs"] else "",
            _verdict(row["against_random"]),
        ]
        for name, row in zip(row_names(rows), rows, strict=True)
    ]
    if finished:
        headers.append("points above the highest row")
        for line, row in zip(body, rows, strict=True):
            line.append(_verdict(row["against_best"]))
    return Table("Means over the seeds, ± their deviation", headers, body)


def study_plot(result: Record) -> Plot:
    rows = result["rows"]
    if is_scored(result):
        return scored_plot(row_names(rows), result)
    percents = ([100 * each for each in row["accuracies"]] for row in rows)
    samples = dict(zip(row_names(rows), percents, strict=True))
    panel = spreads("Each seed, and the mean ± deviation", "test accuracy, %", samples)
    return Plot([panel], inches=(4.2, 1 + 0.45 * len(rows)))


def _pairs_section(pairs: Sequence[Record]) -> Section:
    text = "Each row against each that has a lower mean. pairs.csv has them too."
    if len(pairs) > MAX_PAIRS_SHOWN:
        text += f" These are the first {MAX_PAIRS_SHOWN} of {len(pairs):,}."
    body = [
        [pair["first"], pair["second"], _verdict(pair["comparison"])]
        for pair in pairs[:MAX_PAIRS_SHOWN]
    ]
    table = Table("Highest first", ["row", "against", "points above it"], body)
    return Section("Any two rows", text, tables=[table], folded=True)


def _searches_sections(rows: Sequence[Record]) -> list[Section]:
    """Only where the lines can be told apart, and a skip or an eigenvalue gives them a shape."""
    # The rows of one search differ only in how its genotype is trained.
    searches: list[Record] = [row | {"allocation": None} for row in rows if row.get("curves")]
    curves = {name: row["curves"] for name, row in zip(row_names(searches), searches, strict=True)}
    if len(curves) > len(PALETTE):
        return []
    colours = {name: colour(number) for number, name in enumerate(curves)}
    panels, notes = [], ["Means over the seeds, as each epoch left the search."]
    if true := {name: each[TRUTH] for name, each in curves.items() if TRUTH in each}:
        panels.append(truth_panel({name: (at["epochs"], at["means"]) for name, at in true.items()}))
    for figure, title in CURVES.items():
        own = {name: each[figure] for name, each in curves.items() if figure in each}
        series = {name: (curve["epochs"], curve["means"]) for name, curve in own.items()}
        means = [mean for curve in own.values() for mean in curve["means"]]
        if not any(means):
            continue
        if len(series) == 1:  # a lone line gets no legend
            title += f": {next(iter(series))}"
        if figure == "skip_share":
            panel = lines(title, "epoch", series, y_label="share", colours=colours, limits=(0, 1))
            notes.append("In a collapse the skips take over.")
        else:  # methods lie orders of magnitude apart
            log = min(means) > 0
            panel = lines(title, "epoch", series, y_label=figure, colours=colours, log=log)
            notes.append("Eigenvalues of different spaces do not compare, so read their trends.")
        panels.append(panel)
    pictures = plotted("A curve over the epochs for each search", panels)
    return [Section("The searches", " ".join(notes), pictures)] if pictures else []


def _gains(rows: Sequence[Record]) -> list[Picture]:
    gaps = {
        name: (gain["difference"], gain["interval"])
        for name, row in zip(row_names(rows), rows, strict=True)
        if (gain := row["against_random"]) and gain.get("interval")
    }
    if not gaps:
        return []
    plot = differences("Above random cells of the same space and allocation", gaps)
    return [Picture("Each search's gain, and its interval", plot.picture())]


def study_sections(result: Record, test_images: int | None) -> list[Section]:
    sections = []
    if rows := result.get("rows"):
        finished = result["finished"] == result["trials"]
        plot, wide = study_plot(result), is_scored(result)
        pictures = [Picture("The accuracy of every trial", plot.picture(), wide), *_gains(rows)]
        tested = f"Every net was tested on {test_images:,} images. " if test_images else ""
        text = tested + noise_of(result)
        sections.append(Section("Results", text, pictures, [study_table(result)]))
        sections += _searches_sections(rows)
        if finished and len(rows) > 2 and result.get("pairs"):
            sections.append(_pairs_section(result["pairs"]))
    if failures := result.get("failures"):
        table = Table("Each with its cause", ["trial", "cause"], [*failures.items()])
        text = "They count in no mean. Resuming the study tries them again."
        sections.append(Section("Failed trials", text, tables=[table]))
    return sections
