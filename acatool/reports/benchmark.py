"""What NAS-Bench-201's table says of a search, and of a study's rows."""

from collections.abc import Iterator, Sequence

from acatool.draw.page import Section, Table
from acatool.draw.plots import Panel, Plot, Series, standings, true_accuracies
from acatool.genotype.benchmark import DATA_SETS, LANDMARKS, OPTIMUM, landmarks, score_of
from acatool.genotype.model import Genotype
from acatool.genotype.native import from_dict
from acatool.reports.parts import plotted
from acatool.store.files import Record

CREDIT = "Test accuracies from NAS-Bench-201 (Dong and Yang, 2020)"
RANKS = "A rank is the median among the 15,625 cells."
PUBLISHED_NOTE = "† As published, from searches on all of CIFAR-10; seconds on a GPU."
ALLOCATED_NOTE = "* Scored by its operations alone, without its channel shares and refills."
SCORED_NOISE = (
    f"{CREDIT}; nothing was trained. {RANKS} Differences are in points on CIFAR-10, with a 95% "
    "interval for the luck of the seeds. The table's own figures count as exact."
)


def _marks() -> dict[str, float]:
    return dict(reversed(landmarks("cifar10").items()))


def true_accuracy(record: Record) -> float | None:
    """On CIFAR-10, of the cell that an epoch left."""
    score = score_of(from_dict(record["genotype"]))
    return score.cifar10 if score else None


def true_headlines(genotype: Genotype) -> Iterator[tuple[str, str]]:
    if score := score_of(genotype):
        for name, title in DATA_SETS.items():
            yield f"{title}, rank {score.ranks[name]:,}", f"{getattr(score, name):.2f}%"


def truth_panel(series: Series) -> Panel:
    return true_accuracies("The cell's accuracy on CIFAR-10", series, _marks())


def truth_sections(history: Sequence[Record]) -> list[Section]:
    scored = {each["epoch"]: accuracy for each in history if (accuracy := true_accuracy(each))}
    if not scored:
        return []
    text = (
        f"{CREDIT}, for each edge's strongest operation as each epoch left it. The search "
        "never saw them. While only the weights learn, α is still its random start."
    )
    panel = truth_panel({"this search": (list(scored), list(scored.values()))})
    return [Section("The true accuracy", text, plotted("True accuracy over the epochs", [panel]))]


def _name(name: str, row: Record) -> str:
    is_allocated = row.get("allocation", "none") != "none"
    return name + ("†" if row.get("published") else "*" if is_allocated else "")


def _figures(row: Record) -> Iterator[str]:
    for name in DATA_SETS:
        figures = row["benchmark"][name]
        spread = "" if figures["deviation"] is None else f" ± {figures['deviation']:.2f}"
        yield f"{figures['mean']:.2f}{spread}"
        yield f"{figures['rank']:,}"


def scored_table(names: Sequence[str], result: Record) -> Table:
    rows, references = result["rows"], result["references"]
    headers = ["cells from", ">seeds"]
    for title in DATA_SETS.values():
        headers += [f">{title}, %", ">rank"]
    body = []
    named = [*zip(names, rows, strict=True), *((each["name"], each) for each in references)]
    for name, row in named:
        seconds = row["search_seconds"]
        seeds = str(len(row["seeds"])) if row.get("search_epochs") else ""
        body.append([_name(name, row), seeds, *_figures(row), f"{seconds:,.0f}" if seconds else ""])
    from_table = sum(not each["published"] for each in references)
    notes = [f"{CREDIT}: mean ± deviation. {RANKS}", PUBLISHED_NOTE]
    if any(row["allocation"] != "none" for row in rows):
        notes.append(ALLOCATED_NOTE)
    breaks = len(rows), len(rows) + from_table
    return Table(" ".join(notes[1:]), [*headers, ">seconds"], body, breaks, notes)


def scored_plot(names: Sequence[str], result: Record) -> Plot:
    """As wide as a paper's page."""
    ours = {_name(name, row): row for name, row in zip(names, result["rows"], strict=True)}
    references = {_name(each["name"], each): each for each in result["references"]}
    of_table = {name: each for name, each in references.items() if not each["published"]}
    published = {name: each for name, each in references.items() if each["published"]}
    panels: list[Panel] = []
    for name, title in DATA_SETS.items():
        groups = [
            {label: row["benchmark"][name]["accuracies"] for label, row in group.items()}
            for group in (ours, of_table, published)
        ]
        panels.append(standings(title, groups, landmarks(name)[OPTIMUM], named=not panels))
    height = 0.9 + 0.19 * (len(ours) + len(result["references"]))
    return Plot(panels, columns=len(panels), inches=(2.8, height))


def against_landmarks(rows: Sequence[Record]) -> str:
    name = next(iter(LANDMARKS))
    level = landmarks("cifar10")[name]
    means = [row["benchmark"]["cifar10"]["mean"] for row in rows if row["search_epochs"]]
    above = sum(mean > level for mean in means)
    return f"{above} averaged more than the {level:.2f}% of {name}"
