"""A study's stored rows as a finding, tables and plots.

A result that has `references` was scored by NAS-Bench-201's table, and not by trainings.
"""

from collections.abc import Sequence
from itertools import accumulate

from acatool.console import clock
from acatool.draw.plots import PALETTE, Panel, Plot, colour, spreads
from acatool.draw.tables import Table
from acatool.genotype.benchmark import DATA_SETS, SOURCE
from acatool.plan.benchmark import OPTIMUM, RESIDUAL_BLOCK, landmarks
from acatool.reports.figures import CURVES, curve_panel
from acatool.store.files import Record

AXES = {
    "space": "space {}",
    "depth": "super-net of {} cells",
    "search_epochs": "{} search epochs",
    "allocation": "allocation {}",
    "nodes": "{} nodes",
    "chain": "chain",
}
MOST_NAMED = 4  # searches, whose differences from random cells stand in the finding
NOISE = (
    "Differences are in points of accuracy, seed by seed, with their 95% interval. That counts the "
    "luck of the seeds and of the test images, and needs three seeds. Within noise does not show "
    "two rows to be equal, and no correction is made for comparing many."
)
RANKS = "A rank is among the 15,625 cells, and is the median over the seeds."
PUBLISHED_NOTE = "† From searches on all of CIFAR-10, as later papers quote them; seconds on a GPU."
ALLOCATED_NOTE = "* Scored by its operations alone, without its channel shares and refills."
SCORED_NOISE = (
    f"{SOURCE}; nothing was trained. {RANKS} Differences are in points on CIFAR-10, with a 95% "
    "interval for the luck of the seeds. The table's own figures count as exact."
)


def row_names(rows: Sequence[Record]) -> list[str]:
    """Name each row by its method, and by whatever else differs among that method's rows."""

    def differs(axis: str, among: Sequence[Record]) -> bool:
        return len({row.get(axis) for row in among} - {None}) > 1

    def name(row: Record) -> str:
        own = row["method"], row.get("fixed")
        peers = [each for each in rows if (each["method"], each.get("fixed")) == own]
        varied = [axis for axis in AXES if row.get(axis) and differs(axis, peers)]
        swept = (
            f"{key.removeprefix('search.')}={text}" for key, text in row.get("sweep", {}).items()
        )
        return ", ".join(
            [row["method"], *(AXES[axis].format(row[axis]) for axis in varied), *swept]
        )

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


def noise_of(result: Record) -> str:
    """Return the sentences that say what the intervals count."""
    return SCORED_NOISE if result.get("references") else NOISE


def _of_searches(result: Record) -> str:
    """Say by how much each search differs from random cells, and which seeds have collapsed."""
    named = list(zip(row_names(result["rows"]), result["rows"], strict=True))
    gains = [
        f"{name} {_verdict(row['against_random'])}" for name, row in named if row["against_random"]
    ]
    sentences = []
    if 0 < len(gains) <= MOST_NAMED:
        sentences.append(f"Against random cells, in points: {'; '.join(gains)}.")
    elif gains:
        verdicts = ((name, (row["against_random"] or {}).get("verdict")) for name, row in named)
        better = [name for name, verdict in verdicts if verdict == "better"]
        sentences.append(f"Clearly better than random cells: {'; '.join(better) or 'none'}.")
    if result.get("references"):
        level = landmarks("cifar10")[RESIDUAL_BLOCK]
        above = [name for name, row in named if 100 * row["accuracy"] > level]
        sentences.append(f"Above the residual block's {level:.2f}%: {'; '.join(above) or 'none'}.")
    for name, row in named:
        if seeds := row.get("collapsed"):
            listed = f"{'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}"
            sentences.append(f"{name} collapsed into operations without weights on {listed}.")
    return "".join(f" {sentence}" for sentence in sentences)


