"""The commands that compare methods and present runs."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import acatool
from acatool.cli.flags import DATA, DEVICE, RUN, flag, flags_of, settings_of, taking
from acatool.cli.output import print_json, show, show_table
from acatool.config.options import DataOptions, ScoreOptions
from acatool.console import clock, percent
from acatool.draw.tables import listed
from acatool.files import shipped_files
from acatool.genotype.benchmark import DATA_SETS

SHOWN_SUSPECTS = 10
SHIPPED = ", ".join(shipped_files("studies", ".toml"))
StudyFile = Annotated[str, typer.Argument(help=f"A TOML file, or a shipped study: {SHIPPED}.")]
AnyRun = Annotated[Path, typer.Argument(help="The folder of any run or study.")]
Search = Annotated[Path, typer.Argument(help="The folder of a search, or of a whole run.")]
Score = Annotated[
    str,
    typer.Argument(help="naswot, logsynflow, skips, shortcuts, parameters, training, or a sum."),
]
Data = Annotated[str, typer.Argument(help="Labelled images, as --data takes them.")]


@taking(
    DATA,
    device=flag(str, "auto for all GPUs, the default; cpu; or a list such as cuda:0,cuda:2."),
    estimate_only=flag(bool, "Only say what it costs.", "--estimate"),
    out=RUN["out"],
    resume=flag(bool, "Go on with the study in --out, and run what has been added.", "--resume"),
    shard=flag(str, "Take one share of the trials in --out, as in 2/8."),
    tensorboard=RUN["tensorboard"],
)
def study(file: StudyFile, as_json: bool, **flags: Any) -> None:
    """Compare methods over seeds, beside random genotypes."""
    from acatool.reports.study import finding, noise_of, study_table

    outcome = acatool.study(file, **flags)
    if as_json:
        print_json(outcome)
    elif outcome.folder is None:
        show(f"{outcome.trials} trials would take about {clock(outcome.estimated_seconds)}.")
    else:
        result = asdict(outcome)
        table = study_table(result)
        show_table(table.headers, table.rows)
        show("\n".join(["", *table.notes[1:], noise_of(result), ""]))
        show(finding(result), style="bold")
        for trial, cause in outcome.failures.items():
            show(f"Failed: {trial}: {cause}", style="red")
        show(f"Wrote report.html, and the results as CSV, LaTeX, SVG and PDF, in {outcome.folder}")
    if outcome.failures:
        raise typer.Exit(1)


@taking(
    flags_of(ScoreOptions),
    space=flag(str, "nb201, the one space that has a table."),
    candidates=flag(int, "How many random cells are scored. By default 200."),
    plot=flag(Path, "A .svg, .png or .pdf. By default score.svg.", "--plot", "--out", "-o"),
)
def score(name: Score, plot: Path = Path("score.svg"), **flags: Any) -> object:
    """Judge a score by its rank correlation with NAS-Bench-201's true accuracies."""
    settings = settings_of(flags.pop("settings", ()))
    judged = acatool.score(name, plot=plot, settings=settings, **flags)
    rows = [
        {"by": by, "on": title, **vars(found[data_set])}
        for by, found in ((judged.score, judged.data_sets), ("plain parameters", judged.parameters))
        for data_set, title in DATA_SETS.items()
    ]
    columns = {"score": "{by}", "data set": "{on}"}
    table = listed("", rows, columns | {">Spearman": "{spearman:.2f}", ">Kendall": "{kendall:.2f}"})
    show_table(table.headers, table.rows)
    show(f"\nOver {judged.candidates:,} random cells, scored with images of {judged.data}.")
    show(f"{judged.source}.\nWrote {judged.plot}")
    return judged


@taking(DATA, out=flag(Path, "By default report.html in the folder."), thumbnails=RUN["thumbnails"])
def report(run: AnyRun, **flags: Any) -> object:
    """Write one HTML page about a run, which needs no other file and no network."""
    path = acatool.report(run, **flags)
    show(f"Wrote {path}")
    return {"path": path}


@taking(out=flag(Path, "An SVG, PNG, PDF or CSV file. By default strengths.svg.", "--out", "-o"))
def strengths(run: Search, out: Path = Path("strengths.svg")) -> object:
    """Write a search's strengths over its epochs, as a figure or as a table."""
    path = acatool.strengths(run, out)
    show(f"Wrote {path}")
    return {"path": path}


@taking(
    flags_of(DataOptions, "data"),
    out=flag(Path, "A folder. By default a fresh one under ./runs."),
    csv=flag(Path, "By default audit.csv in that folder."),
    device=DEVICE,
    teacher=RUN["teacher"],
)
def audit(data: Data, **flags: Any) -> object:
    """Find labels that are probably wrong, copies, and files that cannot be read."""
    found = acatool.audit(data, **flags)
    rows = (
        (str(each.image), each.label, each.suggested, percent(each.probability))
        for each in found.suspects[:SHOWN_SUSPECTS]
    )
    show_table(("image", "label", "or rather", ">probability"), rows)
    show(
        f"\nLabels to check: {len(found.suspects):,} of {found.images:,}, the most doubtful first."
    )
    show(
        f"Pairs of copies: {len(found.duplicates):,}. Files that cannot be read: "
        f"{len(found.unreadable):,}."
    )
    show(f"Wrote {found.table} and {found.page}")
    return found


PANEL, COMMANDS = "Studies and reports", (study, score, report, strengths, audit)