def finding(result: Record) -> str:
    """Say what the study shows, and no more than that."""
    if not result:
        return "No trial has finished yet."
    if result["finished"] < result["trials"]:
        count = f"{result['finished']} of {result['trials']}"
        return f"{count} trials have finished, so there is no finding yet."
    if "pairs" not in result:
        return "This result has no intervals. --resume computes them, and repeats no trial."
    rows = result["rows"]
    named = zip(row_names(rows), rows, strict=True)
    name, best = next((name, row) for name, row in named if not row["against_best"])
    accuracy = format(best["accuracy"], ".2%" if result.get("references") else ".1%")
    if result.get("references"):
        accuracy += " on CIFAR-10 in NAS-Bench-201's table"
    verdicts = [row["against_best"]["verdict"] for row in rows if row["against_best"]]
    rivals = len(verdicts) - verdicts.count("worse")
    if not verdicts:
        return f"{name} scored {accuracy}, and is the only row.{_of_searches(result)}"
    if "too few seeds" in verdicts:
        return "No row can be called the best: a verdict needs three seeds." + _of_searches(result)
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
    """Return the study's rows, the table's landmarks and the published results, by name."""
    ours = {
        name if row["allocation"] == "none" else f"{name}*": row
        for name, row in zip(row_names(result["rows"]), result["rows"], strict=True)
    }
    marks = {each["name"]: each for each in result["references"] if not each["published"]}
    published = {f"{each['name']}†": each for each in result["references"] if each["published"]}
    return [ours, marks, published]


def _scored_notes(result: Record) -> list[str]:
    """Return where the figures are from, and then what qualifies some rows."""
    notes = [f"{SOURCE}."]
    if result.get("budget"):
        notes.append(
            f"Searches, random cells, the rule and the optimum keep within {result['budget']}."
        )
    if any(each["published"] for each in result["references"]):
        notes.append(PUBLISHED_NOTE)
    if any(row["allocation"] != "none" for row in result["rows"]):
        notes.append(ALLOCATED_NOTE)
    return notes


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
        body.append(
            [*line, f"{max(row['search_seconds'], 1):,.0f}" if row["search_seconds"] else ""]
        )
    notes = _scored_notes(result)
    breaks = len(ours), len(ours) + len(marks)
    return Table(" ".join(notes[1:]), [*headers, ">seconds"], body, breaks, notes)


def study_table(result: Record) -> Table:
    """List the rows. Until the study has finished, none is held against the best."""
    if result.get("references"):
        return _scored_table(result)
    rows = result["rows"]
    against = {"against_random": "points above its space's random cells"}
    if result["finished"] == result["trials"]:
        against["against_best"] = "points above the highest row"
    headers = ["cells from", ">seeds", ">test accuracy, %", ">parameters", ">multiply-adds"]
    headers += [">skips chosen in the normal cell", ">search time", *against.values()]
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
    return Table(
        "Means over the seeds, ± their deviation. A refill is no chosen skip.", headers, body
    )


def _short_count(count: float | None) -> str:
    return "–" if count is None else f"{count / 1e6:.3g}"


def _search_cost(seconds: float | None) -> str:
    if not seconds:
        return "–"
    return f"{seconds / 3600:.1f} h" if seconds >= 1800 else f"{max(seconds, 1):.0f} s"


def _paper_row(name: str, row: Record) -> list[str]:
    """Return a row's errors, parameters and search cost."""
    if row.get("benchmark"):
        errors = [(100 - each["mean"], each["deviation"]) for each in row["benchmark"].values()]
    else:
        errors = [(100 - 100 * row["accuracy"], row["deviation"] and 100 * row["deviation"])]
    costs = _short_count(row.get("parameters")), _search_cost(row["search_seconds"])
    return [name, *(_mean(*each) for each in errors), *costs]


def paper_table(result: Record) -> Table:
    """List the errors as a paper does. The study's best are bold, and others' rows stand apart."""
    rows, notes = (
        result["rows"],
        ["Test error in per cent, as the mean ± deviation over the seeds."],
    )
    titles, groups = ["Test error"], [dict(zip(row_names(rows), rows, strict=True))]
    if result.get("references"):
        titles, groups = list(DATA_SETS.values()), _scored_groups(result)
        notes += _scored_notes(result)
    body = [_paper_row(name, row) for group in groups for name, row in group.items()]
    for each in result.get("published", ()):
        cost = _search_cost(each["gpu_hours"] and 3600 * each["gpu_hours"])
        body.append(
            [
                f"{each['name']}†",
                _mean(each["error"], each["deviation"]),
                _short_count(each["parameters"]),
                cost,
            ]
        )
    if result.get("published"):
        notes.append("† As published, with full-size nets on all of CIFAR-10; hours on a GPU.")
    bold = []
    for column in range(1, 1 + len(titles)):
        errors = [float(row[column].partition(" ")[0]) for row in body[: len(rows)]]
        bold += [(number, column) for number, error in enumerate(errors) if error == min(errors)]
    headers = ["Method", *(f">{title}, %" for title in titles), ">Parameters, M", ">Search cost"]
    return Table("", headers, body, list(accumulate(map(len, groups))), notes, bold)


def pairs_table(pairs: Sequence[Record]) -> Table:
    """List comparisons of two rows."""
    rows = [[each["first"], each["second"], _verdict(each["comparison"])] for each in pairs]
    return Table("Highest first", ["row", "against", "points above it"], rows)


def study_plot(result: Record) -> Plot:
    """Plot the accuracy of every trial; if they were scored, on each data set."""
    if not result.get("references"):
        rows = result["rows"]
        percents = ([100 * each for each in row["accuracies"]] for row in rows)
        samples = dict(zip(row_names(rows), percents, strict=True))
        return Plot(
            [spreads("Seeds; mean ± deviation", samples)], inches=(4.2, 1 + 0.45 * len(rows))
        )
    named = {name: row for group in _scored_groups(result) for name, row in group.items()}
    panels = []
    for data_set, title in DATA_SETS.items():
        samples = {name: row["benchmark"][data_set]["accuracies"] for name, row in named.items()}
        panels.append(spreads(title, samples, landmarks(data_set)[OPTIMUM]))
    return Plot(panels, columns=len(panels), inches=(2.8, 0.9 + 0.3 * len(named)))


def study_plots(result: Record) -> list[Plot]:
    """Split the study's plot into one for each panel, so that they wrap on a narrow screen."""
    whole = study_plot(result)
    return [Plot([panel], inches=(4.2, whole.inches[1])) for panel in whole.panels]


def gains(rows: Sequence[Record]) -> dict[str, Record]:
    """Return each row's comparison with random cells, by name, if it has an interval."""
    named = zip(row_names(rows), (row["against_random"] for row in rows), strict=True)
    return {name: gain for name, gain in named if gain and gain.get("interval")}


def search_curves(rows: Sequence[Record]) -> list[Panel]:
    """Plot each figure that the searches measured, if their lines can be told apart."""
    # The rows of one search differ only in how its genotype is trained.
    searches: list[Record] = [
        row
        | {
            "allocation": None,
            "sweep": {k: v for k, v in row.get("sweep", {}).items() if k.startswith("search.")},
        }
        for row in rows
        if row.get("curves")
    ]
    curves = {name: row["curves"] for name, row in zip(row_names(searches), searches, strict=True)}
    if len(curves) > len(PALETTE):
        return []
    colours = {name: colour(number) for number, name in enumerate(curves)}
    panels = []
    for figure in CURVES:
        own = {name: each[figure] for name, each in curves.items() if figure in each}
        series = {name: (curve["epochs"], curve["means"]) for name, curve in own.items()}
        if any(any(means) for _, means in series.values()):
            panels.append(curve_panel(figure, series, colours))
    return panels
